"""What the shape of one series says. The three judges of shape all answer in these terms."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The first part of every run is start-up: what stops growing there has not "levelled off".
START_UP_SHARE = 0.05
# Growth that began in the last part of a run may be a one-off that has not finished yet.
LEAST_GROWING_SHARE = 0.08
# Growth that stopped only in the last part of a run may be a pause.
LEAST_QUIET_SHARE = 0.05

_BATCHES = 12
# Student's t at 97.5%, by degrees of freedom; the last serves for any more.
_T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20)


class Shape(IntEnum):
    """Where two judges differ, the greater shape stands."""

    FLAT = 0
    LEVELLED = 1
    SLOWING = 2
    UNCLEAR = 3
    GROWING = 4


@dataclass(frozen=True)
class Trend:
    shape: Shape
    rate: float = 0.0  # per iteration, at present
    low: float = 0.0
    high: float = 0.0
    since: float = 0.0  # the iterations between which it grew
    until: float = 0.0
    measured_from: float = 0.0  # where the stretch that gives the rate begins
    in_steps: bool = False  # a few blocks that are replaced by larger ones
    step_factor: float = 1.0  # each step's height over the one before


FLAT = Trend(Shape.FLAT)


def batch_edges(start: float, end: float) -> Floats:
    return np.unique(np.round(np.linspace(start, end, _BATCHES + 1)))


def margin_of_mean(rates: Floats) -> float:
    """Half the 95% interval, from batches. It holds for regular and random leaks alike."""
    if len(rates) < 2:
        return float(np.abs(rates).sum())
    quantile = _T_QUANTILES[min(len(rates) - 1, len(_T_QUANTILES)) - 1]
    return quantile * float(rates.std(ddof=1)) / float(np.sqrt(len(rates)))
