"""Gathers the evidence for or against a leak: its level over time, and its survivors' ages."""

from dataclasses import dataclass

import numpy as np

from ..judge.shapes.series import SiteSeries, exact_total
from ..judge.shapes.trend import floats
from ..judge.totals import total_of, values_at
from ..model.axis import TICKS_PER_SECOND, Axis, axis_of
from ..model.domains import DOMAINS, Unit
from ..model.recording import Recording
from ..model.result import Finding, Growth
from ..model.units import format_number
from .timeline import whole

_PERIODS = 20
# With fewer survivors than this for each period, empty periods are chance and say nothing.
_LEAST_SURVIVORS_A_PERIOD = 1
_MOST_PERIODS_SHARE = 0.7


@dataclass(frozen=True)
class Fit:
    """A straight line with the finding's slope, placed through the measured levels."""

    since_iteration: int
    per_iteration: float
    at_iteration_zero: float


@dataclass(frozen=True)
class Evidence:
    unit: Unit
    live: list[int]  # at each checkpoint
    fit: Fit | None
    period_edges: list[int]  # iterations; one more than there are periods
    survivors: list[int]  # how many of each period's allocations were live at the end
    reading: str


def _read_ages(survivors: list[int], edges: list[int], found: Finding | Growth, axis: Axis) -> str:
    occupied = [index for index, count in enumerate(survivors) if count]
    if not occupied:
        if found.sites:
            return "Nothing that these stacks allocated during the loop was live at its end."
        return "No sample caught one of these blocks, so their ages are unknown."
    if sum(survivors) < _LEAST_SURVIVORS_A_PERIOD * len(survivors):
        return (
            "Too few sampled blocks were still live to judge by their age, so the evidence is the "
            "chart above."
        )
    since = found.since_iteration if isinstance(found, Finding) else 0
    periods = sum(edge > since for edge in edges[1:])
    if len(occupied) >= _MOST_PERIODS_SHARE * periods:
        spread = f"Survivors from {len(occupied)} of {len(survivors)} periods"
        if len(occupied) <= periods < len(survivors):
            spread = f"Survivors from {len(occupied)} of the {periods} periods since it began"
        if isinstance(found, Growth):
            return f"{spread}. A leak would add as many in the newest as in the oldest."
        return (
            f"{spread}, as in a leak. Warm-up would leave only old ones, and a cache that "
            "evicts only new ones."
        )
    first, last = edges[occupied[0]], edges[occupied[-1] + 1]
    dates = f"All survivors date from iterations {first:,} to {last:,}"
    if axis.is_clock:
        until = format_number(last / TICKS_PER_SECOND)
        dates = f"All survivors date from {axis.moment(first)} to {until}"
    if isinstance(found, Finding):
        return f"{dates}, in {len(occupied)} of {len(survivors)} periods."
    return f"{dates}. A leak would leave some from every period."


def evidence_for(recording: Recording, found: Finding | Growth) -> Evidence:
    history, unit = recording.history, DOMAINS[found.kind].unit
    at, end = floats(history.iteration), history.iteration[-1]
    numbers = set(found.sites)
    sites = [
        site for site in recording.sites if site.id in numbers and DOMAINS[site.kind].unit == unit
    ]
    edges = np.unique(np.linspace(0, end, _PERIODS + 1).round())
    if sites:
        series = SiteSeries(sites, len(at))
        live = series.levels[0]
        counts = np.histogram(np.minimum(series.born, end), edges, weights=series.weight)[0]
    elif source := recording.series.get(found.kind):
        levels = np.array(values_at(source, total_of(source).tolist(), history.iteration), float)
        is_known = ~np.isnan(levels)
        live = np.interp(at, at[is_known], levels[is_known])
        counts = np.zeros(len(edges) - 1)
    else:
        live, counts = exact_total(history, found.kind), np.zeros(len(edges) - 1)
    fit = None
    if isinstance(found, Finding):
        since = min(found.since_iteration, end)
        # Checkpoints crowd at the start of a run, so the line is placed by an even grid.
        grid = np.linspace(since, end, 100)
        offset = float(np.mean(np.interp(grid, at, live) - found.per_iteration * grid))
        fit = Fit(since, found.per_iteration, offset)
    survivors, period_edges = whole(counts), whole(edges)
    reading = _read_ages(survivors, period_edges, found, axis_of(recording))
    return Evidence(unit, whole(live), fit, period_edges, survivors, reading)
