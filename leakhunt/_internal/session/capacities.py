"""Tells, by when blocks were born, whether they fill a cache or a table or only hang from one.

A site's blocks are numbered from the oldest.
"""

from collections import defaultdict
from collections.abc import Set

import numpy as np

from ..agent.messages import CacheAnswer
from ..judge.thresholds import Caches, Tables
from ..model.recording import CacheShare


def established_caches(caches: list[CacheAnswer], examined: int) -> list[int]:
    """Return the addresses of the caches that hold some of the older half of a site's blocks."""
    return [each["address"] for each in caches if 2 * each["blocks"][0][0] < examined]


def _are_multiplying(caches: list[CacheAnswer], established: Set[int]) -> bool:
    """Say whether new caches keep coming. Those that one line makes have the same capacity."""
    capacities = [each["capacity"] for each in caches]
    late = [each["capacity"] for each in caches if each["address"] not in established]
    return len(late) > 1 or any(capacities.count(each) > 1 for each in late)


def _in_growing_entries(caches: list[CacheAnswer], births: list[int]) -> set[int]:
    """Return the blocks of the entries that went on gaining blocks after they were stored."""
    by_entry = defaultdict(list)
    for cache in caches:
        for number, entry in cache["blocks"]:
            by_entry[entry].append(number)
    several = [each for entry, each in by_entry.items() if entry and len(each) > 1]
    apart = Caches.APART_SHARE * (births[-1] - births[0])
    growing = [each for each in several if births[max(each)] - births[min(each)] > apart]
    # An entry with one sample cannot show it, so those with several speak for the rest.
    if 2 * sum(map(len, growing)) > max(sum(map(len, several)), Caches.LEAST_TELLING_BLOCKS):
        growing = [each for entry, each in by_entry.items() if entry]
    return {number for each in growing for number in each}


def cache_shares(
    caches: list[CacheAnswer], uncached: set[int], births: list[int], established: Set[int]
) -> tuple[list[CacheShare], list[int]]:
    """Return what each cache bounds of a site's blocks, and those that are surely not bounded."""
    if not caches or _are_multiplying(caches, established):
        return [], []
    growing = _in_growing_entries(caches, births)
    shares = []
    for cache in caches:
        uncached = uncached - {number for number, _ in cache["blocks"]}
        if entries := [entry for number, entry in cache["blocks"] if number not in growing]:
            share = CacheShare(
                holder=cache["holder"],
                room_factor=cache["room_factor"],
                entry_blocks=len(entries) - entries.count(0),
                own_blocks=entries.count(0),
                sampled_share=cache["sampled_share"],
                is_linked=cache["is_linked"],
                own_bytes=cache["own_bytes"],
                own_full_bytes=cache["own_full_bytes"],
            )
            shares.append(share)
    edge = Caches.EDGE_SHARE * len(births)
    return shares, [
        number for number in uncached | growing if edge <= number < len(births) - 1 - edge
    ]


def table_slots(table_born: int, pointers: list[tuple[int, int]], examined: int) -> int:
    """Estimate a block's slots, or return 0 if it is no table that is filled at random.

    `pointers` are those that lie in it, each as its target's birth and its own address.
    """
    if len(pointers) < max(Tables.LEAST_BLOCKS, Tables.POINTED_SHARE * examined):
        return 0
    births, locations = np.array(pointers).T
    steps = np.diff(locations)
    was_replaced = table_born > births[0] + Caches.APART_SHARE * np.ptp(births)
    if was_replaced or max((steps > 0).mean(), (steps < 0).mean()) > Tables.MOST_ORDERED_SHARE:
        return 0
    return int(np.ptp(locations) // np.gcd.reduce(steps)) + 1
