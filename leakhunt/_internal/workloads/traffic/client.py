"""Sends requests from a process of its own, since the supervisor's work would stall them.

It sends to one URL, through no proxy, and follows no redirect.
"""

import collections
import http.client
import math
import mmap
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ...model.traffic import Traffic

REPLY_PATIENCE_SECONDS = 60
_RETRY_SECONDS = 0.1
_IDLE_SECONDS = 0.01
_PUBLISH_SECONDS = 0.05
_NOT_READY = (502, 503, 504)
_STEPS_PER_OCTAVE = 32
_MOST_KINDS_OF_FAILURE = 20


@dataclass
class Tally:
    is_ready: bool = False
    last_refusal: str = ""
    answered: int = 0
    replied: int = 0  # of those, with any status at all
    unreplied_in_a_row: int = 0
    # For each way of failing, the last such request's number and whether it had a reply.
    last_failed: dict[str, tuple[int, bool]] = field(default_factory=dict)
    most_in_flight: int = 0
    busy_seconds: float = 0.0  # summed over the connections
    failures: collections.Counter[str] = field(default_factory=collections.Counter)
    latencies: collections.Counter[int] = field(default_factory=collections.Counter)

    def latency_seconds(self, quantile: float) -> float:
        left = quantile * self.answered
        for step, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return float(2 ** (step / _STEPS_PER_OCTAVE))
        return 0.0


class _Client:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        url = urlsplit(traffic.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(url.hostname or "", url.port, timeout=REPLY_PATIENCE_SECONDS)
        self._target = (url.path or "/") + f"?{url.query}" * bool(url.query)

    def send(self, number: int) -> tuple[int | None, str]:
        """Return the reply's status, and the words for it or for what went wrong."""
        traffic, body = self._traffic, None
        headers = {"Connection": "close", "User-Agent": "leakhunt"}
        if traffic.bodies:
            body, headers["Content-Type"] = traffic.bodies[number % len(traffic.bodies)]
        try:
            self._connection.request(traffic.method, self._target, body, headers | traffic.headers)
            reply = self._connection.getresponse()
            while reply.read(1 << 16):
                pass
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            return None, getattr(error, "strerror", None) or type(error).__name__
        if not traffic.keeps_alive:
            self._connection.close()
        return reply.status, f"{reply.status} {http.client.responses.get(reply.status, '')}".strip()


class _Sender:
    def __init__(self, traffic: Traffic, board_file: Path, words: dict[str, int]) -> None:
        """`words` says which 64-bit word of the board each of its fields is."""
        self._words = words
        self.tally = Tally()
        self.lock = threading.Lock()
        self._traffic = traffic
        with board_file.open("r+b") as file:
            self._board = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def run(self) -> None:
        client = _Client(self._traffic)
        while (answer := client.send(0))[0] in (None, *_NOT_READY):
            self.tally.last_refusal = answer[1]
            time.sleep(_RETRY_SECONDS)
        self.tally.is_ready = True
        for _ in range(self._traffic.concurrency):
            threading.Thread(target=self._keep_sending, daemon=True).start()

    def _take_number(self) -> int | None:
        with self.lock:
            if (number := self._board[self._words["begun"]]) >= self._board[self._words["allowed"]]:
                return None
            self._board[self._words["begun"]] = number + 1
            in_flight = number + 1 - self.tally.answered
            self.tally.most_in_flight = max(self.tally.most_in_flight, in_flight)
            return number

    def _keep_sending(self) -> None:
        client, tally = _Client(self._traffic), self.tally
        while True:
            if (number := self._take_number()) is None:
                time.sleep(_IDLE_SECONDS)
                continue
            began = time.perf_counter()
            status, words = client.send(number)
            seconds = time.perf_counter() - began
            if status is None:
                time.sleep(_RETRY_SECONDS)  # or a server that is down would use up the soak
            with self.lock:
                tally.answered += 1
                tally.replied += status is not None
                tally.unreplied_in_a_row = 0 if status else tally.unreplied_in_a_row + 1
                tally.busy_seconds += time.perf_counter() - began
                tally.latencies[round(math.log2(seconds) * _STEPS_PER_OCTAVE)] += 1
                if status is None or status >= 300:
                    is_listed = (
                        words in tally.failures or len(tally.failures) < _MOST_KINDS_OF_FAILURE
                    )
                    way = words if is_listed else "others"
                    tally.failures[way] += 1
                    tally.last_failed[way] = number, status is not None


def main() -> None:
    """Read the orders from standard input, and send for as long as the parent lives."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    traffic, board_file, words, tally_file, parent_pid = pickle.load(sys.stdin.buffer)
    sender = _Sender(traffic, board_file, words)
    threading.Thread(target=sender.run, daemon=True).start()
    while os.getppid() == parent_pid:
        with sender.lock:
            content = pickle.dumps(sender.tally)
        tally_file.with_suffix(".partial").write_bytes(content)
        tally_file.with_suffix(".partial").replace(tally_file)
        time.sleep(_PUBLISH_SECONDS)
