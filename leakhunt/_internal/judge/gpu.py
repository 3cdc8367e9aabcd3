"""Judges a process's GPU memory, of which only the total can be seen.

The driver hands out memory in large pieces, and frameworks keep what they have once needed. So a
leak is a staircase, and so is a healthy cache: only the timing of the steps tells them apart.
"""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from leakhunt._internal.judge.advice import KIND_NAMES, where
from leakhunt._internal.judge.findings import finding_of, gravity
from leakhunt._internal.judge.plateaus import OPEN_REASONS, growth_of, judge_fade
from leakhunt._internal.judge.shapes.by_age import judge_by_age
from leakhunt._internal.judge.shapes.by_level import judge_by_level, judge_by_steps, lasting
from leakhunt._internal.judge.shapes.series import (
    Floats,
    Shape,
    Suspect,
    Trend,
    floats,
    gravest,
    share_of,
)
from leakhunt._internal.judge.thresholds import Age, Device, Span
from leakhunt._internal.model.axis import axis_of
from leakhunt._internal.model.gpu import GpuHistory, GpuReading, GpuUse
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.result import Figure, RunResult

NOTHING_IN_STEP = "Nothing on the host grows in step with it."


def _longest_loan(at: Floats, live: Floats, floor: Floats) -> float:
    """Return the most iterations for which memory was held and then given back."""
    falls_below = np.triu(floor[None, :] < live[:, None], 1)
    return float((at[falls_below.argmax(axis=1)] - at)[falls_below.any(axis=1)].max(initial=0))


def _by_windows(at: Floats, least: Floats) -> Trend:
    windows = np.array_split(np.arange(len(at))[::-1], min(Device.WINDOWS, len(at)))
    lowest = [window[np.argmin(least[window])] for window in reversed(windows)]
    return judge_by_level(at[lowest], least[lowest], least[lowest])


def _doubtful(gain: float, since: float, end: float, text: str, *figures: Figure) -> Trend:
    rate = max(0.0, float(gain / (end - since)))
    return Trend(Shape.UNCLEAR, rate, 0.0, rate, since, end).because("gpu", text, *figures)


def _keeps_time(step_at: Floats, rises: Floats, end: float) -> bool:
    """Say whether the last three steps, too few for proof, are timed as a leak's would be."""
    if len(step_at) < 3 or step_at[-1] - step_at[-3] < Device.LEAST_COVERED_SHARE * end:
        return False
    waits = np.diff(step_at[-3:])
    slopes = rises[-2:] / waits
    next_wait = waits[-1] * max(1, rises[-1] / rises[-2])
    return bool(
        slopes.max() < Device.PACE_TOLERANCE * slopes.min()
        and end - step_at[-1] < Device.PACE_TOLERANCE * next_wait
    )


def _is_arena(rises: Floats) -> bool:
    factors = rises[-3:] / rises[-4:-1]
    return bool(
        factors.min() >= Device.LEAST_ARENA_FACTOR
        and factors.max() < Device.PACE_TOLERANCE * factors.min()
    )


def _by_timing(step_at: Floats, rises: Floats, start: float, end: float) -> list[Trend]:
    weight = np.minimum(rises / np.median(rises), Device.MOST_STEP_WEIGHT)
    late_steps = (step_at > (start + end) / 2).sum()
    late = Figure("steps in the second half", late_steps, Device.LEAST_LATE_STEPS)
    text = "It rose in steps that are too few or too uneven for a leak, as a cache does."
    trends = [Trend(Shape.LEVELLED, since=step_at[0], until=step_at[-1]).because("gpu", text, late)]
    if late_steps >= Device.LEAST_LATE_STEPS:
        trends.append(judge_by_age(step_at, weight, rises / weight, start, end))
    by_steps = judge_by_steps(step_at, np.cumsum(rises), end)
    # A short stretch of any fade has even steps.
    is_long = by_steps.since < Device.EARLY_SHARE * end
    is_many = (step_at > by_steps.since).sum() >= Device.LEAST_EVEN_STEPS
    if by_steps.in_steps and (_is_arena(rises) or (is_long and is_many)):
        trends.append(by_steps)
    if max(each.shape for each in trends) == Shape.LEVELLED and _keeps_time(step_at, rises, end):
        text = "Its last three steps keep the time that a leak would, but are too few to prove one."
        trends.append(_doubtful(rises[-2:].sum(), step_at[-3], step_at[-1], text, late))
    return trends


