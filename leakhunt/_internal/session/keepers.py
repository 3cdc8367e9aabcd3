"""Works out which of a process's Python objects keep the blocks of the sites that grew."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..agent.messages import MayKeep
from ..model.recording import Recording
from ..sources import procfs
from ..sources.probe.ownership import (
    Heap,
    KnownBlock,
    TraceAbandonedError,
    kept_by_each,
    kept_by_entries,
)

_MOST_BYTES = 48 << 20
_PATIENCE_SECONDS = 15
# If fewer of a site's samples than this were due to be met, meeting none says nothing.
_LEAST_EXPECTED_SAMPLES = 4
_LEAST_LONE_SHARE = 0.5
# Fewer objects than this are long-lived ones that grow inside, and not what each request left.
_LEAST_ENTRIES = 16


class Share(NamedTuple):
    keeper: int | None  # numbered through the containers, and on through the lone objects
    share: float  # of the site's blocks, by estimate
    is_lone: bool = False


class _Samples:
    """The samples of the growing sites, in the order of their addresses."""

    def __init__(self, recording: Recording, by_site: Mapping[int, NDArray[np.void]]) -> None:
        in_pools = {site.id for site in recording.sites if site.pool}
        every = np.concatenate(list(by_site.values()))
        self._rows = every[np.argsort(every["address"])]
        self._by_site = by_site
        self.blocks = [
            KnownBlock(address, size_bytes, site in in_pools)
            for address, size_bytes, site in self._rows[["address", "bytes", "site"]].tolist()
        ]

    def count_of(self, site: int) -> int:
        return len(self._by_site[site])

    def shares(self, numbers: Collection[int], is_whole: bool = True) -> dict[int, float]:
        """Return the share of each site that these are. Of a part, only its own span counts."""
        rows, shares = self._rows[list(numbers)], {}
        for site in np.unique(rows["site"]).tolist():
            own, every = rows[rows["site"] == site], self._by_site[site]
            if not is_whole:
                if len(own) < _LEAST_EXPECTED_SAMPLES:
                    continue
                born = every["iteration"]
                every = every[(born >= own["iteration"].min()) & (born <= own["iteration"].max())]
            shares[site] = float(own["weight"].sum() / every["weight"].sum())
        return shares


def _in_containers(
    heap: Heap, samples: _Samples, sites: Collection[int], asked: MayKeep
) -> dict[int, Share]:
    shares: dict[int, dict[int, float]] = defaultdict(dict)
    least_followed = 1.0
    for number, entries in enumerate(asked.containers):
        kept, followed = kept_by_entries(heap, entries.objects)
        if not followed:
            return {}
        least_followed = min(least_followed, followed / entries.total)
        for site, share in samples.shares(kept).items():
            shares[site][number] = share * entries.total / followed
    found = {}
    for site, each in shares.items():
        most = max(each, key=each.__getitem__)
        is_few = asked.containers[most].total < _LEAST_ENTRIES
        found[site] = Share(most, min(1.0, sum(each.values())), is_few)
    is_telling = (
        it for it in sites if least_followed * samples.count_of(it) >= _LEAST_EXPECTED_SAMPLES
    )
    return dict.fromkeys(is_telling if asked.containers else (), Share(None, 0.0)) | found


def _in_lone_objects(heap: Heap, samples: _Samples, asked: MayKeep) -> dict[int, Share]:
    keepers, is_whole = kept_by_each(heap, asked.lone_objects)
    by_object: dict[int, list[int]] = defaultdict(list)
    for block, number in keepers.items():
        by_object[number].append(block)
    return {
        site: Share(len(asked.containers) + number, share, is_lone=True)
        for number, blocks in by_object.items()
        for site, share in samples.shares(blocks, is_whole).items()
        if share > _LEAST_LONE_SHARE
    }


def find_keepers(
    recording: Recording, by_site: Mapping[int, NDArray[np.void]], asked: MayKeep, room_bytes: int
) -> dict[int, Share]:
    """Return what keeps each site's blocks. A site of which nothing can be said is left out."""
    by_site = {site: it[it["iteration"] >= 0] for site, it in by_site.items()}
    if not (by_site := {site: each for site, each in by_site.items() if len(each)}):
        return {}
    samples = _Samples(recording, by_site)
    try:
        heap = Heap(
            recording.pid,
            procfs.regions(recording.pid),
            samples.blocks,
            os.path.basename(recording.allocator_library).startswith(("libc.so", "libc-")),
            min(_MOST_BYTES, room_bytes),
            time.monotonic() + _PATIENCE_SECONDS,
        )
    except TraceAbandonedError:
        return {}
    with contextlib.closing(heap):
        found = _in_containers(heap, samples, by_site, asked)
        is_left = {it for it in by_site if it not in found or found[it].share <= _LEAST_LONE_SHARE}
        lone = _in_lone_objects(heap, samples, asked) if is_left and asked.lone_objects else {}
    return found | {site: each for site, each in lone.items() if site in is_left}
