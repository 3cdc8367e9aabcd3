"""Judges a fixed number of blocks that each keep getting larger: strings, arrays, per-key lists.

Their total is noisy, since they step together and a sample may stand for several. Their mean size
is not. A buffer that follows the largest request also grows, but seldom and ever more slowly.
"""

import numpy as np

from leakhunt._internal.judge.shapes.by_level import lasting
from leakhunt._internal.judge.shapes.trend import FLAT, Floats, Shape, Trend

# By chance, a high-water mark sets 0.7 records in the second half of a run, and this many
# about once in 10,000 runs.
_LEAST_RISES = 6
# Many blocks do not set their records together by chance, so fewer rises still leave a doubt.
_MANY_BLOCKS = 8
# Growing from nothing at a steady rate, the second half adds half of the final size.
_LEAST_LATE_SHARE = 0.25
_LAST_QUARTER_SHARE = 0.6
_STEADY_COUNT_FACTOR = 1.6


def judge_by_size(at: Floats, live: Floats, blocks: Floats) -> Trend:
    seen = blocks > 0
    edges = at[0] + (at[-1] - at[0]) * np.array([0.25, 0.5, 0.75, 1])
    third, fourth = (blocks[(at > edges[n]) & (at <= edges[n + 1])] for n in (1, 2))
    if not (third.any() and fourth.any()):
        return FLAT
    if not 1 / _STEADY_COUNT_FACTOR < fourth.mean() / third.mean() < _STEADY_COUNT_FACTOR:
        return FLAT
    at, size = at[seen], live[seen] / blocks[seen]
    kept, rises = lasting(size, size), []
    for envelope in (kept, np.maximum.accumulate(size)):
        gains = np.diff(np.interp(edges, at, envelope))
        rises.append(np.count_nonzero(np.diff(envelope[at >= edges[1]])))
        if (
            gains.min() <= 0
            or gains[1:].sum() < _LEAST_LATE_SHARE * size[-1]
            or gains[-1] < _LAST_QUARTER_SHARE * gains.mean()
        ):
            return FLAT
    count = float(np.concatenate([third, fourth]).mean())
    if min(rises) < _LEAST_RISES and count < _MANY_BLOCKS:
        return FLAT
    late = at >= edges[0]
    rate = count * float(np.polyfit(at[late], size[late], 1)[0])
    rates = count * np.diff(np.interp(edges, at, kept)) / (edges[1] - edges[0])
    # Growable buffers keep up to an eighth in hand, which is not yet leaked.
    low, high = 0.88 * min(rate, float(rates.min())), max(rate, float(rates.max()))
    shape = Shape.GROWING if min(rises) >= _LEAST_RISES else Shape.UNCLEAR
    return Trend(shape, rate, low, high, at[0], at[-1], edges[0], in_steps=True)
