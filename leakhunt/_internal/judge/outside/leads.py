"""What is worth following up in a watched process, though it proves no leak."""

import collections
from operator import mul

from leakhunt._internal.judge.advice import culprit, short_place
from leakhunt._internal.judge.outside.tracks import Rise, can_be_judged, rises_of
from leakhunt._internal.judge.shapes.series import place_in
from leakhunt._internal.model.names import short_path
from leakhunt._internal.model.recording import Frame, Recording
from leakhunt._internal.model.result import Finding, Lead
from leakhunt._internal.model.units import KIB, format_number, format_size
from leakhunt._internal.model.watch import LIBRARY_MAPPINGS, Watch

RESIDENT_NAMES = {
    "heap": "Heap",
    "anonymous": "Anonymous and arenas",
    "stacks": "Stacks",
    "files": "Files",
    "shared": "Shared",
    "swap": "Swapped out",
}
# Any process touches a few more pages as it goes.
_LEAST_BYTES = 512 * KIB
_LEAST_SHARE = 0.001  # of RSS
_LEAST_COUNT = 5
_LEAST_SAMPLES = 3
# A line's share of the samples must be this much larger while memory grew.
_LEAST_EXCESS_SHARE = 0.05
_LEAST_KEPT_SHARE = 0.02
_STACKS_SHOWN = 3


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
    least_bytes = max(_LEAST_BYTES, _LEAST_SHARE * (whole.last if whole else 0))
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
            and whole.gain >= _LEAST_COUNT
            and all(each.kind not in explaining for each in findings)
        ):
            text = (
                f"{source.capitalize()}: their number rose by {whole.gain:,}, mostly "
                f"{whole.groups[0]}, {_course(whole, format_number(whole.per_hour))}"
            )
            leads.append(Lead(source=source, text=text, amount=whole.gain, per_hour=whole.per_hour))
    return leads


def _line_of(recording: Recording, stack: list[Frame]) -> str:
    """The user's innermost line, or else the innermost of all."""
    if place := place_in(recording, stack):
        return f"{short_place(place)} in {place.function}"
    python = [frame for frame in stack if frame.file]
    if python:
        return f"{short_path(python[-1].file or '')}:{python[-1].line} in {python[-1].function}"
    return culprit(stack) or "an unknown place"


def running_leads(recording: Recording, watch: Watch) -> list[Lead]:
    """The lines that ran more while memory grew than while it did not."""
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
        if count >= _LEAST_SAMPLES
    }
    leads = []
    for line in sorted(shares, key=lambda line: shares[line][1] - shares[line][0])[:_STACKS_SHOWN]:
        then, otherwise = shares[line]
        if then - otherwise >= _LEAST_EXCESS_SHARE:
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
        if amount >= _LEAST_KEPT_SHARE * kept.total()
    ]
