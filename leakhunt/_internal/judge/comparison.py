"""Compares two versions by their latency, throughput, memory and leaks, and gives the verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np

from ..errors import ExitStatus
from ..model.axis import RARE_COUNT
from ..model.comparison import Change, Comparison, Figures, Metric, MetricName, Side, Timing
from ..model.domains import Kind, Unit, kinds_in
from ..model.result import RESULT_FORMAT, RunResult
from ..model.units import format_duration, format_in, format_number, format_size
from .plateaus import length_to_settle
from .thresholds import Comparing

_QUANTILE_GRID = 20_001
# Keeps a hopeless interval finite: a factor of a million either way.
_WIDEST_LOG = math.log(1e6)
_SHORTEST_SECONDS = 1e-9
_UNITS: dict[MetricName, Unit] = {
    "leak": "bytes",
    "fd_leak": "descriptors",
    "thread_leak": "threads",
}
_TITLES: dict[MetricName, str] = {
    "throughput": "throughput",
    "steady_rss": "steady RSS",
    "peak_rss": "peak RSS",
    "leak": "leak rate",
    "fd_leak": "descriptor leak",
    "thread_leak": "thread leak",
}
_ENDINGS = {"over-limit": "ran out of memory"}


@functools.cache
def t_quantile(error_rate: float, degrees: float) -> float:
    """Return Student's two-sided t. Over atan(t / √degrees), its density is a power of cosine."""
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
        """Return the interval, or what it would be if `processes` showed the same spread."""
        more = (processes or self.processes) / self.processes
        reach = t_quantile(error_rate, self.degrees * more) * self.standard_error / math.sqrt(more)
        reach = min(reach, _WIDEST_LOG)
        return self.estimate - reach, self.estimate + reach


def log_ratio(base: Sequence[float], new: Sequence[float], is_paired: bool) -> LogRatio:
    """Estimate the ratio with a paired t interval, or with Welch's if the sides are unpaired."""
    before, after = np.log(base), np.log(new)
    samples = [after - before] if is_paired else [before, after]
    variances = [float(each.var(ddof=1)) / len(each) for each in samples]
    weight = sum(v**2 / (len(each) - 1) for v, each in zip(variances, samples, strict=True))
    processes = min(len(base), len(new))
    degrees = round(sum(variances) ** 2 / weight, 1) if weight else processes - 1
    return LogRatio(float(after.mean() - before.mean()), sum(variances) ** 0.5, degrees, processes)


def read_change(estimate: float, interval: tuple[float, float], margin: float) -> Change:
    """Classify a change against its margin, where an increase is worse."""
    low, high = interval
    if -margin <= low and high <= margin:
        return "same"
    if estimate > margin and low > Comparing.SURE_SHARE * margin:
        return "worse"
    if estimate < -margin and high < -Comparing.SURE_SHARE * margin:
        return "better"
    return "noisy"


def processes_to_settle(ratio: LogRatio, error_rate: float, margin: float) -> int | None:
    """Return how many processes would decide the change, or None if too many."""
    processes = ratio.processes
    while (
        processes := math.ceil(Comparing.ADVICE_FACTOR * processes)
    ) <= Comparing.MOST_ADVISED_PROCESSES:
        if read_change(ratio.estimate, ratio.interval(error_rate, processes), margin) != "noisy":
            return processes
    return None


@dataclass(frozen=True, kw_only=True)
class Rules:
    is_paired: bool
    timing_margin: float = Comparing.DEFAULT_MARGIN
    memory_margin: float = Comparing.DEFAULT_MARGIN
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
    return geometric_mean(values) if values else None


