"""Reads the bodies of requests from files, for a command or a DJL model."""

import array
import codecs
import functools
import hashlib
import io
import json
import mimetypes
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from ..model.traffic import InputFile, Source
from ..model.units import MIB, format_size
from ..user_files import decode_text, read_bytes

# Requests are held in memory and sent again and again, so a sample does as well as a data set.
MOST_BYTES = 128 * MIB
MOST_REQUESTS = 100_000

JSON_TYPE = "application/json"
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
    source: Source | None = None


class Allowance:
    """Holds all the files of one run to the limits, so that too much is refused as it is read."""

    def __init__(self) -> None:
        self._bytes = self._requests = 0

    def take(self, path: Path, size_bytes: int = 0, requests: int = 0) -> None:
        self._bytes += size_bytes
        self._requests += requests
        if self._bytes > MOST_BYTES:
            problem = f"the requests come to more than {format_size(MOST_BYTES)}"
        elif self._requests > MOST_REQUESTS:
            problem = f"there are more than {MOST_REQUESTS:,} requests"
        else:
            return
        raise UsageError(
            f"With {path}, {problem}. Give a sample of them: they are sent again and again."
        )

    def read(self, path: Path) -> bytes:
        content = read_bytes(path, MOST_BYTES)
        self.take(path, len(content))
        return content


def _as_utf8(path: Path, content: bytes) -> bytes:
    """Convert text from Windows, whose byte order mark and UTF-16 servers refuse."""
    return decode_text(path, content).encode()


def digest_of(content: bytes) -> str:
    """Hash only the lengths of the lines, so that no guess at a secret can be tested against it."""
    lengths = array.array("q", map(len, content.rstrip().splitlines()))
    return hashlib.sha256(lengths).hexdigest()


def _json_lines(file: InputFile, content: bytes) -> Iterator[RequestBody]:
    lines = io.TextIOWrapper(io.BytesIO(content), "latin-1")  # which reads every ending of a line
    for number, text in enumerate(lines, start=1):
        if not (line := text.encode("latin-1").strip()):
            continue
        try:
            json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{file.path}, line {number} is not JSON: {getattr(error, 'msg', error)}. Put one "
                "whole request on each line, or name the file .json if it is a single request."
            ) from None
        yield RequestBody(line, JSON_TYPE, Source(file, number))


@functools.cache
def _known_types() -> dict[str, str]:
    # A fresh table ignores /etc/mime.types, which differs between machines.
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


def whole_body(path: Path, content: bytes) -> RequestBody:
    """Type a file by its suffix. JSON is not parsed, since a malformed body soaks an error path."""
    content_type = _known_types().get(path.suffix.lower(), "application/octet-stream")
    is_marked = content_type.startswith("text/") and content.startswith(_BYTE_ORDER_MARKS)
    is_text = is_marked or content_type == JSON_TYPE
    return RequestBody(_as_utf8(path, content) if is_text else content, content_type)


def read_request_bodies(
    paths: Iterable[Path], allowance: Allowance | None = None
) -> list[RequestBody]:
    """Read a request from each line of a JSON Lines file, and one from any other file."""
    bodies: list[RequestBody] = []
    allowance = allowance or Allowance()
    for path in paths:
        content, count_before = allowance.read(path), len(bodies)
        has_lines = path.suffix.lower() in _JSON_LINES_SUFFIXES
        file = InputFile(path, digest_of(content), "bodies", "line" if has_lines else "file")
        found = _json_lines(file, _as_utf8(path, content)) if has_lines else None
        for body in found or [whole_body(path, content)._replace(source=Source(file, 1))]:
            allowance.take(path, requests=1)
            bodies += [body] if body.content else []
        if len(bodies) == count_before:
            raise UsageError(f"{path} holds no request. Put a request's body in it.")
    return bodies
