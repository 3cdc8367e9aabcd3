"""A server's time for each request under `run` and `monitor`, as a ratio to the bare server's.

All the servers of a kind are up at once, and one client gives each a turn of a second, round after
round, so that a drift in the machine falls on them alike.
"""

import contextlib
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import click
import psutil
from intervals import with_interval
from real_programs import (
    BODIES,
    START_SECONDS,
    Program,
    environment,
    fastapi_server,
    jvm_server,
    with_helpers,
)

TURN_SECONDS = 1.0
CONNECTIONS = 4
KINDS: dict[str, Callable[[Path], Program]] = {
    "MiniLM under gunicorn": lambda _: fastapi_server(workers=2),
    "A JVM service": jvm_server,
}
# The command of leakhunt's that it runs under, and whether it leaks.
SERVERS = {
    "bare": (None, False),
    "measuring": ("run", False),
    "tracing a leak": ("run", True),
    "monitor": ("monitor", False),
    "monitor, tracing": ("monitor", True),
}


class Server(NamedTuple):
    port: int
    process: psutil.Process
    folder: Path

    def cpu_seconds(self) -> float:
        """Count the server's processes and all of leakhunt's."""
        tree = with_helpers(self.process, self.folder)
        return float(sum(sum(each.cpu_times()[:2]) for each in tree))


class Turn(NamedTuple):
    """The seconds for each request."""

    wall: float
    cpu: float


@contextlib.contextmanager
def serving(kind: Callable[[Path], Program], mode: str | None, leaks: bool) -> Iterator[Server]:
    # A monitor's judge may still be writing its report when the server has ended.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        program = kind(Path(scratch))
        assert program.port is not None
        wrapper = [sys.executable, "-m", "leakhunt", mode or "", "--out", f"{scratch}/out", "--"]
        with subprocess.Popen(
            wrapper * bool(mode) + program.command,
            env=os.environ | environment(leaks),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as server:
            try:
                yield Server(program.port, psutil.Process(server.pid), Path(scratch, "out"))
            finally:
                server.terminate()


def send_until(port: int, deadline: float) -> int:
    for count, body in enumerate(cycle(map(json.dumps, BODIES))):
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


def take_turn(server: Server, seconds: float) -> Turn:
    cpu_before, began = server.cpu_seconds(), time.monotonic()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        ports, deadlines = [server.port] * CONNECTIONS, [began + seconds] * CONNECTIONS
        sent = sum(pool.map(send_until, ports, deadlines))
    return Turn((time.monotonic() - began) / sent, (server.cpu_seconds() - cpu_before) / sent)


def warm_up(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            take_turn(server, TURN_SECONDS)
            take_turn(server, 8 * TURN_SECONDS)
            return
        time.sleep(0.2)
    sys.exit("A server did not start.")


def measure(kind: Callable[[Path], Program], rounds: int) -> dict[str, list[Turn]]:
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serving(kind, *how)) for name, how in SERVERS.items()}
        for server in servers.values():
            warm_up(server)
        turns: dict[str, list[Turn]] = {name: [] for name in servers}
        for number in range(rounds):
            for name in list(servers)[:: -1 if number % 2 else 1]:
                turns[name].append(take_turn(servers[name], TURN_SECONDS))
    return turns


@click.command(help=__doc__)
@click.option("--rounds", default=25)
def main(rounds: int) -> None:
    for title, kind in KINDS.items():
        turns = measure(kind, rounds)
        pace = 1 / statistics.median(each.wall for each in turns["bare"])
        print(f"{title}: {pace:,.0f} requests a second when bare")
        for name in list(SERVERS)[1:]:
            pairs = list(zip(turns[name], turns["bare"], strict=True))
            wall = with_interval([own.wall / bare.wall for own, bare in pairs])
            cpu = with_interval([own.cpu / bare.cpu for own, bare in pairs])
            print(f"  {name:18}wall {wall}  CPU {cpu}")


if __name__ == "__main__":
    main()
