"""Soaks or gates whatever a name stands for."""

from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.budgets import budgets_for
from leakhunt._internal.options.settings import Fields
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.workflows.cells.cells import Arrangement, Crew
from leakhunt._internal.workflows.cells.scenario import soak_as_cells
from leakhunt._internal.workflows.gate.gate import gate, is_saved_run
from leakhunt._internal.workflows.gate.plan import find_plan, is_plan, read_plan
from leakhunt._internal.workflows.gate.plan_gate import PlanOutcome, run_plan
from leakhunt._internal.workflows.outcome import Outcome
from leakhunt._internal.workflows.soak import soak


def hunt_target(
    target: str | None,
    soak_fields: Fields,
    budget_fields: Fields | None,
    listener: Listener,
    arrangement: Arrangement | None = None,
) -> Outcome | PlanOutcome:
    """A scenario, a saved run or a plan; with none, the nearest plan.

    With None for `budget_fields`, it is soaked and not gated.
    """
    arrangement = arrangement or Arrangement(Crew())
    if target is None or is_plan(target):
        flags = {name: value for name, value in soak_fields.items() if name != "out"}
        path = Path(target) if target else find_plan()
        plan = read_plan(path, flags, budget_fields, listener.on_remark, arrangement)
        return run_plan(plan, soak_fields.get("out"), arrangement, listener)
    options = SoakOptions(scenario=target, **soak_fields)
    budgets = None if budget_fields is None else budgets_for(budget_fields, target)
    if arrangement.is_plain:
        return gate(options, budgets, listener) if budgets else soak(options, listener)
    if is_saved_run(target):
        raise UsageError(
            f"{target} is a saved run, so there is nothing to run. To go on with it, give its "
            f"scenario, with --resume --out {target}."
        )
    return soak_as_cells(options, budgets, arrangement, listener)
