"""Judges a process that was seen only from outside. Exact counts can show a leak; RSS cannot."""

from collections.abc import Iterator

import numpy as np

from leakhunt._internal.judge.advice import summarise
from leakhunt._internal.judge.outside.leads import (
    count_leads,
    memory_leads,
    memray_leads,
    running_leads,
)
from leakhunt._internal.judge.outside.tracks import LEAST_SECONDS, Rise, rises_of, rss_of, total_of
from leakhunt._internal.judge.shapes.series import floats
from leakhunt._internal.judge.shapes.trend import Shape
from leakhunt._internal.model.axis import TICKS_PER_HOUR, TICKS_PER_SECOND
from leakhunt._internal.model.recording import Kind, Recording
from leakhunt._internal.model.result import Finding, Lead, RunResult, Watched
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.model.watch import (
    ANONYMOUS_MAPPINGS,
    LIBRARY_MAPPINGS,
    Track,
    Watch,
    counts_of,
)

# A pool or a burst of connections easily adds fewer than this.
_LEAST_LEAKED = 20
# The rise must be steady from this share of the watch onwards, and not just at its end.
_LATEST_ONSET_SHARE = 0.6
_LEAST_LATE_READINGS = 8  # as the judge of levels needs, in the second half
_RUN_A_COPY = "run a copy under `leakhunt run -- COMMAND`"
_REMEDIES: dict[Kind, str] = {
    "fd": "Close them on every path, errors included.",
    "thread": "Let them end and join them, or reuse a pool of fixed size.",
    "mmap": "Unmap them when they are done with.",
}


def _is_leak(rise: Rise, end_ticks: float) -> bool:
    trend = rise.trend
    is_steady = trend.shape == Shape.GROWING and trend.low > 0
    is_long = trend.measured_from <= _LATEST_ONSET_SHARE * end_ticks
    return is_steady and is_long and rise.gain >= _LEAST_LEAKED


def _leaking(track: Track, excused: tuple[str, ...] = ()) -> list[Rise]:
    """By group, where a leak stands out from the rest's noise; or else of all groups as one."""
    whole, groups = rises_of(track, excused)
    if whole is None:
        return []
    end_ticks = track.seconds[-1] * TICKS_PER_SECOND
    # One group may rise only because another falls, as when threads are renamed.
    leaks = [each for each in groups if _is_leak(each, end_ticks) and whole.gain > each.gain / 2]
    return leaks or [whole] * _is_leak(whole, end_ticks)


def _finding(kind: Kind, rise: Rise, track: Track, bytes_each: float = 1.0) -> Finding:
    trend = rise.trend
    rate, low, high = (each * bytes_each for each in (trend.rate, trend.low, trend.high))
    names = [name for group in rise.groups for name in track.gained.get(group, [])][:3]
    return Finding(
        kind=kind,
        per_iteration=rate,
        interval=(low, high),
        per_hour=rate * TICKS_PER_HOUR,
        hourly_interval=(low * TICKS_PER_HOUR, high * TICKS_PER_HOUR),
        counted_by="clock",
        since_iteration=round(trend.since),
        stage=None,
        stack=[],
        targets=[] if kind == "thread" else names,
        threads=names if kind == "thread" else [],
        advice=(
            f"Their number rose steadily from {rise.first:,} to {rise.last:,}. {_REMEDIES[kind]} "
            "A pool that is still filling, or rising traffic, looks the same until it levels off. "
            f"To name the line, {_RUN_A_COPY}."
        ),
    )


def _findings(watch: Watch) -> Iterator[Finding]:
    yield from (_finding("thread", each, watch.threads) for each in _leaking(watch.threads))
    for rise in _leaking(watch.mappings, excused=(ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS)):
        sizes = total_of(watch.mapped_bytes, rise.groups)
        if len(sizes) and sizes[-1] > sizes[0] and rise.last > rise.first:
            bytes_each = float(sizes[-1] - sizes[0]) / (rise.last - rise.first)
            yield _finding("mmap", rise, watch.mappings, bytes_each)
    yield from (_finding("fd", each, watch.descriptors) for each in _leaking(watch.descriptors))


def _summarise(recording: Recording, run: RunResult, of_memory: list[Lead]) -> tuple[str, str]:
    assert run.watched is not None
    looked = format_duration(run.seconds)
    if run.findings:
        return summarise(run)
    if run.seconds < LEAST_SECONDS:
        return f"A watch of {looked} is too short to judge.", "Watch for some minutes, under load."
    grown = format_size(sum(each.amount for each in of_memory))
    if any(each.per_hour for each in of_memory):
        stacks = f" For stacks from this one, use `leakhunt attach {run.pid} --memray`."
        return (
            f"Memory grew by {grown} in {looked}: a lead, but no proof.",
            "From outside, a cache or an allocator's slack looks the same. To tell them apart, and "
            f"name the line, {_RUN_A_COPY}."
            + stacks
            * bool(recording.python_version and not recording.sites),
        )
    if any(each.per_hour for each in run.watched.leads):
        return (
            f"Something rose in {looked}, but not steadily enough to call it a leak.",
            f"Watch for longer, or {_RUN_A_COPY}.",
        )
    course = f"Memory grew by {grown} and stopped" if of_memory else "Nothing kept growing"
    return (
        f"{course} in {looked}, but level RSS does not rule out a leak.",
        "A leak fills freed memory before RSS moves. Watch for longer, under load, or "
        f"{_RUN_A_COPY}, which counts live blocks.",
    )


def _sparse_notes(watch: Watch, seconds: float) -> list[str]:
    sparse = [
        name
        for name, track in counts_of(watch).items()
        if track.seconds and sum(at >= seconds / 2 for at in track.seconds) < _LEAST_LATE_READINGS
    ]
    if not sparse or seconds < LEAST_SECONDS:
        return []
    return [f"Its {' and '.join(sparse)} were read too seldom to show a leak. Watch for longer."]


def judge_watched(recording: Recording, watch: Watch, run: RunResult) -> RunResult:
    """Completes `run`. Its verdict is `leak` or `inconclusive`: nothing here can clear a heap."""
    if seconds := watch.totals.seconds:
        rss = rss_of(watch.totals)
        run.seconds, run.rss = seconds[-1], int(rss[-1])
        run.iterations = round(run.seconds * TICKS_PER_SECOND)
        run.steady_rss = int(np.median(rss[floats(seconds) >= 0.75 * run.seconds]))
    run.peak_descriptors = int(total_of(watch.descriptors).max(initial=0))
    run.peak_threads = int(total_of(watch.threads).max(initial=0))
    run.findings = list(_findings(watch))
    run.verdict = "leak" if run.findings else "inconclusive"
    of_memory = memory_leads(watch)
    leads = [*of_memory, *count_leads(watch, run.findings)]
    leads += running_leads(recording, watch) if of_memory else []
    by_kind = watch.resident if watch.resident.seconds else watch.totals
    run.watched = Watched(
        resident={kind: levels[-1] for kind, levels in by_kind.levels.items()},
        leads=leads + memray_leads(recording, watch),
    )
    run.summary, run.advice = _summarise(recording, run, of_memory)
    run.notes += _sparse_notes(watch, run.seconds)
    return run
