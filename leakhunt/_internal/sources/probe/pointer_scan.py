"""Searches a resting target's memory for pointers to chosen blocks."""

import mmap
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..procfs import Region

# The scan's arrays take about ten times this, and the supervisor shares the workload's cgroup.
_CHUNK_BYTES = 512 << 10
_PATIENCE_SECONDS = 30
_PRESENT_OR_SWAPPED = 3 << 62
# An owner may point past a header or an alignment gap, or at a record at the block's end.
_NEAR_BYTES = 256
_REACH_BYTES = 64 << 10
_POINTERS_KEPT = 8
_WORD_BYTES = 8
_ADDRESS_MASK = (1 << 48) - 1
_SIEVE_GRAIN_BITS, _SIEVE_SLOTS = 8, 1 << 21
# A tensor's data is three blocks away from its Python object, and a wrapper adds one or two.
_MOST_FURTHER_HOPS = 4
_HOPS_PATIENCE_SECONDS = 15
_POINTERS_PER_HOP = 4
# Where a block's extent is unknown, its start is looked for no further than this before a field.
_LARGEST_STRUCT_BYTES = 512
_LARGEST_HEADER_BYTES = 32


class Pointer(NamedTuple):
    location: int
    value: int


class _Sieve:
    """Rules out, at one look-up for each word, nearly all that point into none of some spans."""

    def __init__(self, lows: NDArray[np.int64], highs: NDArray[np.int64]) -> None:
        self._low, self._high = lows.min(), highs.max()
        self._is_near = np.zeros(_SIEVE_SLOTS, bool)
        firsts, lasts = lows >> _SIEVE_GRAIN_BITS, highs >> _SIEVE_GRAIN_BITS
        for step in range((lasts - firsts).max() + 1):
            self._is_near[np.minimum(firsts + step, lasts) & (_SIEVE_SLOTS - 1)] = True

    def places_in(self, words: NDArray[np.int64]) -> NDArray[np.intp]:
        places = np.flatnonzero((words >= self._low) & (words <= self._high))
        slots = (words[places] >> _SIEVE_GRAIN_BITS) & (_SIEVE_SLOTS - 1)
        return places[self._is_near.take(slots)]


def _resident_spans(region: Region, page_map: BinaryIO) -> Iterator[tuple[int, int]]:
    """Skip untouched pages, since reading one is slow and could make it resident."""
    for start in range(region.start, region.end, _CHUNK_BYTES):
        pages = min(_CHUNK_BYTES, region.end - start) // mmap.PAGESIZE
        page_map.seek(start // mmap.PAGESIZE * _WORD_BYTES)
        flags = np.frombuffer(page_map.read(pages * _WORD_BYTES), np.uint64)
        present = flags & np.uint64(_PRESENT_OR_SWAPPED) != 0
        edges = start + mmap.PAGESIZE * np.flatnonzero(
            np.diff(present, prepend=False, append=False)
        )
        yield from zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)


