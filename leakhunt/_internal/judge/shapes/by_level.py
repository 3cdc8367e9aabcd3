"""Judges a level that goes both up and down: a cache that turns over, a queue, a counter."""

import numpy as np

from leakhunt._internal.judge.shapes.trend import (
    FLAT,
    START_UP_SHARE,
    Floats,
    Shape,
    Trend,
    batch_edges,
    margin_of_mean,
)

_LEAST_CHECKPOINTS = 8
# The mean rise must be this many standard errors. Thousands of series are judged in each run.
_RISE_SIGMAS = 5.0
_SLOWING_SIGMAS = 2.0
# Of the mean rate, the last eighth of the run must keep this much.
_TAIL_SHARE = 0.6


def lasting(floor: Floats, live: Floats) -> Floats:
    """At each checkpoint, the least that stayed live from then to the end."""
    later_floors = np.append(floor[1:], live[-1])
    least: Floats = np.minimum.accumulate(np.minimum(live, later_floors)[::-1])[::-1]
    return least


def _rise(at: Floats, live: Floats, start: float, end: float) -> tuple[float, float]:
    """The rate and its standard error, taking the level for a random walk."""
    first = max(0, int(at.searchsorted(start, "right")) - 1)
    last = min(len(at) - 1, max(first + 1, int(at.searchsorted(end))))
    steps, spans = np.diff(live[first : last + 1]), np.diff(at[first : last + 1])
    rate = float(steps.sum() / spans.sum())
    spread = np.square(steps - rate * spans).sum() * len(steps) / max(1, len(steps) - 1)
    return rate, float(np.sqrt(spread) / spans.sum())


def _levelled(at: Floats, live: Floats, floor: Floats, sampling_error: float) -> Trend:
    high = np.maximum.accumulate(np.minimum(live, np.append(floor[1:], live[-1])))
    early = float(np.interp(START_UP_SHARE * at[-1], at, high))
    if high[-1] <= early:
        return FLAT
    # Sampling noise makes a plateau set a new record now and then.
    plateau = min(float(high[-1]), max(float(np.median(live[-len(live) // 4 :])), 0.9 * high[-1]))
    noise = min(2 * float(np.std(live[-len(live) // 4 :])), 0.15 * (plateau - early))
    # Samples that live long make that noise too slow to show in one quarter.
    noise = max(noise, min(2 * sampling_error, 0.12 * (plateau - early)))
    reached = plateau - max(0.03 * (plateau - early), noise)
    until = float(at[np.argmax(high >= reached)])
    return Trend(Shape.LEVELLED, since=float(at[np.argmax(high > high[0])]), until=until)


def _measure(at: Floats, live: Floats, shape: Shape, since: float, start: float) -> Trend:
    edges = np.unique(at[np.minimum(at.searchsorted(batch_edges(start, at[-1])), len(at) - 1)])
    levels = np.interp(edges, at, live)
    rate = float((levels[-1] - levels[0]) / max(1, edges[-1] - edges[0]))
    margin = margin_of_mean(np.diff(levels) / np.diff(edges))
    return Trend(shape, rate, max(0.0, rate - margin), rate + margin, since, at[-1], edges[0])


def _rises_since(at: Floats, live: Floats, floor: Floats, start: float) -> bool:
    """Really rises: one step is no trend, and nor is the last tooth of a saw."""
    if len(at) - at.searchsorted(start) < _LEAST_CHECKPOINTS:
        return False
    end = float(at[-1])
    rate, error = _rise(at, live, start, end)
    if rate <= _RISE_SIGMAS * error:
        return False
    # A spike in the first quarter is start-up's, and must not hide what comes after it.
    peaks = np.maximum.accumulate(np.where(at >= end / 4, live, -np.inf))
    before = max(float(np.interp(start, at, live)), float(peaks[at.searchsorted(start)]))
    kept = lasting(floor, live)
    least_gain = rate * (end - start) / 2
    return bool(
        live[-1] - before > least_gain and kept[-1] - np.interp(start, at, kept) > least_gain
    )


def judge_by_level(at: Floats, live: Floats, floor: Floats, sampling_error: float = 0.0) -> Trend:
    """`sampling_error` is the standard error of the last level."""
    end = float(at[-1])
    starts = [end - share * (end - at[0]) for share in (0.5, 0.25, 0.125)]
    start = next((each for each in starts if _rises_since(at, live, floor, each)), None)
    if start is None:
        return _levelled(at, live, floor, sampling_error)
    rate, _ = _rise(at, live, start, end)
    tail, tail_error = _rise(at, live, end - (end - start) / 4, end)
    tip, tip_error = _rise(at, live, end - 0.05 * end, end)
    if tail < 0.1 * rate or tip + 3 * tip_error < 0.1 * rate:
        return _levelled(at, live, floor, sampling_error)
    quarter = (end - at[0]) / 4
    last, last_error = _rise(at, live, end - quarter, end)
    earlier = [_rise(at, live, end - (back + 1) * quarter, end - back * quarter) for back in (1, 2)]
    falls = [
        0.93 * before - last > _SLOWING_SIGMAS * float(np.hypot(error, last_error))
        for before, error in earlier
    ]
    # A fall that ended before the second half is a start-up, if that half is surely steady.
    is_precise = float(np.hypot(earlier[0][1], last_error)) < 0.03 * last
    since = float(at[np.argmax(lasting(floor, live) > live[0])])
    if falls[0] or (falls[1] and not is_precise):
        return _measure(at, live, Shape.SLOWING, since, end - quarter)
    if tail - tail_error < _TAIL_SHARE * rate or tip + 3 * tip_error < _TAIL_SHARE * rate:
        return _measure(at, live, Shape.UNCLEAR, since, start)
    # After a late onset, only the part that rose gives the present rate.
    return _measure(at, live, Shape.GROWING, since, max(start, since + 0.1 * (end - since)))
