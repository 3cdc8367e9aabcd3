"""Judges live blocks by when they were allocated.

Those of start-up are all old, and those of a cache stop when it is full. A leak has survivors
from every period, at a rate that does not fade.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...model.axis import counts_for_itself
from ...model.recording import Recording
from ...model.result import Figure
from ..thresholds import Age, Quiet, Span
from .quiet import bursts_of
from .series import SiteSeries
from .trend import FLAT, Floats, Rises, Shape, Trend, batch_edges, floats, margin_of_mean, share_of

_EVENTS = "times that it left live blocks"


@dataclass(frozen=True)
class _Events:
    """Iterations that left survivors, with how many blocks and what amount each left."""

    at: Floats
    blocks: Floats
    amount: Floats
    cycle: float  # the iterations after which the same inputs come round again, or 0

    def between(self, start: float, end: float) -> "_Events":
        part = slice(self.at.searchsorted(start), self.at.searchsorted(end))
        return _Events(self.at[part], self.blocks[part], self.amount[part], self.cycle)

    def pace(self, start: float, end: float) -> tuple[float, float]:
        """Return the blocks for each iteration, and the standard error if they came at random."""
        blocks, span = self.between(start, end).blocks, max(end - start, 1)
        return float(blocks.sum()) / span, float(np.sqrt(np.square(blocks).sum())) / span

    @property
    def chance_blocks(self) -> float:
        """How far from a steady pace their running total may stray, if they come at random."""
        return Age.STEADY_STATISTIC * float(np.sqrt(np.square(self.blocks).sum()))


def _gather(born: Floats, weight: Floats, amount: Floats, cycle: float) -> _Events:
    at, event, samples = np.unique(born, return_inverse=True, return_counts=True)
    # One huge iteration would make every test of steadiness blind. It is the samples that are
    # capped, not their weights, which rightly keep doubling as a long leak is thinned.
    capped = np.minimum(1, Age.MOST_SAMPLES_FACTOR * np.median(samples) / samples)
    blocks = np.bincount(event, weight).astype(float) * capped
    return _Events(at, blocks, np.bincount(event, weight * amount).astype(float), cycle)


def _is_clockwork(at: Floats, events: _Events) -> bool:
    gaps = np.diff(at)
    # A cache of the inputs would gain nothing when they are sent again, so two such bursts will do.
    if (
        len(gaps)
        and len(events.at) > len(at)
        and np.allclose(gaps, events.cycle, Age.CLOCKWORK_TOLERANCE)
    ):
        return True
    return len(at) >= Age.CLOCKWORK_EVENTS and np.ptp(gaps) <= Age.CLOCKWORK_TOLERANCE * gaps.mean()


def _is_straight(events: _Events, start: float, end: float) -> bool:
    part = events.between(start, end)
    if not len(part.at):
        return True
    reached = np.cumsum(part.blocks)
    expected = reached[-1] * (part.at + 0.5 - start) / (end - start)
    deviation = float(np.abs(reached - part.blocks / 2 - expected).max())
    return deviation <= max(part.chance_blocks, Age.STEADY_DEVIATION * float(reached[-1]))


def _lean(events: _Events, start: float, end: float) -> tuple[float, float]:
    """Return the pace's change from start to end as a share of its mean, and its standard error."""
    part = events.between(start, end)
    total = float(part.blocks.sum())
    if not total:
        return -2.0, 1.0
    position = (part.at + 0.5 - start) / (end - start) - 0.5
    error = float(np.sqrt(12 * np.square(part.blocks).sum())) / total
    return 12 * float((position * part.blocks).sum()) / total, error


def _has_stopped_falling(events: _Events, first: float, end: float) -> bool:
    """Say whether the last quarter's pace is surely as high as some earlier quarter's."""
    edges = np.linspace(first, end, 5)
    *earlier, (last, last_error) = map(events.pace, edges[:-1], edges[1:])
    return any(
        last - Age.STEADY_PACE_SHARE * pace > Age.SIGMAS * float(np.hypot(error, last_error))
        for pace, error in earlier
    )


