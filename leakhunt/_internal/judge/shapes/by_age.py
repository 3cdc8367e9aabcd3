"""Judges live blocks by when they were allocated.

Those of start-up are all old, and those of a cache stop when it is full. A leak has survivors
from every period, at a rate that does not fade.
"""

from dataclasses import dataclass, replace

import numpy as np

from leakhunt._internal.judge.shapes.series import (
    FLAT,
    Floats,
    Series,
    Shape,
    Trend,
    batch_edges,
    floats,
    margin_of_mean,
)
from leakhunt._internal.judge.thresholds import Age, Span
from leakhunt._internal.model.axis import counts_for_itself
from leakhunt._internal.model.recording import Recording


@dataclass(frozen=True)
class _Events:
    """Iterations that left survivors, with how many blocks and what amount each left."""

    at: Floats
    blocks: Floats
    amount: Floats

    def between(self, start: float, end: float) -> "_Events":
        part = slice(self.at.searchsorted(start), self.at.searchsorted(end))
        return _Events(self.at[part], self.blocks[part], self.amount[part])

    def pace(self, start: float, end: float) -> tuple[float, float]:
        """Blocks per iteration, and its standard error if they came at random."""
        blocks, span = self.between(start, end).blocks, max(end - start, 1)
        return float(blocks.sum()) / span, float(np.sqrt(np.square(blocks).sum())) / span


def _gather(born: Floats, weight: Floats, amount: Floats) -> _Events:
    at, event, samples = np.unique(born, return_inverse=True, return_counts=True)
    # One huge iteration would make every test of steadiness blind. It is the samples that are
    # capped, not their weights, which rightly keep doubling as a long leak is thinned.
    capped = np.minimum(1, Age.MOST_SAMPLES_FACTOR * np.median(samples) / samples)
    blocks = np.bincount(event, weight).astype(float) * capped
    return _Events(at, blocks, np.bincount(event, weight * amount).astype(float))


def _bursts(at: Floats) -> Floats:
    """When each burst began, if the events come in bursts; otherwise the events themselves."""
    gaps = np.diff(at)
    if len(gaps) < 2:
        return at
    long = gaps > gaps.max() / Age.BURST_GAP_FACTOR
    if (
        gaps[~long].sum() > Age.MOST_BURST_TIME_SHARE * gaps.sum()
        or long.mean() > Age.MOST_BURST_START_SHARE
    ):
        return at
    return np.concatenate([at[:1], at[1:][long]])


def _is_clockwork(at: Floats) -> bool:
    gaps = np.diff(at)
    return len(at) >= Age.CLOCKWORK_EVENTS and np.ptp(gaps) <= Age.CLOCKWORK_TOLERANCE * gaps.mean()


def _is_straight(events: _Events, start: float, end: float) -> bool:
    part = events.between(start, end)
    if not len(part.at):
        return True
    reached = np.cumsum(part.blocks)
    expected = reached[-1] * (part.at + 0.5 - start) / (end - start)
    deviation = float(np.abs(reached - part.blocks / 2 - expected).max())
    chance = Age.STEADY_STATISTIC * float(np.sqrt(np.square(part.blocks).sum()))
    return deviation <= max(chance, Age.STEADY_DEVIATION * float(reached[-1]))


def _lean(events: _Events, start: float, end: float) -> tuple[float, float]:
    """The pace's change from start to end as a share of its mean, and the error of that."""
    part = events.between(start, end)
    total = float(part.blocks.sum())
    if not total:
        return -2.0, 1.0
    position = (part.at + 0.5 - start) / (end - start) - 0.5
    error = float(np.sqrt(12 * np.square(part.blocks).sum())) / total
    return 12 * float((position * part.blocks).sum()) / total, error


def _has_stopped_falling(events: _Events, first: float, end: float) -> bool:
    """Whether the last quarter's pace is surely as high as that of some earlier quarter."""
    edges = np.linspace(first, end, 5)
    *earlier, (last, last_error) = map(events.pace, edges[:-1], edges[1:])
    return any(
        last - Age.STEADY_PACE_SHARE * pace > Age.SIGMAS * float(np.hypot(error, last_error))
        for pace, error in earlier
    )


def _has_knee(events: _Events, first: float, start: float, end: float) -> bool:
    """Whether a fast start gave way to a steady rate, as opposed to one long fade."""
    before, _ = events.pace(max(first, 2 * start - end), start)
    steady, _ = events.pace(start, end)
    lean, error = _lean(events, start, end)
    if end - start < Age.LEAST_STEADY_SHARE * end or not steady:
        return False
    # A smooth fade would keep falling, across this stretch, as it fell on the way into it.
    fade = float(np.log(steady / max(before, steady)))
    return lean > -Age.SIGMAS * error and lean - Age.SIGMAS * error > max(fade, -1.0)


def _measure(events: _Events, shape: Shape, since: float, start: float, end: float) -> Trend:
    part = events.between(start, end)
    bursts = _bursts(events.between(since, end).at)
    if _is_clockwork(bursts) and len(bursts) < end - since:
        # Whole periods, so that the rate does not depend on where the run happened to end.
        whole = events.between(bursts[0], bursts[-1]).amount
        rate = float(whole.sum()) / float(bursts[-1] - bursts[0])
        periods = np.add.reduceat(
            whole, events.between(bursts[0], end).at.searchsorted(bursts[:-1])
        )
        margin = margin_of_mean(periods / np.diff(bursts))
    else:
        edges = batch_edges(start, end)
        rates = np.histogram(part.at + 0.5, edges, weights=part.amount)[0] / np.diff(edges)
        rate = float(part.amount.sum()) / float(edges[-1] - edges[0])
        margin = margin_of_mean(rates)
    return Trend(shape, rate, max(0.0, rate - margin), rate + margin, since, end, start)


