"""Clears growth that fills a cache or a table with a known capacity, and says how full it is."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..model.recording import CacheShare, Inspection, Recording, Site
from ..model.result import Figure, Growth
from ..model.units import format_size
from .causes import holder_of, is_held_by_python, keeper_of
from .shapes.series import SiteSeries, Suspect, largest_of, place_in
from .shapes.trend import Shape, floats, share_of
from .thresholds import Age, Caches, Tables

# A WeakKeyDictionary is not among them, since its values can keep their keys alive.
_WEAK_HOLDERS = (".WeakValueDictionary)", ".WeakSet)")

_Holder = tuple[str, ...]


@dataclass(frozen=True)
class _Table:
    """Identifies a table of fixed size, by the first site that fills it. Global ones share 0."""

    site: int
    full_bytes: int | None = None


@dataclass(frozen=True, eq=False)
class _Portion:
    """What one site has in one cache."""

    site: Site
    found: Inspection
    cache: CacheShare
    share: float  # of the site's blocks

    @property
    def holder(self) -> _Holder:
        return tuple(self.cache.holder)

    @property
    def has_turned_over(self) -> bool:
        """Say whether the cache is full, with no stretch of entries from before the measurement."""
        missing_samples = (1 - self.cache.sampled_share) * self.cache.entry_blocks
        return self.cache.room_factor == 1 and missing_samples < Age.DOUBTFUL_EVENTS

    @property
    def lent_bytes(self) -> float:
        """Return what its objects now keep alive inside an arena."""
        return self.share * self.found.arena_bytes * self.site.levels.blocks[-1]

    @property
    def live_bytes(self) -> float:
        return self.share * self.site.levels.live[-1] + self.lent_bytes

    @property
    def inspected_bytes(self) -> float:
        return self.live_bytes / _growth_since_inspection(self.site)

    @property
    def full_bytes(self) -> float:
        return self.inspected_bytes * self.cache.room_factor / self.cache.sampled_share


def _growth_since_inspection(site: Site) -> float:
    inspected_bytes = site.inspection and site.inspection.live_bytes
    return max(1, site.levels.live[-1]) / inspected_bytes if inspected_bytes else 1.0


def _kept_share(site: Site, found: Inspection, cache: CacheShare) -> float:
    """Return the share that following pointers from the cache found it alone to keep.

    The search from a block towards its owner gives up after a few pointers, and so can miss a part.
    """
    if not (keeper := site.keeper) or keeper.is_lone or found.uncached:
        return 0.0
    # A cache object has its entries in an inner container, and may have other containers too. The
    # keeper keeps the most blocks, so it is that one if most of them were traced to an entry.
    are_most_traced = 2 * cache.entry_blocks > found.examined
    holder = keeper.holder[: len(cache.holder)] if are_most_traced else keeper.holder
    return keeper.share if holder == cache.holder else 0.0


def _portions(suspect: Suspect) -> Iterator[_Portion]:
    for site in suspect.late_sites:
        if not (found := site.inspection):
            continue
        if found.room_factor:  # an older recording, which tells only this
            yield _Portion(site, found, CacheShare(found.holder[:1], found.room_factor, 1), 1.0)
        # Where most blocks have no pointer, the few that lead to a cache are stale.
        is_lost = found.pointed_at is not None and 2 * found.pointed_at < found.examined
        for cache in [] if is_lost else found.caches:
            share = (cache.entry_blocks + cache.own_blocks) / max(1, found.examined)
            yield _Portion(site, found, cache, max(share, _kept_share(site, found, cache)))


def is_cached(suspect: Suspect) -> bool:
    """Say whether bounded caches hold nearly all of its bytes, and are all that holds them."""
    strays = sum(each.uncached for each in suspect.inspections)
    return _cached_share(suspect) >= Caches.CACHED_SHARE and strays <= Caches.MOST_STRAY_BLOCKS


def _cached_share(suspect: Suspect) -> float:
    cached = sum(each.share * each.site.levels.live[-1] for each in _portions(suspect))
    late = sum(site.levels.live[-1] for site in suspect.late_sites)
    return cached / max(1.0, min(late, float(suspect.live[-1])))


def rarest_visible_beside(suspect: Suspect, iterations: float) -> float:
    """Return the longest gap, in iterations, of a leak that would show beside a filling cache.

    A leak from the line that fills the cache looks like the cache until that is full. It shows
    sooner only if enough of its blocks are among the few whose holders were examined.
    """
    filling = (
        it for it in _portions(suspect) if it.cache.entry_blocks and it.cache.room_factor > 1
    )
    if not (suspect.cache and suspect.trend.rate > 0 and any(filling)):
        return math.inf
    counted = (1 - 2 * Caches.EDGE_SHARE) * sum(each.examined for each in suspect.inspections)
    blocks = max(1, sum(site.levels.blocks[-1] for site in suspect.late_sites))
    return max(1.0, iterations * counted / blocks / Caches.SURE_STRAY_BLOCKS)


def _are_swelling(recording: Recording, suspect: Suspect, least_blocks: int = 0) -> bool:
    """Say whether its blocks are larger, on average, than half way through its growth."""
    at = floats(recording.history.iteration)
    live, blocks, _ = SiteSeries(suspect.sites, len(at)).levels
    middle = min(int(at.searchsorted((suspect.trend.since + at[-1]) / 2)), len(at) - 1)
    is_larger = live[-1] * blocks[middle] > Caches.LEEWAY_FACTOR * live[middle] * blocks[-1]
    return bool(is_larger and blocks[middle] >= least_blocks)


def _doubt_of(recording: Recording, suspect: Suspect, portions: list[_Portion]) -> str | None:
    """Say why a bound on the number of entries may not bound this growth."""
    entries = [each for each in portions if each.cache.entry_blocks]
    if not entries or suspect.trend.shape <= Shape.LEVELLED:
        return None
    if any(each.cache.is_linked for each in entries):
        return "It fills a bounded cache, whose entries refer to one another and may outlive it."
    if _are_swelling(recording, suspect, Age.CONVINCING_EVENTS):
        return "It fills a bounded cache, with entries that keep getting larger."
    return None


def _outgrows_its_entries(recording: Recording, suspect: Suspect, portions: list[_Portion]) -> bool:
    """Say whether it grows in a way that the number of a cache's entries does not bound."""
    portions = [each for each in portions if each.found.caches and each.cache.entry_blocks]
    if not portions:
        return False
    at = floats(recording.history.iteration)
    series = SiteSeries(suspect.sites, len(at))
    live = series.levels[0]
    if suspect.trend.in_steps or (series.oldest_death and _are_swelling(recording, suspect)):
        return True
    full_bytes = sum(each.full_bytes for each in portions)
    if sum(each.live_bytes for each in portions) > Caches.LEEWAY_FACTOR * full_bytes:
        return True
    # A cache has been full since its first entry died, and should have grown no more.
    is_full = all(each.has_turned_over for each in portions)
    holders = {each.holder for each in portions}
    entry_life = max(
        site.oldest_death_iterations
        for site in recording.sites
        if site.inspection and any(tuple(it.holder) in holders for it in site.inspection.caches)
    )
    when_filled = np.interp(at[(live > 0).argmax()] + entry_life, at, live)
    is_rising = suspect.trend.shape == Shape.GROWING
    return bool(is_full and is_rising and live[-1] > Caches.LEEWAY_FACTOR * when_filled)


