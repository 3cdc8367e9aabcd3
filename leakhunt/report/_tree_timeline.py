"""A command's whole tree, and its cgroup, over time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leakhunt.record._launch import Launch
from leakhunt.record._units import format_duration, format_size
from leakhunt.report._facts import Table

_MOMENTS_IN_A_TABLE = 5


@dataclass(frozen=True)
class TreeTimeline:
    """The cgroup's values are none where there was no cgroup, or no limit."""

    seconds: list[float]
    processes: list[int]
    pss: list[int]
    rss: list[int]
    cgroup_charge: list[int | None]
    cgroup_limit: list[int | None]
    cgroup_page_cache: list[int | None]
    cgroup_shared_memory: list[int | None]


def tree_timeline_of(launch: Launch) -> TreeTimeline:
    readings = launch.readings
    cgroups = [each.cgroup for each in readings]
    return TreeTimeline(
        seconds=[each.seconds for each in readings],
        processes=[each.processes for each in readings],
        pss=[each.pss for each in readings],
        rss=[each.rss for each in readings],
        cgroup_charge=[each.charge if each else None for each in cgroups],
        cgroup_limit=[each.limit if each else None for each in cgroups],
        cgroup_page_cache=[each.page_cache if each else None for each in cgroups],
        cgroup_shared_memory=[each.shared_memory if each else None for each in cgroups],
    )


def spread_moments(seconds: list[float]) -> list[int]:
    """The positions of a few readings, evenly from the first to the last."""
    wanted = np.linspace(seconds[0], seconds[-1], _MOMENTS_IN_A_TABLE)
    return sorted({int(np.abs(np.array(seconds) - each).argmin()) for each in wanted})


def tree_table(launch: Launch) -> Table:
    """For a report with no charts."""
    tree = tree_timeline_of(launch)
    sizes: dict[str, Sequence[int | None]] = {
        "PSS": tree.pss,
        "RSS, summed": tree.rss,
        "cgroup charge": tree.cgroup_charge,
        "cgroup limit": tree.cgroup_limit,
        "Page cache": tree.cgroup_page_cache,
        "Shared memory": tree.cgroup_shared_memory,
    }
    known = {name: each for name, each in sizes.items() if set(each) != {None}}
    rows = [
        [format_duration(tree.seconds[at]), f"{tree.processes[at]:,}"]
        + ["" if (size := each[at]) is None else format_size(size) for each in known.values()]
        for at in spread_moments(tree.seconds)
    ]
    return Table(["After", "Processes", *known], rows)
