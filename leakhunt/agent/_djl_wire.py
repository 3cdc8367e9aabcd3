"""DJL's wire format, as the Java side of a worker's socket writes and reads it."""

import io
import struct
from collections.abc import Mapping

_COUNT = struct.Struct(">h")
_LENGTH = struct.Struct(">i")


class Request:
    """The socket from which `Input.read` takes one request."""

    def __init__(self, properties: Mapping[str, str], content: Mapping[str, bytes]) -> None:
        message = io.BytesIO()
        for pairs in ({name: text.encode() for name, text in properties.items()}, content):
            message.write(_COUNT.pack(len(pairs)))
            for name, value in pairs.items():
                for field in (name.encode(), value):
                    message.writelines((_LENGTH.pack(len(field)), field))
        message.seek(0)
        self.recv = message.read


class ReplySink:
    """The socket to which `Output.send` writes: first the head, then a stream's chunks."""

    def __init__(self, keeps_chunks: bool) -> None:
        self.chunks: list[bytes] = []
        self.stream_error = ""
        self._keeps_chunks = keeps_chunks
        self._has_head = False

    def sendall(self, message: bytes) -> None:
        if not self._has_head:
            self._has_head = True
        elif not message[0]:  # no more follows, and any text says what broke the stream
            self.stream_error = message[1 + _LENGTH.size :].decode(errors="replace")
        elif self._keeps_chunks:
            self.chunks.append(message[1 + _LENGTH.size :])


def read_envelope(content: bytes) -> dict[str, bytes]:
    """The `data`, `last`, `code` and `error` of an async reply. Empty if it is something else."""
    message, fields = io.BytesIO(content), []
    try:
        for _ in range(2 * _COUNT.unpack(message.read(_COUNT.size))[0]):
            fields.append(message.read(_LENGTH.unpack(message.read(_LENGTH.size))[0]))
    except struct.error:
        return {}
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {name.decode(errors="replace"): value for name, value in pairs}
