"""Judges the shape of a process's GPU memory, of which only the total can be seen.

The driver hands out memory in large pieces, and frameworks keep what they have once needed. So a
leak is a staircase, and so is a healthy cache: only the timing of the steps tells them apart.
"""

from dataclasses import replace

import numpy as np

from leakhunt._internal.judge.shapes.by_age import judge_by_age
from leakhunt._internal.judge.shapes.by_level import judge_by_level, lasting
from leakhunt._internal.judge.shapes.by_steps import judge_by_steps
from leakhunt._internal.judge.shapes.trend import Floats, Shape, Trend

# The level is judged by the least of each window, which leaves out what a request only borrows.
_WINDOWS = 32
# A step counts as kept once it is this much older than anything that was given back.
_KEPT_AGE_FACTOR = 1.25
# If more of the readings than this are steps, their timing is the readings' and says nothing.
_MOST_STEPPING_SHARE = 0.4
# One huge step would make every test of steadiness blind.
_MOST_STEP_WEIGHT = 10
# An arena doubles. A cache that follows the largest request adds steps that are only a bit higher.
_LEAST_ARENA_FACTOR = 1.5
# Steps at each new largest request come 0.7 times in a run's second half, whatever its length.
_LEAST_LATE_STEPS = 3
# A fragmenting cache has several there too, so steps that keep no time prove a leak only if many.
_CONVINCING_LATE_STEPS = 12
# Even steps prove one if there are this many, and they began in this first part of the run.
_LEAST_EVEN_STEPS = 6
_EARLY_SHARE = 0.2
# Readings are late by up to their interval, so steps that keep time seem to do so only roughly.
_PACE_TOLERANCE = 1.3
# Memory that kept rising into this last part of the run is never cleared.
_TAIL_SHARE = 0.1
# Fewer readings than this cannot tell a cache from a leak.
_LEAST_READINGS = 24
# Less of the run is no trend: a process that came to the GPU late is still warming up there.
_LEAST_COVERED_SHARE = 0.25


def _longest_loan(at: Floats, live: Floats, floor: Floats) -> float:
    """The most iterations for which memory was held and then given back."""
    falls_below = np.triu(floor[None, :] < live[:, None], 1)
    return float((at[falls_below.argmax(axis=1)] - at)[falls_below.any(axis=1)].max(initial=0))


def _by_windows(at: Floats, least: Floats) -> Trend:
    windows = np.array_split(np.arange(len(at))[::-1], min(_WINDOWS, len(at)))
    lowest = [window[np.argmin(least[window])] for window in reversed(windows)]
    return judge_by_level(at[lowest], least[lowest], least[lowest])


def _doubtful(gain: float, since: float, end: float) -> Trend:
    rate = max(0.0, float(gain / (end - since)))
    return Trend(Shape.UNCLEAR, rate, 0.0, rate, since, end)


def _keeps_time(step_at: Floats, rises: Floats, end: float) -> bool:
    """Whether the last three steps, too few to prove a leak, are at least what one would give."""
    if len(step_at) < 3 or step_at[-1] - step_at[-3] < _LEAST_COVERED_SHARE * end:
        return False
    waits = np.diff(step_at[-3:])
    slopes = rises[-2:] / waits
    next_wait = waits[-1] * max(1, rises[-1] / rises[-2])
    return bool(
        slopes.max() < _PACE_TOLERANCE * slopes.min()
        and end - step_at[-1] < _PACE_TOLERANCE * next_wait
    )


def _is_arena(rises: Floats) -> bool:
    factors = rises[-3:] / rises[-4:-1]
    return bool(
        factors.min() >= _LEAST_ARENA_FACTOR and factors.max() < _PACE_TOLERANCE * factors.min()
    )


def _by_timing(step_at: Floats, rises: Floats, start: float, end: float) -> list[Trend]:
    weight = np.minimum(rises / np.median(rises), _MOST_STEP_WEIGHT)
    trends = [Trend(Shape.LEVELLED, since=step_at[0], until=step_at[-1])]
    if (step_at > (start + end) / 2).sum() >= _LEAST_LATE_STEPS:
        trends.append(judge_by_age(step_at, weight, rises / weight, start, end))
    by_steps = judge_by_steps(step_at, np.cumsum(rises), end)
    # A short stretch of any fade has even steps.
    is_long = by_steps.since < _EARLY_SHARE * end
    is_many = (step_at > by_steps.since).sum() >= _LEAST_EVEN_STEPS
    if by_steps.in_steps and (_is_arena(rises) or (is_long and is_many)):
        trends.append(by_steps)
    if max(each.shape for each in trends) == Shape.LEVELLED and _keeps_time(step_at, rises, end):
        trends.append(_doubtful(rises[-2:].sum(), step_at[-3], step_at[-1]))
    return trends


def judge_gpu_shape(at: Floats, live: Floats, floor: Floats) -> Trend:
    """`floor` is the least since the reading before."""
    loan = _longest_loan(at, live, floor)
    start, end = at[0], at[-1] - _KEPT_AGE_FACTOR * loan + 1
    if len(at) < _LEAST_READINGS and np.ptp(live[len(at) // 2 :]):
        return _doubtful(live[-1] - live[0], start, at[-1])
    rises = np.diff(lasting(floor, live))
    is_step = (rises > 0) & (at[1:] < end)
    is_late = (at[1:] > (start + end) / 2) & (at[1:] < end)
    is_convincing = (rises[at[1:] > (start + at[-1]) / 2] > 0).sum() >= _CONVINCING_LATE_STEPS
    step_at, rises = at[1:][is_step], rises[is_step]
    trends = [_by_windows(at, floor if loan else live)]
    if is_step[is_late].sum() > _MOST_STEPPING_SHARE * is_late.sum():
        if trends[0].shape <= Shape.LEVELLED and step_at[-1] > end - _TAIL_SHARE * (end - start):
            trends.append(_doubtful(rises.sum(), start, end))
    elif len(step_at):
        trends += _by_timing(step_at, rises, start, end)
    is_covered = at[-1] - start >= _LEAST_COVERED_SHARE * at[-1]
    trends = [
        each
        if is_covered and (is_convincing or each.in_steps)
        else replace(each, shape=min(each.shape, Shape.UNCLEAR))
        for each in trends
    ]
    return max(trends, key=lambda each: each.shape)
