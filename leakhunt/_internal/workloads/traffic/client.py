"""Sends requests from a process of its own, since the supervisor's work would stall them.

It uses no proxy, follows no redirect and keeps no cookies.
"""

import contextlib
import functools
import http.client
import mmap
import os
import pickle
import signal
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import httpcore2

from ...model.traffic import Request, Sent, Traffic
from .tally import REPLY_PATIENCE_SECONDS, Answers, Tally

_RETRY_SECONDS = 0.1
_IDLE_SECONDS = 0.01
_PUBLISH_SECONDS = 0.05
_FIRST_FAILING_STATUS = 300
_NOT_READY = (502, 503, 504)
_DEFAULT_HEADERS = {"Connection": "close", "User-Agent": "leakhunt", "Accept-Encoding": "identity"}
# Some servers refuse these unless they state a length, even of nothing.
_METHODS_WITH_BODIES = ("POST", "PUT", "PATCH")
_TIMEOUTS = {"timeout": dict.fromkeys(("connect", "read", "write"), REPLY_PATIENCE_SECONDS)}
_ERRORS = (httpcore2.NetworkError, httpcore2.ProtocolError, httpcore2.TimeoutException)


class _Answer(NamedTuple):
    status: int | None
    failure: str | None
    cause: object = None  # the exception that the client's own was raised for


def _status_words(status: int) -> str:
    return f"{status} {http.client.responses.get(status, '')}".strip()


def _error_words(error: Exception, cause: object) -> str:
    """Name an error. Its own message may quote the server's bytes, so it is not used."""
    if isinstance(error, httpcore2.TimeoutException):
        return "TimeoutError"
    if isinstance(error, httpcore2.RemoteProtocolError):
        return "RemoteDisconnected" if isinstance(cause, str) else "Malformed reply"
    return getattr(cause, "strerror", None) or type(cause).__name__


def _lasting_refusal(cause: object) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"the server's certificate is not trusted ({cause.verify_message.rstrip('.')}). Set "
            "SSL_CERT_FILE, in leakhunt's own environment, to the certificate that signed it, and "
            "put one of its names in --url"
        )
    if isinstance(cause, ssl.SSLError) and cause.reason == "WRONG_VERSION_NUMBER":
        return "the server does not speak TLS. Begin --url with http://"
    return ""


class _Client:
    """Sends one request at a time."""

    def __init__(self, traffic: Traffic, tls: ssl.SSLContext | None) -> None:
        self._headers = traffic.headers
        self._pool = httpcore2.ConnectionPool(
            ssl_context=tls, max_keepalive_connections=None if traffic.keeps_alive else 0
        )

    def close(self) -> None:
        self._pool.close()

    def send(self, request: Request, on_status: Callable[[int], None] | None = None) -> _Answer:
        """Send a request, and read its reply to the end."""
        scheme, host, port = request.origin
        url = httpcore2.URL(scheme=scheme, host=host, port=port, target=request.target)
        headers = _DEFAULT_HEADERS | request.headers | self._headers
        has_body = request.body is not None or request.method in _METHODS_WITH_BODIES
        status = None
        try:
            with self._pool.stream(
                request.method,
                url,
                headers=[(name, value.encode()) for name, value in headers.items()],
                content=request.body or b"" if has_body else None,
                extensions=_TIMEOUTS,
            ) as reply:
                status = reply.status
                if on_status:
                    on_status(status)
                for _ in reply.iter_stream():
                    pass
        except _ERRORS as error:
            if status:
                return _Answer(status, f"{_status_words(status)}, but cut short")
            cause = error.args[0] if error.args else error
            return _Answer(None, _error_words(error, cause), cause)
        return _Answer(status, _status_words(status) if status >= _FIRST_FAILING_STATUS else None)


class _Sender:
    def __init__(
        self, traffic: Traffic, routes: list[str], board_file: Path, words: dict[str, int]
    ) -> None:
        """Take each request's route. `words` says which 64-bit word of the board each field is."""
        self._words = words
        self.tally = Tally(routes={name: Answers() for name in dict.fromkeys(routes)})
        self.lock = threading.Lock()
        self._traffic, self._routes = traffic, routes
        self._first_requests = {each.origin: each for each in reversed(traffic.requests)}
        has_tls = any(origin.scheme == "https" for origin in self._first_requests)
        self._tls = ssl.create_default_context() if has_tls else None
        with board_file.open("r+b") as file:
            self._board = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def _note_unended_reply(self, status: int) -> None:
        if status not in _NOT_READY:
            self.tally.last_refusal = "its reply to the first request has begun, but not ended"

    def run(self) -> None:
        client = _Client(self._traffic, self._tls)
        for request in self._first_requests.values():
            send = functools.partial(client.send, request, self._note_unended_reply)
            while (answer := send()).status in (None, *_NOT_READY):
                port = f" at port {request.origin.port}" * (len(self._first_requests) > 1)
                self.tally.last_refusal = f"{answer.failure}{port}"
                if refusal := _lasting_refusal(answer.cause):
                    self.tally.lasting_refusal = refusal
                    return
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
        client, requests = _Client(self._traffic, self._tls), self._traffic.requests
        while True:
            if (number := self._take_number()) is None:
                time.sleep(_IDLE_SECONDS)
                continue
            began = time.perf_counter()
            status, failure, _ = client.send(requests[number % len(requests)])
            seconds = time.perf_counter() - began
            if status is None:
                time.sleep(_RETRY_SECONDS)  # or a server that is down would use up the soak
            with self.lock:
                route = self._routes[number % len(requests)]
                self.tally.count(number, route, seconds, failure, had_reply=status is not None)
                self.tally.busy_seconds += time.perf_counter() - began

    def _send_share(self, waiting: Iterator[int], rest_seconds: float, sent: list[Sent]) -> None:
        with contextlib.closing(_Client(self._traffic, self._tls)) as client:
            for number in waiting:
                began_ns = time.monotonic_ns()
                status, failure, _ = client.send(self._traffic.requests[number])
                sent.append(Sent(number, began_ns, time.monotonic_ns(), failure, bool(status)))
                if failure:
                    time.sleep(rest_seconds if status else _RETRY_SECONDS)

    def run_trials(self, orders: Connection) -> None:
        """Send the requests that the supervisor chooses. They are in no tally, and on no board."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                numbers, concurrency, rest_seconds = orders.recv()
                sent: list[Sent] = []
                share = functools.partial(self._send_share, iter(numbers), rest_seconds, sent)
                threads = [threading.Thread(target=share, daemon=True) for _ in range(concurrency)]
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
                orders.send(sent)


def _end_process(failure: threading.ExceptHookArgs) -> None:
    """End at once, which the supervisor notices. A lost thread would look like a stalled server."""
    threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    """Read the orders from standard input, and send for as long as the parent lives."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.excepthook = _end_process
    orders = Connection(sys.stdin.fileno())
    traffic, routes, board_file, words, tally_file, parent_pid = orders.recv()
    sender = _Sender(traffic, routes, board_file, words)
    threading.Thread(target=sender.run, daemon=True).start()
    threading.Thread(target=sender.run_trials, args=(orders,), daemon=True).start()
    while os.getppid() == parent_pid:
        with sender.lock:
            content = pickle.dumps(sender.tally)
        tally_file.with_suffix(".partial").write_bytes(content)
        tally_file.with_suffix(".partial").replace(tally_file)
        time.sleep(_PUBLISH_SECONDS)
