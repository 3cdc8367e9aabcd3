"""Passes or fails a result against budgets, and says when a gate has seen enough."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.judge.gate.budgets import Budgets, Rule
from leakhunt._internal.judge.gate.leak_checks import check_leaks
from leakhunt._internal.judge.gate.level_checks import check_command, check_gpu, check_levels
from leakhunt._internal.judge.outputs import output_checks
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.judge.tree.commands import process_label
from leakhunt._internal.model.result import Check, Gate, Place, Result, RunResult
from leakhunt._internal.model.units import format_size

__all__ = ["Budgets", "apply_gate", "gravest_status", "run_exit_status", "unused_rules"]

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


def _check_run(run: RunResult, budgets: Budgets) -> Iterator[Check]:
    allocator = run.allocator
    if run.status != "completed":
        message = f"The soak ended early ({run.status}): {run.stop_reason}."
        yield Check(allocator=allocator, name="workload", outcome="error", message=message)
    yield from check_leaks(run, budgets)
    yield from check_levels(run, budgets)
    if run.fragmentation_bytes:
        message = f"The allocator holds {format_size(run.fragmentation_bytes)} that was freed."
        yield Check(allocator=allocator, name="fragmentation", outcome="warning", message=message)
    if run.contended and run.findings and budgets.leak_bytes_per_hour is not None:
        message = "Other soaks may have slowed it, and alone it would then leak more in an hour."
        yield Check(allocator=allocator, name="contention", outcome="warning", message=message)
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
    checks = [
        replace(check, process=process_label(run) or None)
        for run in result.runs
        for check in _check_run(run, budgets)
    ]
    for command in result.commands:
        runs = [run for run in result.runs if run.allocator == command.allocator]
        checks += check_command(command, runs, budgets)
    checks += check_gpu(result, budgets.peak_gpu_bytes)
    statuses = [run_exit_status(result.runs)]
    statuses += [_STATUS_OF[check.outcome] for check in checks if check.outcome in _STATUS_OF]
    if any(check.outcome == "error" and check.name != "workload" for check in checks):
        statuses.append(ExitStatus.USAGE)
    status = gravest_status(statuses)
    checks += unused_rules(budgets.suppressions, checks, result.runs)
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)


class GateStopper(Stopper):
    """Never stops sooner than a soak would, and goes on while the leak checks have no answer."""

    def __init__(self, budgets: Budgets) -> None:
        super().__init__()
        self._budgets = budgets
        self._had_failed = False

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        reason = super().reason_to_stop(run, seconds)
        outcomes = {check.outcome for check in check_leaks(run, self._budgets)}
        had_failed, self._had_failed = self._had_failed, "failed" in outcomes
        if self._had_failed:
            # The leak that showed twice may be an excused one. A failure needs its own two looks.
            return reason if had_failed else None
        return None if "inconclusive" in outcomes else reason
