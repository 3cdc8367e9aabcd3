"""Gives a benchmark's repeated ratios as a mean with its interval."""

import statistics
from collections.abc import Sequence

from leakhunt._internal.judge.shapes.trend import floats, margin_of_mean


def with_interval(ratios: Sequence[float]) -> str:
    """Return the mean and its 95% interval, by Student's t."""
    mean, margin = statistics.mean(ratios), margin_of_mean(floats(ratios))
    return f"{mean:.2f} ± {margin:.2f}" if len(ratios) > 1 else f"{mean:.2f}"