def _all_series(base: list[Figures], new: list[Figures], rules: Rules) -> list[_Series]:
    before, after = _stage_seconds(base), _stage_seconds(new)
    iteration_seconds = sum(map(geometric_mean, before.values()))
    whole_margin_seconds = max(Comparing.LEAST_SECONDS, rules.timing_margin * iteration_seconds)
    part_seconds = Comparing.LEAST_PART_OF_ITERATION * whole_margin_seconds
    felt_seconds = min(whole_margin_seconds, max(Comparing.LEAST_STAGE_SECONDS, part_seconds))
    found = []
    for stage in before | after:
        least = felt_seconds / (_typical(before.get(stage, [])) or math.inf)
        margin = max(rules.timing_margin, least)
        found.append(_Series("latency", stage, before.get(stage, []), after.get(stage, []), margin))
    rates = [[each.iterations_per_second for each in side] for side in (base, new)]
    margin = max(rules.timing_margin, Comparing.LEAST_SECONDS * geometric_mean(rates[0]))
    found.append(_Series("throughput", None, rates[0], rates[1], margin))
    for name in ("steady_rss", "peak_rss"):
        sizes = [[max(1.0, getattr(each, name)) for each in side] for side in (base, new)]
        margin = max(rules.memory_margin, Comparing.LEAST_BYTES / geometric_mean(sizes[0]))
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
    if min(len(series.base), len(series.new)) < Comparing.LEAST_PROCESSES:
        metric.outcome, metric.may_be_worse = "noisy", True
        metric.remedy = (
            f"Each side needs at least {Comparing.LEAST_PROCESSES} processes before the noise can "
            "be measured. " + _more_processes(Comparing.ADVISED_REPEATS, rules)
        )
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
    """Judge each metric. The error rate is split among metrics and looks (Bonferroni)."""
    if not base or not new:
        return []
    found = _all_series(base, new, rules)
    matched = [each for each in found if each.base and each.new]
    error_rate = Comparing.ERROR_RATE / rules.looks / len(matched)
    metrics = [_judge(series, rules, error_rate) for series in found]
    stages = [each for each in metrics if each.stage]
    for each in stages:
        each.base_share = each.base and each.base / sum(other.base or 0 for other in stages)
        each.new_share = each.new and each.new / sum(other.new or 0 for other in stages)
    return metrics


def is_settled(metrics: list[Metric]) -> bool:
    """Say whether more pairs would be wasted: there is a regression, or nothing is in doubt."""
    outcomes = {each.outcome for each in metrics}
    return "worse" in outcomes or "noisy" not in outcomes


class _Rate(NamedTuple):
    estimate: float
    low: float
    high: float


def _rate(runs: list[RunResult], kinds: tuple[Kind, ...]) -> _Rate:
    """Return the runs' leak rate. Undecided growth counts only towards its upper end."""
    rates = []
    for run in runs:
        leaks = [each for each in run.findings if each.kind in kinds]
        undecided = sum(max(0, each.per_iteration) for each in run.undecided if each.kind in kinds)
        low, high = (sum(each.interval[end] for each in leaks) for end in (0, 1))
        rates.append(_Rate(sum(each.per_iteration for each in leaks), low, high + undecided))
    estimates, lows, highs = zip(*rates, strict=True)
    return _Rate(fmean(estimates), min(lows), max(highs))


def compare_leaks(base: list[RunResult], new: list[RunResult]) -> list[Metric]:
    """Compare leak rates. Descriptors and threads are listed only if a side's grow."""
    runs = [*base, *new]
    visible = [run.smallest_visible_per_iteration for run in runs]
    length = max(map(length_to_settle, runs))
    remedy = f"Soak for longer: use --iterations {length}."
    metrics = []
    for name, unit in _UNITS.items():
        before, after = _rate(base, kinds_in(unit)), _rate(new, kinds_in(unit))
        if name != "leak" and not before.high and not after.high:
            continue
        metric = Metric(name=name, base=before.estimate, new=after.estimate, outcome="noisy")
        metric.may_be_worse = True
        if None not in visible:
            # Any leak is worse than none. Two clean soaks agree as far as they could see.
            metric.margin = Comparing.LEAK_MARGIN * before.estimate
            if name == "leak" and not before.estimate and not after.estimate:
                metric.margin = max(filter(None, visible))
            metric.interval = (after.low - before.high, after.high - before.low)
            change = after.estimate - before.estimate
            metric.outcome = read_change(change, metric.interval, metric.margin)
            metric.may_be_worse = metric.interval[1] > metric.margin
        metric.remedy = remedy if metric.outcome == "noisy" else ""
        metrics.append(metric)
    return metrics


