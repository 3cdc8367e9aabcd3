"""Describes each cause as a finding, with its separate parts, and ranks the findings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import permutations
from typing import TypeVar

import numpy as np

from ..model.axis import TICKS_PER_SECOND
from ..model.domains import Kind, is_bytes
from ..model.recording import Recording
from ..model.result import Finding, Growth, Retention
from .advice import advise_inside_cache, advise_on_finding, advise_on_handles
from .causes import (
    Cause,
    holder_of,
    is_lost,
    is_misplaced,
    is_part_of,
    keeper_of,
    lone_keeper_of,
    rate_of,
    share,
)
from .shapes.series import Route, Suspect, place_in, stack_of, stage_of
from .shapes.trend import Trend
from .shm_names import pattern_of
from .thresholds import Causes, Findings
from .triggers.observed import trigger_of

_NAMES_SHOWN = 4
_TYPES_SHOWN = 8
_Key = TypeVar("_Key")


def _origin(cause: Cause, member: Suspect) -> Hashable:
    """Return a key for the functions and the holder behind a member, or None if unknown."""
    if not member.sites:
        return None
    if cause.kind != "python":
        return frozenset(frame.function for frame in member.stack)
    holder = holder_of(member)[: Findings.HOLDER_LINKS]
    if not (member.trend.in_steps or is_misplaced(member)):
        return holder, frozenset(frame.function for frame in member.stack if frame.library is None)
    # A container's own table, and recycled blocks, go with the most of what it holds.
    held = [
        each
        for each in cause.members
        if holder_of(each)[: Findings.HOLDER_LINKS] == holder
        and not (each.trend.in_steps or is_misplaced(each))
    ]
    if holder and held:
        return _origin(cause, max(held, key=rate_of))
    return holder or None


def _large_companions(cause: Cause) -> list[Cause]:
    """Return objects that leak with descriptors or threads but are too large to be theirs."""
    most_rate = Causes.MOST_COMPANION_BYTES * cause.rate
    large = [each for each in cause.absorbed if each.kind == "python" and rate_of(each) > most_rate]
    return [Cause("python", large)] if large and not is_bytes(cause.kind) else []


def _descriptors_of_shm(cause: Cause) -> list[Cause]:
    """Return the descriptors that leak with shared memory, which have a limit of their own."""
    descriptors = [each for each in cause.absorbed if each.kind == "fd"]
    return [Cause("fd", descriptors)] if descriptors and cause.kind == "shm" else []


def split_cause(recording: Recording, cause: Cause) -> list[Cause]:
    """Split a cause into its separate faults. Return an empty list if it is one fault."""
    least_rate = Findings.LEAST_PART_SHARE * cause.rate
    least_blocks_per_iteration = Findings.LEAST_PART_BLOCKS / recording.history.iteration[-1]
    groups: dict[Hashable, Cause] = defaultdict(lambda: Cause(cause.kind))
    for member in cause.members:
        groups[_origin(cause, member)].members.append(member)
    parts: list[Cause] = []
    remainder = groups.pop(None, Cause(cause.kind)).members
    for group in sorted(groups.values(), key=lambda each: -each.rate):
        blocks_per_iteration = sum(each.blocks_per_iteration for each in group.members)
        is_sure = group.rate >= least_rate or blocks_per_iteration >= least_blocks_per_iteration
        if is_sure and len(parts) < Findings.MOST_PARTS:
            parts.append(group)
        else:
            remainder += group.members
    while pair := next(filter(is_part_of, permutations(parts, 2)), None):
        part, whole = pair
        parts.remove(part)
        whole.members += part.members
    parts = parts or [Cause(cause.kind)]
    parts[0].members += remainder
    parts += _large_companions(cause) + _descriptors_of_shm(cause)
    return parts if len(parts) > 1 else []


def iterations_per_second(recording: Recording) -> float:
    """Return the pace over the second half of the run."""
    if recording.counted_by == "clock":
        return TICKS_PER_SECOND
    at, seconds = recording.history.iteration, recording.history.seconds
    middle = min(int(np.searchsorted(at, at[-1] / 2)), len(at) - 2)
    return (at[-1] - at[middle]) / max(seconds[-1] - seconds[middle], 1e-9)


def _through_own_code(recording: Recording, member: Suspect) -> Suspect:
    """Narrow a pool of sites to one with the user's line, if its largest is a library's thread.

    Work that is shared among threads, as by OpenMP, makes the same call on the caller's thread too.
    """
    if any(frame.own for frame in member.stack):
        return member
    for site in sorted(member.sites, key=lambda each: -each.levels.live[-1]):
        stack = tuple(stack_of(recording, site))
        if stack[-1:] == member.stack[-1:] and any(frame.own for frame in stack):
            return replace(member, sites=(site,), stack=stack)
    return member


def _lead(recording: Recording, cause: Cause) -> Suspect | None:
    """Choose the member to show: the largest among those that pass through the user's code."""
    placed = [_through_own_code(recording, each) for each in cause.members if each.sites]
    by_route: dict[Route, float] = defaultdict(float)
    for member in placed:
        by_route[member.route] += rate_of(member)

    def merit(member: Suspect) -> tuple[bool, bool, float, float]:
        is_own = any(frame.own for frame in member.stack)
        return is_own, not is_misplaced(member), by_route[member.route], rate_of(member)

    return max(placed, key=merit, default=None)


