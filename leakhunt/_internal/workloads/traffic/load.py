"""Drives a server: starts the process that sends requests, holds it back, and reads its tally."""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import LeakhuntError
from ...judge.triggers.trials import SearchEndedError
from ...launch.tree import Tree
from ...model.launch import Requests, RouteRequests
from ...model.recording import Failures, Work
from ...model.traffic import Input, Sent, Traffic
from ...paths import PACKAGE
from ...sources.probe.layout import STRUCTS, Counter
from .tally import Tally

WITHOUT_END = 1 << 62

_START = """
import sys
sys.path += sys.argv[1:]
from leakhunt._internal.workloads.traffic.client import main
main()
"""


def _library_folders() -> list[str]:
    """Return our import path, less the working folder, whose modules are the user's."""
    return [each for each in sys.path if os.path.abspath(each) != os.getcwd()]


class HttpLoad:
    """Make it before the tree starts, and use it in a `with`."""

    def __init__(
        self, traffic: Traffic, tree: Tree, most_requests: int, stored_url: str, routes: list[str]
    ) -> None:
        """`routes` has the stored name of each request's route."""
        self._stored_url = stored_url
        self._traffic, self._routes = traffic, routes
        self._board = tree.board
        port, *other_ports = {each.origin.port for each in traffic.requests}
        # With connections kept alive, those that a process accepts are not its requests.
        is_countable = not (traffic.keeps_alive or other_ports)
        tree.set_policy(counter=Counter.ALL_REQUESTS, port=port if is_countable else 0)
        self.allow(most_requests)
        # Not in the spool, which a server's workers can write to.
        self._scratch = tempfile.TemporaryDirectory(prefix="leakhunt-")
        self._tally_file = Path(self._scratch.name, "tally")
        self._orders, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, PACKAGE.parent, *_library_folders()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        tree.outsiders.add(self._process.pid)
        fields: Any = STRUCTS["board"].fields
        words = {name: fields[name][1] // 8 for name in ("begun", "allowed")}
        self._orders.send((traffic, routes, tree.board_file, words, self._tally_file, os.getpid()))

    def __enter__(self) -> "HttpLoad":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._orders.close()
        self._scratch.cleanup()

    @property
    def sent(self) -> int:
        return int(self._board["begun"][0])

    def allow(self, requests: int) -> None:
        """Let this many be sent in all, since the start."""
        self._board["allowed"] = requests

    def tally(self) -> Tally:
        if self._process.poll() is not None:
            raise LeakhuntError("The process that sends the requests has ended. Run it again.")
        tally: Tally = (
            pickle.loads(self._tally_file.read_bytes()) if self._tally_file.exists() else Tally()
        )
        return tally

    def inputs(self) -> list[Input]:
        return [
            Input(
                route=route,
                source=each.source,
                body=each.body,
                headers=each.headers,
                query=each.target.partition("?")[2],
            )
            for each, route in zip(self._traffic.requests, self._routes, strict=True)
        ]

    def begin_trial(self, inputs: Sequence[int], concurrency: int, rest_seconds: float) -> None:
        with contextlib.suppress(OSError):  # the wait for its answer says that it has ended
            self._orders.send((inputs, concurrency, rest_seconds))

    def await_trial(self, seconds: float) -> list[Sent] | None:
        try:
            return self._orders.recv() if self._orders.poll(seconds) else None
        except (EOFError, OSError):
            raise SearchEndedError("ended with the process that sent its requests") from None

    def end_trials(self) -> None:
        self._process.kill()

    def work(self) -> Work:
        tally, traffic = self.tally(), self._traffic
        inputs = len(traffic.requests) if len(traffic.requests) > 1 else 0
        return Work(
            done=tally.answered,
            inputs=inputs,
            cycle=inputs,
            failures=[
                Failures(count, way, *tally.last_failed[way])
                for way, count in tally.failures.items()
            ],
            concurrency=traffic.concurrency,
            most_in_flight=tally.most_in_flight,
        )

    def requests(self) -> Requests:
        tally = self.tally()
        return Requests(
            url=self._stored_url,
            sent=tally.answered,
            failures=dict(tally.failures.most_common()),
            per_second=tally.answered * self._traffic.concurrency / (tally.busy_seconds or 1),
            p50_seconds=tally.latency_seconds(0.5),
            p99_seconds=tally.latency_seconds(0.99),
            routes=[
                RouteRequests(
                    route=route,
                    sent=each.answered,
                    failures=dict(each.failures.most_common()),
                    p50_seconds=each.latency_seconds(0.5),
                    p99_seconds=each.latency_seconds(0.99),
                )
                for route, each in tally.routes.items()
            ],
        )