def _check_cache(recording: Recording, suspect: Suspect) -> Suspect:
    portions = list(_portions(suspect))
    if not portions or _outgrows_its_entries(recording, suspect, portions):
        return suspect
    share = _cached_share(suspect)
    figure = share_of("blocks that only the cache holds", share, Caches.CACHED_SHARE)
    if is_cached(suspect) and (doubt := _doubt_of(recording, suspect, portions)):
        return suspect.at_most(Shape.UNCLEAR, "capacity", doubt, figure)
    if is_cached(suspect):
        cleared = suspect.at_most(Shape.LEVELLED, "capacity", "It fills a bounded cache.", figure)
        return replace(cleared, cache=max(portions, key=lambda each: each.live_bytes).holder)
    strays = [each for each in suspect.inspections if each.uncached]
    if strays and all(each.are_uncached_young for each in strays):
        text = "It fills a bounded cache. Only its newest blocks are held elsewhere, as by a batch."
        return suspect.at_most(Shape.UNCLEAR, "capacity", text, figure)
    if not 0 < share < 1:
        return suspect
    text = "A part of it fills a bounded cache, and is left out of its rate."
    return replace(
        suspect,
        trend=suspect.trend.scaled(1 - share).because("capacity", text, figure),
        blocks_per_iteration=suspect.blocks_per_iteration * (1 - share),
    )


def _has_faded(recording: Recording, suspect: Suspect) -> bool:
    at = floats(recording.history.iteration)
    thirds = np.linspace(at[(suspect.live > 0).argmax()], at[-1], 4)
    first, _, last = np.diff(np.interp(thirds, at, suspect.live))
    return bool(last < Tables.FADED_PACE_SHARE * first)


