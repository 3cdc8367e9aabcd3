"""The throughput of MiniLM under gunicorn with `leakhunt run`, as a ratio to the bare server's.

All the servers are up at once, and one client gives each a turn of a second, round after round,
so that a drift in the machine falls on them alike.
"""

import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 25
TURN_SECONDS = 1.0
CONNECTIONS = 4
START_SECONDS = 300
BODIES = [json.dumps({"text": "a word " * count}) for count in range(2, 16)]
# Whether it runs under leakhunt, and what each request leaks.
SERVERS = {"bare": (False, 0), "measuring": (True, 0), "tracing a leak": (True, 64)}


@contextlib.contextmanager
def serving(is_watched: bool, leak_bytes: int) -> Iterator[tuple[int, psutil.Process]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "gunicorn", "-w", "2", "-k", "uvicorn_worker.UvicornWorker"]
    command += ["-b", f"127.0.0.1:{port}", "--pythonpath", f"{ROOT}/soak,{ROOT}/scenarios"]
    command += ["--timeout", str(START_SECONDS), "embedding_server:app"]
    environment = os.environ | {"SERVER_LEAK_BYTES": str(leak_bytes), "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as out:
        wrapper = [sys.executable, "-m", "leakhunt", "run", "--out", out, "--"] * is_watched
        with subprocess.Popen(
            [*wrapper, *command], env=environment, stderr=subprocess.DEVNULL
        ) as server:
            try:
                yield port, psutil.Process(server.pid)
            finally:
                server.terminate()


def send_until(port: int, deadline: float) -> int:
    for count, body in enumerate(cycle(BODIES)):
        if time.monotonic() > deadline:
            return count
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", port, START_SECONDS)
        ) as client:
            client.request("POST", "/embed", body, {"Content-Type": "application/json"})
            reply = client.getresponse()
            assert reply.status == 200, reply.read()
            reply.read()
    raise AssertionError


def requests_per_second(port: int, seconds: float) -> float:
    began = time.monotonic()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        sent = sum(pool.map(send_until, [port] * CONNECTIONS, [began + seconds] * CONNECTIONS))
    return sent / (time.monotonic() - began)


def warm_up(port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            requests_per_second(port, TURN_SECONDS)
            requests_per_second(port, 5 * TURN_SECONDS)
            return
        time.sleep(0.2)
    sys.exit("A server did not start.")


def main() -> None:
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serving(*how)) for name, how in SERVERS.items()}
        for port, _ in servers.values():
            warm_up(port)
        began = time.monotonic()
        cpu_before = {name: sum(first.cpu_times()[:2]) for name, (_, first) in servers.items()}
        paces: dict[str, list[float]] = {name: [] for name in servers}
        for number in range(ROUNDS):
            for name in list(servers)[:: -1 if number % 2 else 1]:
                paces[name].append(requests_per_second(servers[name][0], TURN_SECONDS))
        print("server          requests/s  ratio (quartiles)   supervisor's share of a core")
        for name, (_, first) in servers.items():
            ratios = [own / bare for own, bare in zip(paces[name], paces["bare"], strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            share = (sum(first.cpu_times()[:2]) - cpu_before[name]) / (time.monotonic() - began)
            print(
                f"{name:<15} {statistics.median(paces[name]):>10.0f}  "
                f"{middle:.2f} ({low:.2f} to {high:.2f})  {share * SERVERS[name][0]:.1%}"
            )


if __name__ == "__main__":
    main()
