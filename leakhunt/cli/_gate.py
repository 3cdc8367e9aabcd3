from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from leakhunt.cli._options import soak_options
from leakhunt.cli._output import check_writable, print_outcome, tell_github, write_file
from leakhunt.cli._progress import show_progress
from leakhunt.hunt import _gate
from leakhunt.hunt._options import SoakOptions
from leakhunt.hunt._plan import find_plan, is_plan, read_plan
from leakhunt.hunt._plan_gate import PlanOutcome, gate_plan
from leakhunt.hunt._settings import BUDGET_KEYS, budgets_for, read_fields
from leakhunt.hunt._soak import Outcome
from leakhunt.report._junit import render_junit


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@click.command(epilog="Example: leakhunt gate scenario.py --max-peak 2GiB --junit leaks.xml")
@click.argument("target", metavar="[SCENARIO|RUN|PLAN.toml]", required=False)
@soak_options
@click.option(
    "--max-leak",
    metavar="RATE",
    help="Allow this much an iteration (64B) or an hour (10MiB/h). Default: none.",
)
@click.option("--max-peak", metavar="SIZE", help="Fail if RSS ever exceeds this.")
@click.option("--max-steady", metavar="SIZE", help="Fail if RSS settles above this.")
@click.option("--max-fds", metavar="COUNT", help="Fail if more descriptors are open.")
@click.option("--max-threads", metavar="COUNT", help="Fail if more threads are running.")
@click.option(
    "--max-p99",
    multiple=True,
    metavar="STAGE=TIME",
    help="Fail if a stage's p99 exceeds this, as in infer=20ms. May be repeated.",
)
@click.option(
    "--suppressions",
    multiple=True,
    metavar="FILE",
    help="Excuse the leaks that its leak: rules name. May be repeated.",
)
@click.option(
    "--baseline",
    metavar="RUN",
    help="Excuse the leaks of this run folder or result.json, unless they got worse.",
)
@click.option("--junit", type=click.Path(path_type=Path), metavar="FILE", help="Write JUnit XML.")
@click.pass_context
def gate(
    context: click.Context, /, target: str | None, as_json: bool, junit: Path | None, **flags: Any
) -> int:
    """Pass or fail a scenario, a saved run or a plan, for CI.

    With no argument, the plan is [tool.leakhunt] in pyproject.toml. Flags win over a plan.

    Exits 0 if it passed, 1 on a leak or a broken budget, 3 if the workload failed, and 4 if the
    run was too short to tell.
    """
    given = {
        name: value
        for name, value in flags.items()
        if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
    budget_flags = {key: given.pop(key) for key in BUDGET_KEYS if key in given}
    budgets = read_fields(budget_flags, BUDGET_KEYS, label=_flag)
    if junit:
        check_writable(junit)
    outcome: Outcome | PlanOutcome
    with show_progress() as listener:
        if target is None or is_plan(target):
            out = given.pop("out", None)
            plan = read_plan(
                Path(target) if target else find_plan(), given, budgets, listener.on_remark
            )
            outcome = gate_plan(plan, out, listener)
        else:
            options = SoakOptions(scenario=target, **given)
            outcome = _gate.gate(options, budgets_for(budgets, target), listener)
    print_outcome(outcome, as_json)
    tell_github(outcome.result, as_json)
    if junit:
        write_file(junit, render_junit(outcome.result).encode())
    assert outcome.result.gate is not None
    return outcome.result.gate.exit_status
