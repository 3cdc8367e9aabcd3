"""Judges survivors against the work that was done, where iterations do not measure it.

By the clock, or by requests that other processes may have served, a steady leak slows whenever
its process has less to do. A cache that is filling slows however the run is measured.
"""

from dataclasses import replace

import numpy as np

from leakhunt._internal.judge.shapes.by_age import judge_by_age
from leakhunt._internal.judge.shapes.series import Series, floats
from leakhunt._internal.judge.shapes.trend import Shape, Trend, batch_edges, margin_of_mean
from leakhunt._internal.model.axis import counts_for_itself
from leakhunt._internal.model.recording import Recording

# Allocations measure work only if the suspect's own are a small part of them.
_LEAST_ALLOCATIONS_PER_SURVIVOR = 20


def judge_by_work(recording: Recording, series: Series, start: float, end: float) -> Trend | None:
    """The trend, if it is a steady one by that measure."""
    history = recording.history
    if counts_for_itself(recording.counted_by) or not history.allocations:
        return None
    at, work = floats(history.iteration), floats(history.allocations) - history.allocations[0]
    if work[-1] < _LEAST_ALLOCATIONS_PER_SURVIVOR * series.weight[series.born >= 0].sum():
        work = floats(history.cpu_seconds)
    if work[-1] <= 0:
        return None
    work *= at[-1] / work[-1]
    born = np.where(series.born < 0, -1, np.floor(np.interp(series.born + 0.5, at, work)))
    first, last = np.interp([start, end], at, work)
    trend = judge_by_age(born, series.weight, series.amount, first, last)
    if trend.shape != Shape.GROWING:
        return None
    since, measured_from = np.interp([trend.since, trend.measured_from], work, at).tolist()
    edges = batch_edges(measured_from, end)
    amounts = np.histogram(series.born + 0.5, edges, weights=series.weight * series.amount)[0]
    rate = float(amounts.sum() / max(1, np.ptp(edges)))
    margin = margin_of_mean(amounts / np.diff(edges))
    low, high = max(0.0, rate - margin), rate + margin
    return replace(
        trend, rate=rate, low=low, high=high, since=since, until=end, measured_from=measured_from
    )
