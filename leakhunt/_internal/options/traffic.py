"""The options with which a server is driven, and the requests that they describe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from ..errors import UsageError
from ..model.traffic import Origin, Request, Traffic
from .bodies import MOST_REQUESTS, Allowance, read_request_bodies
from .headers import checked_method, parse_headers
from .request_files import RecordedRequest, read_recorded_requests
from .settings import DURATION, count, many, option, path, text

DEFAULT_CONCURRENCY = 4
_MOST_CONCURRENCY = 512
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    """The options with which `run` and `gate` drive a server."""

    urls: tuple[str, ...] = option(
        many(text("URL")),
        "Drive the command with requests to this URL. May be repeated.",
        key="url",
    )
    request_files: tuple[Path, ...] = option(
        many(path("FILE"), needs_one=True),
        "Send the requests in this JSON Lines or HAR file, to --url. May be repeated.",
        key="requests",
    )
    method: str | None = option(text("NAME"), "Default: POST with a body, or else GET.")
    concurrency: int | None = option(
        count(1, _MOST_CONCURRENCY), f"Requests in flight at once. Default: {DEFAULT_CONCURRENCY}."
    )
    ready_seconds: float = option(
        DURATION,
        "How long the server may take to answer its first request. Default: 5m.",
        key="ready_timeout",
        default=300.0,
        not_in=("repetition",),
    )


def _split_url(url: str) -> tuple[Origin, SplitResult]:
    example = "Write it like http://127.0.0.1:8000/predict."
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in _DEFAULT_PORTS and parts.port != 0
    except ValueError:
        is_whole = False
    if not (is_whole and parts.hostname):
        raise UsageError(f"--url needs a scheme, a host and a valid port. {example}")
    if parts.username or parts.password:
        raise UsageError('--url cannot hold a password. Use --header "Authorization: ...".')
    if not re.fullmatch(r"[!-~]+", url):
        raise UsageError("--url has a space or a letter outside ASCII. Percent-encode it.")
    return Origin(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]), parts


def _joined_target(url: SplitResult, recorded: RecordedRequest) -> str:
    own_path, _, own_query = recorded.target.partition("?")
    base = url.path.rstrip("/")
    if not own_path:
        joined = url.path or "/"
    elif recorded.had_host and f"{own_path}/".startswith(f"{base}/"):
        joined = own_path
    else:
        joined = f"{base}/{own_path.removeprefix('/')}"
    query = "&".join(filter(None, (url.query, own_query)))
    return f"{joined}?{query}" if query else joined


def _read_files(options: TrafficOptions, inputs: Sequence[Path]) -> list[RecordedRequest]:
    allowance = Allowance()
    recorded = [
        RecordedRequest(None, "", False, {"Content-Type": it.content_type}, it.content, it.source)
        for it in read_request_bodies(inputs, allowance)
    ]
    for file in options.request_files:
        recorded += read_recorded_requests(file, allowance)
    return recorded or [RecordedRequest(None, "", False, {}, None)]


def plan_traffic(
    options: TrafficOptions, headers: Sequence[str] = (), inputs: Sequence[Path] = ()
) -> Traffic:
    """Read the user's files, and address each of their requests to each URL in turn."""
    urls, shared_headers = list(map(_split_url, options.urls)), parse_headers(headers)
    method = options.method and checked_method(options.method, f"--method {options.method!r}")
    recorded = _read_files(options, inputs)
    if len(recorded) * len(urls) > MOST_REQUESTS:
        raise UsageError(
            f"{len(recorded):,} requests to each of {len(urls):,} URLs are more than "
            f"{MOST_REQUESTS:,}. Give a sample of them: they are sent again and again."
        )
    requests = [
        Request(
            origin,
            each.method or method or ("GET" if each.body is None else "POST"),
            _joined_target(url, each),
            each.headers,
            each.body,
            each.source,
        )
        for each in recorded
        for origin, url in urls
    ]
    return Traffic(requests, shared_headers, options.concurrency or DEFAULT_CONCURRENCY)
