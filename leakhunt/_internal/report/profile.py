"""Works out what each stack gained and held. Every flamegraph and export is drawn from this."""

from bisect import bisect_right
from dataclasses import dataclass, field
from operator import mul
from typing import Literal

from ..judge.shapes.series import exact_total, stack_of, stage_of
from ..model.domains import CLASSES_OF, DOMAINS, Kind, Unit, is_bytes
from ..model.recording import Frame, Recording, Site
from ..model.result import Finding, Growth
from ..model.units import format_duration
from .processes import Process
from .text import FrameKey, matching_key

View = Literal["growth", "end", "peak"]

VIEW_TITLES: dict[View, str] = {
    "growth": "Growth",
    "end": "Live at the end",
    "peak": "Live at the peak",
}
NO_STACK = Frame("(no stack)")


@dataclass(slots=True)
class Row:
    """One stack in one stage. Amounts are in the unit of its kind."""

    kind: Kind
    stage: str | None
    stack: list[Frame]  # outermost first, and never empty
    site: Site | None  # none where only the exact counters saw the growth
    end: int = 0
    peak: int = 0
    growth: float = 0.0
    per_iteration: float = 0.0
    finding: int | None = None  # its place among the findings, from 1

    @property
    def unit(self) -> Unit:
        return DOMAINS[self.kind].unit

    def amount(self, view: View) -> int:
        return round(self.growth) if view == "growth" else self.end if view == "end" else self.peak


@dataclass
class Profile:
    process: Process
    rows: list[Row] = field(default_factory=list)

    @property
    def unit(self) -> Unit:
        """Return the unit of the leak to fix first, or else bytes."""
        findings = self.process.result.findings
        has_stacks = findings and self.process.result.mode != "attached"
        return DOMAINS[findings[0].kind].unit if has_stacks else "bytes"

    @property
    def first_view(self) -> View:
        """Return the view to open on: growth, unless nothing grew."""
        return "growth" if self.weighed("growth") else "end"

    def weighed(self, view: View, unit: Unit | None = None) -> list[tuple[Row, int]]:
        wanted = unit or self.unit
        amounts = ((row, row.amount(view)) for row in self.rows if row.unit == wanted)
        return [(row, amount) for row, amount in amounts if amount > 0]


def _level_at(site: Site, checkpoint: int) -> int:
    moves = bisect_right(site.levels.checkpoint, checkpoint)
    return site.levels.live[moves - 1] if moves else 0


def _peak_checkpoints(recording: Recording) -> dict[Kind, int]:
    """Return when there were most descriptors, and most threads. Neither peaks with RSS."""
    kinds = {site.kind for site in recording.sites if not is_bytes(site.kind)}
    return {kind: int(exact_total(recording.history, kind).argmax()) for kind in kinds}


def _gained_since(recording: Recording, site: Site | None, iteration: float) -> int:
    if site is None or not site.levels.live:
        return 0
    checkpoint = bisect_right(recording.history.iteration, iteration) - 1
    return max(0, site.levels.live[-1] - _level_at(site, checkpoint))


def _shares(weights: list[int]) -> list[float]:
    total = sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


class _GrowthAllotter:
    """Shares the judged growth among its sites, so that a flamegraph agrees with the verdict."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._recording, self._result = profile.process.recording, profile.process.result
        self._by_site = {row.site.id: row for row in profile.rows if row.site}

    def _rows(self, found: Finding | Growth) -> list[Row]:
        rows = [self._by_site[number] for number in found.sites if number in self._by_site]
        if not any(row.unit == DOMAINS[found.kind].unit for row in rows):
            rows.append(Row(found.kind, found.stage, found.stack or [NO_STACK], None))
            self._profile.rows.append(rows[-1])
        return rows

    def add_leak(self, finding: Finding, number: int) -> None:
        rows = self._rows(finding)
        span = max(1, self._result.iterations - finding.since_iteration)
        since = max(finding.since_iteration, self._result.warmup_iterations)
        counted = [row for row in rows if row.unit == DOMAINS[finding.kind].unit]
        gains = [_gained_since(self._recording, row.site, since) for row in counted]
        for row, share in zip(counted, _shares(gains), strict=True):
            row.per_iteration += share * finding.per_iteration
        for row in rows:
            # The memory that comes with a leaked thread or descriptor is not in its rate.
            if row.unit != DOMAINS[finding.kind].unit:
                gained = _gained_since(self._recording, row.site, since)
                row.per_iteration = gained / max(1, self._result.iterations - since)
            row.growth, row.finding = row.per_iteration * span, number

    def add_other(self, growth: Growth, is_growing: bool) -> None:
        rows = [row for row in self._rows(growth) if row.unit == DOMAINS[growth.kind].unit]
        # Sites share it by their highest levels, since a sawtooth may be empty as the run ends.
        highest = [max(row.site.levels.live, default=0) if row.site else 0 for row in rows]
        for row, share in zip(rows, _shares(highest), strict=True):
            row.growth += share * growth.amount
            row.per_iteration += share * max(0.0, growth.per_iteration) * is_growing


def _leave_only_spare_room(rows: list[Row]) -> None:
    """Take the blocks in each pool out of the pool's own memory, which would count them again."""
    sites = [(row, row.site) for row in rows if row.site]
    for pool in {site.pool for _, site in sites} - {None}:
        own = [row for row, site in sites if site.grows_pool == pool]
        used_bytes = sum(row.end for row, site in sites if site.pool == pool)
        spare_share = max(0.0, 1 - used_bytes / max(1, sum(row.end for row in own)))
        for row in own:
            row.end = round(row.end * spare_share)


