"""What the reports say and draw of a process that was watched from outside."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from leakhunt._internal.judge.watched import RESIDENT_NAMES, can_be_judged, rss_of, total_of
from leakhunt._internal.model.result import RunResult
from leakhunt._internal.model.units import format_size
from leakhunt._internal.model.watch import Track, Watch, counts_of
from leakhunt._internal.report.facts import Facts
from leakhunt._internal.report.text import plain
from leakhunt._internal.report.timeline import whole

_GROUPS_DRAWN = 3


def watch_facts(run: RunResult) -> Facts:
    if run.watched is None or not run.rss:
        return []
    kinds = ", ".join(
        f"{name.lower()} {format_size(size)}"
        for kind, name in RESIDENT_NAMES.items()
        if (size := run.watched.resident.get(kind))
    )
    return [
        *(
            ("Lead", each.text + f" ({each.source})" * bool(each.stack))
            for each in run.watched.leads
        ),
        ("Memory", f"RSS {format_size(run.rss)} (peak {format_size(run.peak_rss)}): {kinds}"),
        ("At most", f"descriptors {run.peak_descriptors:,}, threads {run.peak_threads:,}"),
    ]


def _lines(name: str, track: Track) -> Iterator[tuple[str, list[int]]]:
    """The total, and the groups that gained most."""
    yield name.capitalize(), whole(total_of(track))
    gains = {group: levels[-1] - levels[0] for group, levels in track.levels.items()}
    for group in sorted(gains, key=lambda group: -gains[group])[:_GROUPS_DRAWN]:
        if gains[group] > 0:
            yield plain(group), track.levels[group]


def watch_charts(watch: Watch) -> dict[str, Any]:
    memory = watch.resident if can_be_judged(watch.resident) else watch.totals
    bands = [
        (kind, name, memory.levels[kind])
        for kind, name in RESIDENT_NAMES.items()
        if any(memory.levels.get(kind, ()))
    ]
    return {
        "memory": {"seconds": memory.seconds, "bands": bands},
        "counts": [
            {"seconds": track.seconds, "lines": list(_lines(name, track))}
            for name, track in counts_of(watch).items()
        ],
    }


def watch_columns(watch: Watch) -> dict[str, list[Any]]:
    """At the times of the kernel's totals. The other tracks are read at times of their own."""
    seconds = watch.totals.seconds
    columns: dict[str, list[Any]] = {"seconds": seconds, "rss": whole(rss_of(watch.totals))}
    series = [(f"resident_{kind}", watch.resident, [kind]) for kind in watch.resident.levels]
    for name, track in counts_of(watch).items():
        # The column `mappings` is a part of RSS.
        series.append(("mapping_count" if name == "mappings" else name, track, list(track.levels)))
    for name, track, groups in series:
        if track.seconds:
            columns[name] = whole(np.interp(seconds, track.seconds, total_of(track, groups)))
    return columns
