"""Judges each stage's latency, throughput and memory, from the figures of each side's processes."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leakhunt._internal.model.comparison import Change, Figures, Metric, MetricName
from leakhunt._internal.model.units import MIB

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
DEFAULT_MARGIN = 0.05
# Saved runs did not take turns, so the machine's drift and the probe's cost are in their timings.
SAVED_TIMING_MARGIN = 0.25
# A few Python calls, or the stopwatch itself, cost this much.
_LEAST_SECONDS = 1e-6
# Nobody would feel a stage's change that is within the margin of the whole iteration, unless it
# is both this part of that margin and this long.
_LEAST_PART_OF_ITERATION = 0.2
_LEAST_STAGE_SECONDS = 2e-6
# One huge page more or less in a heap or two.
_LEAST_BYTES = 4 * MIB
_SHORTEST_SECONDS = 1e-9
_ADVISED_REPEATS = 5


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


@dataclass(frozen=True, kw_only=True)
class Rules:
    is_paired: bool
    timing_margin: float = DEFAULT_MARGIN
    memory_margin: float = DEFAULT_MARGIN
    looks: int = 1  # how often the figures may be judged, with a stop at any of them


@dataclass(frozen=True)
class _Series:
    name: MetricName
    stage: str | None
    base: list[float]
    new: list[float]
    margin: float  # as a share of the base


def _stage_seconds(processes: list[Figures]) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {}
    for process in processes:
        for each in process.latency:
            seconds.setdefault(each.stage, []).append(max(each.mean_seconds, _SHORTEST_SECONDS))
    return seconds


def _typical(values: list[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _all_series(base: list[Figures], new: list[Figures], rules: Rules) -> list[_Series]:
    before, after = _stage_seconds(base), _stage_seconds(new)
    iteration_seconds = sum(map(statistics.geometric_mean, before.values()))
    whole_margin_seconds = max(_LEAST_SECONDS, rules.timing_margin * iteration_seconds)
    felt_seconds = min(
        whole_margin_seconds,
        max(_LEAST_STAGE_SECONDS, _LEAST_PART_OF_ITERATION * whole_margin_seconds),
    )
    found = []
    for stage in before | after:
        least = felt_seconds / (_typical(before.get(stage, [])) or math.inf)
        margin = max(rules.timing_margin, least)
        found.append(_Series("latency", stage, before.get(stage, []), after.get(stage, []), margin))
    rates = [[each.iterations_per_second for each in side] for side in (base, new)]
    margin = max(rules.timing_margin, _LEAST_SECONDS * statistics.geometric_mean(rates[0]))
    found.append(_Series("throughput", None, rates[0], rates[1], margin))
    for name in ("steady_rss", "peak_rss"):
        sizes = [[max(1.0, getattr(each, name)) for each in side] for side in (base, new)]
        margin = max(rules.memory_margin, _LEAST_BYTES / statistics.geometric_mean(sizes[0]))
        found.append(_Series(name, None, sizes[0], sizes[1], margin))
    return found


def _more_processes(count: int, rules: Rules) -> str:
    return f"Use --pairs {count}." if rules.is_paired else f"Soak each side with --repeat {count}."


def _judge(series: _Series, rules: Rules, error_rate: float) -> Metric:
    base, new = _typical(series.base), _typical(series.new)
    metric = Metric(name=series.name, stage=series.stage, base=base, new=new, outcome="unmatched")
    if base is None or new is None:
        return metric
    metric.margin = series.margin * base
    if min(len(series.base), len(series.new)) < LEAST_PROCESSES:
        metric.outcome, metric.may_be_worse = "noisy", True
        metric.remedy = f"It takes at least {LEAST_PROCESSES} processes a side to know the noise. "
        metric.remedy += _more_processes(_ADVISED_REPEATS, rules)
        return metric
    ratio, margin = log_ratio(series.base, series.new, rules.is_paired), math.log1p(series.margin)
    low, high = ratio.interval(error_rate)
    metric.interval = (base * math.expm1(low), base * math.expm1(high))
    estimate = ratio.estimate
    if series.name == "throughput":
        estimate, low, high = -estimate, -high, -low
    metric.outcome = read_change(estimate, (low, high), margin)
    metric.may_be_worse = high > margin
    if metric.outcome != "noisy":
        return metric
    # A length that is fixed beforehand has one look, and so the error rate of them all.
    if count := processes_to_settle(ratio, error_rate * rules.looks, margin):
        metric.remedy = _more_processes(count, rules)
    elif high - low < margin:
        metric.remedy = "The change is close to the margin itself. Choose another --margin."
    else:
        metric.remedy = (
            "The processes differ too much among themselves. Use a quieter machine, "
            "more --iterations or a wider --margin."
        )
    return metric


def compare_figures(base: list[Figures], new: list[Figures], rules: Rules) -> list[Metric]:
    """The error rate is split evenly among the metrics and the looks (Bonferroni)."""
    if not base or not new:
        return []
    found = _all_series(base, new, rules)
    error_rate = ERROR_RATE / rules.looks / sum(bool(each.base and each.new) for each in found)
    metrics = [_judge(series, rules, error_rate) for series in found]
    stages = [each for each in metrics if each.stage]
    for each in stages:
        each.base_share = each.base and each.base / sum(other.base or 0 for other in stages)
        each.new_share = each.new and each.new / sum(other.new or 0 for other in stages)
    return metrics


def is_settled(metrics: list[Metric]) -> bool:
    """Whether more pairs would be wasted: the verdict is a regression, or nothing is in doubt."""
    outcomes = {each.outcome for each in metrics}
    return "worse" in outcomes or "noisy" not in outcomes
