"""Reads the blocks of a resting process from outside, and counts the pointers to each."""

import array
import bisect
import functools
import mmap
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..procfs import Region
from .pointer_scan import resident_words

WORD_BYTES = 8
_GRAIN_BITS = 4  # pointers are counted for each 16 bytes, which is how blocks are aligned
GRAIN_BYTES = 1 << _GRAIN_BITS
MOST_COUNT = 255
FIRST_READ_BYTES = 1024
_LONGEST_READ_BYTES = 1 << 20
_PAGE_BITS = 12
_ROW_BYTES = 1 << (_PAGE_BITS - _GRAIN_BITS)
_COUNTS_SHARE = 0.65  # of the memory. The rest is for a trace
_BYTES_PER_BLOCK = 300  # that a trace takes
_MOST_READ_SAMPLES = 30_000
_MOST_SAMPLED_POINTERS = 300_000
_SMALLEST_CHUNK_BYTES = 32
_LARGEST_CHUNK_BYTES = 64 << 20
_CHUNK_FLAGS, _PREVIOUS_IS_IN_USE = 7, 1


class KnownBlock(NamedTuple):
    address: int
    size_bytes: int
    is_in_pool: bool
    weight: int


class TraceAbandonedError(Exception):
    """The memory cannot be read, or following it would take too much time or memory."""


