"""Soaks or gates whatever a name stands for."""

from pathlib import Path

from leakhunt._errors import UsageError
from leakhunt.hunt._options import Listener, SoakOptions
from leakhunt.hunt._outcome import Outcome
from leakhunt.hunt._settings import Fields, budgets_for
from leakhunt.hunt._soak import soak
from leakhunt.hunt.cells._cells import Arrangement, Crew
from leakhunt.hunt.cells._scenario import soak_as_cells
from leakhunt.hunt.gate._gate import gate, is_saved_run
from leakhunt.hunt.gate._plan import find_plan, is_plan, read_plan
from leakhunt.hunt.gate._plan_gate import PlanOutcome, run_plan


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
