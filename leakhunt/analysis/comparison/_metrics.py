"""Judges each stage's latency, throughput and memory, from the figures of each side's processes."""

import math
import statistics
from dataclasses import dataclass

from leakhunt.analysis.comparison._statistics import (
    ERROR_RATE,
    LEAST_PROCESSES,
    log_ratio,
    processes_to_settle,
    read_change,
)
from leakhunt.record._comparison import Figures, Metric, MetricName
from leakhunt.record._units import MIB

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
