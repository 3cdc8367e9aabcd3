"""Decides which values may be stored. A value is withheld unless it is known to be safe."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

REDACTED = "[redacted]"

# A name like these withholds even a value that is otherwise safe, as in `--pin 1234`.
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|KEY|AUTH|COOKIE|DSN"
    r"|(?<![A-Z])(PASS|PIN|OTP|SIG|SIGNATURE)$",
    re.I,
)
_ALLOCATOR_VARIABLE = re.compile(
    r"(_RJEM_|MI|TC|PYTHON)?MALLOC|GLIBC_TUNABLES|ARROW_DEFAULT_MEMORY_POOL"
)
# Enough for any port. A longer number may be a code, an account or a key.
_MOST_SIGNIFICANT_DIGITS = 5
_NUMBER = re.compile(
    r"[-+]?(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})(?:e[-+]?\d\d?)?(?:[kmgt]i?b?|b|[mun]?s|h|%)?",
    re.I | re.ASCII,
)
_LOCAL_ADDRESS = re.compile(
    r"((https?|tcp|grpc)://)?(localhost|127\.0\.0\.\d{1,3}|0\.0\.0\.0|\[?::1?\]?)(:\d{1,5})?/?"
)
# A word in one case or in camel case, with at most one short number: `fp16`, `S3`, `UseG1GC`.
_NAME_PART = re.compile(
    r"[a-z]{1,20}(\d{1,2}[a-z]?)?|[A-Z]{1,20}(\d{1,2}[A-Z]?)?"
    r"|[a-z]{0,12}([A-Z]{1,4}[a-z]{2,14}){1,7}([A-Z]\d)?[A-Z]{0,3}"
)
_LONGEST_NAME = 64
_MOST_LIST_ITEMS = 1024
_MOST_MODULE_BYTES = 1 << 20

# SAFE_WORDS are ordinary words of commands and URLs. They are public, so storing one is harmless.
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


class Withheld(NamedTuple):
    """A value that was left out, with the name of its flag, variable or header, if it had one."""

    name: str
    value: str


@dataclass(frozen=True)
class Surroundings:
    """Where a process looks for the files, programs and modules that its command line names."""

    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    folder: str = ""  # its working folder; empty for leakhunt's own
    root: str = ""  # where its root folder is seen from here, if it may be in a container
    executable: str = ""

    def locate(self, path: str) -> str:
        return self.root + path if os.path.isabs(path) else os.path.join(self.folder, path)

    def has_path(self, path: str) -> bool:
        """Say whether a path exists. Java's `lib/*` stands for its folder."""
        return bool(path) and os.path.exists(self.locate(re.sub(r"/\*$", "/", path)))

    def find_program(self, name: str) -> str | None:
        folders = self.environment.get("PATH", os.defpath).split(os.pathsep)
        if "/" in name or "\0" in name:
            return None
        return shutil.which(name, path=os.pathsep.join(map(self.locate, folders)))


HERE = Surroundings()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_plain_name(text: str) -> bool:
    """Say whether the text is made of words, as a flag's name is and a random token is not."""
    parts = re.split(r"[-_.]", text.removeprefix("_"))
    return len(text) <= _LONGEST_NAME and all(map(_NAME_PART.fullmatch, parts))


def is_safe_number(text: str) -> bool:
    """Accept short numbers, round ones and powers of two, with or without a unit."""
    if not (number := _NUMBER.fullmatch(text)):
        return False
    digits = number[1].replace(".", "")
    return len(digits.strip("0")) <= _MOST_SIGNIFICANT_DIGITS or int(digits).bit_count() == 1


def _is_safe_item(text: str, surroundings: Surroundings) -> bool:
    name, sign, setting = text.partition("=")
    if sign and is_plain_name(name) and not is_secret_name(name):
        text = setting
    range_or_shape = re.split(r"\.\.|[/x]", text, maxsplit=3)
    return (
        text.lower() in SAFE_WORDS
        or all(map(is_safe_number, range_or_shape))
        or surroundings.has_path(text)
    )


def is_safe_value(name: str, value: str, surroundings: Surroundings = HERE) -> bool:
    """Accept an existing path, a number, an ordinary word, a local address, or a list of those."""
    if not value or surroundings.has_path(value):
        return True
    # In inference, `--max-tokens` is a count.
    if is_secret_name(re.sub("(?i)tokens", "", name)):
        return False
    if _LOCAL_ADDRESS.fullmatch(value):
        return True
    items = re.split(r"[,:]", value, maxsplit=_MOST_LIST_ITEMS)
    return all(_is_safe_item(item, surroundings) for item in items if item)


def is_safe_variable(name: str, value: str) -> bool:
    is_tuning = _ALLOCATOR_VARIABLE.match(name) and not is_secret_name(name)
    return bool(is_tuning) or is_safe_value(name, value)


def withheld_variables(variables: Mapping[str, str]) -> list[Withheld]:
    return [Withheld(*each) for each in variables.items() if not is_safe_variable(*each)]


def code_mentions(file: str | Path, word: str) -> bool:
    """Say whether a source file holds this word whole. If so, it is no secret of one run."""
    try:
        if not os.path.isfile(file):
            return False
        with open(file, errors="replace") as source:
            code = source.read(_MOST_MODULE_BYTES)
    except OSError:
        return False
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code))


def is_safe_parameter(name: str, value: str, scenario_file: str | None) -> bool:
    """Accept a safe value, or a choice that the scenario's source spells out, such as `relu`."""
    if is_safe_value(name, value):
        return True
    return not is_secret_name(name) and bool(scenario_file and code_mentions(scenario_file, value))


def is_safe_segment(segment: str) -> bool:
    return not segment or segment.lower() in SAFE_WORDS or is_safe_number(segment)


def safe_url(url: str) -> str:
    """Keep the scheme, the host, the port, and the path's ordinary words and numbers."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return REDACTED
    path = "/".join(each if is_safe_segment(each) else REDACTED for each in parts.path.split("/"))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def withheld_from_url(url: str) -> list[Withheld]:
    """List what `safe_url` leaves out, in each form in which a server may log it."""
    parts = urlsplit(url)
    segments = [each for each in parts.path.split("/") if not is_safe_segment(each)]
    whole = [parts.path if segments else "", parts.query, parts.fragment]
    return [
        *(Withheld("", each) for each in (*whole, *segments)),
        *(Withheld(*pair.partition("=")[::2]) for pair in parts.query.split("&")),
        Withheld("password", parts.password or ""),
    ]
