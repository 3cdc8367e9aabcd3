"""Follows one leak through a library's releases, and finds the release that brought or fixed it.

A finding gathers all that leaks from one of the user's lines, so it may hold two leaks of the
library. What is followed is therefore a strand: the part of a finding that one path allocates.
`versions` always runs from the older end to the newer. Both ends have been tried, and differ.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ..model.bisection import NEVER_CHOSEN, Bisection, Boundary, Move, Trial
from ..model.names import is_named, short_function
from ..model.recording import Frame, Recording, Site
from ..model.result import Finding, RunResult
from ..model.units import format_size
from .advice import where
from .identity import is_same_leak, is_same_origin, native_origin
from .shapes.series import SiteSeries, place_in, stack_of
from .thresholds import Sameness


def _part(finding: Finding, share: float) -> Finding:
    return replace(
        finding,
        per_iteration=share * finding.per_iteration,
        interval=(share * finding.interval[0], share * finding.interval[1]),
        per_hour=share * finding.per_hour,
    )


@dataclass(frozen=True)
class Strand:
    finding: Finding  # with this strand's heap, stack and rate
    whole: Finding
    share: float
    strikes: int  # the iterations in which it is known to have leaked
    is_misplaced: bool = False  # its blocks come from a free list, so its stack may be wrong


def _leaked(sites: list[Site], since: int) -> int:
    """Return the amount that the samples born since then stand for."""
    found = SiteSeries(sites)
    return int((found.amount.clip(min=1) * found.weight).round()[found.born >= since].sum())


def _strand(recording: Recording, whole: Finding, sites: list[Site], share: float) -> Strand:
    stack = stack_of(recording, sites[0])
    # Native memory is called Python's if a holder is found, which one soak may do and another not.
    kind = sites[0].kind
    finding = replace(_part(whole, share), kind=kind, stack=stack, place=place_in(recording, stack))
    examined = next((site.inspection for site in sites if site.inspection), None)
    if examined and examined.holder and examined.holder != whole.holder:
        finding.holder = examined.holder
    births = {
        at for site in sites for at in site.survivors.iteration if at >= whole.since_iteration
    }
    is_misplaced = bool(examined and examined.is_recycled and not examined.retraced_stack)
    return Strand(finding, whole, share, len(births), is_misplaced)


def _strands_of(recording: Recording, finding: Finding) -> list[Strand]:
    """Split a finding by allocating path, the largest first."""
    by_path: dict[tuple[object, ...], list[Site]] = defaultdict(list)
    for site in recording.sites:
        # The memory that comes with a descriptor or a thread is listed among its sites.
        if site.id in finding.sites and finding.kind in (site.kind, "python"):
            path = tuple(each if each.own else each.function for each in stack_of(recording, site))
            by_path[path].append(site)
    amounts = {path: _leaked(sites, finding.since_iteration) for path, sites in by_path.items()}
    total = sum(amounts.values())
    return [
        _strand(recording, finding, by_path[path], amount / total)
        for path, amount in sorted(amounts.items(), key=lambda item: -item[1])
        if amount
    ] or [Strand(finding, finding, 1.0, 0)]


@dataclass(frozen=True)
class Soaked:
    """One release's soak."""

    recording: Recording
    run: RunResult
    # Whether this release has the function of a frame that was seen in another.
    defines: Callable[[Frame], bool]

    @cached_property
    def strands(self) -> list[Strand]:
        return [each for whole in self.run.findings for each in _strands_of(self.recording, whole)]


def _are_rates_alike(
    one: Finding, other: Finding, factor: float = Sameness.NAMELESS_RATE_FACTOR
) -> bool:
    low, high = sorted((one.per_iteration, other.per_iteration))
    return high <= factor * low


def _last_python(finding: Finding) -> list[Frame]:
    return [frame for frame in finding.stack if frame.library is None][-1:]


