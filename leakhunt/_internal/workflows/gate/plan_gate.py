"""Soaks or gates each cell of a plan, and joins their results into one."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from leakhunt._internal.errors import ExitStatus, UsageError
from leakhunt._internal.judge.gate.gate import gravest_status, unused_rules
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.result import (
    RESULT_FORMAT,
    Cell,
    Check,
    Gate,
    Result,
    RunResult,
    Verdict,
    verdict_rank,
)
from leakhunt._internal.options.baselines import read_result
from leakhunt._internal.report.html import render_plan_html
from leakhunt._internal.report.json import render_json
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import CELLS, REPORT, RESULT, is_run_folder
from leakhunt._internal.store.saving import save_or_rescue
from leakhunt._internal.workflows.cells.cells import Arrangement, PlannedCell
from leakhunt._internal.workflows.cells.work import claim_folder, exit_status_of, work_through
from leakhunt._internal.workflows.gate.plan import Plan
from leakhunt._internal.workflows.outcome import Outcome, stored_error


@dataclass(frozen=True)
class PlanOutcome:
    folder: Path
    result: Result


@dataclass(frozen=True)
class _Done:
    exit_status: int
    runs: list[RunResult]
    checks: list[Check]
    error: str | None = None


def _without_a_run(cell: PlannedCell, status: int, message: str) -> _Done:
    allocator = printable(cell.allocator)
    check = Check(allocator=allocator, name="soak", outcome="error", message=printable(message))
    return _Done(int(status), [], [check], check.message)


def _gate_of(plan: Plan, cells: list[Cell], checks: list[Check], runs: list[RunResult]) -> Gate:
    # A rule that one cell has no use for may be there for another.
    checks = [check for check in checks if check.name != "unused-suppression"]
    if all(cell.runs for cell in cells):
        rules = [rule for cell in plan.cells if cell.budgets for rule in cell.budgets.suppressions]
        checks += unused_rules(rules, checks, runs)
    status = gravest_status(cell.exit_status for cell in cells)
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)


def _joined(plan: Plan, done: dict[str, _Done]) -> Result:
    runs: list[RunResult] = []
    cells, checks = [], []
    for cell in plan.cells:
        part = done.get(cell.folder) or _without_a_run(
            cell, ExitStatus.INTERRUPTED, "The plan did not get this far."
        )
        cells.append(
            Cell(
                name=cell.name,
                scenario=printable(cell.options.scenario),
                allocator=printable(cell.allocator),
                exit_status=part.exit_status,
                folder=cell.folder if part.runs else None,
                runs=list(range(len(runs), len(runs) + len(part.runs))),
                error=part.error,
            )
        )
        runs += part.runs
        checks += [replace(check, scenario=cell.name) for check in part.checks]
    verdicts: list[Verdict] = [run.verdict for run in runs]
    verdicts += ["inconclusive" for cell in cells if not cell.runs]
    return Result(
        format=RESULT_FORMAT,
        verdict=min(verdicts, key=verdict_rank),
        scenario=printable(str(plan.path)),
        runs=runs,
        gate=_gate_of(plan, cells, checks, runs) if plan.cells[0].budgets else None,
        cells=cells,
    )


def _save(folder: Path, result: Result) -> PlanOutcome:
    reports = {RESULT: render_json(result), REPORT: render_plan_html(result)}
    save_or_rescue(folder, {name: text.encode() for name, text in reports.items()})
    return PlanOutcome(folder, result)


def run_plan(
    plan: Plan, out: Path | None, arrangement: Arrangement, listener: Listener
) -> PlanOutcome:
    """The result is saved after each cell, so a job that is killed leaves what it had done."""
    folder = claim_folder(out, plan.path.stem, arrangement.resumes)
    done: dict[str, _Done] = {}
    outcome = _save(folder, _joined(plan, done))
    for cell, fate in work_through(plan.cells, folder, arrangement, listener):
        if isinstance(fate, Outcome):
            checks = fate.result.gate.checks if fate.result.gate else []
            done[cell.folder] = _Done(exit_status_of(fate), fate.result.runs, checks)
        else:
            done[cell.folder] = _without_a_run(cell, exit_status_of(fate), stored_error(fate))
        outcome = _save(folder, _joined(plan, done))
    return outcome


def open_plan(path: Path) -> PlanOutcome | None:
    """A plan's folder or its result, as it was judged. None for anything else."""
    folder = path if path.is_dir() else path.parent
    if not (path.exists() and (folder / CELLS).is_dir()) or is_run_folder(folder):
        return None
    result = read_result(folder)
    if not result.cells:
        raise UsageError(f"{folder / RESULT} is damaged. Run the plan again with --resume.")
    return PlanOutcome(folder, result)
