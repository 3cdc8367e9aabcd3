"""Under traffic that is not ours, a Python server's leak is put down to its route."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from get_pythons import link_for
from long_cases import each_python, long_case
from places import ROOT
from services import PATHS, flags_to_serve

REQUESTS = 2400
METHODS = ("Embed", "Classify", "Rerank")
TEXT = "word " * 200


def send_http(port, numbers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for number in numbers:
            path = PATHS[number % 3].replace("7", f"secret-{number}")
            connection.request(
                "POST", path, json.dumps({"text": TEXT}), {"Content-Type": "application/json"}
            )
            reply = connection.getresponse()
            assert (reply.status, bool(reply.read())) == (200, True)
            time.sleep(0.003)


def send_grpc(port, numbers):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for number in numbers:
            method = channel.unary_unary(f"/acme.Model/{METHODS[number % 3]}")
            assert method(TEXT.encode(), timeout=60, wait_for_ready=True) == b"2"
            time.sleep(0.003)


def await_server(send, port):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            return send(port, [0])
        time.sleep(0.1)
    pytest.fail("The server did not start.")


def serve_and_load(folder, flags, port, send, idle_seconds=0):
    """Returns the first finding of each process that leaks."""
    command = [sys.executable, "-m", "leakhunt", "run", "--out", "out", *flags]
    with subprocess.Popen(command, cwd=folder) as hunt:
        try:
            await_server(send, port)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda first: send(port, range(first, REQUESTS, 4)), range(4)))
            time.sleep(idle_seconds)
        finally:
            hunt.send_signal(signal.SIGTERM)
    runs = json.loads((folder / "out/result.json").read_text())["runs"]
    return [each["findings"][0] for each in runs if each["findings"]]


@pytest.mark.parametrize(
    ("framework", "fault", "route"),
    [
        ("fastapi", "native", "POST /models/{model}/rerank"),
        long_case("flask", "text", "POST /models/<model>/rerank"),
        long_case("aiohttp", "native", "POST /models/{model}/rerank"),
        long_case("grpc", "text", "/acme.Model/Rerank"),
        long_case("starlette", "text", "POST /models/{model}/rerank"),
        long_case("django", "native", "POST /models/<model>/rerank"),
        long_case("async grpc", "native", "/acme.Model/Rerank"),
    ],
)
def test_the_route_is_named_and_the_rate_is_by_the_request(
    tmp_path, free_port, framework, fault, route
):
    send = send_grpc if "grpc" in framework else send_http
    findings = serve_and_load(
        tmp_path, flags_to_serve(framework, free_port, fault), free_port, send
    )
    assert findings
    for finding in findings:
        assert finding["trigger"]["routes"] == [route], finding["trigger"]
        assert finding["counted_by"] == "own-requests"
        lost_bytes = 3000 if fault == "native" else sys.getsizeof(TEXT) + 8
        assert finding["per_iteration"] == pytest.approx(lost_bytes / 3, rel=0.15)
    assert "secret-" not in (tmp_path / "out/result.json").read_text()


HAZARDS = """
import asyncio, ctypes, functools, threading, time
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route
libc, queue, batcher, count = ctypes.CDLL(None), asyncio.Queue(), [], 0

async def batch():
    while True:
        if await queue.get():
            libc.malloc(3000)

async def serve(request):
    global count
    await request.body()
    if (count := count + 1) > 500 and not batcher:  # as tracing that is turned on late does
        original = Route.handle
        Route.handle = functools.wraps(original)(lambda *arguments: original(*arguments))
    if count > 500 and not batcher and request.url.path == "/embed":
        batcher.append(asyncio.create_task(batch()))
    queue.put_nowait(count > 500 and request.url.path == "/classify") if batcher else None
    return Response("ok")

def tick():
    while not time.sleep(0.02):
        libc.malloc(20_000)

threading.Thread(target=tick, daemon=True).start() if "{fault}" == "timer" else None
paths = "/embed", "/classify", "/{rest:path}"
app = Starlette(routes=[Route(each, serve, methods=["POST"]) for each in paths])
"""


@pytest.mark.parametrize("fault", ["batcher", long_case("timer")])
def test_work_that_outlives_its_request_is_put_down_to_no_route(tmp_path, free_port, fault):
    (tmp_path / "hazards.py").write_text(HAZARDS.replace("{fault}", fault))
    server = "-m", "uvicorn", "--log-level", "error", "--port", str(free_port), "hazards:app"
    idle_seconds = 10 if fault == "timer" else 0
    findings = serve_and_load(
        tmp_path, ("--", sys.executable, *server), free_port, send_http, idle_seconds
    )
    assert [each["trigger"] for each in findings] == [None]
    assert findings[0]["counted_by"] == ("clock" if fault == "timer" else "own-requests")


@pytest.mark.long
def test_a_leak_is_not_cleared_when_the_load_ends_beside_a_masters_heartbeat(tmp_path, free_port):
    source = "KEPT = []\ndef app(environ, start):\n    KEPT.append(environ['wsgi.input'].read())\n"
    (tmp_path / "plain.py").write_text(source + "    start('200 OK', [])\n    return [b'ok']\n")
    server = "-m", "gunicorn", "--no-control-socket", "-b", f"127.0.0.1:{free_port}", "plain:app"
    serve_and_load(tmp_path, ("--", sys.executable, *server), free_port, send_http, 4)
    verdict = json.loads((tmp_path / "out/result.json").read_text())["verdict"]
    assert verdict in ("leak", "inconclusive")


TASKS = """
import asyncio, contextvars, ctypes, leakhunt
libc = ctypes.PyDLL(None)
for number in range(40):  # so that the label lies deep in its context
    contextvars.ContextVar(str(number)).set(number)

def lose():
    ctypes.CDLL(None).malloc(900)

async def leaky():
    with leakhunt.mark("leaky"):
        with leakhunt.mark("inner"):
            await asyncio.sleep(0)
        libc.malloc(300)
        await asyncio.get_running_loop().run_in_executor(None, lose)

async def tidy():
    with leakhunt.mark("tidy"):
        await asyncio.sleep(0.002)

async def unmarked():
    await asyncio.sleep(0)
    libc.malloc(100)

async def main():
    for _ in range(800):
        contextvars.copy_context().run(leakhunt.mark)
        await asyncio.gather(leaky(), tidy(), unmarked())

asyncio.run(main())
"""


@each_python
def test_a_stage_follows_its_task_even_into_a_thread_pool(run_json, tmp_path, version):
    (tmp_path / "tasks.py").write_text(TASKS)
    path = f"PYTHONPATH={ROOT}"
    _, result = run_json("--env", path, "--", os.path.realpath(link_for(version)), "tasks.py")
    (run,) = result["runs"]
    stages = {each["place"]["function"]: each["stage"] for each in run["findings"]}
    assert stages == {"lose": "leaky", "leaky": "leaky", "unmarked": None}
    (tidy,) = (each for each in run["latency"] if each["stage"] == "tidy")
    assert tidy["p50_seconds"] > 0.002
