"""Follows pointers from Python objects through native memory, to the blocks that they alone keep.

Reaching a block is not enough, since an object may only refer to what a registry owns. So this
does what CPython's collector does: it counts all pointers to each block, takes away those that
come from inside, and leaves out the blocks that still have some. Freed memory is full of stale
pointers, so a block is left out only if most of the blocks in the same position have others.
"""

import array
import bisect
import mmap
import os
import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..procfs import Region
from .pointer_scan import resident_words

_WORD_BYTES = 8
_GRAIN_BITS = 4  # pointers are counted for each 16 bytes, which is how blocks are aligned
_GRAIN_BYTES = 1 << _GRAIN_BITS
_MOST_COUNT = 255
_BYTES_PER_BLOCK = 220  # that a trace takes
_FIRST_READ_BYTES = 1024
_LONGEST_READ_BYTES = 1 << 20
_LONGEST_GUESS_BYTES = 4096
_SMALLEST_CHUNK_BYTES = 32
_CHUNK_FLAGS = 7
# Types, models and other things that all entries share have at least this many pointers to them.
_LEAST_SHARED_COUNT = 16
# An entry that leads to far more blocks than the others has strayed into something else.
_MOST_BLOCKS_FACTOR = 8
_MOST_FIRST_ENTRY_SHARE = 0.2
_LEAST_ALIKE_BLOCKS = 8
_MOST_ROUNDS = 8
# A block's position is told by the last four fields that lead to it, with a byte for each.
_POSITION_MASK = 0xFFFFFFFF
# A pointer further into a block than this is to something that has been carved out of it.
_LARGEST_HEADER_BYTES = 256
# From this size, jemalloc's own records point at a block.
_LARGE_BYTES = 14 << 10

_Indexes = NDArray[np.int64]


class TraceAbandonedError(Exception):
    """The memory cannot be read, or following it would take too much time or memory."""


class KnownBlock(NamedTuple):
    address: int
    size_bytes: int
    is_in_pool: bool


