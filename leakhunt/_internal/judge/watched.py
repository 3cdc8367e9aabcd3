"""Judges a process that was seen only from outside. Exact counts can show a leak; RSS cannot."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import mul

import numpy as np

from leakhunt._internal.judge.advice import culprit, short_place
from leakhunt._internal.judge.findings import finding_of
from leakhunt._internal.judge.shapes.by_level import judge_by_level
from leakhunt._internal.judge.shapes.series import Floats, Shape, Trend, floats, place_in
from leakhunt._internal.judge.thresholds import Attached, Level, Span
from leakhunt._internal.model.axis import TICKS_PER_SECOND
from leakhunt._internal.model.names import short_path
from leakhunt._internal.model.recording import Frame, Kind, Recording
from leakhunt._internal.model.result import Figure, Finding, Lead, RunResult, Watched
from leakhunt._internal.model.units import format_duration, format_number, format_size
from leakhunt._internal.model.watch import (
    ANONYMOUS_MAPPINGS,
    LIBRARY_MAPPINGS,
    Track,
    Watch,
    counts_of,
)

RESIDENT_NAMES = {
    "heap": "Heap",
    "anonymous": "Anonymous and arenas",
    "stacks": "Stacks",
    "files": "Files",
    "shared": "Shared",
    "swap": "Swapped out",
}
_STACKS_SHOWN = 3
_RUN_A_COPY = "run a copy under `leakhunt run -- COMMAND`"
_REMEDIES: dict[Kind, str] = {
    "fd": "Close them on every path, errors included.",
    "thread": "Let them end and join them, or reuse a pool of fixed size.",
    "mmap": "Unmap them when they are done with.",
}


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
    """Say whether the level made a new high recently, leaving out a mere trickle."""
    high = np.maximum.accumulate(live)
    steps = np.floor((high - high[0]) / max(1.0, gain / Attached.HIGHS))
    highs_at = at[1:][np.diff(steps) > 0]
    longest_pause = np.diff(highs_at).max(initial=0)
    patience = max(Attached.RECENT_SHARE * at[-1], Attached.OVERDUE_FACTOR * longest_pause)
    return bool(len(highs_at) and at[-1] - highs_at[-1] <= patience)


def rise_of(track: Track, groups: list[str]) -> Rise:
    at = floats(track.seconds) * TICKS_PER_SECOND
    live, floor = total_of(track, groups), total_of(track, groups, of_floors=True)
    trend = judge_by_level(at, live, floor)
    # Floors, so that the last tooth of a saw is no gain. A steady rise has earned its last level.
    is_rising = trend.shape > Shape.LEVELLED
    late = live[-1] if is_rising else floor[at >= Attached.LATE_FROM_SHARE * at[-1]].min()
    gain = late - floor[at <= max(at[0], at[-1] / 4)].min()
    late_gain = live[-1] - np.interp(at[-1] / 2, at, live)
    is_open = is_rising or _has_only_paused(at, live, gain)
    per_hour = max(0.0, float(late_gain)) * 3600 / (track.seconds[-1] / 2) * is_open
    return Rise(groups, trend, int(live[0]), int(live[-1]), int(gain), float(per_hour))


def can_be_judged(track: Track) -> bool:
    return (
        len(track.seconds) >= Attached.LEAST_READINGS
        and track.seconds[-1] >= Attached.LEAST_SECONDS
    )


def rises_of(track: Track, left_out: tuple[str, ...] = ()) -> tuple[Rise | None, list[Rise]]:
    """Return the rise of all groups together, and of each, greatest first. None if too short."""
    if not can_be_judged(track):
        return None, []
    each = [rise_of(track, [name]) for name in track.levels if name not in left_out]
    each.sort(key=lambda rise: -rise.gain)
    return rise_of(track, [rise.groups[0] for rise in each]), each


def _course(rise: Rise, hourly: str) -> str:
    return (
        f"and was still rising, at {hourly} an hour"
        if rise.per_hour
        else "and was level at the end"
    )


def memory_leads(watch: Watch) -> list[Lead]:
    track = watch.resident if can_be_judged(watch.resident) else watch.totals
    whole, kinds = rises_of(track)
    # Pages that are swapped out or in only move from one kind to another.
    least_bytes = max(
        Attached.LEAST_LEAD_BYTES, Attached.LEAST_LEAD_SHARE * (whole.last if whole else 0)
    )
    if whole is None or whole.gain < least_bytes:
        return []
    leads = []
    for rise in kinds:
        if rise.gain >= least_bytes:
            (kind,) = rise.groups
            text = (
                f"{RESIDENT_NAMES.get(kind, kind)}: grew by {format_size(rise.gain)}, "
                f"{_course(rise, format_size(rise.per_hour))}"
            )
            leads.append(Lead(source=kind, text=text, amount=rise.gain, per_hour=rise.per_hour))
    return leads


def count_leads(watch: Watch, findings: list[Finding]) -> list[Lead]:
    leads = []
    for kind, source, track in (
        ("fd", "descriptors", watch.descriptors),
        ("thread", "threads", watch.threads),
        ("mmap", "mappings", watch.mappings),
    ):
        whole, _ = rises_of(track, left_out=(LIBRARY_MAPPINGS,) * (kind == "mmap"))
        # Each leaked thread brings mappings for its stack.
        explaining = ("mmap", "thread") if kind == "mmap" else (kind,)
        if (
            whole
            and whole.gain >= Attached.LEAST_LEAD_COUNT
            and all(each.kind not in explaining for each in findings)
        ):
            text = (
                f"{source.capitalize()}: their number rose by {whole.gain:,}, mostly "
                f"{whole.groups[0]}, {_course(whole, format_number(whole.per_hour))}"
            )
            leads.append(Lead(source=source, text=text, amount=whole.gain, per_hour=whole.per_hour))
    return leads


def _line_of(recording: Recording, stack: list[Frame]) -> str:
    """Name the user's innermost line, or else the innermost of all."""
    if place := place_in(recording, stack):
        return f"{short_place(place)} in {place.function}"
    python = [frame for frame in stack if frame.file]
    if python:
        return f"{short_path(python[-1].file or '')}:{python[-1].line} in {python[-1].function}"
    return culprit(stack) or "an unknown place"