def _has_knee(events: _Events, first: float, start: float, end: float) -> bool:
    """Say whether a fast start gave way to a steady rate, as opposed to one long fade."""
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
    bursts = bursts_of(events.between(since, end).at)
    if _is_clockwork(bursts, events) and len(bursts) < end - since:
        # Whole periods, so that the rate does not depend on where the run happened to end.
        whole = events.between(bursts[0], bursts[-1])
        rate = float(whole.amount.sum()) / float(bursts[-1] - bursts[0])
        periods = np.add.reduceat(whole.amount, whole.at.searchsorted(bursts[:-1]))
        margin = margin_of_mean(periods / np.diff(bursts))
    else:
        edges = batch_edges(start, end)
        rates = np.histogram(part.at + 0.5, edges, weights=part.amount)[0] / np.diff(edges)
        rate = float(part.amount.sum()) / float(edges[-1] - edges[0])
        margin = margin_of_mean(rates)
    return Trend(shape, rate, max(0.0, rate - margin), rate + margin, since, end, start)


def _without_trend(events: _Events, end: float, text: str, *figures: Figure) -> Trend:
    rises = Rises(events.at, events.amount, end, are_kept=True)
    trend = Trend(
        Shape.LEVELLED, since=float(events.at[0]), until=float(events.at[-1]), rises=rises
    )
    return trend.because("age", text, *figures)


def _too_seldom(events: _Events, count: int, end: float) -> Trend:
    text = "It left live blocks too seldom for a trend."
    return _without_trend(events, end, text, Figure(_EVENTS, count, Age.CONVINCING_EVENTS))


def _longest_recent_gap(events: _Events) -> float:
    later_half = events.at[events.at.searchsorted((events.at[0] + events.at[-1]) / 2) - 1 :]
    return float(np.diff(later_half).max())


def _surges(events: _Events, start: float, end: float) -> list[tuple[float, float]]:
    """Return each stretch in which the pace was above its mean by more than chance explains."""
    part = events.between(start, end)
    if not len(part.at):
        return []
    reached = np.cumsum(part.blocks)
    ahead = reached - reached[-1] * (part.at - part.at[0]) / (end - part.at[0])
    chance, surges, first = part.chance_blocks, [], 0
    while (is_up := ahead[first:] - np.minimum.accumulate(ahead[first:]) > chance).any():
        up = first + int(is_up.argmax())
        began = first + int(ahead[first:up].argmin())
        is_down = np.maximum.accumulate(ahead[up:]) - ahead[up:] > chance
        first = up + int(is_down.argmax()) if is_down.any() else len(ahead)
        surges.append((float(part.at[began]), float(part.at[up + ahead[up:first].argmax()])))
    return surges


