import shutil
from pathlib import Path
from typing import Any

import click

from leakhunt._internal.cli.cell_options import CELL_FLAGS, cell_options, given_flags, hunt
from leakhunt._internal.cli.command_options import (
    TRAFFIC_FLAGS,
    flag_of,
    read_run_options,
    traffic_options,
)
from leakhunt._internal.cli.metrics import metrics_address, with_metrics
from leakhunt._internal.cli.options import soak_options
from leakhunt._internal.cli.output import check_writable, print_outcome, tell_github, write_file
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.judge.gate.gate import GateStopper
from leakhunt._internal.options.settings import (
    BUDGET_KEYS,
    COMMAND_BUDGET_KEYS,
    Fields,
    budgets_for,
    read_fields,
)
from leakhunt._internal.report.exports.junit import render_junit
from leakhunt._internal.store.folder import is_run_folder
from leakhunt._internal.workflows.gate import gate as gate_module
from leakhunt._internal.workflows.gate.plan_gate import PlanOutcome
from leakhunt._internal.workflows.outcome import Outcome

_COMMAND = "leakhunt.command"


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


class _GateCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows `--` is a command, unless it is one word that is no program."""
        at = args.index("--") if "--" in args else len(args)
        words = args[at + 1 :]
        is_command = len(words) > 1 or bool(words and shutil.which(words[0]))
        ctx.meta[_COMMAND] = tuple(words) if is_command else ()
        return super().parse_args(ctx, args[:at] if is_command else args)


def _gate_command(
    command: tuple[str, ...], flags: dict[str, Any], budgets: Budgets, as_json: bool
) -> Outcome:
    for name in flags.keys() & CELL_FLAGS:
        raise UsageError(f"--{name} is for a scenario or a plan, not a command. Leave it out.")
    options = read_run_options(command, flags, as_json, lambda: GateStopper(budgets))
    with show_progress(is_shared=not as_json) as progress, with_metrics(progress) as listener:
        return gate_module.gate_command(options, budgets, listener)


def _gate_target(
    target: str | None, flags: dict[str, Any], budgets: Fields
) -> Outcome | PlanOutcome:
    for name in flags.keys() & TRAFFIC_FLAGS:
        raise UsageError(f"{flag_of(name)} drives a server. Add its command, after --.")
    if metrics_address() and is_run_folder(Path(target or "-")):
        raise UsageError(f"{target} is a saved run, so --metrics-port has nothing to serve.")
    return hunt(target, flags, budgets)


@click.command(
    cls=_GateCommand, epilog="Example: leakhunt gate scenario.py --max-peak 2GiB --junit leaks.xml"
)
@click.argument("target", metavar="[SCENARIO|RUN|PLAN.toml | -- COMMAND...]", required=False)
@soak_options
@cell_options
@traffic_options
@click.option(
    "--max-leak",
    metavar="RATE",
    help="Allow this much an iteration (64B) or an hour (10MiB/h). Default: none.",
)
@click.option("--max-peak", metavar="SIZE", help="Fail if RSS ever exceeds this.")
@click.option("--max-steady", metavar="SIZE", help="Fail if RSS settles above this.")
@click.option("--max-fds", metavar="COUNT", help="Fail if more descriptors are open.")
@click.option("--max-threads", metavar="COUNT", help="Fail if more threads are running.")
@click.option("--max-gpu", metavar="SIZE", help="Fail if GPU memory ever exceeds this.")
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
    """Pass or fail a scenario, a run, a plan or a command.

    With no argument, the plan is leakhunt.toml, or [tool.leakhunt] in pyproject.toml.
    Flags win over a plan.

    Exits 0 if it passed, 1 on a leak or a broken budget, 3 if the workload failed, and 4 if the
    run was too short to tell.
    """
    given = given_flags(flags)
    budget_flags = {key: given.pop(key) for key in BUDGET_KEYS if key in given}
    command = context.meta[_COMMAND]
    if command and target:
        raise UsageError(f"Give either {target} or a command after --, not both.")
    names_own_stages = command or (target and gate_module.is_saved_run(target))
    keys = COMMAND_BUDGET_KEYS if names_own_stages else BUDGET_KEYS
    budgets = read_fields(budget_flags, keys, label=_flag)
    if junit:
        check_writable(junit)
    outcome: Outcome | PlanOutcome
    if command:
        outcome = _gate_command(command, given, budgets_for(budgets, ""), as_json)
    else:
        outcome = _gate_target(target, given, budgets)
    print_outcome(outcome, as_json)
    tell_github(outcome.result, as_json)
    if junit:
        write_file(junit, render_junit(outcome.result).encode())
    assert outcome.result.gate is not None
    return outcome.result.gate.exit_status
