"""Judges the series that have no stacks: those of sources, and those that `attach` reads.

An exact count leaks if it rises steadily. Bytes are harder: drivers and pools take them in large
pieces, and frameworks keep what they have once needed. So a leak is a staircase, and so is a
healthy cache, and only the timing of the steps tells them apart.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..model.axis import TICKS_PER_SECOND
from ..model.domains import DOMAINS, Domain
from ..model.recording import Recording
from ..model.result import Figure, Finding, GpuUse, RunResult
from ..model.series import MEMORY, Series
from .advice import where
from .findings import finding_of, gravity
from .plateaus import growth_of, reason_for
from .shapes.by_age import judge_by_age
from .shapes.by_level import judge_by_level, judge_by_steps, lasting
from .shapes.fade import judge_fade
from .shapes.quiet import check_quiet
from .shapes.series import Suspect
from .shapes.trend import Floats, Shape, Trend, floats, gravest, share_of
from .thresholds import Age, Attached, Span, Staircase, Steps

NOTHING_IN_STEP = "Nothing in the process's ordinary memory grows in step with it."
RUN_A_COPY = "run a copy under `leakhunt run -- COMMAND`"
_NAMES_SHOWN = 3
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Rise:
    """The course of some of a series' groups, added up."""

    groups: list[str]
    at: Floats  # iterations or ticks
    live: Floats
    trend: Trend
    gain: int  # of its floor, from the first quarter of the series to the end


def total_of(
    series: Series, groups: Iterable[str] | None = None, of_floors: bool = False
) -> Floats:
    """Add the groups up, at each reading. An unknown total is NaN."""
    columns = series.floors if of_floors else series.levels
    chosen = [columns[name] for name in (columns if groups is None else groups) if name in columns]
    return sum((np.array(each, dtype=float) for each in chosen), np.zeros(len(series.at)))


def values_at(series: Series, column: Sequence[_Value], at: Sequence[float]) -> list[_Value | None]:
    """Return the column's latest value as of each position."""
    return [
        column[index - 1] if index else None for index in np.searchsorted(series.at, at, "right")
    ]


def can_be_judged(series: Series) -> bool:
    if series.axis == "seconds":
        return len(series.at) >= Attached.LEAST_READINGS and series.at[-1] >= Attached.LEAST_SECONDS
    return len(series.at) >= Span.LEAST_CHECKPOINTS


def _longest_loan(at: Floats, live: Floats, floor: Floats) -> float:
    """Return the most iterations for which memory was held and then given back."""
    falls_below = np.triu(floor[None, :] < live[:, None], 1)
    return float((at[falls_below.argmax(axis=1)] - at)[falls_below.any(axis=1)].max(initial=0))


def _by_windows(at: Floats, least: Floats) -> Trend:
    windows = np.array_split(np.arange(len(at))[::-1], min(Staircase.WINDOWS, len(at)))
    lowest = [window[np.argmin(least[window])] for window in reversed(windows)]
    return judge_by_level(at[lowest], least[lowest], least[lowest])


def _judge_staircase(at: Floats, live: Floats, floor: Floats) -> Trend:
    """Judge a total of bytes. `floor` is the least since the reading before."""
    loan = _longest_loan(at, live, floor)
    start, end = at[0], at[-1] - Age.KEPT_AGE_FACTOR * loan + 1
    rises = np.diff(lasting(floor, live))
    late_rises = (rises[at[1:] > (start + at[-1]) / 2] > 0).sum()
    is_step = (rises > 0) & (at[1:] < end)
    step_at, rises = at[1:][is_step], rises[is_step]
    trends = [_by_windows(at, floor if loan else live)]
    # If most readings are steps, their timing is only that of the readings.
    if 0 < Span.LEAST_CHECKPOINTS * len(step_at) < len(at):
        weight = np.minimum(rises / np.median(rises), Age.MOST_SAMPLES_FACTOR)
        trends.append(judge_by_age(step_at, weight, rises / weight, start, end))
        trends.append(judge_by_steps(step_at, np.cumsum(rises), end))
    read_share = 1 - start / max(1, at[-1])
    text = "It rose too seldom, or was read over too little of the run, to prove a leak."
    figures = (
        Figure("rises in the second half", late_rises, Staircase.CONVINCING_LATE_STEPS),
        share_of("share of the run that was read", read_share, Staircase.LEAST_COVERED_SHARE),
    )
    for index, trend in enumerate(trends):
        # A short stretch of any fade has even steps, but not one that spans the run.
        is_even = trend.in_steps and (step_at > trend.since).sum() >= 2 * Steps.SLOPES_NEEDED
        is_proven = (
            late_rises >= Staircase.CONVINCING_LATE_STEPS
            or trend.step_factor >= Steps.LEAST_DOUBLING_FACTOR
            or (is_even and trend.since < Steps.LEAST_COVERED_SHARE * end)
        )
        if not (is_proven and read_share >= Staircase.LEAST_COVERED_SHARE):
            trends[index] = trend.at_most(Shape.UNCLEAR, "staircase", text, *figures)
    return gravest(trends)


def rises_of(
    series: Series,
    left_out: tuple[str, ...] = (),
    judge: Callable[[Floats, Floats, Floats], Trend] = judge_by_level,
) -> tuple[Rise | None, list[Rise]]:
    """Return the rise of all groups together, and of each, greatest first. None if too short."""
    if not can_be_judged(series):
        return None, []
    at = floats(series.at) * (TICKS_PER_SECOND if series.axis == "seconds" else 1)

    def rise_of(groups: list[str]) -> Rise:
        live, floor = total_of(series, groups), total_of(series, groups, of_floors=True)
        trend = judge(at, live, floor)
        # Floors keep the last tooth of a saw from counting. A real rise counts in full.
        last_floor = floor[at >= Attached.LATE_FROM_SHARE * at[-1]].min()
        late = live[-1] if trend.shape > Shape.LEVELLED else last_floor
        gain = late - floor[at <= max(at[0], at[-1] / 4)].min()
        return Rise(groups, at, live, trend, int(gain))

    each = [rise_of([name]) for name in series.levels if name not in left_out]
    each.sort(key=lambda rise: -rise.gain)
    return each[0] if len(each) == 1 else rise_of([rise.groups[0] for rise in each]), each


