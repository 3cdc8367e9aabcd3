"""A gate: a soak, or a saved run, held against budgets."""

from pathlib import Path

from leakhunt._errors import UsageError
from leakhunt.analysis._gate import Budgets, apply_gate
from leakhunt.hunt._options import Listener, SoakOptions
from leakhunt.hunt._soak import Outcome, open_run, soak, write_reports
from leakhunt.record._folder import is_run_folder


def gate(options: SoakOptions, budgets: Budgets, listener: Listener | None = None) -> Outcome:
    """A saved run is only read."""
    is_saved = is_run_folder(Path(options.scenario))
    if is_saved and options != SoakOptions(scenario=options.scenario):
        raise UsageError(
            f"{options.scenario} is a saved run, so options that shape a soak cannot apply. "
            "Leave them out, or give the scenario."
        )
    outcome = open_run(Path(options.scenario)) if is_saved else soak(options, listener)
    outcome.result.gate = apply_gate(outcome.result, budgets)
    if not is_saved:
        write_reports(outcome)
    return outcome
