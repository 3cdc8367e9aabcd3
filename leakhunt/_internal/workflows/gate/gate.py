"""A gate: a soak, a command or a saved run, held against budgets."""

from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.gate import Budgets, GateStopper, apply_gate
from leakhunt._internal.options.soak import RunOptions, SoakOptions
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import CELLS, RESULT, is_run_folder
from leakhunt._internal.workflows.outcome import Outcome, open_run, write_reports
from leakhunt._internal.workflows.run import run
from leakhunt._internal.workflows.soak import soak
from leakhunt._internal.workloads.harness import Harness


def is_saved_run(target: str) -> bool:
    path = Path(target)
    return is_run_folder(path.parent if path.suffix == ".json" else path)


def gate(options: SoakOptions, budgets: Budgets, listener: Listener | None = None) -> Outcome:
    """A saved run is only read."""
    path = Path(options.scenario)
    is_saved = is_saved_run(options.scenario)
    if not is_saved and (
        path.suffix == ".json" or ((path / CELLS).is_dir() and (path / RESULT).is_file())
    ):
        raise UsageError(
            f"{path} is not a run folder, and a result alone cannot be judged again. Give a "
            f"scenario, a plan, or a run folder, such as one under a plan's {CELLS}/."
        )
    if is_saved and options != SoakOptions(scenario=options.scenario):
        raise UsageError(
            f"{options.scenario} is a saved run, so options that shape a soak cannot apply. "
            "Leave them out, or give the scenario."
        )
    harness = Harness(new_stopper=lambda: GateStopper(budgets))
    outcome = open_run(path) if is_saved else soak(options, listener, harness)
    outcome.result.gate = apply_gate(outcome.result, budgets)
    if not is_saved:
        write_reports(outcome)
    return outcome


def gate_command(
    options: RunOptions, budgets: Budgets, listener: Listener | None = None
) -> Outcome:
    outcome = run(options, listener)
    outcome.result.gate = apply_gate(outcome.result, budgets)
    write_reports(outcome)
    return outcome