def _stage(cause: Cause, lead: Suspect) -> str | None:
    """Return the stage to blame, or None for a library's thread that runs through all alike."""
    shown = lead.shown_site
    if any(frame.own for frame in lead.stack):
        return stage_of(shown)
    in_stage = sum(site.levels.live[-1] for site in cause.sites if site.stage == shown.stage)
    total = sum(site.levels.live[-1] for site in cause.sites)
    return shown.stage if in_stage >= Findings.ONE_STAGE_SHARE * total else None


def _retention(cause: Cause) -> Retention | None:
    examined = [member for member in cause.members if member.inspections]
    if any(share(member, "in_garbage") > Causes.GARBAGE_SHARE for member in examined):
        return "garbage"
    if any(holder_of(member) or lone_keeper_of(member) for member in cause.members):
        return "held"
    # A lost structure's parts point at each other, so one lost part says that all are.
    if any(is_lost(member) for member in examined):
        return "lost"
    # Python objects that an unfinished search did not reach need not be held by native code.
    is_cut_short = any(each.is_cut_short for member in examined for each in member.inspections)
    if cause.kind == "python" and is_cut_short:
        return None
    is_held = all(share(each, "pointed_at") > Causes.HELD_SHARE for each in examined)
    return "held" if examined and is_held else None


def _commonest(tallies: list[dict[str, int]]) -> list[str]:
    total: Counter[str] = sum(map(Counter, tallies), Counter())
    least = Findings.LEAST_NAME_SHARE * total.total()
    names = [name for name, _ in total.most_common(_NAMES_SHOWN)]
    return [name for name in names if total[name] >= least] or names


def _types(cause: Cause, rate: float) -> dict[str, float]:
    shares: dict[str, float] = {}
    # What the objects keep through other native blocks has no type, and is shared out among them.
    far = (it for it in cause.members if not any(each.types for each in it.inspections))
    rate -= sum(rate_of(each) for each in far if holder_of(each))
    for member in cause.members:
        examined = sum(each.examined for each in member.inspections)
        for found in member.inspections:
            for name, count in found.types.items():
                shares[name] = (
                    shares.get(name, 0.0) + rate_of(member) / (rate or 1) * count / examined
                )
    ranked = sorted(shares.items(), key=lambda item: -item[1])[:_TYPES_SHOWN]
    return {name: round(float(it), 3) for name, it in ranked if it >= Findings.LEAST_TYPE_SHARE}


def _most_of(members: list[Suspect], key: Callable[[Suspect], _Key]) -> _Key | None:
    """Return the key that the members with over half of the rate share, if they do."""
    rates: dict[_Key, float] = defaultdict(float)
    for member in members:
        rates[key(member)] += rate_of(member)
    return next((it for it, rate in rates.items() if 2 * rate > sum(rates.values())), None)


