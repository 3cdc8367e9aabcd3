"""Works out which of a process's Python objects keep the blocks of the sites that grew."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..agent.messages import MayKeep
from ..judge.shapes.series import Route, route_of, stack_of
from ..judge.thresholds import Causes
from ..model.recording import Recording
from ..sources import procfs
from ..sources.probe.heap import Heap, KnownBlock
from ..sources.probe.ownership import kept_by_each, kept_by_entries

_FIELDS = ["address", "bytes", "site", "weight"]
_MOST_BYTES = 60 << 20
_SCAN_SECONDS = 10
_CONTAINERS_SECONDS = 8
_LONE_OBJECTS_SECONDS = 2
# If fewer of a site's samples than this were due to be met, meeting none says nothing.
_LEAST_EXPECTED_SAMPLES = 4
_LEAST_CHAINED_SAMPLES = 32
# Fewer objects than this are long-lived ones that grow inside, and not what each request left.
_LEAST_ENTRIES = 16


class Share(NamedTuple):
    keeper: int | None  # numbered through the containers, and on through the lone objects
    share: float  # of the site's blocks, by estimate
    is_lone: bool = False


class _Samples:
    """The samples of the growing sites, in the order of their addresses."""

    def __init__(self, recording: Recording, by_site: Mapping[int, NDArray[np.void]]) -> None:
        sites = [site for site in recording.sites if site.id in by_site]
        in_pools = {site.id for site in sites if site.pool}
        every = np.concatenate(list(by_site.values()))
        self._rows = every[np.argsort(every["address"])]
        self._by_site = by_site
        self.blocks = [
            KnownBlock(address, size_bytes, site in in_pools, weight)
            for address, size_bytes, site, weight in self._rows[_FIELDS].tolist()
        ]
        self.by_line: dict[tuple[bool, Route], list[int]] = defaultdict(list)
        for site in sites:
            self.by_line[site.kind == "python", route_of(stack_of(recording, site))].append(site.id)

    def count_of(self, sites: Iterable[int]) -> int:
        return sum(len(self._by_site[site]) for site in sites)

    def shares(self, numbers: Collection[int], of_their_time: bool = False) -> dict[int, float]:
        """Return the share of each site that these are, or of those that were born among them.

        The second is for a long chain, which could be followed only part of the way back.
        """
        rows, shares = self._rows[list(numbers)], {}
        for site in np.unique(rows["site"]).tolist():
            own, every = rows[rows["site"] == site], self._by_site[site]
            if of_their_time and len(own) >= _LEAST_CHAINED_SAMPLES:
                first, last = np.quantile(own["iteration"], [0.25, 0.75])
                own, every = (
                    it[(it["iteration"] >= first) & (it["iteration"] <= last)]
                    for it in (own, every)
                )
            shares[site] = float(own["weight"].sum() / every["weight"].sum())
        return shares


class _Container(NamedTuple):
    shares: dict[int, float]  # by site, as estimated for all of its entries
    followed_share: float
    is_whole: bool
    is_lone: bool


def _follow_containers(
    heap: Heap, samples: _Samples, asked: MayKeep, deadline: float
) -> Iterator[_Container]:
    for number, (objects, total) in enumerate(asked.containers):
        seconds = (deadline - time.monotonic()) / (len(asked.containers) - number)
        kept = kept_by_entries(heap, objects, time.monotonic() + seconds)
        followed_share = kept.followed / total
        shares = {site: it / followed_share for site, it in samples.shares(kept.keepers).items()}
        yield _Container(shares, followed_share, kept.is_whole, total < _LEAST_ENTRIES)


def _share_of(sites: list[int], samples: _Samples, containers: list[_Container]) -> Share | None:
    """Return what keeps these sites' blocks, or None if too few of them were due to be met."""
    count = samples.count_of(sites)
    shares = [
        sum(each.shares.get(site, 0) * samples.count_of([site]) for site in sites) / count
        for each in containers
    ]
    most = int(np.argmax(shares))
    if sum(shares) > Causes.KEPT_SHARE:
        is_sure = containers[most].followed_share * count >= 1
        return Share(most, min(1.0, sum(shares)), containers[most].is_lone) if is_sure else None
    is_sure = min(it.followed_share for it in containers) * count >= _LEAST_EXPECTED_SAMPLES
    return Share(None, 0.0) if is_sure and all(it.is_whole for it in containers) else None


def _in_containers(samples: _Samples, containers: list[_Container]) -> dict[int, Share]:
    """Return each site's share. One with too few samples for an answer gets that of its line."""
    found: dict[int, Share] = {}
    for sites in samples.by_line.values() if containers else ():
        of_line = _share_of(sites, samples, containers) or Share(None, 0.0)
        found |= {site: _share_of([site], samples, containers) or of_line for site in sites}
    return found


def _in_lone_objects(
    heap: Heap, samples: _Samples, asked: MayKeep, deadline: float
) -> dict[int, Share]:
    kept = kept_by_each(heap, asked.lone_objects, deadline)
    by_object: dict[int, list[int]] = defaultdict(list)
    for block, number in kept.keepers.items():
        by_object[number].append(block)
    return {
        site: Share(len(asked.containers) + number, share, is_lone=True)
        for number, blocks in by_object.items()
        for site, share in samples.shares(blocks, of_their_time=True).items()
        if share > Causes.KEPT_SHARE
    }


def find_keepers(
    recording: Recording, by_site: Mapping[int, NDArray[np.void]], asked: MayKeep, room_bytes: int
) -> dict[int, Share]:
    """Return what keeps each site's blocks. A site of which nothing can be said is left out.

    Raise TraceAbandonedError if the heap is too large to follow.
    """
    by_site = {site: it[it["iteration"] >= 0] for site, it in by_site.items()}
    if not (by_site := {site: each for site, each in by_site.items() if len(each)}):
        return {}
    samples = _Samples(recording, by_site)
    heap = Heap(
        recording.pid,
        procfs.regions(recording.pid),
        samples.blocks,
        dict(asked.types),
        os.path.basename(recording.allocator_library).startswith(("libc.so", "libc-")),
        min(_MOST_BYTES, room_bytes),
        time.monotonic() + _SCAN_SECONDS,
    )
    with contextlib.closing(heap):
        deadline = time.monotonic() + _CONTAINERS_SECONDS
        found = _in_containers(samples, list(_follow_containers(heap, samples, asked, deadline)))
        left = {site for site in by_site if site not in found or found[site].keeper is None}
        deadline = time.monotonic() + _LONE_OBJECTS_SECONDS
        lone = _in_lone_objects(heap, samples, asked, deadline) if left else {}
    return found | {site: each for site, each in lone.items() if site in left}
