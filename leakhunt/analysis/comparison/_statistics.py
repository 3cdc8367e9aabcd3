"""Intervals for the ratio of two sides, with the process as the unit, and what they say."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leakhunt.record._comparison import Change

# The chance that any interval of a comparison, at any look, misses its true value.
ERROR_RATE = 0.05
# With fewer, the spread between processes is all but unknown.
LEAST_PROCESSES = 3
# A change must surely be this share of the margin. Asking for the whole of it would leave
# everything near the margin undecided, however many pairs were timed.
_SURE_SHARE = 0.5
_MOST_ADVISED_PROCESSES = 100
_QUANTILE_GRID = 20_001
# Keeps a hopeless interval finite: a factor of a million either way.
_WIDEST_LOG = math.log(1e6)


@functools.cache
def t_quantile(error_rate: float, degrees: float) -> float:
    """Student's t, two-sided. In the angle atan(t / √degrees), its density is a power of cosine."""
    angles = np.linspace(math.pi / 2, 0, _QUANTILE_GRID)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    beyond = np.concatenate([[0], np.cumsum(density)]) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(error_rate, beyond, angles))


@dataclass(frozen=True)
class LogRatio:
    """The logarithm of new over base, in which a drift in the machine's speed cancels."""

    estimate: float
    standard_error: float
    degrees: float
    processes: int  # on each side

    def interval(self, error_rate: float, processes: int | None = None) -> tuple[float, float]:
        """With `processes`, as it would be if that many showed the same spread."""
        more = (processes or self.processes) / self.processes
        reach = t_quantile(error_rate, self.degrees * more) * self.standard_error / math.sqrt(more)
        reach = min(reach, _WIDEST_LOG)
        return self.estimate - reach, self.estimate + reach


def log_ratio(base: Sequence[float], new: Sequence[float], is_paired: bool) -> LogRatio:
    """A paired t interval, or else Welch's."""
    before, after = np.log(base), np.log(new)
    samples = [after - before] if is_paired else [before, after]
    variances = [float(each.var(ddof=1)) / len(each) for each in samples]
    weight = sum(v**2 / (len(each) - 1) for v, each in zip(variances, samples, strict=True))
    processes = min(len(base), len(new))
    degrees = round(sum(variances) ** 2 / weight, 1) if weight else processes - 1
    return LogRatio(float(after.mean() - before.mean()), sum(variances) ** 0.5, degrees, processes)


def read_change(estimate: float, interval: tuple[float, float], margin: float) -> Change:
    """More is worse."""
    low, high = interval
    if -margin <= low and high <= margin:
        return "same"
    if estimate > margin and low > _SURE_SHARE * margin:
        return "worse"
    if estimate < -margin and high < -_SURE_SHARE * margin:
        return "better"
    return "noisy"


def processes_to_settle(ratio: LogRatio, error_rate: float, margin: float) -> int | None:
    """None if no sensible number would."""
    processes = ratio.processes
    while (processes := math.ceil(1.5 * processes)) <= _MOST_ADVISED_PROCESSES:
        if read_change(ratio.estimate, ratio.interval(error_rate, processes), margin) != "noisy":
            return processes
    return None