def finding_of(recording: Recording, kind: Kind, trend: Trend) -> Finding:
    """Make a finding that has the trend's rate and opinions, and no stack."""
    per_hour = iterations_per_second(recording) * 3600
    rate, low, high = float(trend.rate), float(trend.low), float(trend.high)
    return Finding(
        kind=kind,
        per_iteration=rate,
        interval=(low, high),
        per_hour=rate * per_hour,
        hourly_interval=(low * per_hour, high * per_hour),
        counted_by=recording.counted_by,
        since_iteration=int(trend.since),
        stage=None,
        stack=[],
        opinions=list(trend.opinions),
    )


def describe_cause(recording: Recording, cause: Cause) -> Finding:
    members = sorted(cause.members, key=rate_of, reverse=True)
    rate = sum(map(rate_of, members))
    # Sites of one cause strike together, so their errors add up and do not cancel.
    low = high = 0.0
    for member in members:
        scale = rate_of(member) / member.trend.rate if member.trend.rate else 1.0
        margin = Findings.ARENA_MARGIN * (rate_of(member) - member.trend.rate)
        low += member.trend.low * scale - margin
        high += member.trend.high * scale + margin
    trend = replace(members[0].trend, rate=rate, low=max(0.0, low), high=high)
    finding = finding_of(recording, cause.kind, trend)
    if lead := _lead(recording, cause):
        finding.stage, finding.stack = _stage(cause, lead), list(lead.stack)
        finding.place = place_in(recording, finding.stack)
    sites = [site for member in members for site in member.sites]
    finding.retention = _retention(cause)
    finding.targets = _commonest([site.targets for site in sites])
    if cause.kind == "shm":
        finding.targets = _commonest([{name: 1} for name in map(pattern_of, sites) if name])
    finding.threads = _commonest([site.threads for site in sites])
    finding.sites = [site.id for each in (*members, *cause.absorbed) for site in each.sites]
    holders: dict[tuple[str, ...], float] = defaultdict(float)
    for member in filter(holder_of, (*members, *cause.absorbed)):
        holders[holder_of(member)] += rate_of(member)
    finding.holder = list(max(holders, key=holders.__getitem__, default=()))
    followed = [each for each in members if keeper_of(each)]
    if sum(map(rate_of, followed)) >= Findings.LEAST_PART_SHARE * rate:
        finding.holder = finding.holder or list(_most_of(followed, lone_keeper_of) or ())
    finding.pool = _most_of(members, lambda each: next((it.pool for it in each.sites), None))
    if cause.kind == "python" and rate:
        finding.types = _types(cause, rate)
        own_rate = sum(each.trend.rate for each in members if each.kind == "python")
        finding.native_share = round(float(1 - own_rate / rate), 4)
    for member in members:
        if member.trend.in_steps and holder_of(member):
            place = place_in(recording, member.stack)
            finding.kept_at = finding.kept_at or (place if place != finding.place else None)
    if finding.retention == "held" and not finding.holder:
        found = [each for member in members for each in member.inspections]
        finding.pointers_from = _commonest([each.pointers_from for each in found])
    if not sites and cause.kind == "fd":
        finding.targets = _commonest([recording.descriptors])
    if not sites and cause.kind == "thread":
        finding.threads = _commonest([recording.threads])
    finding.advice = advise_on_finding(finding)
    caches = (it for each in members for found in each.inspections for it in found.caches)
    if any(finding.holder[: len(each.holder)] == each.holder for each in caches):
        finding.advice = advise_inside_cache(finding)
    if cause.kind == "shm":
        finding.advice += advise_on_handles({each.kind for each in cause.absorbed})
    return finding


def gravity(finding: Finding | Growth) -> float:
    return finding.per_iteration * (1 if is_bytes(finding.kind) else Findings.BYTES_PER_RESOURCE)


def describe_causes(recording: Recording, causes: list[Cause]) -> list[Finding]:
    """Return a finding for each cause, with the one to fix first at the front."""
    findings = [describe_cause(recording, cause) for cause in causes]
    for finding, cause in zip(findings, causes, strict=True):
        finding.parts = [describe_cause(recording, part) for part in split_cause(recording, cause)]
        finding.trigger = trigger_of(recording, cause.kind, cause.sites)
    return sorted(findings, key=gravity, reverse=True)
