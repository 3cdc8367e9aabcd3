"""Soaks or gates a scenario, a command, a saved run or a plan."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ...errors import ExitStatus, UsageError
from ...judge.gate.gate import Budgets, GateStopper, apply_gate, gravest_status, unused_rules
from ...model.names import printable
from ...model.result import (
    RESULT_FORMAT,
    Cell,
    Check,
    Gate,
    Result,
    RunResult,
    Verdict,
    verdict_rank,
)
from ...options.baselines import read_result
from ...options.budgets import budgets_for
from ...options.settings import Fields
from ...options.soak import RunOptions, SoakOptions, subject_of
from ...report.html import render_plan_html
from ...report.json import render_json
from ...session.listener import Listener
from ...store.folder import CELLS, REPORT, RESULT, is_run_folder, save_or_rescue
from ...workloads.scenario import Harness
from ..cells.runners import PlannedCell, Scheduling
from ..cells.work import (
    CellOutcome,
    claim_folder,
    conclude,
    exit_status_of,
    run_cells,
    soak_as_cells,
)
from ..outcome import Outcome, open_run, stored_error
from ..run import run
from ..soak import soak
from .plan import Plan, find_plan, is_plan, read_plan


def is_saved_run(target: str) -> bool:
    path = Path(target)
    return is_run_folder(path.parent if path.suffix == ".json" else path)


@dataclass(frozen=True)
class PlanOutcome:
    folder: Path
    result: Result


def _gate_saved_run(options: SoakOptions, budgets: Budgets) -> Outcome:
    if options != SoakOptions(scenario=options.scenario):
        raise UsageError(
            f"{options.scenario} is a saved run, so options that control a soak cannot apply. "
            "Leave them out, or give the scenario."
        )
    outcome = open_run(Path(options.scenario))
    outcome.result.gate = apply_gate(outcome.result, budgets)
    return outcome


def gate(options: SoakOptions, budgets: Budgets, listener: Listener | None = None) -> Outcome:
    """Gate a scenario or a saved run. Nothing is written in a saved run's folder."""
    if is_saved_run(options.scenario):
        return _gate_saved_run(options, budgets)
    path = Path(options.scenario)
    if path.suffix == ".json" or ((path / CELLS).is_dir() and (path / RESULT).is_file()):
        raise UsageError(
            f"{path} is not a run folder, and a result alone cannot be judged again. Give a "
            f"scenario, a plan, or a run folder, such as one under a plan's {CELLS}/."
        )
    harness = Harness(new_stopper=lambda: GateStopper(budgets))
    return conclude(soak(options, listener, harness), budgets)


def gate_command(
    options: RunOptions, budgets: Budgets, listener: Listener | None = None
) -> Outcome:
    return conclude(run(options.until_decided(lambda: GateStopper(budgets)), listener), budgets)


def _gate_of(plan: Plan, cells: list[Cell], checks: list[Check], runs: list[RunResult]) -> Gate:
    # A suppression is unused only if no cell uses it.
    checks = [check for check in checks if check.name != "unused-suppression"]
    if all(cell.runs for cell in cells):
        rules = [rule for cell in plan.cells if cell.budgets for rule in cell.budgets.suppressions]
        checks += unused_rules(rules, checks, runs)
    status = gravest_status(cell.exit_status for cell in cells)
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)


@dataclass(frozen=True)
class _CellResult:
    """What a plan keeps of a cell. The recordings of a thousand would not fit in memory."""

    exit_status: int
    runs: list[RunResult]
    checks: list[Check]


def _cell_result(cell: PlannedCell, outcome: CellOutcome | None) -> _CellResult:
    """Keep a cell's runs and checks. One that has no run gets a single check, which says why."""
    status = exit_status_of(outcome) if outcome else int(ExitStatus.INTERRUPTED)
    if isinstance(outcome, Outcome):
        result = outcome.result
        return _CellResult(status, result.runs, result.gate.checks if result.gate else [])
    message = stored_error(outcome) if outcome else "The plan did not get this far."
    why = Check(allocator=printable(cell.allocator), name="soak", outcome="error", message=message)
    return _CellResult(status, [], [why])


def _joined(plan: Plan, done: dict[str, _CellResult]) -> Result:
    runs: list[RunResult] = []
    cells, checks = [], []
    for cell in plan.cells:
        part = done.get(cell.folder) or _cell_result(cell, None)
        cells.append(
            Cell(
                name=cell.name,
                scenario=printable(subject_of(cell.options)),
                allocator=printable(cell.allocator),
                exit_status=part.exit_status,
                folder=cell.folder if part.runs else None,
                runs=list(range(len(runs), len(runs) + len(part.runs))),
                error=None if part.runs else next((each.message for each in part.checks), None),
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
    plan: Plan, out: Path | None, scheduling: Scheduling, listener: Listener
) -> PlanOutcome:
    """Run a plan, and save its result after each cell, so that a killed job leaves its work."""
    folder = claim_folder(out, plan.path.stem, scheduling.resumes)
    done: dict[str, _CellResult] = {}
    saved = _save(folder, _joined(plan, done))
    for cell, outcome in run_cells(plan.cells, folder, scheduling, listener):
        done[cell.folder] = _cell_result(cell, outcome)
        saved = _save(folder, _joined(plan, done))
    return saved


def open_plan(path: Path) -> PlanOutcome | None:
    """Open a plan's folder or its result, as it was judged. Return None for anything else."""
    folder = path if path.is_dir() else path.parent
    if not (path.exists() and (folder / CELLS).is_dir()) or is_run_folder(folder):
        return None
    result = read_result(folder)
    if not result.cells:
        raise UsageError(f"{folder / RESULT} is damaged. Run the plan again with --resume.")
    return PlanOutcome(folder, result)


def soak_or_gate(
    target: str | None,
    soak_fields: Fields,
    budget_fields: Fields | None,
    listener: Listener,
    scheduling: Scheduling | None = None,
) -> Outcome | PlanOutcome:
    """Gate a scenario, a saved run or a plan, or with no `target` the nearest plan.

    If `budget_fields` is None, only soak it.
    """
    scheduling = scheduling or Scheduling()
    if target is None or is_plan(target):
        flags = {name: value for name, value in soak_fields.items() if name != "out"}
        path = Path(target) if target else find_plan()
        plan = read_plan(path, flags, budget_fields, listener.on_remark, scheduling)
        return run_plan(plan, soak_fields.get("out"), scheduling, listener)
    options = SoakOptions(scenario=target, **soak_fields)
    budgets = None if budget_fields is None else budgets_for(budget_fields, target)
    if scheduling.is_plain:
        return gate(options, budgets, listener) if budgets else soak(options, listener)
    if is_saved_run(target):
        raise UsageError(
            f"{target} is a saved run, so there is nothing to run. To go on with it, give its "
            f"scenario, with --resume --out {target}."
        )
    return soak_as_cells(options, budgets, scheduling, listener)
