"""Cuts the latest minutes, hours and days out of a recording that has no end.

Each is judged as a run of its own, so a leak that begins on day 30 is as plain as one on day 1.
"""

import bisect

from msgspec import structs

from ..model.axis import TICKS_PER_SECOND
from ..model.recording import History, Levels, Peak, Recording, Site, Survivors
from .thresholds import Service

# Newer checkpoints are closer together than a long span has any use for.
_MOST_CHECKPOINTS = 120
_FROM_ZERO = ("iteration", "seconds", "cpu_seconds", "allocations", "routed_requests")


def spans_of(age_seconds: float) -> list[float]:
    """Return the spans to judge at this age. The last may be longer, and is then the whole life."""
    return [
        seconds
        for number, seconds in enumerate(Service.SPANS_SECONDS)
        if not number or Service.SPANS_SECONDS[number - 1] < age_seconds
    ]


def _kept_checkpoints(at: list[int], first: int) -> list[int]:
    kept, gap = [len(at) - 1], (at[-1] - at[first]) / _MOST_CHECKPOINTS
    for index in range(len(at) - 2, first - 1, -1):
        if index == first or at[kept[-1]] - at[index] >= gap:
            kept.append(index)
    return kept[::-1]


def _history_at(history: History, kept: list[int]) -> History:
    def select(column: list[float], name: str) -> list[float]:
        base = column[kept[0]] if column and name in _FROM_ZERO else 0
        return [column[at] - base if base else column[at] for at in kept] if column else []

    return structs.replace(
        history,
        **{
            name: {key: select(each, name) for key, each in column.items()}
            if isinstance(column, dict)
            else select(column, name)
            for name, column in structs.asdict(history).items()
        },
    )


def _site_since(site: Site, kept: list[int], start: int) -> Site:
    rows: dict[int, tuple[int, int, int, int]] = {}
    earlier_high = 0
    for checkpoint, live, blocks, floor, high in zip(*structs.astuple(site.levels), strict=True):
        index = bisect.bisect_left(kept, checkpoint)
        least = min(floor, rows[index][2]) if index in rows else floor
        rows[index] = live, blocks, least if index else live, max(-1, high - start)
        earlier_high = earlier_high if index else max(earlier_high, live)
    survivors = site.survivors
    return structs.replace(
        site,
        levels=Levels(list(rows), *map(list, zip(*rows.values(), strict=True))),
        survivors=structs.replace(
            survivors, iteration=[max(-1, each - start) for each in survivors.iteration]
        ),
        earlier_high=earlier_high,
        live_at_peak=0 if start else site.live_at_peak,
    )


def _matters(site: Site) -> bool:
    return bool(any(site.levels.live) or site.survivors != Survivors())


def latest_span(recording: Recording, seconds: float) -> Recording:
    """Return the last part of a recording that was counted by the clock."""
    at = recording.history.iteration
    if not at:
        return structs.replace(recording, span_from_seconds=0.0)
    first = max(0, bisect.bisect_right(at, at[-1] - seconds * TICKS_PER_SECOND) - 1)
    kept = _kept_checkpoints(at, first)
    history = _history_at(recording.history, kept)
    return structs.replace(
        recording,
        span_from_seconds=at[first] / TICKS_PER_SECOND,
        history=history,
        sites=list(filter(_matters, (_site_since(it, kept, at[first]) for it in recording.sites))),
        peak=Peak(max(history.rss)) if first else recording.peak,
        series={},
    )
