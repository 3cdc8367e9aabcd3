"""What a comparison takes from soaks: the leak rate, and memory over a longer stretch."""

import statistics
from typing import NamedTuple

from leakhunt.analysis.comparison._statistics import read_change
from leakhunt.record._comparison import Metric, MetricName
from leakhunt.record._recording import Kind
from leakhunt.record._result import RunResult
from leakhunt.record._units import MIB, format_size

_KINDS: dict[MetricName, tuple[Kind, ...]] = {
    "leak": ("native", "python", "mmap", "gpu"),
    "fd_leak": ("fd",),
    "thread_leak": ("thread",),
}
# Rates come from samples, and two soaks of one leak differ by several percent.
_LEAK_MARGIN = 0.2
# One soak a side says nothing of the noise, so RSS must differ by more than any usual noise.
_LEAST_LATE_GAP = (0.25, 32 * MIB)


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