class Heap:
    """A resting process's anonymous memory, with the number of pointers to each place in it."""

    def __init__(
        self,
        pid: int,
        regions: list[Region],
        known: Sequence[KnownBlock],
        object_bytes: Mapping[int, int],
        is_glibc: bool,
        most_bytes: int,
        deadline: float,
    ) -> None:
        """`known` are the sampled blocks, in the order of their addresses.

        `object_bytes` says, by the address of its type, how much of a Python object to follow.
        """
        self.known, self._object_bytes = known, object_bytes
        self.most_blocks = int((1 - _COUNTS_SHARE) * most_bytes / _BYTES_PER_BLOCK)
        self._known_starts = [each.address for each in known]
        self._is_glibc = is_glibc
        heaps = [it for it in regions if it.permissions == "rw-p" and it.path[:1] != "/"]
        self._starts, self._ends = [it.start for it in heaps], [it.end for it in heaps]
        pages = np.cumsum([0, *((it.end - it.start) >> _PAGE_BITS for it in heaps)])
        self._first_pages: list[int] = pages.tolist()
        try:
            # A page that is pointed into gets a row of counts. The first row stays empty, for the
            # others. Only the parts of these two that are written become resident.
            row_numbers = mmap.mmap(-1, 4 * self._first_pages[-1], flags=mmap.MAP_PRIVATE)
            self._row_numbers = memoryview(row_numbers).cast("i")
            self._counts = mmap.mmap(-1, int(_COUNTS_SHARE * most_bytes), flags=mmap.MAP_PRIVATE)
            self._count_pointers(pid, regions, deadline)
            self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except (OSError, ValueError):
            raise TraceAbandonedError from None

    @functools.cached_property
    def sampled_pointers(self) -> tuple[NDArray[np.int64], ...]:
        """Return the pointers in the known blocks: each one's block, target and weight."""
        found = array.array("q")
        step = 1 + len(self.known) // _MOST_READ_SAMPLES
        for number, (address, size_bytes, _, weight) in enumerate(self.known):
            is_large = size_bytes > FIRST_READ_BYTES
            if (is_large or number % step == 0) and len(found) < 3 * _MOST_SAMPLED_POINTERS:
                for _, target in self.read_block(address, size_bytes)[1]:
                    found.extend((number, target, weight * (1 if is_large else step)))
        return tuple(np.array(found, np.int64).reshape(-1, 3).T)

    def close(self) -> None:
        os.close(self._memory)

    def _count_pointers(self, pid: int, regions: list[Region], deadline: float) -> None:
        counts, rows = np.frombuffer(self._counts, np.uint8), np.asarray(self._row_numbers)
        starts, ends, first_pages = map(np.array, (self._starts, self._ends, self._first_pages))
        used_rows = 1
        for _, words in resident_words(pid, regions):
            values = words[(words >= starts[0]) & (words < ends[-1])]
            values, found = np.unique(values & -GRAIN_BYTES, return_counts=True)
            region = starts.searchsorted(values, "right") - 1
            is_inside = values < ends[region]
            pages = (first_pages[region] + ((values - starts[region]) >> _PAGE_BITS))[is_inside]
            new = np.unique(pages[rows[pages] == 0])
            rows[new] = np.arange(used_rows, used_rows := used_rows + len(new))
            if used_rows * _ROW_BYTES > len(counts) or time.monotonic() > deadline:
                raise TraceAbandonedError
            grains = rows[pages] * _ROW_BYTES + (values[is_inside] >> _GRAIN_BITS) % _ROW_BYTES
            counts[grains] = np.minimum(counts[grains] + found[is_inside], MOST_COUNT)

    def _grain_of(self, address: int) -> int:
        region = bisect.bisect_right(self._starts, address) - 1
        if region < 0 or address >= self._ends[region]:
            return 0
        page = self._first_pages[region] + ((address - self._starts[region]) >> _PAGE_BITS)
        return self._row_numbers[page] * _ROW_BYTES + (address >> _GRAIN_BITS) % _ROW_BYTES

    def count_at(self, address: int) -> int:
        return self._counts[self._grain_of(address)]

    def _rest_of_row(self, address: int) -> bytes:
        grain = self._grain_of(address)
        return self._counts[grain : grain - grain % _ROW_BYTES + _ROW_BYTES]

    def known_around(self, address: int) -> int | None:
        number = bisect.bisect_right(self._known_starts, address) - 1
        is_inside = number >= 0 and address < sum(self.known[number][:2])
        return number if is_inside else None

    def _words(self, address: int, size_bytes: int) -> memoryview:
        try:
            data = os.pread(self._memory, size_bytes, address)
        except OSError:
            data = b""
        return memoryview(data)[: len(data) - len(data) % WORD_BYTES].cast("q")

    def _size_at(self, address: int, header: int) -> int:
        """Return a block's size. Without glibc's header, it ends where the next pointer leads."""
        size_bytes = header & ~_CHUNK_FLAGS
        is_size = _SMALLEST_CHUNK_BYTES <= size_bytes < _LARGEST_CHUNK_BYTES
        if self._is_glibc and is_size and not size_bytes % GRAIN_BYTES:
            following = sum(self._words(address + size_bytes - WORD_BYTES, WORD_BYTES))
            if following & _PREVIOUS_IS_IN_USE and _SMALLEST_CHUNK_BYTES < following < 1 << 32:
                return size_bytes - WORD_BYTES
        counts = self._rest_of_row(address)
        counts = counts[1:] + self._rest_of_row(address + (len(counts) << _GRAIN_BITS))
        return min(FIRST_READ_BYTES, (1 + len(counts) - len(counts.lstrip(b"\0"))) << _GRAIN_BITS)

    def read_block(self, address: int, size_bytes: int) -> tuple[int, list[tuple[int, int]]]:
        """Return its size, if that is given as 0, and each field that may point into the heap."""
        low, high = self._starts[0], self._ends[-1]
        words = self._words(address - WORD_BYTES, WORD_BYTES + FIRST_READ_BYTES)
        if not words:  # it starts a mapping, or is no longer there
            words = memoryview(bytes(WORD_BYTES) + self._words(address, FIRST_READ_BYTES)).cast("q")
        size_bytes = size_bytes or self._size_at(address, sum(words[:1]))
        # Python's own containers lead to all of its heap, which the agent has searched already.
        size_bytes = self._object_bytes.get(sum(words[2:3]), size_bytes)
        words = words[1 : 1 + size_bytes // WORD_BYTES]
        # A tensor's data has no pointer near its start, and a table has.
        if size_bytes > FIRST_READ_BYTES and any(low <= each < high for each in words):
            words = self._words(address, min(size_bytes, _LONGEST_READ_BYTES))
        fields = [(at, it & -GRAIN_BYTES) for at, it in enumerate(words) if low <= it < high]
        return size_bytes, fields
