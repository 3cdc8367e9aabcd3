"""Gives the leads on an attached process. Only its exact counts can prove a leak, never its RSS."""

import collections
from collections.abc import Callable
from operator import mul

import numpy as np

from ..model.axis import TICKS_PER_SECOND
from ..model.domains import LIBRARY_MAPPINGS
from ..model.names import short_path
from ..model.recording import Frame, Recording, Watch
from ..model.result import Finding, Lead, RunResult, Watched
from ..model.series import WATCHED_COUNTS, Series
from ..model.units import format_duration, format_number, format_size
from .advice import culprit, short_place
from .shapes.series import place_in
from .shapes.trend import Floats, Shape, steady_level
from .thresholds import Attached, Level
from .totals import RUN_A_COPY, Rise, add_series_growth, can_be_judged, rises_of, total_of

RESIDENT_NAMES = {
    "heap": "Heap",
    "anonymous": "Anonymous and arenas",
    "stacks": "Stacks",
    "files": "Files",
    "shared": "Shared",
    "swap": "Swapped out",
}
_STACKS_SHOWN = 3


def rss_of(series: Series) -> Floats:
    return total_of(series, set(series.levels) - {"swap"})


def memory_series(recording: Recording) -> Series:
    """Return the bytes by kind of mapping or, if seldom read, the kernel's totals."""
    resident = recording.series["resident"]
    return resident if can_be_judged(resident) else recording.series["totals"]


def _has_only_paused(rise: Rise) -> bool:
    """Say whether the level made a new high recently, leaving out a mere trickle."""
    at, high = rise.at, np.maximum.accumulate(rise.live)
    steps = np.floor((high - high[0]) / max(1.0, rise.gain / Attached.HIGHS))
    highs_at = at[1:][np.diff(steps) > 0]
    longest_pause = np.diff(highs_at).max(initial=0)
    patience = max(Attached.RECENT_SHARE * at[-1], Attached.OVERDUE_FACTOR * longest_pause)
    return bool(len(highs_at) and at[-1] - highs_at[-1] <= patience)


def _lead(source: str, text: str, series: Series, rise: Rise, show: Callable[[float], str]) -> Lead:
    """Make a lead, with the rate over the second half of the watch unless the rise has stopped."""
    late_gain = rise.live[-1] - np.interp(rise.at[-1] / 2, rise.at, rise.live)
    is_open = rise.trend.shape > Shape.LEVELLED or _has_only_paused(rise)
    per_hour = max(0.0, float(late_gain)) * 3600 / (series.at[-1] / 2) * is_open
    course = f"still rising, at {show(per_hour)} an hour" if per_hour else "level at the end"
    return Lead(
        source=source, text=f"{text}, and was {course}", amount=rise.gain, per_hour=per_hour
    )


def memory_leads(recording: Recording) -> list[Lead]:
    series = memory_series(recording)
    whole, kinds = rises_of(series)
    if whole is None:
        return []
    least_bytes = max(Attached.LEAST_LEAD_BYTES, Attached.LEAST_LEAD_SHARE * whole.live[-1])
    leads = []
    for rise in kinds:
        # Pages that are swapped out or in only move from one kind to another.
        if min(whole.gain, rise.gain) >= least_bytes:
            (kind,) = rise.groups
            text = f"{RESIDENT_NAMES.get(kind, kind)}: grew by {format_size(rise.gain)}"
            leads.append(_lead(kind, text, series, rise, format_size))
    return leads


def count_leads(recording: Recording, findings: list[Finding]) -> list[Lead]:
    leads = []
    for kind, source in WATCHED_COUNTS.items():
        series = recording.series[kind]
        whole, _ = rises_of(series, left_out=(LIBRARY_MAPPINGS,) * (kind == "mmap"))
        # Each leaked thread brings mappings for its stack.
        explaining = ("mmap", "thread") if kind == "mmap" else (kind,)
        is_explained = any(each.kind in explaining for each in findings)
        if whole and whole.gain >= Attached.LEAST_LEAD_COUNT and not is_explained:
            text = f"{source.capitalize()}: their number rose by {whole.gain:,}"
            text += f", mostly {whole.groups[0]}"
            leads.append(_lead(source, text, series, whole, format_number))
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


def summarise_watch(recording: Recording, run: RunResult) -> tuple[str, str]:
    """Return the summary of a watch that found no leak, and the next step."""
    assert run.watched is not None
    looked, of_memory = format_duration(run.seconds), memory_leads(recording)
    if run.seconds < Attached.LEAST_SECONDS:
        return f"A watch of {looked} is too short to judge.", "Watch for some minutes, under load."
    grown = format_size(sum(each.amount for each in of_memory))
    if any(each.per_hour for each in of_memory):
        advice = (
            "Seen from outside, a cache, or freed memory that the allocator keeps, looks the same "
            f"as a leak. To tell them apart, and name the line, {RUN_A_COPY}."
        )
        if recording.python_version and not recording.sites:
            advice += f" For stacks from this one, use `leakhunt attach {run.pid} --memray`."
        return f"Memory grew by {grown} in {looked}, which does not prove a leak.", advice
    if any(each.per_hour for each in run.watched.leads):
        return (
            f"Something rose in {looked}, but not steadily enough to call it a leak.",
            f"Watch for longer, or {RUN_A_COPY}.",
        )
    course = f"Memory grew by {grown} and stopped" if of_memory else "Nothing kept growing"
    return (
        f"{course} in {looked}, but level RSS does not rule out a leak.",
        "A leak fills freed memory before RSS moves. Watch for longer, under load, or "
        f"{RUN_A_COPY}, which counts live blocks.",
    )


def _sparse_notes(recording: Recording, seconds: float) -> list[str]:
    sparse = [
        name
        for kind, name in WATCHED_COUNTS.items()
        if (times := recording.series[kind].at)
        and sum(at >= seconds / 2 for at in times) < Level.LEAST_CHECKPOINTS
    ]
    if not sparse or seconds < Attached.LEAST_SECONDS:
        return []
    return [f"Its {' and '.join(sparse)} were read too seldom to show a leak. Watch for longer."]


def describe_watched(recording: Recording, watch: Watch, run: RunResult) -> None:
    """Fill in the levels, leaks and leads of an attached process."""
    totals, resident = recording.series["totals"], recording.series["resident"]
    if seconds := totals.at:
        rss = rss_of(totals)
        run.seconds, run.rss = seconds[-1], int(rss[-1])
        run.iterations = round(run.seconds * TICKS_PER_SECOND)
        run.steady_rss = int(steady_level(seconds, rss))
    run.peak_descriptors = int(total_of(recording.series["fd"]).max(initial=0))
    run.peak_threads = int(total_of(recording.series["thread"]).max(initial=0))
    add_series_growth(recording, run)
    of_memory = memory_leads(recording)
    leads = [*of_memory, *count_leads(recording, run.findings)]
    leads += running_leads(recording, watch) if of_memory else []
    by_kind = resident if resident.at else totals
    run.watched = Watched(
        resident={kind: levels[-1] or 0 for kind, levels in by_kind.levels.items()},
        leads=leads + memray_leads(recording, watch),
    )
    run.notes += _sparse_notes(recording, run.seconds)
