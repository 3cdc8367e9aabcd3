"""The verdict of a comparison, and the words for each metric."""

from leakhunt._errors import ExitStatus
from leakhunt.record._comparison import Comparison, Metric, MetricName, Side, Timing
from leakhunt.record._recording import FORMAT
from leakhunt.record._units import format_amount, format_duration, format_number, format_size

_TITLES: dict[MetricName, str] = {
    "throughput": "throughput",
    "steady_rss": "steady RSS",
    "peak_rss": "peak RSS",
    "leak": "leak rate",
    "fd_leak": "descriptor leak",
    "thread_leak": "thread leak",
}
_ENDINGS = {"over-limit": "ran out of memory"}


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
        format=FORMAT,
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
