"""Serves a soak's latest snapshot to Prometheus."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ...errors import UsageError
from ...options.settings import one, option
from ...session.listener import Listener

_LOOPBACK = "127.0.0.1"
_HEAP_PATH = "/debug/pprof/heap"
_HIGHEST_PORT = 65535


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(
        r"(?:(?:\[([0-9a-fA-F:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})):)?(\d{1,5})", text, re.ASCII
    )
    if not match or int(match[3]) > _HIGHEST_PORT:
        raise UsageError(
            f"{text!r} is not a port. Write it like 9464, or 0.0.0.0:9464 to serve beyond loopback."
        )
    return Address(match[1] or match[2] or _LOOPBACK, int(match[3]))


@dataclass(frozen=True, kw_only=True)
class MetricsOptions:
    metrics_port: Address | None = option(
        one("[HOST:]PORT", parse_address),
        "Serve metrics for Prometheus, and /debug/pprof/heap, while it runs. The host is "
        "127.0.0.1 unless given.",
    )


def check_extra() -> None:
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        raise UsageError(
            "--metrics-port needs prometheus-client. Install leakhunt with its `prometheus` "
            "extra: in a checkout, `pip install '.[prometheus]'`."
        ) from None


def _with_heap_profile(metrics_app: Any, read_profile: Callable[[], bytes]) -> WSGIApplication:
    def answer(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not request["PATH_INFO"].startswith("/debug/"):
            return cast("Iterable[bytes]", metrics_app(request, start_response))
        if request["PATH_INFO"] != _HEAP_PATH:
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [f"The only profile is {_HEAP_PATH}.\n".encode()]
        if request["REQUEST_METHOD"] != "GET":
            start_response("405 Method Not Allowed", [("Allow", "GET")])
            return [b""]
        start_response("200 OK", [("Content-Type", "application/octet-stream")])
        return [read_profile()]

    return answer


@contextlib.contextmanager
def serve_metrics(address: Address, listener: Listener) -> Iterator[Listener]:
    """Serve metrics, and yield the listener to soak with. It passes each event on to `listener`."""
    check_extra()
    from prometheus_client import CollectorRegistry, start_http_server

    from .metrics import Exporter

    exporter, registry = Exporter(listener), CollectorRegistry()
    registry.register(exporter)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        remedy = "Choose another port." if is_port else "Give an address of this machine."
        raise UsageError(
            f"--metrics-port: cannot listen on {address} ({error.strerror}). {remedy}"
        ) from None
    server.set_app(_with_heap_profile(server.get_app(), lambda: exporter.heap.content))
    # A scraper that hangs up would otherwise print a traceback over the soak's output.
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    try:
        bound = Address(address.host, server.server_port)
        listener.on_remark(f"Serving metrics at http://{bound}/metrics")
        yield exporter
    finally:
        server.shutdown()
        server.server_close()
