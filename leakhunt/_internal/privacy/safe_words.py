"""Ordinary words of commands and URLs. They are public, so storing one gives nothing away."""

_SWITCHES = "true false on off yes no none null auto all default base new old"
_SUBCOMMANDS = """
    api app bench benchmark build check daemon dev eval exec gateway install launch main master
    process prod production proxy run runserver scheduler serve server service staging standalone
    start submit test train worker workers beat
"""
_SERVERS = "celery dask gunicorn nginx postgres ray redis-server uvicorn uwsgi"
_SETTINGS = """
    trace debug info warn warning error critical quiet verbose json text fast slow
    sync async asyncio uvloop httptools gthread gevent eventlet fork forkserver spawn prefork solo
    threads processes cpu gpu cuda tensorrt openvino rocm half fp16 fp32 bf16 int8 float16 float32
    bfloat16 malloc pymalloc mimalloc utf8 utf-8 localhost http https tcp grpc
"""
_SINGLE_DASH_FLAGS = "addr classpath config cp ea host jar listen port version"
_URL_SEGMENTS = """
    v1 v2 v3 chat classify completions detect embed embedding embeddings generate health healthz
    index infer inference invocations metrics model models packages ping predict predictions pypi
    query ready rerank score search simple status tokenize transcribe translate versions
"""

SAFE_WORDS = frozenset(
    word
    for group in (_SWITCHES, _SUBCOMMANDS, _SERVERS, _SETTINGS, _SINGLE_DASH_FLAGS, _URL_SEGMENTS)
    for word in group.split()
)
