"""Searches a resting target's memory for pointers to chosen blocks."""

import mmap
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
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


class Pointer(NamedTuple):
    location: int
    value: int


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


def _resident_words(pid: int, regions: list[Region]) -> Iterator[tuple[int, NDArray[np.int64]]]:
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
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        for base, words in _resident_words(pid, regions):
            if time.monotonic() > deadline:
                return None
            places = np.flatnonzero((words >= starts[0]) & (words < starts[-1] + _REACH_BYTES))
            values, locations = words[places], base + _WORD_BYTES * places
            block = starts.searchsorted(values, "right") - 1
            from_inside = (locations >= starts[block]) & (locations < starts[block] + sizes[block])
            for hit in np.flatnonzero((values < starts[block] + reach[block]) & ~from_inside):
                pointers = found[int(starts[block[hit]])]
                is_near = values[hit] - starts[block[hit]] < _NEAR_BYTES
                if len(pointers) < _POINTERS_KEPT * (2 if is_near else 1):
                    pointers.append(Pointer(int(locations[hit]), int(values[hit])))
    except OSError:
        return None
    return dict(found)


def drop_chance_pointers(found: dict[int, list[Pointer]], addresses: list[int]) -> None:
    """Drop pointers far into a block as stale, unless most of the site's blocks have one there."""
    offsets = Counter(
        offset
        for address in addresses
        for offset in {each.value - address for each in found.get(address, ())}
    )
    usual = max(3, 0.5 * len(addresses))
    for address in found.keys() & addresses:
        found[address] = [
            each
            for each in found[address]
            if each.value - address < _NEAR_BYTES or offsets[each.value - address] >= usual
        ]
