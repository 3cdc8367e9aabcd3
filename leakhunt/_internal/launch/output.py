"""A workload's standard output and error, drained from its pipe and bounded."""

import os
import select
import threading
from collections.abc import Iterable
from typing import IO

# A workload that prints without end keeps its first and its last this many bytes.
_KEPT_BYTES = 1 << 20
_LONGEST_WAIT_SECONDS = 60
_OUTPUT_LINES_SHOWN = 25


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
        self._pipe: int | None = None
        self._lock = threading.Lock()

    def drain(self, pipe: IO[bytes]) -> None:
        """Read on a thread, so that a workload never waits to print while it is being judged."""
        self._pipe = os.dup(pipe.fileno())  # the thread closes it, once no writer is left
        os.set_blocking(self._pipe, False)
        threading.Thread(target=self._drain, daemon=True).start()

    def _drain(self) -> None:
        while (pipe := self._pipe) is not None:
            await_readable([pipe], _LONGEST_WAIT_SECONDS)
            with self._lock:
                if self._read() == b"":
                    os.close(pipe)
                    self._pipe = None

    def _read(self) -> bytes | None:
        try:
            data = b"" if self._pipe is None else os.read(self._pipe, _KEPT_BYTES)
        except BlockingIOError:
            return None
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_KEPT_BYTES]
        self._total_bytes += len(data)
        return data

    def content(self) -> bytes:
        """Return all that has been printed so far, with a note of any gap."""
        with self._lock:
            self._read()
            left_out = self._total_bytes - len(self._head) - len(self._tail)
            gap = f"\n[leakhunt left out {left_out:,} bytes here]\n".encode() if left_out else b""
            return bytes(self._head + gap + self._tail)


def last_words(output: bytes, hidden_paths: list[str]) -> str:
    """Return the end of a workload's output, or the whole dump of its stacks if that is last."""
    lines = [
        line
        for line in output.decode(errors="replace").splitlines()
        if not any(path in line for path in hidden_paths)
    ]
    first = max(0, len(lines) - _OUTPUT_LINES_SHOWN)
    # A dump begins with the innermost frame, which is the one that matters.
    heads = [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]
    if heads and 0 < first - heads[-1] < 4 * _OUTPUT_LINES_SHOWN:
        first = heads[-1]
    return "\n".join(lines[first:])
