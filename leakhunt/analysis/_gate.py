"""Passes or fails a result against budgets."""

from collections.abc import Callable, Iterable, Iterator

from leakhunt._errors import ExitStatus
from leakhunt.analysis._advice import where
from leakhunt.analysis._budgets import Budgets
from leakhunt.analysis._leak_checks import check_leaks
from leakhunt.analysis._outputs import output_checks
from leakhunt.analysis._suppressions import Rule
from leakhunt.record._result import Check, Gate, Place, Result, RunResult
from leakhunt.record._units import format_amount, format_duration, format_size

__all__ = ["Budgets", "apply_gate", "gravest_status", "run_exit_status", "unused_rules"]

# With fewer, the 99th percentile is just the slowest iteration.
_LEAST_TIMED_ITERATIONS = 100
# Dense tracing slows a workload by a third at most, and its tail by somewhat more.
_MOST_TRACING_FACTOR = 2
_GRAVEST_FIRST = (
    ExitStatus.INTERRUPTED,
    ExitStatus.INTERNAL,
    ExitStatus.USAGE,
    ExitStatus.WORKLOAD_FAILED,
    ExitStatus.FAILED_GATE,
    ExitStatus.INCONCLUSIVE,
    ExitStatus.DONE,
)
_STATUS_OF = {"failed": ExitStatus.FAILED_GATE, "inconclusive": ExitStatus.INCONCLUSIVE}


def gravest_status(statuses: Iterable[int]) -> ExitStatus:
    return min(map(ExitStatus, statuses), key=_GRAVEST_FIRST.index, default=ExitStatus.DONE)


def run_exit_status(runs: list[RunResult]) -> ExitStatus:
    statuses = {run.status for run in runs}
    if "interrupted" in statuses:
        return ExitStatus.INTERRUPTED
    return ExitStatus.DONE if statuses == {"completed"} else ExitStatus.WORKLOAD_FAILED


def _check_ceiling(
    run: RunResult,
    name: str,
    sentence: str,
    show: Callable[[float], str],
    measured: float,
    allowed: float,
) -> Check:
    return Check(
        allocator=run.allocator,
        name=name,
        outcome="failed" if measured > allowed else "passed",
        message=f"{sentence} {show(measured)}; {show(allowed)} allowed.",
        allowed=allowed,
        measured=measured,
    )


def _check_levels(run: RunResult, budgets: Budgets) -> Iterator[Check]:
    if (allowed := budgets.peak_rss_bytes) is not None:
        check = _check_ceiling(run, "peak", "RSS peaked at", format_size, run.peak_rss, allowed)
        if check.outcome == "failed" and run.peak and run.peak.holders:
            holder = run.peak.holders[0]
            amount = format_amount(holder.kind, holder.amount)
            check.message += f" The largest part, {amount}, was allocated{where(holder)}."
            check.place = holder.place
        yield check
    count = "{:,.0f}".format
    for name, sentence, show, measured, allowed in (
        ("steady", "RSS settled at", format_size, run.steady_rss, budgets.steady_rss_bytes),
        ("peak-fds", "Open descriptors reached", count, run.peak_descriptors, budgets.descriptors),
        ("peak-threads", "Threads reached", count, run.peak_threads, budgets.threads),
    ):
        if allowed is not None and run.iterations:
            yield _check_ceiling(run, name, sentence, show, measured, allowed)


def _check_latency(run: RunResult, stage: str, allowed: float) -> Check:
    name, stages = f"p99-{stage}", {each.stage: each for each in run.latency}
    if (latency := stages.get(stage)) is None:
        timed = f" Choose from {', '.join(stages)}." if stages else ""
        message = f"No stage named {stage} was timed, so its budget cannot be checked.{timed}"
        return Check(allocator=run.allocator, name=name, outcome="error", message=message)
    sentence = f"The p99 of {stage} is"
    check = _check_ceiling(run, name, sentence, format_duration, latency.p99_seconds, allowed)
    if latency.count < _LEAST_TIMED_ITERATIONS:
        check.outcome = "inconclusive"
        check.message += f" Only {latency.count} iterations were timed: soak for longer."
    elif latency.traced_densely and allowed < latency.p99_seconds < _MOST_TRACING_FACTOR * allowed:
        check.outcome = "inconclusive"
        check.message += " Dense tracing may have slowed it that much: soak for longer."
    return check


def _check_run(run: RunResult, budgets: Budgets) -> Iterator[Check]:
    allocator = run.allocator
    if run.status != "completed":
        message = f"The soak ended early ({run.status}): {run.stop_reason}."
        yield Check(allocator=allocator, name="workload", outcome="error", message=message)
    yield from check_leaks(run, budgets)
    yield from _check_levels(run, budgets)
    if run.status == "completed":
        yield from (_check_latency(run, *budget) for budget in budgets.p99_seconds.items())
    if run.fragmentation_bytes:
        message = f"The allocator holds {format_size(run.fragmentation_bytes)} that was freed."
        yield Check(allocator=allocator, name="fragmentation", outcome="warning", message=message)
    yield from output_checks(run)


def unused_rules(rules: Iterable[Rule], checks: list[Check], runs: list[RunResult]) -> list[Check]:
    """Only soaks that were judged to their end can say that a rule is no longer needed."""
    if any(run.status != "completed" or run.smallest_visible_per_iteration is None for run in runs):
        return []
    used = {check.rule for check in checks}
    return [
        Check(
            allocator="",
            name="unused-suppression",
            outcome="warning",
            message=f"{rule} ({rule.file}:{rule.line}) suppressed nothing. Remove or correct it.",
            place=Place(rule.file, rule.line, "", str(rule)),
            rule=str(rule),
        )
        for rule in dict.fromkeys(rules)
        if str(rule) not in used
    ]


def apply_gate(result: Result, budgets: Budgets) -> Gate:
    checks = [check for run in result.runs for check in _check_run(run, budgets)]
    statuses = [run_exit_status(result.runs)]
    statuses += [_STATUS_OF[check.outcome] for check in checks if check.outcome in _STATUS_OF]
    if any(check.outcome == "error" and check.name != "workload" for check in checks):
        statuses.append(ExitStatus.USAGE)
    status = gravest_status(statuses)
    checks += unused_rules(budgets.suppressions, checks, result.runs)
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)