def _has_same_names(one: Finding, other: Finding) -> bool:
    # One container may be filled from two places, and a release may mend only one of them.
    if one.place != other.place or not is_same_leak(one, other, same_code=True):
        return False
    origins = native_origin(one.stack)[:1] + native_origin(other.stack)[:1]
    if len(origins) == 2 and not is_same_origin(one.stack, other.stack):
        return False
    if not all(map(is_named, origins)) and not _are_rates_alike(one, other):
        return False
    return len({frame.function for frame in _last_python(one) + _last_python(other)}) <= 1


def _may_be_renamed(finding: Finding, other: Finding, other_release: Soaked) -> bool:
    """Say whether the other release lacks the leaking function, so may have renamed it."""
    other_path = set(map(short_function, other.stack))
    return not any(
        other_release.defines(frame)
        for frame in _last_python(finding) + native_origin(finding.stack)[:1]
        if short_function(frame) not in other_path and is_named(frame)
    )


@dataclass(frozen=True)
class Followed:
    """The leak that a bisect is about."""

    strand: Strand
    home: Soaked  # the bad end

    def _is(self, strand: Strand, release: Soaked) -> bool:
        own, other = self.strand.finding, strand.finding
        if self.strand.is_misplaced or strand.is_misplaced:
            return is_same_leak(self.strand.whole, strand.whole, same_code=True)
        if not own.stack:  # only the counters saw it
            return own.kind == other.kind and _are_rates_alike(own, other)
        return _has_same_names(own, other) or (
            _has_same_names(own, replace(other, stack=own.stack))
            and _are_rates_alike(own, other, Sameness.RENAMED_RATE_FACTOR)
            and _may_be_renamed(own, other, release)
            and _may_be_renamed(other, own, self.home)
            # Two that leak side by side are not one under two names.
            and not any(_has_same_names(own, each.finding) for each in release.strands)
            and not any(_has_same_names(other, each.finding) for each in self.home.strands)
        )

    def split(self, release: Soaked) -> tuple[Finding | None, list[Finding]]:
        """Return this leak as it is in a release, and the release's other leaks."""
        own, others = [], []
        for whole in release.run.findings:
            strands = [each for each in release.strands if each.whole is whole]
            same = [each for each in strands if self._is(each, release)]
            rest = [each for each in strands if each not in same]
            if not same:
                others.append(whole)
            elif sum(each.share for each in rest) < Sameness.LEAST_FOLLOWED_SHARE:
                own.append(whole)
            else:
                own.append(_joined(same))
                others.append(_joined(rest))
        return own[0] if own else None, others

    def clearing_length(self, release: Soaked) -> int | None:
        """Return the length needed to clear a release of this leak, or None if it is clear."""
        own, run = self.strand.finding, release.run
        since, length = own.since_iteration, self.home.run.iterations
        # Besides being rare, a leak may start late, as when a cache overflows.
        pace = (length - since) / max(1, self.strand.strikes)
        needed = min(length, round(2 * since + Sameness.CLEARING_STRIKES * pace))
        is_open = (
            run.verdict == "inconclusive"
            or any(each.place in (None, own.place) for each in run.undecided)
            or any(each.kind == own.kind and not each.stack for each in run.findings)
        )
        if is_open:
            return max(needed, longer_length(run))
        return needed if run.iterations < needed else None


def _joined(strands: list[Strand]) -> Finding:
    lead = strands[0]
    share = sum(each.share for each in strands)
    return replace(_part(lead.finding, share / lead.share), kind=lead.whole.kind)


def longer_length(run: RunResult) -> int:
    """Return the length at which to repeat a soak that could not decide."""
    wanted = max(run.settle_iterations or 0, Sameness.LEAST_LENGTHENING * run.iterations)
    if run.smallest_visible_per_iteration is None:  # it was too short to judge at all
        return wanted
    return min(wanted, Sameness.MOST_LENGTHENING * run.iterations)