def judge_gpu_shape(at: Floats, live: Floats, floor: Floats) -> Trend:
    """Judge a series of readings. `floor` is the least since the reading before."""
    loan = _longest_loan(at, live, floor)
    start, end = at[0], at[-1] - Age.KEPT_AGE_FACTOR * loan + 1
    if len(at) < Device.LEAST_READINGS and np.ptp(live[len(at) // 2 :]):
        readings = Figure("readings", len(at), Device.LEAST_READINGS)
        text = "It was read too seldom to tell a cache from a leak."
        return _doubtful(live[-1] - live[0], start, at[-1], text, readings)
    rises = np.diff(lasting(floor, live))
    is_step = (rises > 0) & (at[1:] < end)
    is_late = (at[1:] > (start + end) / 2) & (at[1:] < end)
    late_rises = (rises[at[1:] > (start + at[-1]) / 2] > 0).sum()
    step_at, rises = at[1:][is_step], rises[is_step]
    trends = [_by_windows(at, floor if loan else live)]
    if is_step[is_late].sum() > Device.MOST_STEPPING_SHARE * is_late.sum():
        is_recent = step_at[-1] > end - Device.TAIL_SHARE * (end - start)
        if trends[0].shape <= Shape.LEVELLED and is_recent:
            trends.append(_doubtful(rises.sum(), start, end, "It was still rising near the end."))
    elif len(step_at):
        trends += _by_timing(step_at, rises, start, end)
    is_covered = at[-1] - start >= Device.LEAST_COVERED_SHARE * at[-1]
    is_convincing = late_rises >= Device.CONVINCING_LATE_STEPS
    text = "It rose too seldom, or was read over too little of the run, to prove a leak."
    figures = (
        Figure("rises in the second half", late_rises, Device.CONVINCING_LATE_STEPS),
        share_of(
            "share of the run that was read", 1 - start / max(1, at[-1]), Device.LEAST_COVERED_SHARE
        ),
    )
    for index, trend in enumerate(trends):
        if not (is_covered and (is_convincing or trend.in_steps)):
            trends[index] = trend.at_most(Shape.UNCLEAR, "gpu", text, *figures)
    return gravest(trends)


def readings_at(history: GpuHistory, iterations: Sequence[int]) -> list[GpuReading | None]:
    """Return the latest reading as of each of the iterations."""
    latest = np.searchsorted([each.iteration for each in history.readings], iterations, "right")
    return [history.readings[index - 1] if index else None for index in latest]


def describe_gpu(history: GpuHistory | None) -> GpuUse | None:
    if history is None:
        return None
    shares = [each.utilisation for each in history.readings if each.utilisation is not None]
    return GpuUse(
        memory=history.readings[-1].memory if history.readings else None,
        peak=history.peak,
        utilisation=round(statistics.fmean(shares), 3) if shares else None,
        devices=history.devices,
        unknown=history.unknown,
    )


def _advise(trend: Trend, run: RunResult) -> str:
    no_stack = "The driver gives only a total, so there is no stack."
    slack = Device.SAME_ONSET_SHARE * run.iterations
    in_step = [each for each in run.findings if abs(each.since_iteration - trend.since) <= slack]
    # An arena's first doublings are too quick to be seen, so its growth seems to begin late.
    in_step = in_step or (run.findings if trend.in_steps else [])
    if not in_step:
        return f"{no_stack} {NOTHING_IN_STEP}"
    # What owns device memory is most often a Python object, however small that is itself.
    host = max(in_step, key=lambda each: (bool(each.place), each.kind == "python"))
    return (
        f"{no_stack} The leak of {KIND_NAMES[host.kind]}{where(host)} grows in step with it, and "
        "may be what keeps it. Fix that first, and soak again."
    )


def add_gpu_growth(recording: Recording, run: RunResult) -> None:
    """Add GPU growth to the run's findings, its undecided growth or its levelled growth."""
    history, warmup = recording.gpu or GpuHistory(), recording.warmup_iterations or 0
    rows = [
        (each.iteration, each.memory, each.floor)
        for each in history.readings
        if each.memory is not None and each.floor is not None and each.iteration >= warmup
    ]
    if len(rows) < Span.LEAST_CHECKPOINTS:
        return
    at, live, floor = map(floats, zip(*rows, strict=True))
    trend = judge_gpu_shape(at, live, floor)
    if trend.shape == Shape.GROWING:
        finding = finding_of(recording, "gpu", trend)
        finding.targets, finding.advice = history.devices, _advise(trend, run)
        run.findings.append(finding)
        run.findings.sort(key=gravity, reverse=True)
        if run.findings[0].kind == "gpu":
            run.seconds_to_limit = None  # the host's, which would be read as this leak's
        return
    grown = live.max() - live[at <= max(at[0], Span.START_UP_SHARE * at[-1])].max()
    amount = max(grown, live[-1] - live[0])
    reason = f"stopped growing near {axis_of(recording).moment(trend.until)}" if grown else ""
    if trend.shape == Shape.SLOWING:
        trend = judge_fade(Suspect("gpu", trend, (), live, 0.0, frozenset()), run.iterations)
        reason = "has all but stopped"
    if trend.shape in OPEN_REASONS:
        run.undecided.append(growth_of("gpu", amount, trend, OPEN_REASONS[trend.shape]))
    elif trend.shape == Shape.LEVELLED and reason:
        run.levelled.append(growth_of("gpu", amount, trend, reason))


def overlay_gpu(workers: Sequence[Recording], iterations: int) -> GpuHistory | None:
    """Take the workers' median. In a mean, one step in each life would add up to a slope."""
    histories = [worker.gpu for worker in workers if worker.gpu]
    if not histories:
        return None
    longest = max(histories, key=lambda each: len(each.readings))
    pooled = histories if len(histories) >= Device.LEAST_POOLED_LIVES else [longest]
    ages = {each.iteration for history in pooled for each in history.readings}
    at = sorted(age for age in ages if age < iterations)
    at = at[:: 1 + len(at) // Device.MOST_OVERLAID_READINGS]
    readings = []
    for iteration, *found in zip(at, *(readings_at(each, at) for each in histories), strict=True):
        memory, floor, utilisation = (
            _median([getattr(each, name) for each in found if each])
            for name in ("memory", "floor", "utilisation")
        )
        readings.append(GpuReading(iteration, memory, floor, utilisation))
    return GpuHistory(
        readings=readings,
        peak=max((each.peak for each in histories if each.peak), default=None),
        devices=list(dict.fromkeys(name for each in histories for name in each.devices)),
        unknown=next((each.unknown for each in histories if each.unknown), None),
    )


def _median(values: list[Any]) -> Any:
    known = [each for each in values if each is not None]
    return statistics.median_low(known) if known else None