def _check_table(recording: Recording, suspect: Suspect) -> Suspect:
    """Clear growth that fills a table of fixed size, and doubt growth that may."""
    found = suspect.inspections
    is_stale = any(_growth_since_inspection(site) > Tables.STALE_FACTOR for site in suspect.sites)
    if not found or suspect.trend.in_steps:
        return suspect
    examined = sum(each.examined for each in found)
    in_globals = sum(each.pointed_from_globals - each.reachable for each in found)
    if examined >= Tables.LEAST_BLOCKS and in_globals >= Tables.POINTED_SHARE * examined:
        text = "A library's global variables point at its blocks, so they fill a fixed table."
        figure = share_of("blocks so pointed at", in_globals / examined, Tables.POINTED_SHARE)
        cleared = suspect.at_most(Shape.LEVELLED, "capacity", text, figure)
        is_filling = suspect.trend.shape > Shape.LEVELLED and not is_stale
        return replace(cleared, cache=_Table(0)) if is_filling else suspect
    # Python's own sets and dicts all grow, so a table that Python can reach is not fixed.
    is_reachable = 2 * sum(each.reachable for each in found) > examined
    estimates = [each.table_slots for each in found if each.examined >= Tables.LEAST_BLOCKS]
    if is_reachable or not min(estimates, default=0):
        return suspect
    # Each is the span of the pointers that were found, so one from a few blocks is too low.
    slots = max(estimates)
    series, figure = SiteSeries(suspect.sites), Figure("slots", slots, Tables.MOST_DOUBTED_SLOTS)
    blocks = max(1.0, float(series.weight.sum()))
    if blocks > Caches.LEEWAY_FACTOR * slots:
        return suspect
    is_replacing = series.oldest_death > Tables.REPLACED_AGE_SHARE * recording.history.iteration[-1]
    if is_replacing and _has_faded(recording, suspect):
        text = "Its blocks hang from one table, which replaces them and is filling more slowly."
        table = _Table(suspect.sites[0].id, int(suspect.live[-1] * max(1, slots / blocks)))
        cleared = suspect.at_most(Shape.LEVELLED, "capacity", text, Figure("slots", slots))
        return replace(cleared, cache=table)
    if is_stale or slots > Tables.MOST_DOUBTED_SLOTS:
        return suspect
    text = "Its blocks hang from one table, which may be of fixed size."
    return suspect.at_most(Shape.UNCLEAR, "capacity", text, figure)


def _library_of(recording: Recording, site: Site) -> str | None:
    return recording.frames[site.stack[-1]].library if site.stack else None


