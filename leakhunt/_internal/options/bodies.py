"""Reads the files that hold the requests which a soak sends."""

import codecs
import json
import mimetypes
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.units import MIB, format_size
from leakhunt._internal.user_files import decode_text, read_bytes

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


class RequestBody(NamedTuple):
    content: bytes
    content_type: str


def _too_many(path: Path, limit: str) -> UsageError:
    return UsageError(
        f"With {path}, {limit}. Give a sample of them: they are sent again and again."
    )


def _as_utf8(path: Path, content: bytes) -> bytes:
    """Windows saves text with a byte order mark, or as UTF-16, and servers refuse both."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return decode_text(path, content).encode()  # which says where it is not UTF-8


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
        # A table of its own, because the machine's would make the type differ between machines.
        known = mimetypes.MimeTypes().types_map[True] | _MORE_TYPES
        content_type = known.get(suffix, "application/octet-stream")
        is_marked = content_type.startswith("text/") and content.startswith(_BYTE_ORDER_MARKS)
        yield RequestBody(_as_utf8(path, content) if is_marked else content, content_type)


def read_request_bodies(paths: Iterable[Path]) -> list[RequestBody]:
    """A JSON Lines file gives a request a line. Any other is one request, typed by its suffix."""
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
