"""Judges how much is live over time: as a level, as a staircase, and as the size of each block."""

import numpy as np

from ...model.result import Figure
from ..thresholds import Age, Level, Size, Span, Steps
from .trend import FLAT, Floats, Rises, Shape, Trend, batch_edges, margin_of_mean, share_of


def lasting(floor: Floats, live: Floats) -> Floats:
    """Return, for each checkpoint, the least that stayed live from then to the end."""
    later_floors = np.append(floor[1:], live[-1])
    least: Floats = np.minimum.accumulate(np.minimum(live, later_floors)[::-1])[::-1]
    return least


def _rise(at: Floats, live: Floats, start: float, end: float) -> tuple[float, float]:
    """Return the rate and its standard error, taking the level for a random walk."""
    first = max(0, int(at.searchsorted(start, "right")) - 1)
    last = min(len(at) - 1, max(first + 1, int(at.searchsorted(end))))
    steps, spans = np.diff(live[first : last + 1]), np.diff(at[first : last + 1])
    rate = float(steps.sum() / spans.sum())
    spread = np.square(steps - rate * spans).sum() * len(steps) / max(1, len(steps) - 1)
    return rate, float(np.sqrt(spread) / spans.sum())


def _levelled(at: Floats, live: Floats, floor: Floats, sampling_error: float) -> Trend:
    high = np.maximum.accumulate(np.minimum(live, np.append(floor[1:], live[-1])))
    early = float(np.interp(Span.START_UP_SHARE * at[-1], at, high))
    if high[-1] <= early:
        return FLAT
    # A plateau sets a new record now and then, but by no more than it also falls.
    rise, late = float(high[-1]) - early, live[len(live) // 2 :]
    fall = float((np.maximum.accumulate(late) - late).max())
    # Samples that live long make that noise too slow to show.
    noise = max(fall, Level.PLATEAU_SIGMAS * sampling_error, Level.LEAST_NOISE_SHARE * rise)
    since = float(at[np.argmax(high > high[0])])
    until = float(at[np.argmax(high >= high[-1] - min(noise, Level.MOST_NOISE_SHARE * rise))])
    quiet = share_of("share of the run spent on the plateau", 1 - until / at[-1])
    text = "The level rose after start-up, but shows no sure rise at the end."
    rose = 1 + np.flatnonzero((np.diff(high) > 0) & (high[:-1] < high[-1] - noise))
    rises = Rises(at[rose], np.diff(high)[rose - 1], float(at[-1]))
    return Trend(Shape.LEVELLED, since=since, until=until, rises=rises).because(
        "level", text, quiet
    )


def _measure(at: Floats, live: Floats, shape: Shape, since: float, start: float) -> Trend:
    edges = np.unique(at[np.minimum(at.searchsorted(batch_edges(start, at[-1])), len(at) - 1)])
    levels = np.interp(edges, at, live)
    rate = float((levels[-1] - levels[0]) / max(1, edges[-1] - edges[0]))
    margin = margin_of_mean(np.diff(levels) / np.diff(edges))
    return Trend(shape, rate, max(0.0, rate - margin), rate + margin, since, at[-1], edges[0])


def _rises_since(at: Floats, live: Floats, floor: Floats, start: float) -> bool:
    """Say whether the level rises by more than one step, or the last tooth of a saw."""
    if len(at) - at.searchsorted(start) < Level.LEAST_CHECKPOINTS:
        return False
    end = float(at[-1])
    rate, error = _rise(at, live, start, end)
    if rate <= Level.RISE_SIGMAS * error:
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
    """Judge a level that goes up and down. `sampling_error` is that of its last value."""
    end = float(at[-1])
    starts = [end - share * (end - at[0]) for share in Level.LATE_SHARES]
    start = next((each for each in starts if _rises_since(at, live, floor, each)), None)
    if start is None:
        return _levelled(at, live, floor, sampling_error)
    rate, error = _rise(at, live, start, end)
    tail, tail_error = _rise(at, live, end - (end - start) / 4, end)
    tip, tip_error = _rise(at, live, end - Level.TIP_SHARE * end, end)
    tip += Level.TIP_SIGMAS * tip_error
    if min(tail, tip) < Level.STOPPED_SHARE * rate:
        return _levelled(at, live, floor, sampling_error)
    quarter = (end - at[0]) / 4
    last, last_error = _rise(at, live, end - quarter, end)
    earlier = [_rise(at, live, end - (back + 1) * quarter, end - back * quarter) for back in (1, 2)]
    falls = [
        Age.STEADY_PACE_SHARE * before - last
        > Level.SLOWING_SIGMAS * float(np.hypot(error, last_error))
        for before, error in earlier
    ]
    # A fall that ended before the second half is a start-up, if that half is surely steady.
    is_precise = float(np.hypot(earlier[0][1], last_error)) < Level.PRECISE_SHARE * last
    since = float(at[np.argmax(lasting(floor, live) > live[0])])
    if falls[0] or (falls[1] and not is_precise):
        before = max(rate, *(pace for pace, _ in earlier))
        pace = share_of("last quarter's pace, of the fastest", last / before, Age.STEADY_PACE_SHARE)
        trend = _measure(at, live, Shape.SLOWING, since, end - quarter)
        return trend.because("level", "The level still rises, but ever more slowly.", pace)
    final = min(tail - tail_error, tip)
    figures = (
        share_of("standard error, of the rate", error / rate, 1 / Level.RISE_SIGMAS),
        share_of("pace at the end, of the rate", final / rate, Level.TAIL_SHARE),
    )
    if final < Level.TAIL_SHARE * rate:
        trend = _measure(at, live, Shape.UNCLEAR, since, start)
        return trend.because("level", "The level rose, but may have slowed at the end.", *figures)
    # After a late onset, only the part that rose gives the present rate.
    start = max(start, since + Level.ONSET_SHARE * (end - since))
    trend = _measure(at, live, Shape.GROWING, since, start)
    return trend.because("level", "Its floor and its peaks both rose, up to the end.", *figures)


def judge_by_steps(step_at: Floats, height: Floats, end: float) -> Trend:
    """Judge a buffer that is replaced when full, from the time and height of each step.

    If it fills at a steady rate, each step waits in proportion to its height. A buffer that follows
    the largest request so far also climbs, but its steps keep no such time.
    """
    if len(step_at) <= Steps.SLOPES_NEEDED:
        return FLAT
    rises, waits = np.diff(height), np.maximum(np.diff(step_at), 1)
    slopes = rises / waits
    last = slopes[-1]
    in_line = (slopes < last * Steps.SLOPE_TOLERANCE) & (slopes > last / Steps.SLOPE_TOLERANCE)
    count = len(slopes) if in_line.all() else int(np.argmin(in_line[::-1]))
    steady = slopes[-Steps.SLOPES_NEEDED :]
    if count < Steps.SLOPES_NEEDED or steady.max() > Steps.SLOPE_TOLERANCE * steady.min():
        return FLAT
    since = float(step_at[-count - 1])
    # Capacity runs ahead of use: the wait before a step was spent filling the one before it.
    factor = max(1.0, float(np.median(rises[-count:][1:] / rises[-count:][:-1])))
    if factor < Steps.LEAST_GROWTH_FACTOR and count < 2 * Steps.SLOPES_NEEDED:
        return FLAT  # a few equal steps are too easily a coincidence
    rate = float(np.median(steady)) / factor
    wait, due = end - step_at[-1], max(rises[-1] / rate, waits[-count:].max())
    if wait > Steps.OVERDUE_FACTOR * due or end - since < Steps.LEAST_COVERED_SHARE * end:
        return FLAT
    low, high = Steps.LOW_RATE_SHARE * (float(steady.min()) / factor), float(steady.max())
    return Trend(
        Shape.GROWING, rate, low, high, since, step_at[-1], since, in_steps=True, step_factor=factor
    ).because(
        "steps",
        "It grows in steps, each after a wait in proportion to its height, like a filling buffer.",
        Figure("steps that kept that pace", count, Steps.SLOPES_NEEDED),
        share_of("wait since the last, of the expected", wait / due, Steps.OVERDUE_FACTOR),
    )


def judge_by_size(at: Floats, live: Floats, blocks: Floats) -> Trend:
    """Judge a fixed number of blocks that each get larger, such as a list for every key.

    Their total is noisy, since they step together and a sample may stand for several. Their mean
    size is not. A buffer that follows the largest request also grows, but ever more slowly.
    """
    seen = blocks > 0
    edges = at[0] + (at[-1] - at[0]) * np.array([0.25, 0.5, 0.75, 1])
    third, fourth = (blocks[(at > edges[n]) & (at <= edges[n + 1])] for n in (1, 2))
    if not (third.any() and fourth.any()):
        return FLAT
    if not 1 / Size.STEADY_COUNT_FACTOR < fourth.mean() / third.mean() < Size.STEADY_COUNT_FACTOR:
        return FLAT
    at, size = at[seen], live[seen] / blocks[seen]
    kept, rises = lasting(size, size), []
    for envelope in (kept, np.maximum.accumulate(size)):
        gains = np.diff(np.interp(edges, at, envelope))
        rises.append(np.count_nonzero(np.diff(envelope[at >= edges[1]])))
        if (
            gains.min() <= 0
            or gains[1:].sum() < Size.LEAST_LATE_SHARE * size[-1]
            or gains[-1] < Size.LAST_QUARTER_SHARE * gains.mean()
        ):
            return FLAT
    count = float(np.concatenate([third, fourth]).mean())
    if min(rises) < Size.LEAST_RISES and count < Size.MANY_BLOCKS:
        return FLAT
    late = at >= edges[0]
    rate = count * float(np.polyfit(at[late], size[late], 1)[0])
    rates = count * np.diff(np.interp(edges, at, kept)) / (edges[1] - edges[0])
    # Growable buffers keep up to an eighth in hand, which is not yet leaked.
    low, high = Size.USED_SHARE * min(rate, float(rates.min())), max(rate, float(rates.max()))
    shape = Shape.GROWING if min(rises) >= Size.LEAST_RISES else Shape.UNCLEAR
    return Trend(shape, rate, low, high, at[0], at[-1], edges[0], in_steps=True).because(
        "size",
        "The number of its blocks is level, but each keeps getting larger.",
        Figure(
            "new highs of their mean size in the second half", int(min(rises)), Size.LEAST_RISES
        ),
    )
