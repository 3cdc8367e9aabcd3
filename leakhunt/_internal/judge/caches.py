"""Clears growth that fills a cache or a table with a known capacity, and says how full it is."""

from collections import defaultdict
from dataclasses import replace

from ..model.recording import Recording
from ..model.result import Figure, Growth
from .shapes.series import Suspect, largest_of, place_in
from .shapes.trend import Shape, share_of
from .thresholds import Sites


def _cache_of(suspect: Suspect) -> str | None:
    """Name the lru_cache or deque that holds the suspect, if it has a capacity."""
    found = suspect.inspections
    return found[0].holder[0] if found and all(each.room_factor for each in found) else None


def _caches_when_full(suspects: list[Suspect]) -> dict[str, float]:
    """Estimate the bytes that each cache with a capacity would hold when full."""
    when_full: dict[str, float] = defaultdict(float)
    for suspect in suspects:
        if cache := _cache_of(suspect):
            found = suspect.inspections[0]
            in_arenas = found.arena_bytes * suspect.blocks_per_iteration * suspect.trend.until
            when_full[cache] += (suspect.live[-1] + in_arenas) * found.room_factor
    return when_full


def _check_capacity(suspect: Suspect, when_full: dict[str, float]) -> Suspect:
    """Clear growth that fills a bounded cache, or a library's global table of fixed size."""
    examined = sum(each.examined for each in suspect.inspections)
    in_table = sum(each.pointed_from_globals - each.reachable for each in suspect.inspections)
    is_many = examined >= Sites.LEAST_TABLE_BLOCKS and not suspect.trend.in_steps
    if is_many and in_table >= Sites.TABLE_SHARE * examined:
        text = "A library's global variables point at its blocks, so they fill a fixed table."
        figure = share_of("blocks so pointed at", in_table / examined, Sites.TABLE_SHARE)
    elif (cache := _cache_of(suspect)) and when_full[cache] < Sites.MOST_CACHE_BYTES:
        text = "It fills a cache that has a capacity."
        figure = Figure("size when full", when_full[cache], Sites.MOST_CACHE_BYTES, "bytes")
    else:
        return suspect
    return replace(
        suspect.at_most(Shape.LEVELLED, "capacity", text, figure),
        cache=_cache_of(suspect) or "a table",
    )


def check_capacities(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Return the suspects in the same order, with `cache` set on those that have an end."""
    when_full = _caches_when_full(suspects)
    return [_check_capacity(each, when_full) for each in suspects]


def describe_caches(recording: Recording, suspects: list[Suspect]) -> list[Growth]:
    """Return one growth for each cache that the suspects fill."""
    growths = []
    for cache in dict.fromkeys(each.cache for each in suspects if each.cache):
        members = [each for each in suspects if each.cache == cache]
        lead = max(members, key=lambda each: each.live[-1])
        growths.append(
            Growth(
                kind=lead.kind,
                amount=int(sum(each.live[-1] for each in members)),
                until_iteration=round(lead.trend.until),
                per_iteration=float(sum(each.trend.rate for each in members)),
                stage=largest_of(lead.sites).stage,
                stack=list(lead.stack),
                place=place_in(recording, lead.stack),
                reason="is filling a cache or a table of fixed size",
                sites=[site.id for each in members for site in each.sites],
                opinions=list(lead.trend.opinions),
            )
        )
    return growths
