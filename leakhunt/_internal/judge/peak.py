"""Says which lines held the memory when RSS was highest.

A site's amount is estimated from samples, and counts bytes that were never touched. So the sites
of each part of RSS are scaled down to what that part can have been.
"""

from collections import defaultdict

from ..model.domains import Kind
from ..model.recording import Recording, Site
from ..model.result import PeakHolder, PeakMoment
from .memory import split_rss
from .shapes.series import Route, place_in, route_of, stack_of
from .thresholds import Rss

_HOLDERS_KEPT = 5
_PART_OF_KIND = {"native": "native_heap", "python": "python_heap", "mmap": "mappings"}


def _part_of(site: Site) -> str | None:
    """Name the part of RSS that a site's blocks lie in. A pool's may lie in several."""
    return None if site.pool else _PART_OF_KIND.get(site.kind)


def _most_resident_bytes(recording: Recording, part: str | None, sites: list[Site]) -> float:
    history, peak_bytes = recording.history, recording.peak.rss
    if part is None or not history.iteration:
        return peak_bytes
    parts = split_rss(history)
    # What came and went between two checkpoints took new pages, or ones that the allocator held.
    unseen = max(0, peak_bytes - max(history.rss))
    if part != "mappings":
        brief = sum(max(0, each.live_at_peak - max(each.levels.live, default=0)) for each in sites)
        unseen = min(brief, unseen + parts["allocator_slack"].max())
    return min(peak_bytes, float(parts[part].max() + unseen))


def _resident_at_peak(recording: Recording) -> list[tuple[Site, float]]:
    by_part: dict[str | None, list[Site]] = defaultdict(list)
    for site in recording.sites:
        if site.live_at_peak > 0:
            by_part[_part_of(site)].append(site)
    amounts = []
    for part, sites in by_part.items():
        most = _most_resident_bytes(recording, part, sites)
        # A library may reserve far more than it touches, which must not shrink all the others.
        capped = [min(each.live_at_peak, most) for each in sites]
        share = min(1.0, most / max(1, sum(capped)))
        amounts += [(site, share * amount) for site, amount in zip(sites, capped, strict=True)]
    return amounts


def describe_peak(recording: Recording) -> PeakMoment:
    by_line: dict[tuple[Route, Kind], list[tuple[Site, float]]] = defaultdict(list)
    for site, amount in _resident_at_peak(recording):
        by_line[route_of(stack_of(recording, site)), site.kind].append((site, amount))
    peak, holders = recording.peak, []
    for members in by_line.values():
        # A block in a pool is also a part of the pool's own memory, which its line may have grown.
        pooled = sum(amount for site, amount in members if site.pool)
        growing_pool = sum(amount for site, amount in members if site.grows_pool)
        total = int(min(peak.rss, sum(each for _, each in members) - min(pooled, growing_pool)))
        if total >= max(1, Rss.LEAST_PEAK_HOLDER_SHARE * peak.rss):
            lead, _ = max(members, key=lambda each: each[1])
            stack = stack_of(recording, lead)
            holder = PeakHolder(amount=total, kind=lead.kind, stage=lead.stage, stack=stack)
            holder.place = place_in(recording, stack)
            holders.append(holder)
    holders.sort(key=lambda holder: -holder.amount)
    iteration = peak.iteration if peak.stage != "setup" else None
    return PeakMoment(
        rss=peak.rss, stage=peak.stage, iteration=iteration, holders=holders[:_HOLDERS_KEPT]
    )