def profile_of(process: Process) -> Profile:
    """Weigh each stack. Growth counts the leaks, or with none, what is undecided or levelled."""
    recording, result = process.recording, process.result
    profile = Profile(process)
    peak_checkpoints = _peak_checkpoints(recording) if recording.history.iteration else {}
    for site in recording.sites:
        peak = site.live_at_peak
        if site.kind in peak_checkpoints:
            peak = _level_at(site, peak_checkpoints[site.kind])
        end = sum(map(mul, site.survivors.amount, site.survivors.weight))
        stack = stack_of(recording, site) or [NO_STACK]
        profile.rows.append(Row(site.kind, stage_of(site), stack, site, end, peak))
    _leave_only_spare_room(profile.rows)
    if result.mode == "attached":
        return profile  # its sites are memray's, and its findings have no stacks
    growth = _GrowthAllotter(profile)
    for number, finding in enumerate(result.findings, start=1):
        growth.add_leak(finding, number)
    if not result.findings:
        for undecided in result.undecided:
            growth.add_other(undecided, is_growing=True)
        for levelled in result.levelled:
            growth.add_other(levelled, is_growing=False)
    # A source's memory has no stacks, and would dwarf those that may lead to it.
    profile.rows = [
        row
        for row in profile.rows
        if (row.end or row.peak or row.growth) and row.kind in CLASSES_OF
    ]
    return profile


@dataclass(slots=True)
class Sample:
    stack: tuple[Frame, ...]
    amount: int = 0
    base_amount: int = 0


@dataclass(frozen=True)
class Samples:
    title: str
    unit: Unit
    is_difference: bool
    samples: list[Sample]


def samples_of(profile: Profile, view: View, unit: Unit) -> Samples:
    by_stack: dict[tuple[Frame, ...], Sample] = {}
    for row, amount in profile.weighed(view, unit):
        stack = tuple(row.stack)
        by_stack.setdefault(stack, Sample(stack)).amount += amount
    title = f"{VIEW_TITLES[view]} {profile.process.phrase}"
    return Samples(title, unit, False, list(by_stack.values()))


def difference_of(profile: Profile, base: Profile, view: View, unit: Unit) -> Samples:
    """Compare two profiles. Runs differ in length, so leaks' rates are scaled to this run's."""
    result = profile.process.result
    # An iteration of one side means nothing to a side that was counted by the clock.
    by_time = profile.process.axis.is_clock or base.process.axis.is_clock
    length = format_duration(result.seconds) if by_time else f"{result.iterations:,} iterations"
    by_rate = view == "growth" and any(each.process.result.findings for each in (profile, base))
    first_of_key: dict[FrameKey, Frame] = {}
    by_stack: dict[tuple[Frame, ...], Sample] = {}
    for side in (profile, base):
        recording = side.process.recording
        hourly = side.process.iterations_per_hour
        iterations = hourly * result.seconds / 3600 if by_time else result.iterations
        for row, amount in side.weighed(view, unit):
            stack = tuple(
                first_of_key.setdefault(matching_key(recording, frame), frame)
                for frame in row.stack
            )
            sample = by_stack.setdefault(stack, Sample(stack))
            compared = round(row.per_iteration * iterations) if by_rate else amount
            if side is profile:
                sample.amount += compared
            else:
                sample.base_amount += compared
    measure = f"Growth in {length}" if by_rate else VIEW_TITLES[view]
    title = f"{measure} {profile.process.phrase}, against {base.process.label}"
    samples = [each for each in by_stack.values() if each.amount or each.base_amount]
    return Samples(title, unit, True, samples)
