"""Describes what grew and is not called a leak: what levelled off, and what is still undecided."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..model.axis import axis_of
from ..model.domains import DOMAINS, Kind, is_bytes
from ..model.recording import Recording
from ..model.result import Figure, Growth, RunResult
from ..model.units import format_amount
from .caches import describe_caches
from .causes import Cause
from .shapes.series import Route, Suspect, largest_of, place_in
from .shapes.trend import Shape, Trend, floats, share_of
from .thresholds import Plateau, Sensitivity, Span

OPEN_REASONS = {
    Shape.SLOWING: "is still growing, but more slowly",
    Shape.UNCLEAR: "grew too rarely or too briefly to judge",
}


def _notable(kind: Kind) -> float:
    return Plateau.NOTABLE_BYTES if is_bytes(kind) else Plateau.NOTABLE_RESOURCES


def _plateau(suspect: Suspect) -> float:
    """Return the suspect's level at the end, or the top of its sawtooth."""
    late = suspect.live[-len(suspect.live) // 3 :]
    return max(float(late[-1]), float(np.quantile(late, Plateau.TOP_QUANTILE)))


def _bend(rate: float, amount: float, iterations: int) -> float:
    """Return the present rate over the mean rate: 1 for a leak, 0 for a cache that is full."""
    return rate * iterations / amount if amount else 0.0


def judge_fade(suspect: Suspect, iterations: int) -> Trend:
    """Call slowing growth levelled if twice the run would add little to it."""
    if suspect.trend.shape != Shape.SLOWING:
        return suspect.trend
    rate, grown = suspect.trend.rate, float(suspect.live[-1] - suspect.live[0])
    bend, added = _bend(rate, grown, iterations), rate * iterations
    is_count = not is_bytes(suspect.kind)
    negligible = Plateau.NOTABLE_RESOURCES if is_count else Plateau.NEGLIGIBLE_BYTES
    most_bend = Plateau.BENT_SHARE if added < negligible else Plateau.SETTLED_SHARE
    figures = (
        share_of("present pace, of its mean", bend, most_bend),
        Figure("what twice the run would add", added, negligible, "" if is_count else "bytes"),
    )
    if bend < most_bend:
        return suspect.trend.at_most(Shape.LEVELLED, "fade", "It has nearly stopped.", *figures)
    return suspect.trend.because("fade", "It has not yet slowed enough to be cleared.", *figures)


def _settling_length(suspect: Suspect, iterations: int) -> float:
    """Estimate the length that would settle it, taking a fade for a cache of random keys."""
    least, most = Plateau.SETTLE_FACTORS
    if suspect.trend.shape != Shape.SLOWING:
        return Sensitivity.LONGER_FACTOR * iterations
    filled = np.geomspace(0.01, 10, 200)  # the run's length, in units of the cache's size
    bends = filled / np.expm1(filled)
    bend = _bend(suspect.trend.rate, float(suspect.live[-1] - suspect.live[0]), iterations)
    now, settled = np.interp([-bend, -Plateau.SETTLED_SHARE / 2], -bends, filled)
    return iterations * float(np.clip(settled / now, least, most))


def growth_of(kind: Kind, amount: float, trend: Trend, reason: str) -> Growth:
    """Make a growth that has the trend's rate and opinions, and no stack."""
    return Growth(
        kind=kind,
        amount=int(amount),
        until_iteration=round(trend.until),
        per_iteration=float(trend.rate),
        stage=None,
        stack=[],
        reason=reason,
        opinions=list(trend.opinions),
    )


def _describe(recording: Recording, suspects: list[Suspect]) -> Growth:
    lead = max(suspects, key=_plateau)
    trend = judge_fade(lead, recording.history.iteration[-1])
    if trend.shape == Shape.GROWING:  # `find_causes` leaves out no other growth
        text = "It is the table of a cache on the same line, and that cache has levelled off."
        trend = trend.at_most(Shape.LEVELLED, "cache-table", text)
    trend = replace(trend, rate=sum(each.trend.rate for each in suspects))
    growth = growth_of(lead.kind, sum(map(_plateau, suspects)), trend, "")
    growth.stage, growth.stack = largest_of(lead.sites).stage, list(lead.stack)
    growth.place = place_in(recording, growth.stack)
    growth.sites = [site.id for each in suspects for site in each.sites]
    return growth


def _by_line(suspects: list[Suspect]) -> list[list[Suspect]]:
    groups: dict[tuple[str, Route], list[Suspect]] = defaultdict(list)
    for suspect in suspects:
        groups[DOMAINS[suspect.kind].unit, suspect.route].append(suspect)
    return sorted(groups.values(), key=lambda group: -sum(map(_plateau, group)))


def _may_be_part_of_leak(suspect: Suspect, causes: list[Cause]) -> bool:
    """Say whether it may belong to a leak. Free lists scatter Python's over any line."""
    return any(
        cause.kind not in ("native", "mmap") or not member.sites or member.route == suspect.route
        for cause in causes
        for member in cause.members
    )


def add_plateaus(
    recording: Recording, suspects: list[Suspect], causes: list[Cause], run: RunResult
) -> int:
    """Add the growth that is no leak to the run. Return a length that would settle it, or 0."""
    at = floats(recording.history.iteration)
    iterations = recording.history.iteration[-1]
    # Among many processes, one may wait long for a core before its first checkpoint.
    start_up = max(at[0], recording.warmup_iterations or Span.START_UP_SHARE * iterations)
    blamed = {each for cause in causes for each in (*cause.members, *cause.absorbed)}
    # An arena's earlier extensions hold the same leaked bytes that the finding already counts.
    members = [member for cause in causes for member in cause.members]
    arena_routes = {it.route for it in members if any(each.arena_sites for each in it.inspections)}
    over: list[Suspect] = []
    open_questions: list[Suspect] = []
    for suspect in suspects:
        if suspect in blamed or suspect.cache:
            continue
        if not suspect.sites:
            reason = "is still growing on the heap, though no stack of it was caught"
            grown = suspect.live[-1] - suspect.live[0]
            run.undecided.append(growth_of(suspect.kind, grown, suspect.trend, reason))
            continue
        if suspect.route in arena_routes:
            continue
        if not suspect.live[-1]:
            continue  # garbage that waited for the last collection
        is_open = judge_fade(suspect, iterations).shape in OPEN_REASONS
        (open_questions if is_open else over).append(suspect)

    run.levelled += describe_caches(recording, suspects)
    for group in _by_line(over):
        grown = sum(_plateau(each) - each.live[at <= start_up].max() for each in group)
        if grown >= _notable(group[0].kind):
            growth = _describe(recording, group)
            moment = axis_of(recording).moment(growth.until_iteration)
            growth.reason = f"stopped growing near {moment}"
            if rates := [each.trend.rate for each in group if each.trend.shape == Shape.SLOWING]:
                most = format_amount(growth.kind, sum(rates) * iterations)
                growth.reason = f"has all but stopped: twice the run would add under {most}"
            run.levelled.append(growth)
    for group in _by_line(open_questions):
        growth = _describe(recording, group)
        if growth.amount < _notable(growth.kind) and _may_be_part_of_leak(group[0], causes):
            continue  # so little, beside a leak, is most likely a thinly sampled part of it
        is_slowing = max(group, key=lambda each: each.live[-1]).trend.shape == Shape.SLOWING
        growth.reason = OPEN_REASONS[Shape.SLOWING if is_slowing else Shape.UNCLEAR]
        run.undecided.append(growth)
    return round_up(max((_settling_length(each, iterations) for each in open_questions), default=0))


def round_up(iterations: float) -> int:
    """Round up to two digits, since it is advice and not a measurement."""
    unit = 10 ** max(0, len(str(int(iterations))) - 2)
    return int(np.ceil(iterations / unit) * unit)
