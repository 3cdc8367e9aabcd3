"""The shape of each group's level, in a track of a watched process."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from leakhunt._internal.judge.shapes.by_level import judge_by_level
from leakhunt._internal.judge.shapes.series import floats
from leakhunt._internal.judge.shapes.trend import Floats, Shape, Trend
from leakhunt._internal.model.axis import TICKS_PER_SECOND
from leakhunt._internal.model.watch import Track

LEAST_SECONDS = 2.0
_LEAST_READINGS = 4
# Growth that comes in bursts has stopped only if it has paused for this much longer than before.
_OVERDUE_FACTOR = 1.5
_RECENT_SHARE = 0.2  # of the watch: a shorter pause is never an end


@dataclass(frozen=True)
class Rise:
    groups: list[str]
    trend: Trend  # by the tick
    first: int
    last: int
    gain: int  # of its floor, from the first quarter of the watch to the end
    per_hour: float  # over the second half; 0 if it has stopped


def total_of(track: Track, groups: Iterable[str] | None = None, of_floors: bool = False) -> Floats:
    columns = track.floors if of_floors else track.levels
    chosen = [columns[name] for name in (columns if groups is None else groups) if name in columns]
    return sum(map(floats, chosen), np.zeros(len(track.seconds)))


def rss_of(track: Track) -> Floats:
    return total_of(track, set(track.levels) - {"swap"})


def _has_only_paused(at: Floats, live: Floats, gain: float) -> bool:
    """By when it made its new highs, leaving out those that are a mere trickle."""
    high = np.maximum.accumulate(live)
    steps = np.floor((high - high[0]) / max(1.0, gain / 20))
    highs_at = at[1:][np.diff(steps) > 0]
    longest_pause = np.diff(highs_at).max(initial=0)
    patience = max(_RECENT_SHARE * at[-1], _OVERDUE_FACTOR * longest_pause)
    return bool(len(highs_at) and at[-1] - highs_at[-1] <= patience)


def rise_of(track: Track, groups: list[str]) -> Rise:
    at = floats(track.seconds) * TICKS_PER_SECOND
    live, floor = total_of(track, groups), total_of(track, groups, of_floors=True)
    trend = judge_by_level(at, live, floor)
    # Floors, so that the last tooth of a saw is no gain. A steady rise has earned its last level.
    is_rising = trend.shape > Shape.LEVELLED
    late = live[-1] if is_rising else floor[at >= 0.85 * at[-1]].min()
    gain = late - floor[at <= max(at[0], at[-1] / 4)].min()
    late_gain = live[-1] - np.interp(at[-1] / 2, at, live)
    is_open = is_rising or _has_only_paused(at, live, gain)
    per_hour = max(0.0, float(late_gain)) * 3600 / (track.seconds[-1] / 2) * is_open
    return Rise(groups, trend, int(live[0]), int(live[-1]), int(gain), float(per_hour))


def can_be_judged(track: Track) -> bool:
    return len(track.seconds) >= _LEAST_READINGS and track.seconds[-1] >= LEAST_SECONDS


def rises_of(track: Track, left_out: tuple[str, ...] = ()) -> tuple[Rise | None, list[Rise]]:
    """Of all groups together, and of each, the greatest gain first. None in a short track."""
    if not can_be_judged(track):
        return None, []
    each = [rise_of(track, [name]) for name in track.levels if name not in left_out]
    each.sort(key=lambda rise: -rise.gain)
    return rise_of(track, [rise.groups[0] for rise in each]), each