def _judge_silence(events: _Events, end: float) -> Trend | None:
    first, last = float(events.at[0]), float(events.at[-1])
    recent = events.at[
        max(
            0,
            min(
                len(events.at) - Age.LEAST_RECENT_EVENTS,
                events.at.searchsorted((first + last) / 2) - 1,
            ),
        ) :
    ]
    silence = end - last
    if silence <= max(
        Age.SILENCE_FACTOR * float(np.diff(recent).max()), Age.LEAST_SILENCE_SHARE * end
    ):
        return None
    if silence >= Span.LEAST_QUIET_SHARE * end:
        return Trend(Shape.LEVELLED, since=first, until=last)
    if len(events.at) < Age.CONVINCING_EVENTS or last - first < Span.LEAST_GROWING_SHARE * end:
        return Trend(Shape.LEVELLED, since=first, until=last)
    return _measure(events, Shape.UNCLEAR, first, np.floor((first + last) / 2), last + 1)


def _judge_few(events: _Events, end: float) -> Trend:
    """A few one-offs are no trend, unless they are large, alike, and may not be over."""
    first, last = float(events.at[0]), float(events.at[-1])
    large = events.at[events.amount >= events.amount.max() / Age.ALIKE_SIZE_FACTOR]
    if (
        len(large) >= Age.LARGE_EVENTS
        and events.amount.sum() >= Age.LARGE_TOTAL_BYTES
        and large[-1] - large[0] >= Age.LEAST_STEADY_SHARE * end
        and end - large[-1] <= Age.LARGE_OVERDUE_FACTOR * np.diff(large).max()
    ):
        return _measure(events, Shape.UNCLEAR, first, first, end)
    return Trend(Shape.LEVELLED, since=first, until=last)


def judge_by_age(born: Floats, weight: Floats, amount: Floats, start: float, end: float) -> Trend:
    """Only survivors born from `start` to `end` are judged; younger ones may yet be released."""
    inside = (born >= start) & (born < end)
    if not inside.any():
        return FLAT
    events = _gather(born[inside], weight[inside], amount[inside])
    first, last = float(events.at[0]), float(events.at[-1])
    if len(events.at) < Age.CLOCKWORK_EVENTS:
        return _judge_few(events, end)
    if stopped := _judge_silence(events, end):
        return stopped

    bursts = _bursts(events.at)
    # The first may be start-up's, and out of step with the rest.
    regular = bursts if _is_clockwork(bursts) else bursts[1:]
    if _is_clockwork(regular) and len(bursts) < Age.MOST_CLOCKWORK_FACTOR * Age.CONVINCING_EVENTS:
        if end - bursts[-1] > Age.CLOCKWORK_OVERDUE_FACTOR * (bursts[-1] - bursts[-2]):
            return Trend(Shape.LEVELLED, since=first, until=last)
        if end - first >= Age.LEAST_STEADY_SHARE * end:
            return _measure(events, Shape.GROWING, float(regular[0]), float(regular[0]), end)

    candidates = np.floor(np.linspace(first, end, 49)[:-1])
    since = next((float(at) for at in candidates if _is_straight(events, at, end)), candidates[-1])
    measured_from = float(np.floor(end - Age.MEASURED_SHARE * (end - since)))
    trend = _measure(events, Shape.GROWING, since, measured_from, end)
    evidence = len(_bursts(events.between(since, end).at))
    if since == first:
        lean, error = _lean(events, max(start, first - (end - first) / len(events.at)), end)
        # With few events a fade is hard to prove, so a hint of one withholds the verdict.
        sigmas = (
            Age.SIGMAS
            if evidence >= Age.MANY_EVENTS_FACTOR * Age.CONVINCING_EVENTS
            else Age.FEW_EVENTS_SIGMAS
        )
        is_steady = lean > -Age.MOST_STEADY_FALL or lean > -sigmas * error
    else:
        is_steady = _has_knee(events, first, since, end)
    if not (is_steady or _has_stopped_falling(events, first, end)):
        quarter = float(np.floor(end - (end - first) / 4))
        return _measure(events, Shape.SLOWING, first, max(quarter, first), end)
    if since != first and end - since < Age.LEAST_STEADY_SHARE * (end - first):
        evidence = len(bursts)  # its rate wanders, so all of it counts
    if evidence >= Age.CONVINCING_EVENTS and end - first >= Span.LEAST_GROWING_SHARE * end:
        return trend
    if evidence >= Age.DOUBTFUL_EVENTS:
        return replace(trend, shape=Shape.UNCLEAR)
    return _judge_few(events, end)


def judge_by_work(recording: Recording, series: Series, start: float, end: float) -> Trend | None:
    """The trend, if it is a steady one by that measure."""
    history = recording.history
    if counts_for_itself(recording.counted_by) or not history.allocations:
        return None
    at, work = floats(history.iteration), floats(history.allocations) - history.allocations[0]
    if work[-1] < Age.LEAST_ALLOCATIONS_PER_SURVIVOR * series.weight[series.born >= 0].sum():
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