def resident_words(pid: int, regions: list[Region]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    with (
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as page_map,
    ):
        for region in regions:
            # Shared regions are the probe's own tables, files, and devices that reading can upset.
            if region.permissions[1::2] != "wp" or region.path.startswith("/dev/"):
                continue
            for start, end in _resident_spans(region, page_map):
                try:
                    memory.seek(start)
                    yield start, np.frombuffer(memory.read(end - start), np.int64)
                except OSError:
                    continue  # another thread unmapped it


def find_pointers(
    pid: int, regions: list[Region], blocks: dict[int, int]
) -> dict[int, list[Pointer]] | None:
    """Find pointers to `blocks`, given as sizes by address. None if the scan was cut short."""
    starts = np.array(sorted(blocks), np.int64)
    sizes = np.array([blocks[start] for start in starts.tolist()], np.int64)
    # glibc's free lists point at a block's last word, which doubles as its neighbour's header.
    reach = np.clip(sizes - _WORD_BYTES, 1, _REACH_BYTES)
    found: dict[int, list[Pointer]] = defaultdict(list)
    sieve, deadline = _Sieve(starts, starts + reach), time.monotonic() + _PATIENCE_SECONDS
    try:
        for base, words in resident_words(pid, regions):
            if time.monotonic() > deadline:
                return None
            places = sieve.places_in(words)
            values, locations = words[places], base + _WORD_BYTES * places
            block = starts.searchsorted(values, "right") - 1
            from_inside = (locations >= starts[block]) & (locations < starts[block] + sizes[block])
            is_hit = (values < starts[block] + reach[block]) & ~from_inside
            hits = (each[is_hit].tolist() for each in (starts[block], locations, values))
            for start, location, value in zip(*hits, strict=True):
                if len(found[start]) < _POINTERS_KEPT * (2 if value - start < _NEAR_BYTES else 1):
                    found[start].append(Pointer(location, value))
    except OSError:
        return None
    return dict(found)


def count_pointed_at(
    pid: int, regions: list[Region], blocks: dict[int, int], seconds: float
) -> int | None:
    """Count the blocks whose start anything may point at, even with a tag or from a packed struct.

    Return None if the scan was cut short.
    """
    starts = np.array(sorted(blocks), np.int64)
    sizes = np.array([blocks[start] for start in starts.tolist()], np.int64)
    ends = starts + np.clip(sizes - _WORD_BYTES, 1, _NEAR_BYTES)
    is_pointed_at, sieve = np.zeros(len(starts), bool), _Sieve(starts, ends)
    deadline = time.monotonic() + seconds
    try:
        for _, words in resident_words(pid, regions):
            if time.monotonic() > deadline:
                return None
            for view in (words, words.view(np.int32)[1:-1].view(np.int64)):
                untagged = view & _ADDRESS_MASK
                values = untagged[sieve.places_in(untagged)]
                block = starts.searchsorted(values, "right") - 1
                is_pointed_at[block[values < ends[block]]] = True
    except OSError:
        return None
    return int(is_pointed_at.sum())


def _pointers_into(
    pid: int, regions: list[Region], spans: set[tuple[int, int]], deadline: float
) -> dict[tuple[int, int], list[int]]:
    """For each span, find the last address in it that is pointed at, and return from where."""
    lows, highs = np.array(sorted(spans, key=lambda each: each[1]), np.int64).T
    sieve, hits = _Sieve(lows, highs), [np.zeros((2, 0), np.int64)]
    for base, words in resident_words(pid, regions):
        if time.monotonic() > deadline:
            return {}
        places = sieve.places_in(words)
        places = places[words[places] & 7 == 0]
        places = places[words[places].argsort()]
        # An address such as a type's has millions of pointers, which must not all be kept.
        ranks = np.arange(len(places)) - words[places].searchsorted(words[places])
        places = places[ranks < _POINTERS_PER_HOP]
        hits.append(np.stack([words[places], base + _WORD_BYTES * places]))
    every = np.concatenate(hits, axis=1)
    values, locations = every[:, every[0].argsort()]
    if not len(values):
        return {}
    ends = values.searchsorted(highs, "right")
    starts = np.maximum(values.searchsorted(values[ends - 1]), ends - _POINTERS_PER_HOP)
    is_found = (ends > 0) & (values[ends - 1] >= lows)
    rows = zip(*(each[is_found].tolist() for each in (lows, highs, starts, ends)), strict=True)
    return {(low, high): locations[start:end].tolist() for low, high, start, end in rows}


def follow_back(
    pid: int,
    regions: list[Region],
    locations: dict[int, list[int]],
    start_of: Callable[[int], int | None],
) -> dict[int, list[int]]:
    """Given where pointers to each block lie, find those that lead to them, nearest first.

    `start_of` gives the start of the block around an address, if it is known. Otherwise the nearest
    earlier address that anything points at stands for it. If the block is held at all, that address
    is inside it, so a neighbour's owner is not taken for its own.
    """

    def span_of(location: int) -> tuple[int, int]:
        if (start := start_of(location)) is None:
            return location - _LARGEST_STRUCT_BYTES, location
        return start, min(location, start + _LARGEST_HEADER_BYTES)

    found: dict[int, list[int]] = {block: [] for block in locations}
    latest, deadline = locations, time.monotonic() + _HOPS_PATIENCE_SECONDS
    for _ in range(_MOST_FURTHER_HOPS):
        spans = {at: span_of(at) for at in set().union(*latest.values())}
        try:
            into = _pointers_into(pid, regions, set(spans.values()), deadline) if spans else {}
        except OSError:
            break
        reached = {
            block: dict.fromkeys(it for at in each for it in into.get(spans[at], ()))
            for block, each in latest.items()
        }
        latest = {}
        for block, each in reached.items():
            new = [at for at in each if at not in found[block] and at not in locations[block]]
            latest[block] = new[:_POINTERS_PER_HOP]
            found[block] += latest[block]
    return found


def drop_chance_pointers(
    found: dict[int, list[Pointer]], addresses: list[int], is_padding: Callable[[int], bool]
) -> None:
    """Drop pointers far into a block as stale, unless most of the site's blocks have one there.

    A loop that repeats itself leaves stale pointers at a fixed offset too. They give themselves
    away where they lie in the padding of another block, which `is_padding` knows for a few.
    """
    offsets = Counter(
        offset
        for address in addresses
        for offset in {each.value - address for each in found.get(address, ())}
    )
    for address in found.keys() & addresses:
        for each in found[address]:
            if is_padding(each.location):
                offsets[each.value - address] = 0
    usual = max(3, 0.5 * len(addresses))
    for address in found.keys() & addresses:
        found[address] = [
            each
            for each in found[address]
            if each.value - address < _NEAR_BYTES or offsets[each.value - address] >= usual
        ]