def choose_leak(bad: Soaked, good: Soaked | None = None) -> Followed:
    """Choose the bad release's gravest leak, preferring one that the good release lacks."""
    leaks = [
        Followed(strand, bad)
        for at, strand in enumerate(bad.strands)
        if strand.share >= Sameness.LEAST_FOLLOWED_SHARE
        or not at
        or bad.strands[at - 1].whole is not strand.whole
    ]
    return next((each for each in leaks if good and not each.split(good)[0]), leaks[0])


def _closest_sides(versions: Sequence[str], trials: Mapping[str, Trial]) -> tuple[int, int]:
    outcomes = [trials[each].outcome if each in trials else None for each in versions]
    newer = outcomes.index(outcomes[-1])
    return max(at for at in range(newer) if outcomes[at] == outcomes[0]), newer


def _installable(versions: Sequence[str], trials: Mapping[str, Trial]) -> list[str]:
    """Leave out the releases that no installer would choose."""
    return [it for it in versions if it not in trials or trials[it].outcome not in NEVER_CHOSEN]


def next_release(
    versions: Sequence[str], trials: Mapping[str, Trial], costly: Collection[str] = ()
) -> str | None:
    """Choose the next release to try. A `costly` one is tried only if no other would help."""
    older, newer = _closest_sides(versions, trials)
    between = _installable(versions[older + 1 : newer], trials)
    if any(each not in trials and each not in costly for each in between):
        between = [each for each in between if each not in costly]
    # Broken releases come in runs, so the next try keeps away from those that were skipped.
    stretches = [
        list(stretch)
        for is_tried, stretch in itertools.groupby(between, key=trials.__contains__)
        if not is_tried
    ]
    longest = max(stretches, key=len, default=None)
    return longest[len(longest) // 2] if longest else None


def find_boundary(package: str, versions: Sequence[str], trials: Mapping[str, Trial]) -> Boundary:
    low, high = _closest_sides(versions, trials)
    older, newer = trials[versions[low]], trials[versions[high]]
    good, bad = (older, newer) if older.outcome == "good" else (newer, older)
    return Boundary(
        good=good.version,
        bad=bad.version,
        release=newer.version,
        untried=list(versions[low + 1 : high]),
        moved=[
            Move(package=name, good=good.packages.get(name), bad=bad.packages.get(name))
            for name in sorted(good.packages.keys() | bad.packages.keys())
            if good.packages.get(name) != bad.packages.get(name)
        ],
        pin=f"{package}{'==' if good is older else '>='}{good.version}",
    )


def _summary(result: Bisection, boundary: Boundary) -> str:
    is_fix = result.seeks == "fix"
    if result.max_peak is None:
        deed = "fixed the leak" if is_fix else "brought the leak"
    else:
        budget = format_size(result.max_peak)
        deed = f"brought the peak within {budget}" if is_fix else f"took the peak over {budget}"
    if result.status == "range":
        span = f"from {boundary.untried[0]} to {boundary.release}"
        return f"A release of {result.package} {span} {deed}."
    return f"{result.package} {boundary.release} {deed}."


def _cautions(result: Bisection, boundary: Boundary) -> list[str]:
    good, bad = result.trial(boundary.good), result.trial(boundary.bad)
    if budget := result.max_peak:
        return [
            f"The peak of {each.version} is so near the budget that another soak could fall on "
            "its other side. Choose a budget halfway between a good peak and a bad one."
            for each in (good, bad)
            if abs((each.peak_rss or 0) - budget) < Sameness.PEAK_NOISE_SHARE * budget
        ]
    if bad.finding and any(each.place == bad.finding.place for each in good.other_findings):
        return [
            f"{good.version} also leaks{where(bad.finding)}, but with another stack. If the "
            "library was rewritten there, the two may have one cause: compare their reports."
        ]
    return []


def conclude(result: Bisection, versions: Sequence[str]) -> None:
    """Fill in the answer, as far as the trials give it."""
    trials = {each.version: each for each in result.trials}
    result.boundary = boundary = find_boundary(result.package, versions, trials)
    result.status = "range" if _installable(boundary.untried, trials) else "found"
    result.summary = _summary(result, boundary)
    result.notes += _cautions(result, boundary)