def _spanning_surges(events: _Events, start: float, end: float) -> float:
    """Move a stretch's start back, if need be, so that its pace is not that of one surge or lull.

    Growth that comes and goes would otherwise seem to have stopped, or to be far faster than it is.
    One surge alone is a cache that filled, or a leak that began late.
    """
    surges = _surges(events, Span.START_UP_SHARE * end, end)
    lulls = [began - ended for (_, ended), (began, _) in pairwise(surges)]
    if not lulls or end - surges[-1][1] > Quiet.SILENCE_FACTOR * max(lulls):
        return start
    return min(start, surges[len(surges) // 2 - 1][0])


def _start_of_fading_pace(events: _Events, end: float) -> float:
    """Return the start of the last quarter, or of a longer stretch if that may be only a lull."""
    first = float(events.at[0])
    last_quarter = float(np.floor(end - (end - first) / 4))
    # A surge that has only just begun shows as nothing but the long gap before it.
    before_gaps = events.at[-1] - Quiet.SILENCE_FACTOR * _longest_recent_gap(events)
    return _spanning_surges(events, max(first, min(last_quarter, before_gaps)), end)


def _judge_silence(events: _Events, end: float) -> Trend | None:
    """Return a trend if the events have broken off, and otherwise None."""
    # Even a leak in every iteration pauses for a moment, between two of its samples.
    usual = max(_longest_recent_gap(events), Age.STEADY_DEVIATION * end / Quiet.SILENCE_FACTOR)
    if (silence := end - events.at[-1]) <= Quiet.SILENCE_FACTOR * usual:
        return None
    gaps = Figure("silence, in its longest recent gaps", silence / usual, Quiet.SILENCE_FACTOR)
    return _without_trend(events, end, "It stopped leaving live blocks.", gaps)


def _judge_clockwork(events: _Events, end: float) -> Trend | None:
    """Return a trend if a few events or bursts are evenly spaced, and otherwise None."""
    bursts = bursts_of(events.at)
    # The first may be start-up's, and out of step with the rest.
    even = bursts if _is_clockwork(bursts, events) else bursts[1:]
    if (
        not _is_clockwork(even, events)
        or len(bursts) >= Age.MOST_CLOCKWORK_FACTOR * Age.CONVINCING_EVENTS
    ):
        return None
    wait, gap = end - bursts[-1], bursts[-1] - bursts[-2]
    count = Figure(_EVENTS, len(even), Age.CLOCKWORK_EVENTS)
    late = Figure("intervals since the last", wait / gap, 1 + Age.CLOCKWORK_TOLERANCE)
    text = "It left live blocks at even intervals"
    if wait > (1 + Age.CLOCKWORK_TOLERANCE) * gap:
        return _without_trend(events, end, f"{text}, but the next is overdue.", count, late)
    if end - events.at[0] < Age.LEAST_STEADY_SHARE * end:
        return None
    trend = _measure(events, Shape.GROWING, float(even[0]), float(even[0]), end)
    return trend.because("age", f"{text}, up to the end.", count, late)


def _judge_pace(events: _Events, start: float, end: float) -> Trend:
    """Tell a steady pace from a fading one."""
    first = float(events.at[0])
    candidates = np.floor(np.linspace(first, end, Age.ONSETS_TRIED + 1)[:-1])
    since = next((float(at) for at in candidates if _is_straight(events, at, end)), candidates[-1])
    count = len(bursts_of(events.between(since, end).at))
    lean, error = _lean(events, max(start, first - (end - first) / len(events.at)), end)
    is_many = count >= Age.MANY_EVENTS_FACTOR * Age.CONVINCING_EVENTS
    least_lean = -max(
        Age.MOST_STEADY_FALL, (Age.SIGMAS if is_many else Age.FEW_EVENTS_SIGMAS) * error
    )
    is_steady = lean > least_lean if since == first else _has_knee(events, first, since, end)
    change = share_of("change of pace over the run", lean, least_lean if since == first else None)
    if not (is_steady or _has_stopped_falling(events, first, end)):
        start_up = Span.START_UP_SHARE * end
        late_count = len(bursts_of(events.between(start_up, end).at))
        if late_count < Age.CONVINCING_EVENTS:  # so few seem to fade by chance
            return _too_seldom(events, late_count, end)
        # A hint of a fade withholds the alarm, but only a sure one may be cleared.
        lean, error = _lean(events, max(start_up, first), end)
        shape = Shape.SLOWING if lean < -Age.SURE_SIGMAS * error else Shape.UNCLEAR
        trend = _measure(events, shape, first, _start_of_fading_pace(events, end), end)
        return trend.because("age", "It leaves live blocks at a falling pace.", change)
    if since != first and end - since < Age.LEAST_STEADY_SHARE * (end - first):
        count = len(bursts_of(events.at))  # its rate wanders, so all of it counts
    if count < Age.DOUBTFUL_EVENTS:
        return _too_seldom(events, count, end)
    shape, text = Shape.GROWING, "It kept leaving live blocks, at a pace that did not fade."
    if count < Age.CONVINCING_EVENTS or end - first < Span.LEAST_GROWING_SHARE * end:
        shape, text = Shape.UNCLEAR, "It left live blocks too seldom or too briefly to be sure."
    measured_from = float(np.floor(end - Age.MEASURED_SHARE * (end - since)))
    measured_from = _spanning_surges(events, measured_from, end)
    since = min(since, measured_from)
    return _measure(events, shape, since, measured_from, end).because(
        "age",
        text,
        Figure(_EVENTS, count, Age.CONVINCING_EVENTS),
        share_of("share of the run in which it grew", 1 - first / end, Span.LEAST_GROWING_SHARE),
        change,
    )


def judge_by_age(
    born: Floats, weight: Floats, amount: Floats, start: float, end: float, cycle: float = 0.0
) -> Trend:
    """Judge the survivors born from `start` to `end`. Younger ones may yet be released."""
    inside = (born >= start) & (born < end)
    if not inside.any():
        return FLAT
    events = _gather(born[inside], weight[inside], amount[inside], cycle)
    if len(events.at) < Age.CLOCKWORK_EVENTS:
        return _too_seldom(events, len(events.at), end)
    return (
        _judge_clockwork(events, end)
        or _judge_silence(events, end)
        or _judge_pace(events, start, end)
    )


def judge_by_work(
    recording: Recording, series: SiteSeries, start: float, end: float
) -> Trend | None:
    """Return the trend against work done, if that is steady and iterations are unknown.

    By the clock, or by requests that other processes may have served, a steady leak slows whenever
    its process has less to do. A cache that is filling slows however the run is measured.
    """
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
    text = "It is steady when measured against the work that its process did, in place of time."
    steady = Trend(Shape.GROWING, rate, low, high, since, end, measured_from)
    return steady.because("work", text, *trend.opinions[0].figures)