def running_leads(recording: Recording, watch: Watch) -> list[Lead]:
    """Return the lines that ran more while memory grew than while it did not."""
    growing: collections.Counter[str] = collections.Counter()
    level: collections.Counter[str] = collections.Counter()
    stacks: dict[str, list[Frame]] = {}
    for each in sorted(watch.running, key=lambda each: -each.while_growing):
        stack = [recording.frames[at] for at in each.stack]
        stacks.setdefault(line := _line_of(recording, stack), stack)
        growing[line] += each.while_growing
        level[line] += each.while_level
    shares = {
        line: (count / growing.total(), level[line] / max(1, level.total()))
        for line, count in growing.items()
        if count >= Attached.LEAST_SAMPLES
    }
    leads = []
    for line in sorted(shares, key=lambda line: shares[line][1] - shares[line][0])[:_STACKS_SHOWN]:
        then, otherwise = shares[line]
        if then - otherwise >= Attached.LEAST_EXCESS_SHARE:
            contrast = f"and {otherwise:.0%} while it did not"
            if not watch.level_seconds:
                contrast = "but it never stopped growing, so there is nothing to compare with"
            text = f"{line}: {then:.0%} of what ran while memory grew, {contrast}"
            leads.append(Lead(source="py-spy", text=text, amount=growing[line], stack=stacks[line]))
    return leads


def memray_leads(recording: Recording, watch: Watch) -> list[Lead]:
    kept: collections.Counter[str] = collections.Counter()
    stacks: dict[str, list[Frame]] = {}
    for site in recording.sites:  # the largest first
        stack = [recording.frames[at] for at in site.stack]
        stacks.setdefault(line := _line_of(recording, stack), stack)
        kept[line] += round(sum(map(mul, site.survivors.amount, site.survivors.weight)))
    return [
        Lead(
            source="memray",
            text=f"{line}: {format_size(amount)} was allocated in {watch.memray_seconds} s, "
            "and not yet freed",
            amount=amount,
            stack=stacks[line],
        )
        for line, amount in kept.most_common(_STACKS_SHOWN)
        if amount >= Attached.LEAST_KEPT_SHARE * kept.total()
    ]


def _is_leak(rise: Rise, end_ticks: float) -> bool:
    trend = rise.trend
    is_steady = trend.shape == Shape.GROWING and trend.low > 0
    is_long = trend.measured_from <= Attached.LATEST_ONSET_SHARE * end_ticks
    return is_steady and is_long and rise.gain >= Attached.LEAST_LEAKED


