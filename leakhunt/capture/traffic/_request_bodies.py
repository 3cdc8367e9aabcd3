"""Reads the files that hold the requests which a soak sends."""

import json
import mimetypes
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from leakhunt._errors import UsageError
from leakhunt.record._units import MIB, format_size

# Requests are held in memory and sent again and again, so a sample does as well as a data set.
MOST_BYTES = 128 * MIB
MOST_REQUESTS = 100_000

_JSON = "application/json"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
# Kinds that inference servers take, and that Python's own table lacks in some version.
_MORE_TYPES = {
    ".flac": "audio/flac",
    ".ndlist": "tensor/ndlist",
    ".npy": "application/x-npy",
    ".npz": "tensor/npz",
    ".webp": "image/webp",
}


class RequestBody(NamedTuple):
    content: bytes
    content_type: str


def _read(path: Path, room_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(room_bytes + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the requests in {path}: {error.strerror}. Give a file that holds one "
            "request's body, or a .jsonl file with one on each line."
        ) from None
    if len(content) > room_bytes:
        raise UsageError(
            f"With {path}, the requests come to more than {format_size(MOST_BYTES)}. "
            "Give a sample of them: they are sent again and again."
        )
    return content


def _as_utf8(path: Path, content: bytes) -> bytes:
    """Windows saves JSON with a byte order mark, or as UTF-16, and servers refuse both."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8, as JSON must be. Save it as UTF-8.") from None


def _json_lines(path: Path, content: bytes) -> Iterator[RequestBody]:
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.strip():
            continue
        try:
            json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{path}, line {number} is not JSON: {getattr(error, 'msg', error)}. Put one whole "
                "request on each line, or name the file .json if it is a single request."
            ) from None
        yield RequestBody(line.strip(), _JSON)


def _bodies_in(path: Path, content: bytes) -> Iterator[RequestBody]:
    suffix = path.suffix.lower()
    if suffix in _JSON_LINES_SUFFIXES:
        yield from _json_lines(path, _as_utf8(path, content))
    elif suffix == ".json":
        # It is not parsed: a malformed request is how a server's error path is soaked.
        yield RequestBody(_as_utf8(path, content), _JSON)
    else:
        # A table of its own, because the machine's would make the type differ between machines.
        known = mimetypes.MimeTypes().types_map[True] | _MORE_TYPES
        yield RequestBody(content, known.get(suffix, "application/octet-stream"))


def read_request_bodies(paths: Iterable[Path]) -> list[RequestBody]:
    """A JSON Lines file gives a request a line. Any other is one request, typed by its suffix."""
    bodies: list[RequestBody] = []
    room_bytes = MOST_BYTES
    for path in paths:
        content = _read(path, room_bytes)
        room_bytes -= len(content)
        count_before = len(bodies)
        for body in _bodies_in(path, content):
            if len(bodies) == MOST_REQUESTS:
                raise UsageError(
                    f"With {path}, there are more than {MOST_REQUESTS:,} requests. "
                    "Give a sample of them: they are sent again and again."
                )
            bodies += [body] if body.content else []
        if len(bodies) == count_before:
            raise UsageError(f"{path} holds no request. Put a request's body in it.")
    return bodies