class Heap:
    """A resting process's anonymous memory, with the number of pointers to each place in it."""

    def __init__(
        self,
        pid: int,
        regions: list[Region],
        known: Sequence[KnownBlock],
        is_glibc: bool,
        most_bytes: int,
        deadline: float,
    ) -> None:
        """`known` are the sampled blocks, in the order of their addresses."""
        self.deadline, self.known = deadline, known
        self.most_blocks = most_bytes // 2 // _BYTES_PER_BLOCK
        self._known_starts = [each.address for each in known]
        self._is_glibc = is_glibc
        heaps = [it for it in regions if it.permissions == "rw-p" and it.path[:1] != "/"]
        self._starts, self._ends = [it.start for it in heaps], [it.end for it in heaps]
        grains = np.cumsum([0, *((it.end - it.start) >> _GRAIN_BITS for it in heaps)])
        self._first_grains: list[int] = grains.tolist()
        try:
            # Only the pages that count something become resident.
            self._counts = mmap.mmap(-1, self._first_grains[-1], flags=mmap.MAP_PRIVATE)
            self._count_pointers(pid, regions, most_bytes // 2)
            self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except OSError:
            raise TraceAbandonedError from None

    def close(self) -> None:
        os.close(self._memory)

    def _count_pointers(self, pid: int, regions: list[Region], most_bytes: int) -> None:
        counts = np.frombuffer(self._counts, np.uint8)
        starts, ends, first_grains = map(np.array, (self._starts, self._ends, self._first_grains))
        pages: set[int] = set()
        for _, words in resident_words(pid, regions):
            values = words[(words >= starts[0]) & (words < ends[-1])]
            region = starts.searchsorted(values, "right") - 1
            grains = first_grains[region] + ((values - starts[region]) >> _GRAIN_BITS)
            grains, found = np.unique(grains[values < ends[region]], return_counts=True)
            counts[grains] = np.minimum(counts[grains] + found, _MOST_COUNT)
            pages.update(np.unique(grains // mmap.PAGESIZE).tolist())
            if len(pages) * mmap.PAGESIZE > most_bytes or time.monotonic() > self.deadline:
                raise TraceAbandonedError

    def _grain_of(self, address: int) -> int | None:
        region = bisect.bisect_right(self._starts, address) - 1
        if region < 0 or address >= self._ends[region]:
            return None
        return self._first_grains[region] + ((address - self._starts[region]) >> _GRAIN_BITS)

    def count_at(self, address: int) -> int:
        return 0 if (grain := self._grain_of(address)) is None else self._counts[grain]

    def known_around(self, address: int) -> int | None:
        number = bisect.bisect_right(self._known_starts, address) - 1
        is_inside = number >= 0 and address < sum(self.known[number][:2])
        return number if is_inside else None

    def _words(self, address: int, size_bytes: int) -> memoryview:
        try:
            data = os.pread(self._memory, size_bytes, address)
        except OSError:
            data = b""
        return memoryview(data)[: len(data) - len(data) % _WORD_BYTES].cast("q")

    def _chunk_bytes(self, address: int) -> int | None:
        """Return a block's size if glibc's header lies before it, and it is in use."""
        size_bytes = sum(self._words(address - _WORD_BYTES, _WORD_BYTES)) & ~_CHUNK_FLAGS
        if size_bytes % _GRAIN_BYTES or not 0 <= size_bytes - _SMALLEST_CHUNK_BYTES < 1 << 26:
            return None
        following = sum(self._words(address + size_bytes - _WORD_BYTES, _WORD_BYTES))
        is_in_use = following & 1 and _SMALLEST_CHUNK_BYTES <= following < 1 << 32
        return size_bytes - _WORD_BYTES if is_in_use else None

    def size_at(self, address: int) -> int:
        """Return a block's size. Without a header, it ends where the next pointer leads."""
        if self._is_glibc and (size_bytes := self._chunk_bytes(address)):
            return size_bytes
        grain = self._grain_of(address) or 0
        counts = self._counts[grain + 1 : grain + (_LONGEST_GUESS_BYTES >> _GRAIN_BITS)]
        return (1 + len(counts) - len(counts.lstrip(b"\0"))) << _GRAIN_BITS

    def pointers_in(self, address: int, size_bytes: int) -> list[tuple[int, int]]:
        """Return the offset and the target of each word that may point into the heap."""
        low, high = self._starts[0], self._ends[-1]
        words = self._words(address, min(size_bytes, _FIRST_READ_BYTES))
        # A tensor's data has no pointer near its start, and a table has.
        if size_bytes > _FIRST_READ_BYTES and any(low <= each < high for each in words):
            words = self._words(address, min(size_bytes, _LONGEST_READ_BYTES))
        return [(at, each & -_GRAIN_BYTES) for at, each in enumerate(words) if low <= each < high]


class Trace:
    """The blocks that some objects lead to. The objects are its first blocks."""

    def __init__(self, heap: Heap, objects: Sequence[tuple[int, int]], shared_count: int) -> None:
        self.is_cut_short = False
        self._heap, self._shared_count = heap, min(_MOST_COUNT, shared_count)
        self._object_count = len(objects)
        self._numbers = {address & -_GRAIN_BYTES: at for at, (address, _) in enumerate(objects)}
        self._addresses = array.array("q", (address for address, _ in objects))
        self._sizes = array.array("q", (size_bytes for _, size_bytes in objects))
        self._positions = array.array("q", [0] * len(objects))
        self._others = array.array("q", [0] * len(objects))  # pointers to it that may be an owner's
        self._sources, self._targets = array.array("q"), array.array("q")
        self._known: dict[int, int] = {}

    def _add(self, address: int, parent: int, offset: int) -> int | None:
        heap = self._heap
        if not 0 < (count := heap.count_at(address)) < self._shared_count:
            return None
        number, known = len(self._addresses), heap.known_around(address)
        self._numbers[address] = number
        # A binding keeps an index of the objects that it has wrapped, and a pool one of its blocks.
        is_indexed = parent < self._object_count
        size_bytes = 0
        if known is not None:
            self._known[number], block = known, heap.known[known]
            if address - block.address < _LARGEST_HEADER_BYTES:
                size_bytes = block.address + block.size_bytes - address
            is_indexed |= block.is_in_pool or block.size_bytes >= _LARGE_BYTES
        self._addresses.append(address)
        self._sizes.append(size_bytes or heap.size_at(address))
        self._others.append(count - is_indexed)
        is_table = self._sizes[parent] > _FIRST_READ_BYTES
        field = 0xFF if is_table else 1 + offset
        self._positions.append((self._positions[parent] << 8 | field) & _POSITION_MASK)
        return number

    def follow(self, objects: Iterable[int], most_blocks: int) -> int:
        """Add what the objects with these numbers lead to, and return how many blocks that was."""
        queue, before = deque(objects), len(self._addresses)
        most_blocks = min(before + most_blocks, self._heap.most_blocks)
        while queue and len(self._addresses) < most_blocks and not self.is_spent:
            source = queue.popleft()
            start, size_bytes = self._addresses[source], self._sizes[source]
            for offset, address in self._heap.pointers_in(start, size_bytes):
                target = self._numbers.get(address)
                is_new = target is None and not start <= address < start + size_bytes
                has_room = len(self._addresses) < most_blocks
                if is_new and has_room and (target := self._add(address, source, offset)):
                    queue.append(target)
                if target is not None:
                    self._sources.append(source)
                    self._targets.append(target)
        self.is_cut_short |= bool(queue)
        return len(self._addresses) - before

    @property
    def is_spent(self) -> bool:
        heap = self._heap
        is_large = max(len(self._addresses), len(self._sources) // 4) >= heap.most_blocks
        return is_large or time.monotonic() > heap.deadline

    def _owners(self, sources: _Indexes, targets: _Indexes, is_shut: NDArray[np.bool_]) -> _Indexes:
        """Return the object from which each block is first reached, or -1."""
        is_open = ~is_shut[targets] & (targets >= self._object_count)
        order = np.argsort(sources[is_open], kind="stable")
        ends = sources[is_open][order].searchsorted(np.arange(len(is_shut) + 1)).tolist()
        following = array.array("q", targets[is_open][order].tobytes())
        owners = [*range(self._object_count), *[-1] * (len(is_shut) - self._object_count)]
        queue = deque(range(self._object_count))
        while queue:
            source = queue.popleft()
            for target in following[ends[source] : ends[source + 1]]:
                if owners[target] < 0:
                    owners[target] = owners[source]
                    queue.append(target)
        return np.array(owners, np.int64)

    def kept(self, least_alike: int) -> dict[int, int]:
        """Return the object that alone keeps each known block, both by their numbers."""
        sources, targets, others = map(np.array, (self._sources, self._targets, self._others))
        _, position = np.unique(np.array(self._positions), return_inverse=True)
        is_shut = np.zeros(len(others), bool)
        for _ in range(_MOST_ROUNDS):
            owners = self._owners(sources, targets, is_shut)
            is_kept = owners >= 0
            is_shared = others > np.bincount(targets[is_kept[sources]], minlength=len(others))
            is_kept[: self._object_count] = False
            alike = np.bincount(position, is_kept)
            is_usual = (2 * np.bincount(position, is_kept & is_shared) > alike) & (
                alike >= least_alike
            )
            if not (newly_shut := is_kept & is_shared & is_usual[position]).any():
                break
            is_shut |= newly_shut
        return {known: int(owners[at]) for at, known in self._known.items() if owners[at] >= 0}


def kept_by_entries(heap: Heap, objects: Sequence[tuple[int, int]]) -> tuple[set[int], int]:
    """Follow a container's objects in turn. Return what they keep, and how many were followed."""
    trace = Trace(heap, objects, max(_LEAST_SHARED_COUNT, len(objects) // 2))
    sizes: deque[int] = deque(maxlen=_LEAST_SHARED_COUNT)
    followed, most_blocks = 0, int(_MOST_FIRST_ENTRY_SHARE * heap.most_blocks)
    while followed < len(objects) and not trace.is_spent:
        sizes.append(trace.follow([followed], most_blocks))
        followed += 1
        if followed % _LEAST_SHARED_COUNT == 0:
            # The objects may be of several types, of which only some lead far.
            usual = statistics.quantiles(sizes, n=4)[-1]
            most_blocks = int(_MOST_BLOCKS_FACTOR * (usual + _LEAST_SHARED_COUNT))
    return set(trace.kept(least_alike=1)), followed


def kept_by_each(heap: Heap, objects: Sequence[tuple[int, int]]) -> tuple[dict[int, int], bool]:
    """Follow unrelated objects. Return the keeper of each block, and whether all were reached."""
    trace = Trace(heap, objects, _LEAST_SHARED_COUNT)
    trace.follow(range(len(objects)), heap.most_blocks)
    # The first few blocks of a structure have no others like them, which could outvote chance.
    return trace.kept(_LEAST_ALIKE_BLOCKS), not trace.is_cut_short