def _leaking(track: Track, excused: tuple[str, ...] = ()) -> list[Rise]:
    """Return the groups that leak, or else all groups as one if only their sum does."""
    whole, groups = rises_of(track, excused)
    if whole is None:
        return []
    end_ticks = track.seconds[-1] * TICKS_PER_SECOND
    # One group may rise only because another falls, as when threads are renamed.
    leaks = [each for each in groups if _is_leak(each, end_ticks) and whole.gain > each.gain / 2]
    return leaks or [whole] * _is_leak(whole, end_ticks)


def _finding(
    recording: Recording, kind: Kind, rise: Rise, track: Track, size: float = 1.0
) -> Finding:
    """Describe a rising count as a leak. `size` is the bytes of each, for mappings."""
    gain = Figure("rise in their number", rise.gain, Attached.LEAST_LEAKED)
    trend = rise.trend.because(
        "count", "Their exact number rose steadily, by more than a burst.", gain
    )
    finding = finding_of(recording, kind, trend.scaled(size))
    finding.since_iteration = round(trend.since)
    names = [name for group in rise.groups for name in track.gained.get(group, [])][:3]
    finding.threads, finding.targets = (names, []) if kind == "thread" else ([], names)
    finding.advice = (
        f"Their number rose steadily from {rise.first:,} to {rise.last:,}. {_REMEDIES[kind]} "
        "A pool that is still filling, or rising traffic, looks the same until it levels off. "
        f"To name the line, {_RUN_A_COPY}."
    )
    return finding


def _findings(recording: Recording, watch: Watch) -> Iterator[Finding]:
    yield from (
        _finding(recording, "thread", each, watch.threads) for each in _leaking(watch.threads)
    )
    for rise in _leaking(watch.mappings, excused=(ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS)):
        sizes = total_of(watch.mapped_bytes, rise.groups)
        if len(sizes) and sizes[-1] > sizes[0] and rise.last > rise.first:
            bytes_each = float(sizes[-1] - sizes[0]) / (rise.last - rise.first)
            yield _finding(recording, "mmap", rise, watch.mappings, bytes_each)
    yield from (
        _finding(recording, "fd", each, watch.descriptors) for each in _leaking(watch.descriptors)
    )


def summarise_watch(recording: Recording, run: RunResult) -> tuple[str, str]:
    """Return the summary of a watch that found no leak, and the next step."""
    assert recording.watch is not None
    assert run.watched is not None
    looked, of_memory = format_duration(run.seconds), memory_leads(recording.watch)
    if run.seconds < Attached.LEAST_SECONDS:
        return f"A watch of {looked} is too short to judge.", "Watch for some minutes, under load."
    grown = format_size(sum(each.amount for each in of_memory))
    if any(each.per_hour for each in of_memory):
        advice = (
            "From outside, a cache or an allocator's slack looks the same. To tell them apart, and "
            f"name the line, {_RUN_A_COPY}."
        )
        if recording.python_version and not recording.sites:
            advice += f" For stacks from this one, use `leakhunt attach {run.pid} --memray`."
        return f"Memory grew by {grown} in {looked}: a lead, but no proof.", advice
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
        if track.seconds
        and sum(at >= seconds / 2 for at in track.seconds) < Level.LEAST_CHECKPOINTS
    ]
    if not sparse or seconds < Attached.LEAST_SECONDS:
        return []
    return [f"Its {' and '.join(sparse)} were read too seldom to show a leak. Watch for longer."]


def describe_watched(recording: Recording, watch: Watch, run: RunResult) -> None:
    """Fill in the levels, leaks and leads of an attached process."""
    if seconds := watch.totals.seconds:
        rss = rss_of(watch.totals)
        run.seconds, run.rss = seconds[-1], int(rss[-1])
        run.iterations = round(run.seconds * TICKS_PER_SECOND)
        run.steady_rss = int(
            np.median(rss[floats(seconds) >= Span.STEADY_FROM_SHARE * run.seconds])
        )
    run.peak_descriptors = int(total_of(watch.descriptors).max(initial=0))
    run.peak_threads = int(total_of(watch.threads).max(initial=0))
    run.findings = list(_findings(recording, watch))
    of_memory = memory_leads(watch)
    leads = [*of_memory, *count_leads(watch, run.findings)]
    leads += running_leads(recording, watch) if of_memory else []
    by_kind = watch.resident if watch.resident.seconds else watch.totals
    run.watched = Watched(
        resident={kind: levels[-1] for kind, levels in by_kind.levels.items()},
        leads=leads + memray_leads(recording, watch),
    )
    run.notes += _sparse_notes(watch, run.seconds)
