"""Reads this process's memory by address, in a way that cannot crash it or change a page."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from .budget import PAGE_BYTES

WORD_BYTES = 8
_PAGES_PER_READING = 512
# In the last byte of a page's entry in pagemap, these bits say "present", "of a file" and
# "mapped by this process alone". A shared anonymous page has only the first.
_FLAG_BITS, _SHARED_ANONYMOUS = 0xA1, 0x80
_IS_SHARED = bytes(flags & _FLAG_BITS == _SHARED_ANONYMOUS for flags in range(256))

# Unlike os.pread this keeps the GIL, which a busy thread would take 5 ms to give back each time.
_pread = ctypes.PYFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64
)(("pread", ctypes.PyDLL(None)))


def _read_file(descriptor: int, offset: int, size_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(size_bytes)
    count = _pread(descriptor, buffer, size_bytes, offset)
    return buffer.raw[: max(0, count)]


class OwnMemory:
    """Another thread may free memory at any time. Through /proc, that is only a short read."""

    def __init__(self) -> None:
        self._open()
        self._shared_pages: dict[int, bytes] = {}

    def _open(self) -> None:
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)
        self._page_map = -1
        with contextlib.suppress(OSError):
            self._page_map = os.open("/proc/self/pagemap", os.O_RDONLY)

    def close(self) -> None:
        for descriptor in (self._memory, self._page_map):
            if descriptor >= 0:
                os.close(descriptor)
        self._memory = self._page_map = -1

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Hold no descriptor while the program's code runs, since it may close or reuse any."""
        self.close()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # with no descriptor to spare, every read is short
                self._open()

    def read(self, address: int, size_bytes: int) -> bytes:
        return _read_file(self._memory, address, size_bytes)

    def words(self, address: int, count: int) -> list[int]:
        """Return fewer than `count` where the memory is not mapped."""
        content = self.read(address, count * WORD_BYTES)
        return memoryview(content)[: len(content) // WORD_BYTES * WORD_BYTES].cast("Q").tolist()

    def is_shared(self, address: int) -> bool:
        """Say whether a write here would copy a page that is shared with a forked process."""
        run, page = divmod(address // PAGE_BYTES, _PAGES_PER_READING)
        if (flags := self._shared_pages.get(run)) is None:
            size_bytes = _PAGES_PER_READING * WORD_BYTES
            entries = _read_file(self._page_map, run * size_bytes, size_bytes)
            flags = entries[WORD_BYTES - 1 :: WORD_BYTES].translate(_IS_SHARED)
            flags = self._shared_pages[run] = flags.ljust(_PAGES_PER_READING, b"\0")
        return flags[page] == 1
