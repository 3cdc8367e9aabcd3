"""Gates each cell of a plan in turn, and joins their results into one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from msgspec.structs import replace as replace_fields

from leakhunt._errors import ExitStatus, LeakhuntError, UsageError
from leakhunt.analysis._gate import gravest_status, unused_rules
from leakhunt.capture._journal import printable
from leakhunt.hunt._gate import gate
from leakhunt.hunt._interruption import Interruption
from leakhunt.hunt._options import Listener, SoakOptions
from leakhunt.hunt._outcome import Outcome, fresh_folder
from leakhunt.hunt._plan import Plan, PlannedCell, find_plan, is_plan, read_plan
from leakhunt.hunt._settings import Fields, budgets_for
from leakhunt.record._folder import CELLS, MANIFEST, REPORT, RESULT, replace_file
from leakhunt.record._recording import FORMAT
from leakhunt.record._result import Cell, Check, Gate, Result, RunResult, Verdict
from leakhunt.report._gate_text import STATUS_WORDS
from leakhunt.report._html import render_plan_html
from leakhunt.report._json import render_json


@dataclass(frozen=True)
class PlanOutcome:
    folder: Path
    result: Result


@dataclass(frozen=True)
class _Done:
    runs: list[RunResult]
    gate: Gate


def _without_a_run(cell: PlannedCell, status: ExitStatus, message: str) -> _Done:
    (allocator,) = cell.options.allocators
    check = Check(allocator=allocator, name="soak", outcome="error", message=printable(message))
    return _Done([], Gate(passed=False, exit_status=int(status), checks=[check]))


def _gate_cell(cell: PlannedCell, folder: Path, listener: Listener) -> _Done:
    try:
        outcome = gate(replace(cell.options, out=folder / cell.folder), cell.budgets, listener)
    except LeakhuntError as error:
        return _without_a_run(cell, error.exit_status, str(error))
    assert outcome.result.gate is not None
    return _Done(outcome.result.runs, outcome.result.gate)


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
                allocator=cell.options.allocators[0],
                exit_status=part.gate.exit_status,
                folder=cell.folder if part.runs else None,
                runs=list(range(len(runs), len(runs) + len(part.runs))),
            )
        )
        runs += part.runs
        # A rule that one cell has no use for may be there for another.
        checks += [
            replace_fields(check, scenario=cell.name)
            for check in part.gate.checks
            if check.name != "unused-suppression"
        ]
    if all(cell.runs for cell in cells):
        rules = [rule for cell in plan.cells for rule in cell.budgets.suppressions]
        checks += unused_rules(rules, checks, runs)
    verdicts: list[Verdict] = [run.verdict for run in runs]
    verdicts += ["inconclusive" for cell in cells if not cell.runs]
    status = gravest_status(cell.exit_status for cell in cells)
    return Result(
        format=FORMAT,
        verdict=min(verdicts, key=get_args(Verdict).index),
        scenario=printable(str(plan.path)),
        runs=runs,
        gate=Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks),
        cells=cells,
    )


def _claim(folder: Path) -> None:
    for name in (MANIFEST, RESULT, REPORT):
        if (folder / name).exists():
            raise UsageError(f"{folder} already holds {name}. Choose another --out, or remove it.")
    try:
        (folder / CELLS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the folder {folder}: {error.strerror}. Choose another --out."
        ) from error


def _save(folder: Path, result: Result) -> PlanOutcome:
    replace_file(folder / RESULT, render_json(result).encode())
    replace_file(folder / REPORT, render_plan_html(result).encode())
    return PlanOutcome(folder, result)


def gate_plan(plan: Plan, out: Path | None = None, listener: Listener | None = None) -> PlanOutcome:
    """The result is saved after each cell, so a job that is killed leaves what it had done."""
    listener = listener or Listener()
    folder = out or fresh_folder(plan.path.stem)
    _claim(folder)
    done: dict[str, _Done] = {}
    with Interruption() as interruption:
        outcome = _save(folder, _joined(plan, done))
        for number, cell in enumerate(plan.cells, start=1):
            label = f"[{number}/{len(plan.cells)}] {cell.name} under {cell.options.allocators[0]}"
            listener.on_remark(label)
            done[cell.folder] = _gate_cell(cell, folder, listener)
            status = done[cell.folder].gate.exit_status
            listener.on_remark(f"{label}: {STATUS_WORDS[status]}")
            outcome = _save(folder, _joined(plan, done))
            if interruption.count or status == ExitStatus.INTERRUPTED:
                break
    return outcome


def gate_target(
    target: str | None, soak_fields: Fields, budget_fields: Fields, listener: Listener
) -> Outcome | PlanOutcome:
    """A scenario, a saved run or a plan; with none, the plan in pyproject.toml."""
    if target is not None and not is_plan(target):
        options = SoakOptions(scenario=target, **soak_fields)
        return gate(options, budgets_for(budget_fields, target), listener)
    flags = {name: value for name, value in soak_fields.items() if name != "out"}
    plan = read_plan(
        Path(target) if target else find_plan(), flags, budget_fields, listener.on_remark
    )
    return gate_plan(plan, soak_fields.get("out"), listener)
