"""Passes or fails a result against budgets."""

from dataclasses import dataclass

from leakhunt._errors import ExitStatus
from leakhunt.analysis._advice import where
from leakhunt.analysis._outputs import output_checks
from leakhunt.record._result import Check, Gate, Result, RunResult
from leakhunt.record._units import format_amount, format_size


@dataclass(frozen=True)
class Budgets:
    leak_bytes_per_iteration: float | None = None  # none: any leak fails
    peak_rss_bytes: float | None = None


def run_exit_status(runs: list[RunResult]) -> ExitStatus:
    statuses = {run.status for run in runs}
    if "interrupted" in statuses:
        return ExitStatus.INTERRUPTED
    return ExitStatus.DONE if statuses == {"completed"} else ExitStatus.WORKLOAD_FAILED


def _check_leaks(run: RunResult, budget: float | None) -> Check:
    leaks = [each for each in run.findings if each.kind not in ("fd", "thread")]
    measured = sum(each.per_iteration for each in leaks)
    check = Check(
        allocator=run.allocator,
        name="leak",
        outcome="passed",
        message=run.summary if run.verdict != "leak" else "No memory leaks.",
        allowed=budget or 0.0,
        measured=measured,
    )
    allowed = f"{format_size(budget)} allowed" if budget else "none allowed"
    if leaks:
        check.message = f"Leaks {format_size(measured)} an iteration{where(leaks[0])}; {allowed}."
    # Growth that is undecided counts against a budget at its present rate, which is its highest.
    open_rate = sum(each.per_iteration for each in run.undecided)
    if sum(each.interval[0] for each in leaks) > (budget or 0) or (leaks and not budget):
        check.outcome = "failed"
    elif leaks and sum(each.interval[1] for each in leaks) + open_rate > (budget or 0):
        check.outcome = "inconclusive"
        check.message += " The budget lies within the margin of error: soak for longer."
    elif run.smallest_visible_per_iteration is None:
        check.outcome, check.message = "inconclusive", f"{run.summary} {run.advice}"
    elif run.undecided and not (budget and open_rate <= budget):
        check.outcome = "inconclusive"
        check.message = f"Something is still growing. {run.summary} {run.advice}"
    elif budget and run.smallest_visible_per_iteration > budget:
        check.outcome = "inconclusive"
        needed = run.iterations * run.smallest_visible_per_iteration / budget
        check.message = (
            f"This run is too short to see a leak of {format_size(budget)} an iteration. "
            f"Soak for {needed:,.0f} iterations."
        )
    return check


def _check_run(run: RunResult, budgets: Budgets) -> list[Check]:
    allocator, checks = run.allocator, []
    if run.status != "completed":
        message = f"The soak ended early ({run.status}): {run.stop_reason}."
        checks.append(Check(allocator=allocator, name="workload", outcome="error", message=message))
    checks.append(_check_leaks(run, budgets.leak_bytes_per_iteration))
    for finding in run.findings:
        if finding.kind in ("fd", "thread"):
            rate = format_amount(finding.kind, finding.per_iteration)
            checks.append(
                Check(
                    allocator=allocator,
                    name=finding.kind,
                    outcome="failed",
                    message=f"Leaks {rate} an iteration{where(finding)}; none allowed.",
                    allowed=0.0,
                    measured=finding.per_iteration,
                )
            )
    if (allowed := budgets.peak_rss_bytes) is not None:
        checks.append(
            Check(
                allocator=allocator,
                name="peak",
                outcome="failed" if run.peak_rss > allowed else "passed",
                message=f"RSS peaked at {format_size(run.peak_rss)}; "
                f"{format_size(allowed)} allowed.",
                allowed=allowed,
                measured=run.peak_rss,
            )
        )
    if run.fragmentation_bytes:
        message = f"The allocator holds {format_size(run.fragmentation_bytes)} that was freed."
        checks.append(
            Check(allocator=allocator, name="fragmentation", outcome="warning", message=message)
        )
    return checks + output_checks(run)


def apply_gate(result: Result, budgets: Budgets) -> Gate:
    checks = [check for run in result.runs for check in _check_run(run, budgets)]
    outcomes = {check.outcome for check in checks}
    status = run_exit_status(result.runs)
    if status == ExitStatus.DONE and "failed" in outcomes:
        status = ExitStatus.FAILED_GATE
    elif status == ExitStatus.DONE and "inconclusive" in outcomes:
        status = ExitStatus.INCONCLUSIVE
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)
