"""Describes what grew and is not called a leak: what levelled off, and what is still undecided."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..model.axis import axis_of
from ..model.domains import DOMAINS, Kind
from ..model.recording import Recording
from ..model.result import Growth, RunResult
from ..model.units import format_amount
from .caches import describe_caches
from .causes import Cause, holder_of, indexes_a_cache, reasons_to_doubt
from .live_service import REASONS
from .shapes.fade import judge_fade, settling_length
from .shapes.quiet import notable, start_up_of
from .shapes.series import Route, Suspect, place_in
from .shapes.trend import Shape, Trend, floats
from .thresholds import Plateau, Sensitivity


def _plateau(suspect: Suspect) -> float:
    """Return the suspect's level at the end, or the top of its sawtooth."""
    late = suspect.live[-len(suspect.live) // 3 :]
    return max(float(late[-1]), float(np.quantile(late, Plateau.TOP_QUANTILE)))


def reason_for(recording: Recording, kind: Kind, trend: Trend) -> str:
    """Say how growth stands, in words that follow its amount and its place."""
    moment = axis_of(recording).moment(trend.until)
    if trend.shape == Shape.UNCLEAR and trend.opinions and trend.opinions[0].rule in REASONS:
        return REASONS[trend.opinions[0].rule]
    if trend.quiet_from:
        return f"last grew near {moment}, too recently to say that it has stopped"
    if trend.shape == Shape.SLOWING:
        return "is still growing, but more slowly"
    if trend.shape > Shape.LEVELLED:
        return "is still growing, too unevenly or too briefly to call it a leak"
    if trend.rate:
        most = format_amount(kind, trend.rate * recording.history.iteration[-1])
        return f"has almost stopped growing: a run of twice the length would add under {most}"
    return f"stopped growing near {moment}"


def growth_of(kind: Kind, amount: float, trend: Trend, reason: str) -> Growth:
    """Make a growth that has the trend's rate and opinions, and no stack."""
    return Growth(
        kind=kind,
        amount=int(amount),
        until_iteration=round(trend.until),
        # A few steps say little of the rate, and a budget must allow for the highest.
        per_iteration=float(trend.high if trend.quiet_from else trend.rate),
        stage=None,
        stack=[],
        reason=reason,
        opinions=list(trend.opinions),
    )


def _describe(recording: Recording, group: list[Suspect]) -> Growth:
    lead = max(group, key=_plateau)
    rate = sum(each.trend.rate for each in group)
    high = sum(each.trend.high for each in group)
    trend = replace(lead.trend, rate=rate, high=max(rate, high))
    reason = reason_for(recording, lead.kind, trend)
    if not lead.sites:
        grown = lead.live[-1] - np.interp(
            start_up_of(recording), recording.history.iteration, lead.live
        )
        return growth_of(
            lead.kind, grown, trend, f"of {DOMAINS[lead.kind].name}, with no stack, {reason}"
        )
    growth = growth_of(lead.kind, sum(map(_plateau, group)), trend, reason)
    growth.stage, growth.stack = lead.shown_site.stage, list(lead.stack)
    growth.place, growth.holder = place_in(recording, growth.stack), list(holder_of(lead))
    growth.sites = [site.id for each in group for site in each.sites]
    return growth


def _by_line(suspects: list[Suspect]) -> list[list[Suspect]]:
    groups: dict[tuple[str, Route | Suspect], list[Suspect]] = defaultdict(list)
    for suspect in suspects:
        groups[DOMAINS[suspect.kind].unit, suspect.route if suspect.sites else suspect].append(
            suspect
        )
    return sorted(groups.values(), key=lambda group: -sum(map(_plateau, group)))


def _may_be_part_of_leak(suspect: Suspect, causes: list[Cause]) -> bool:
    """Say whether it may belong to a leak. Free lists scatter Python's over any line."""
    return any(
        cause.kind not in ("native", "mmap") or not member.sites or member.route == suspect.route
        for cause in causes
        for member in cause.members
    )


def _settled(
    recording: Recording, suspect: Suspect, suspects: list[Suspect], doubt: str | None
) -> Suspect:
    if indexes_a_cache(suspect, suspects):
        text = "It is the table of a cache on the same line, and that cache has levelled off."
        trend = replace(suspect.trend, rate=0.0, quiet_from=0)
        return replace(suspect, trend=trend.at_most(Shape.LEVELLED, "cache-table", text))
    if doubt:
        return suspect.at_most(Shape.UNCLEAR, "holder", doubt)
    return replace(suspect, trend=judge_fade(recording, suspect))


def add_plateaus(
    recording: Recording, suspects: list[Suspect], causes: list[Cause], run: RunResult
) -> list[Suspect]:
    """Add the growth that is no leak to the run, and return the suspects that it accounts for."""
    is_start_up = floats(recording.history.iteration) <= start_up_of(recording)
    blamed = {each for cause in causes for each in (*cause.members, *cause.absorbed)}
    # An arena's earlier extensions hold the same leaked bytes that the finding already counts.
    members = [member for cause in causes for member in cause.members]
    arena_routes = {it.route for it in members if any(each.arena_sites for each in it.inspections)}
    doubts = reasons_to_doubt(suspects)
    originals = {
        _settled(recording, each, suspects, doubts.get(each)): each
        for each in suspects
        if not (each in blamed or each.cache or each.route in arena_routes)
        and each.live[-1]  # or else it was garbage that waited for the last collection
    }
    others = list(originals)
    added = [each for each in suspects if each.cache or each.route in arena_routes]
    run.levelled += describe_caches(recording, suspects)
    for group in _by_line([each for each in others if each.trend.shape <= Shape.LEVELLED]):
        grown = sum(_plateau(each) - each.live[is_start_up].max() for each in group)
        if grown >= notable(group[0].kind):
            run.levelled.append(_describe(recording, group))
            added += [originals[each] for each in group]
    for group in _by_line([each for each in others if each.trend.shape > Shape.LEVELLED]):
        growth = _describe(recording, group)
        if growth.amount < notable(growth.kind) and _may_be_part_of_leak(group[0], causes):
            continue  # so little, beside a leak, is most likely a thinly sampled part of it
        run.undecided.append(growth)
        length = round_up(max(settling_length(recording, each) for each in group))
        run.settle_iterations = max(run.settle_iterations or 0, length)
        added += [originals[each] for each in group]
    return added


def length_to_settle(run: RunResult) -> int:
    """Return the iterations to advise for a run that left something open."""
    return run.settle_iterations or Sensitivity.LONGER_FACTOR * run.iterations


def round_up(iterations: float) -> int:
    """Round up to two digits, since it is advice and not a measurement."""
    unit = 10 ** max(0, len(str(int(iterations))) - 2)
    return int(np.ceil(iterations / unit) * unit)
