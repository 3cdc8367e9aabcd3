"""A workload's standard output and error, drained from its pipe and bounded."""

import os
import select
import time
from collections.abc import Iterable
from typing import IO

# A workload that prints without end keeps its first and its last this many bytes.
_KEPT_BYTES = 1 << 20


def await_readable(descriptors: Iterable[int], seconds: float) -> list[int]:
    """Return those with data or at their end. Unlike select(), poll() takes any descriptor."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(1000 * seconds)]


class Output:
    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._total_bytes = 0
        self.is_open = True

    def drain(self, pipe: IO[bytes] | None, seconds: float) -> None:
        """Takes that long, whether or not anything is printed."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for ready in await_readable([pipe.fileno()] if pipe and self.is_open else [], left):
                self.read_from(ready)

    def read_from(self, descriptor: int) -> None:
        data = os.read(descriptor, 1 << 16)
        self.is_open = bool(data)
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_KEPT_BYTES]
        self._total_bytes += len(data)

    def content(self) -> bytes:
        left_out = self._total_bytes - len(self._head) - len(self._tail)
        gap = f"\n[leakhunt left out {left_out:,} bytes here]\n".encode() if left_out else b""
        return bytes(self._head + gap + self._tail)
