"""Gives the verdict of a comparison, from its timings and its soaks."""

import statistics
from typing import NamedTuple

from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.judge.comparison.metrics import read_change
from leakhunt._internal.model.comparison import Comparison, Metric, MetricName, Side, Timing
from leakhunt._internal.model.recording import Kind
from leakhunt._internal.model.result import RESULT_FORMAT, RunResult
from leakhunt._internal.model.units import (
    MIB,
    format_amount,
    format_duration,
    format_number,
    format_size,
)

_KINDS: dict[MetricName, tuple[Kind, ...]] = {
    "leak": ("native", "python", "mmap", "gpu"),
    "fd_leak": ("fd",),
    "thread_leak": ("thread",),
}
# Rates come from samples, and two soaks of one leak differ by several percent.
_LEAK_MARGIN = 0.2
# One soak a side says nothing of the noise, so RSS must differ by more than any usual noise.
_LEAST_LATE_GAP = (0.25, 32 * MIB)
_TITLES: dict[MetricName, str] = {
    "throughput": "throughput",
    "steady_rss": "steady RSS",
    "peak_rss": "peak RSS",
    "leak": "leak rate",
    "fd_leak": "descriptor leak",
    "thread_leak": "thread leak",
}
_ENDINGS = {"over-limit": "ran out of memory"}


class _Rate(NamedTuple):
    estimate: float
    low: float
    high: float


def _rate(runs: list[RunResult], kinds: tuple[Kind, ...]) -> _Rate:
    """Growth that is undecided may be a leak at its present rate, or none."""
    rates = []
    for run in runs:
        leaks = [each for each in run.findings if each.kind in kinds]
        undecided = sum(max(0, each.per_iteration) for each in run.undecided if each.kind in kinds)
        low, high = (sum(each.interval[end] for each in leaks) for end in (0, 1))
        rates.append(_Rate(sum(each.per_iteration for each in leaks), low, high + undecided))
    estimates, lows, highs = zip(*rates, strict=True)
    return _Rate(statistics.fmean(estimates), min(lows), max(highs))


def compare_leaks(base: list[RunResult], new: list[RunResult]) -> list[Metric]:
    """Descriptors and threads are listed only where a side's are growing."""
    runs = [*base, *new]
    visible = [run.smallest_visible_per_iteration for run in runs]
    length = max(run.settle_iterations or 3 * run.iterations for run in runs)
    remedy = f"Soak for longer: use --iterations {length}."
    metrics = []
    for name, kinds in _KINDS.items():
        before, after = _rate(base, kinds), _rate(new, kinds)
        if name != "leak" and not before.high and not after.high:
            continue
        metric = Metric(name=name, base=before.estimate, new=after.estimate, outcome="noisy")
        metric.may_be_worse = True
        if None not in visible:
            # Any leak is worse than none. Two clean soaks agree as far as they could see.
            metric.margin = _LEAK_MARGIN * before.estimate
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
    """Timed processes are short. If the soaks' RSS parted later, theirs was not yet the answer."""
    if base.findings or new.findings:
        return  # under a leak, RSS says only how far a soak got
    share, least_bytes = _LEAST_LATE_GAP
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
    match metric.name:
        case "latency":
            return format_duration(amount)
        case "throughput":
            return f"{format_number(amount)}/s"
        case "fd_leak":
            return format_amount("fd", amount)
        case "thread_leak":
            return format_amount("thread", amount)
    return format_size(amount)


def direction_of(metric: Metric) -> str:
    """For a metric that is worse or better."""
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
        return f"Nothing got worse. Too noisy to tell the same from better: {_titles(noisy)}."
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