def doubt_short_memory(metrics: list[Metric], base: RunResult, new: RunResult) -> None:
    """Doubt the RSS of the short timed processes if the longer soaks disagree with it."""
    if base.findings or new.findings:
        return  # under a leak, RSS says only how far a soak got
    share, least_bytes = Comparing.LEAST_UNREPEATED_GAP
    for metric in metrics:
        if metric.name not in ("steady_rss", "peak_rss") or metric.outcome == "worse":
            continue
        before, after = getattr(base, metric.name), getattr(new, metric.name)
        is_apart = abs(after - before) > max(share * before, least_bytes, metric.margin or 0)
        if is_apart and (after > before or metric.outcome == "same"):
            metric.outcome, metric.may_be_worse = "noisy", after > before
            metric.remedy = (
                f"In the longer soaks it went from {format_size(before)} to {format_size(after)}. "
                f"Use --iterations {max(base.iterations, new.iterations)} to judge that."
            )


def title_of(metric: Metric) -> str:
    return metric.stage or _TITLES[metric.name]


def is_timing(metric: Metric) -> bool:
    return metric.name in ("latency", "throughput")


def is_leak(metric: Metric) -> bool:
    return metric.name.endswith("leak")


def amount_text(metric: Metric, amount: float) -> str:
    if metric.name == "latency":
        return format_duration(amount)
    if metric.name == "throughput":
        return f"{format_number(amount)}/s"
    unit = _UNITS.get(metric.name, "bytes")
    if unit != "bytes" and 0 < abs(amount) < RARE_COUNT:
        return f"{'-' * (amount < 0)}1 in {format_number(1 / abs(amount))} iterations"
    return format_in(unit, amount)


def direction_of(metric: Metric) -> str:
    """Return the word for a metric that is worse or better."""
    worse, better = ("slower", "faster") if is_timing(metric) else ("higher", "lower")
    return worse if metric.outcome == "worse" else better


def _changes(metrics: list[Metric]) -> str:
    return "; ".join(
        f"{title_of(each)} is {direction_of(each)}, {amount_text(each, each.new or 0)} against "
        f"{amount_text(each, each.base or 0)}"
        for each in metrics
    )


def _titles(metrics: list[Metric]) -> str:
    return ", ".join(map(title_of, metrics))


def _passing_summary(metrics: list[Metric]) -> str:
    if better := [each for each in metrics if each.outcome == "better"]:
        return f"Nothing got worse: {_changes(better)}."
    if noisy := [each for each in metrics if each.outcome == "noisy"]:
        return (
            "Nothing got worse. These were too noisy to show whether they got better: "
            f"{_titles(noisy)}."
        )
    return "The same, within the margins."


def conclude(
    base: Side, new: Side, metrics: list[Metric], timing: Timing | None, notes: list[str]
) -> Comparison:
    result = Comparison(
        format=RESULT_FORMAT,
        verdict="passed",
        exit_status=ExitStatus.DONE.value,
        summary=_passing_summary(metrics),
        base=base,
        new=new,
        metrics=metrics,
        timing=timing,
        notes=notes,
    )
    if worse := [each for each in metrics if each.outcome == "worse"]:
        result.verdict, result.exit_status = "regression", ExitStatus.FAILED_GATE.value
        result.summary = f"In NEW, {_changes(worse)}."
    elif doubtful := [each for each in metrics if each.may_be_worse]:
        result.verdict, result.exit_status = "inconclusive", ExitStatus.INCONCLUSIVE.value
        result.summary = f"Too noisy to rule out a regression: {_titles(doubtful)}."
    for name, side in (("NEW", new), ("BASE", base)):
        if side.status == "completed":
            continue
        result.verdict = "regression" if worse else "inconclusive"
        if side.failure:
            result.exit_status = ExitStatus.WORKLOAD_FAILED.value
            place = f" in {side.failure.stage}" if side.failure.stage else ""
            if side.failure.iteration is not None:
                place += f", at iteration {side.failure.iteration:,}"
            ending = _ENDINGS.get(side.status, side.status)
            result.summary = f"{name} {ending}{place}: {side.failure.message}"
        else:
            result.exit_status = ExitStatus.INTERRUPTED.value
            result.summary = "It was interrupted before all was measured."
    return result


def keep_differing_packages(base: Side, new: Side) -> None:
    shared = base.packages.items() & new.packages.items()
    for side in (base, new):
        side.packages = dict(sorted(side.packages.items() - shared))