def _is_leak(domain: Domain, rise: Rise) -> bool:
    trend = rise.trend
    is_steady = trend.low > 0 and trend.measured_from <= Attached.LATEST_ONSET_SHARE * rise.at[-1]
    is_proven = not domain.is_counted or (is_steady and rise.gain >= domain.least_growth)
    return trend.shape == Shape.GROWING and is_proven


def _advise(domain: Domain, rise: Rise, run: RunResult) -> str:
    if run.mode == "attached":
        return (
            f"Their number rose steadily from {rise.live[0]:,.0f} to {rise.live[-1]:,.0f}. "
            f"{domain.remedy} A pool that is still filling, or rising traffic, looks the same "
            f"until it levels off. To name the line, {RUN_A_COPY}."
        )
    no_stack = (
        f"{domain.reader[0].upper()}{domain.reader[1:]} gives only a total, so there is no stack."
    )
    slack, trend = Staircase.SAME_ONSET_SHARE * run.iterations, rise.trend
    in_step = [each for each in run.findings if abs(each.since_iteration - trend.since) <= slack]
    # An arena's first doublings are too quick to be seen, so its growth seems to begin late.
    in_step = in_step or (run.findings if trend.in_steps else [])
    if not in_step:
        return f"{no_stack} {domain.remedy or NOTHING_IN_STEP}"
    # What owns such memory is most often a Python object, however small that is itself.
    host = max(in_step, key=lambda each: (bool(each.place), each.kind == "python"))
    return (
        f"{no_stack} The leak of {DOMAINS[host.kind].name}{where(host)} grows in step with it, and "
        "may be what keeps it. Fix that first, and soak again."
    )


def _finding(recording: Recording, domain: Domain, rise: Rise, run: RunResult) -> Finding | None:
    trend = rise.trend
    if domain.is_counted:
        gain = Figure("rise in their number", rise.gain, domain.least_growth)
        trend = trend.because(
            "count", "Their exact number rose steadily, by more than a burst.", gain
        )
    if domain.sizes_in:
        sizes = total_of(recording.series[domain.sizes_in], rise.groups)
        if not (len(sizes) and sizes[-1] > sizes[0] and rise.live[-1] > rise.live[0]):
            return None
        trend = trend.scaled((sizes[-1] - sizes[0]) / (rise.live[-1] - rise.live[0]))
    finding = finding_of(recording, domain.kind, trend)
    by_group = recording.series[domain.kind].names
    names = [name for group in rise.groups for name in by_group.get(group, [])]
    names = names[:_NAMES_SHOWN] if len(rise.groups) > 1 else names
    finding.threads, finding.targets = (names, []) if domain.unit == "threads" else ([], names)
    finding.advice = _advise(domain, rise, run)
    return finding


def _add_other_growth(recording: Recording, domain: Domain, rise: Rise, run: RunResult) -> None:
    at, live, kind = rise.at, rise.live, domain.kind
    trend = rise.trend.at_most(Shape.UNCLEAR, "count", "It rose too little or too late for a leak.")
    trend = judge_fade(recording, Suspect(kind, check_quiet(recording, kind, trend), live), at)
    grown = live.max() - live[at <= max(at[0], Span.START_UP_SHARE * at[-1])].max()
    growth = growth_of(
        kind, max(grown, live[-1] - live[0]), trend, reason_for(recording, kind, trend)
    )
    if trend.shape > Shape.LEVELLED:
        run.undecided.append(growth)
    elif trend.shape == Shape.LEVELLED and grown:
        run.levelled.append(growth)


def add_series_growth(recording: Recording, run: RunResult) -> None:
    """Add each series' growth to the run, as a finding or as undecided or levelled growth."""
    for name, stored in recording.series.items():
        if not (domain := DOMAINS.get(name)):
            continue  # it only supports another series
        is_known = ~np.isnan(total_of(stored) + total_of(stored, of_floors=True))
        is_warm = floats(stored.at) >= (recording.warmup_iterations or 0)
        series = stored.select(np.flatnonzero(is_known & is_warm).tolist())
        judge = judge_by_level if domain.is_counted else _judge_staircase
        whole, groups = rises_of(series, domain.excused_groups, judge)
        if whole is None or (not domain.is_counted and np.ptp(whole.live) < domain.least_growth):
            continue
        # One group may rise only because another falls, as when threads are renamed.
        leaks = [each for each in groups if _is_leak(domain, each) and whole.gain > each.gain / 2]
        leaks = leaks or [whole] * _is_leak(domain, whole)
        run.findings += filter(None, [_finding(recording, domain, each, run) for each in leaks])
        if run.mode == "attached":
            continue  # an attached process's other growth is reported as leads
        run.findings.sort(key=gravity, reverse=True)
        if not leaks:
            _add_other_growth(recording, domain, whole, run)


def describe_gpu(series: Series | None) -> GpuUse | None:
    if series is None:
        return None
    busy = [each for each in series.shares.get("utilisation", ()) if each is not None]
    return GpuUse(
        memory=next(reversed(series.levels.get(MEMORY, [])), None),
        peak=series.peak,
        utilisation=round(statistics.fmean(busy), 3) if busy else None,
        devices=series.names.get(MEMORY, []),
        unknown=series.unknown,
    )
