"""Judges a staircase: a buffer, list or table that is replaced by a larger one when it is full.

If it fills at a steady rate, each step waits in proportion to its height. A buffer that follows
the largest request so far also climbs, but its steps keep no such time.
"""

import numpy as np

from leakhunt._internal.judge.shapes.trend import FLAT, Floats, Shape, Trend

_SLOPES_NEEDED = 3
# CPython's dict widens its index as it grows, which bends its staircase by up to a fifth.
_SLOPE_TOLERANCE = 1.3
_OVERDUE_FACTOR = 1.2
_LEAST_COVERED_SHARE = 0.2


def judge_by_steps(step_at: Floats, height: Floats, end: float) -> Trend:
    """`height` is the level after each step to a new high, and `step_at` its exact iteration."""
    if len(step_at) <= _SLOPES_NEEDED:
        return FLAT
    rises, waits = np.diff(height), np.maximum(np.diff(step_at), 1)
    slopes = rises / waits
    last = slopes[-1]
    in_line = (slopes < last * _SLOPE_TOLERANCE) & (slopes > last / _SLOPE_TOLERANCE)
    count = len(slopes) if in_line.all() else int(np.argmin(in_line[::-1]))
    steady = slopes[-_SLOPES_NEEDED:]
    if count < _SLOPES_NEEDED or steady.max() > _SLOPE_TOLERANCE * steady.min():
        return FLAT
    since = float(step_at[-count - 1])
    # Capacity runs ahead of use: the wait before a step was spent filling the one before it.
    factor = max(1.0, float(np.median(rises[-count:][1:] / rises[-count:][:-1])))
    if factor < 1.05 and count < 2 * _SLOPES_NEEDED:
        return FLAT  # a few equal steps are too easily a coincidence
    rate = float(np.median(steady)) / factor
    is_overdue = end - step_at[-1] > _OVERDUE_FACTOR * max(rises[-1] / rate, waits[-count:].max())
    if is_overdue or end - since < _LEAST_COVERED_SHARE * end:
        return FLAT
    low, high = float(steady.min()) / factor, float(steady.max())
    return Trend(
        Shape.GROWING,
        rate,
        0.95 * low,
        high,
        since,
        step_at[-1],
        since,
        in_steps=True,
        step_factor=factor,
    )
