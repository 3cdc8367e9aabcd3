"""The requests that are sent to a command or a DJL model: their options and their files."""

import codecs
import json
import mimetypes
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..errors import UsageError
from ..model.traffic import Traffic
from ..model.units import MIB, format_size
from ..user_files import decode_text, read_bytes
from .settings import DURATION, count, many, option, text

# Requests are held in memory and sent again and again, so a sample does as well as a data set.
MOST_BYTES = 128 * MIB
MOST_REQUESTS = 100_000

_JSON = "application/json"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Kinds that inference servers take, and that Python's own table lacks in some version.
_MORE_TYPES = {
    ".flac": "audio/flac",
    ".ndlist": "tensor/ndlist",
    ".npy": "application/x-npy",
    ".npz": "tensor/npz",
    ".webp": "image/webp",
}
DEFAULT_CONCURRENCY = 4
_MOST_CONCURRENCY = 512
# Common servers take 100 headers, and the client adds a few of its own.
_MOST_HEADERS = 90
_TOKEN = r"[\w!#$%&'*+.^`|~-]+"


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    """The options with which `run` and `gate` drive a server."""

    url: str | None = option(text("URL"), "Drive the command with requests to this URL.")
    method: str | None = option(text("NAME"), "Default: POST with --input, or else GET.")
    headers: tuple[str, ...] = option(many(text("'NAME: VALUE'")), "May be repeated.", key="header")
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


class RequestBody(NamedTuple):
    content: bytes
    content_type: str


def _too_many(path: Path, limit: str) -> UsageError:
    return UsageError(
        f"With {path}, {limit}. Give a sample of them: they are sent again and again."
    )


def _as_utf8(path: Path, content: bytes) -> bytes:
    """Convert text from Windows, whose byte order mark and UTF-16 servers refuse."""
    return decode_text(path, content).encode()


def _json_lines(path: Path, content: bytes) -> Iterator[RequestBody]:
    for line in re.finditer(rb"\S[^\r\n]*", content):
        try:
            json.loads(line[0])
        except (ValueError, RecursionError) as error:
            number = 1 + max(content.count(end, 0, line.start()) for end in (b"\n", b"\r"))
            raise UsageError(
                f"{path}, line {number} is not JSON: {getattr(error, 'msg', error)}. Put one whole "
                "request on each line, or name the file .json if it is a single request."
            ) from None
        yield RequestBody(line[0].rstrip(), _JSON)


def _bodies_in(path: Path, content: bytes) -> Iterator[RequestBody]:
    suffix = path.suffix.lower()
    if suffix in _JSON_LINES_SUFFIXES:
        yield from _json_lines(path, _as_utf8(path, content))
    elif suffix == ".json":
        # It is not parsed: a malformed request is how a server's error path is soaked.
        yield RequestBody(_as_utf8(path, content), _JSON)
    else:
        # A fresh table ignores /etc/mime.types, which differs between machines.
        known = mimetypes.MimeTypes().types_map[True] | _MORE_TYPES
        content_type = known.get(suffix, "application/octet-stream")
        is_marked = content_type.startswith("text/") and content.startswith(_BYTE_ORDER_MARKS)
        yield RequestBody(_as_utf8(path, content) if is_marked else content, content_type)


def read_request_bodies(paths: Iterable[Path]) -> list[RequestBody]:
    """Read a request from each line of a JSON Lines file, and one from any other file."""
    bodies: list[RequestBody] = []
    room_bytes = MOST_BYTES
    for path in paths:
        content = read_bytes(path, MOST_BYTES)
        if (room_bytes := room_bytes - len(content)) < 0:
            raise _too_many(path, f"the requests come to more than {format_size(MOST_BYTES)}")
        count_before = len(bodies)
        for body in _bodies_in(path, content):
            if len(bodies) == MOST_REQUESTS:
                raise _too_many(path, f"there are more than {MOST_REQUESTS:,} requests")
            bodies += [body] if body.content else []
        if len(bodies) == count_before:
            raise UsageError(f"{path} holds no request. Put a request's body in it.")
    return bodies


def _check_url(url: str) -> None:
    example = "Write it like http://127.0.0.1:8000/predict."
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UsageError(f"--url needs a scheme, a host and a valid port. {example}")
    if parts.username or parts.password:
        raise UsageError('--url cannot hold a password. Use --header "Authorization: ...".')
    if not re.fullmatch(r"[!-~]+", url):
        raise UsageError("--url has a space or a letter outside ASCII. Percent-encode it.")


def plan_traffic(
    url: str,
    method: str | None,
    headers: Sequence[str],
    inputs: Sequence[Path],
    concurrency: int | None,
) -> Traffic:
    _check_url(url)
    if len(headers) > _MOST_HEADERS:
        raise UsageError(f"--header is given {len(headers)} times. Give up to {_MOST_HEADERS}.")
    # A header is not quoted back, since it may be a secret.
    matches = [re.fullmatch(rf"({_TOKEN}):\s*([ -~]*)", each.strip(), re.ASCII) for each in headers]
    if not all(matches):
        raise UsageError('--header takes a name and a value in ASCII, as in "Accept: text/plain".')
    if method and not re.fullmatch(_TOKEN, method, re.ASCII):
        raise UsageError(f"--method is {method!r}. Give one such as GET, POST or PUT.")
    return Traffic(
        url=url,
        method=(method or ("POST" if inputs else "GET")).upper(),
        headers={match[1].title(): match[2] for match in matches if match},
        bodies=[(body.content, body.content_type) for body in read_request_bodies(inputs)],
        concurrency=concurrency or DEFAULT_CONCURRENCY,
    )
