"""The file in which the supervisor hands the agent a DJL model's settings and its requests.

It holds a line of JSON, a table of offsets, and then each request's type and body. Requests are
read as they are needed, so that they are no part of the memory that is measured.
"""

import contextlib
import json
import os
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import IO, NamedTuple

_OFFSET = struct.Struct("q")
_SPAN = struct.Struct("2q")


class ModelSettings(NamedTuple):
    folder: str
    entry_points: list[str]  # files or modules: the first that has the handler is served
    handler: str
    is_async: bool
    batch_size: int
    properties: dict[str, str]  # of the first call


def write_model_file(
    file: IO[bytes], settings: ModelSettings, requests: Sequence[tuple[bytes, str]]
) -> None:
    file.write(json.dumps([settings, len(requests)]).encode() + b"\n")
    first = file.tell() + _OFFSET.size * (len(requests) + 1)
    lengths = (len(content_type) + 1 + len(body) for body, content_type in requests)
    file.writelines(map(_OFFSET.pack, accumulate(lengths, initial=first)))
    for body, content_type in requests:
        file.writelines((content_type.encode("ascii"), b"\n", body))
    file.flush()


class ModelFile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            line = file.readline()
        fields, self._count = json.loads(line)
        self.settings = ModelSettings(*fields)
        self._table_offset = len(line)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self._identity = os.fstat(self._descriptor)

    def _reopen_if_closed(self) -> None:
        """A handler may close any descriptor, and its number may then be another file's."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._identity):
                return
        self._descriptor = os.open(self._path, os.O_RDONLY)

    def request(self, number: int) -> tuple[bytes, str]:
        """After the last comes the first again."""
        self._reopen_if_closed()
        entry = self._table_offset + _OFFSET.size * (number % self._count)
        start, end = _SPAN.unpack(os.pread(self._descriptor, _SPAN.size, entry))
        content_type, _, body = os.pread(self._descriptor, end - start, start).partition(b"\n")
        return body, content_type.decode()