def _check_arenas(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Give a cache the arenas that its entries borrow from, if they explain how those grew."""
    lenders = [it for each in suspects if each.cache for it in _portions(each) if it.lent_bytes]
    if not lenders:
        return suspects
    arenas = {site for each in lenders for site in each.found.arena_sites}
    libraries = {_library_of(recording, it) for it in recording.sites if it.id in arenas} - {None}
    # An arena's own bookkeeping doubles along with it.
    parts = [
        each
        for each in suspects
        if any(site.id in arenas for site in each.sites)
        or (each.trend.in_steps and _library_of(recording, largest_of(each.sites)) in libraries)
    ]
    grown_bytes = sum(each.live[-1] - each.live[0] for each in parts)
    if grown_bytes > Caches.ARENA_FACTOR * sum(each.lent_bytes for each in lenders):
        return suspects
    holder = max(lenders, key=lambda each: each.lent_bytes).holder
    text = "It is an arena, from which the entries of a bounded cache borrow."
    return [
        replace(each.at_most(Shape.LEVELLED, "capacity", text), cache=holder)
        if each in parts
        else each
        for each in suspects
    ]


def _is_kept_natively(suspect: Suspect) -> bool:
    keeper = keeper_of(suspect)
    is_far = not (is_held_by_python(suspect) or any(_portions(suspect)))
    return bool(keeper and keeper.holder and not keeper.is_lone) and is_far


def _check_kept_memory(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Give a cache that is filling the native memory which its entries keep, however far away."""
    filling, others = {}, set()
    for each in (it for it in suspects if it.kind == "python" and not it.trend.in_steps):
        middle = np.interp(
            recording.history.iteration[-1] / 2, recording.history.iteration, each.live
        )
        if each.cache and each.live[-1] > Caches.LEEWAY_FACTOR * middle:
            filling[holder_of(each)] = each.cache
        elif each.trend.shape > Shape.LEVELLED and not _is_kept_natively(each):
            others.add(holder_of(each))
    text = "The entries of a bounded cache keep it."
    return [
        replace(each.at_most(Shape.LEVELLED, "capacity", text), cache=filling[holder_of(each)])
        if _is_kept_natively(each)
        and holder_of(each) in filling.keys() - others
        and not (each.trend.in_steps or _are_swelling(recording, each, Age.CONVINCING_EVENTS))
        else each
        for each in suspects
    ]


def _check_weak_holders(suspects: list[Suspect]) -> list[Suspect]:
    """Doubt a weak container's growth beside a filling cache, whose evictions would shrink it."""
    portions = (it for each in suspects if each.cache for it in _portions(each))
    if not any(each.cache.room_factor > 1 for each in portions):
        return suspects
    text = "A weak container holds it, and may only be following a cache that is filling."
    return [
        each.at_most(Shape.UNCLEAR, "capacity", text)
        if any(link.endswith(_WEAK_HOLDERS) for link in holder_of(each))
        else each
        for each in suspects
    ]


def check_capacities(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Return the suspects in the same order, with `cache` set on those that have an end."""
    checked = [_check_cache(recording, each) for each in suspects]
    checked = [each if each.cache else _check_table(recording, each) for each in checked]
    return _check_weak_holders(_check_arenas(recording, _check_kept_memory(recording, checked)))


def _how_full(noun: str, share: float, full_bytes: int) -> str:
    if round(share, 2) >= 1:
        return f"is in {noun} that is full"
    filled = f"{share:.0%}" if share >= 0.01 else "under 1%"
    return f"is in {noun} that is {filled} full, about {format_size(full_bytes)} when full"


def _growth(recording: Recording, members: list[Suspect], lead: Suspect) -> Growth:
    return Growth(
        kind=lead.kind,
        amount=int(sum(each.live[-1] for each in members)),
        until_iteration=round(lead.trend.until),
        per_iteration=float(sum(each.trend.rate for each in members)),
        stage=lead.shown_site.stage,
        stack=list(lead.stack),
        place=place_in(recording, lead.stack),
        reason="is filling a table of fixed size",
        sites=[site.id for each in members for site in each.sites],
        opinions=list(lead.trend.opinions),
    )


def _describe_table(recording: Recording, table: object, members: list[Suspect]) -> Growth:
    growth = _growth(recording, members, max(members, key=lambda each: each.live[-1]))
    if isinstance(table, _Table) and table.full_bytes:
        share = growth.amount / table.full_bytes
        growth.reason = _how_full("a table of fixed size", share, table.full_bytes)
        growth.full_amount = table.full_bytes
    return growth


def _describe_cache(
    recording: Recording, portions: dict[_Portion, Suspect], members: list[Suspect]
) -> Growth:
    # The cache's own containers were measured whole, so their samples are not added.
    entries = [each for each in portions if each.cache.entry_blocks >= each.cache.own_blocks]
    gauges = entries or list(portions)
    growth = _growth(recording, members, portions[max(gauges, key=lambda each: each.live_bytes)])
    # The run may have gone on since the inspection, and the cache with it.
    share = sum(
        each.full_bytes / each.cache.room_factor + each.live_bytes - each.inspected_bytes
        for each in gauges
    ) / max(1.0, sum(each.full_bytes for each in gauges))
    entry_bytes = sum(each.full_bytes for each in entries)
    entry_bytes += sum(it.live[-1] for it in members if _is_kept_natively(it)) / (share or 1)
    latest = max((each.cache for each in portions), key=lambda each: each.own_bytes)
    own_bytes = max(latest.own_bytes, sum(it.live_bytes for it in portions if it not in entries))
    growth.amount = int(share * entry_bytes + own_bytes)
    growth.full_amount = max(growth.amount, int(entry_bytes + latest.own_full_bytes))
    growth.reason = _how_full("a cache", share, growth.full_amount)
    growth.holder = list(latest.holder)
    return growth


def describe_caches(recording: Recording, suspects: list[Suspect]) -> list[Growth]:
    """Return one growth for each cache that the suspects fill, the largest when full first."""
    members: dict[object, list[Suspect]] = defaultdict(list)
    portions: dict[object, dict[_Portion, Suspect]] = defaultdict(dict)
    cached = [each for each in suspects if each.cache]
    arenas = {site for each in cached for it in each.inspections for site in it.arena_sites}
    for suspect in cached:
        # What the entries borrow from an arena is counted with them.
        own = [each for each in _portions(suspect) if each.site.id not in arenas]
        for key in {suspect.cache, *(each.holder for each in own)}:
            members[key].append(suspect)
        for each in own:
            portions[each.holder][each] = suspect
    growths = [
        _describe_cache(recording, portions[key], each)
        if key in portions
        else _describe_table(recording, key, each)
        for key, each in members.items()
    ]
    return sorted(growths, key=lambda each: (-(each.full_amount or each.amount), each.holder))
