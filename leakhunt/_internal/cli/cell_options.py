"""The options of `soak` and `gate` that say where cells run, and shape none of them."""

import contextlib
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from leakhunt._internal.cli.metrics import metrics_address, with_metrics
from leakhunt._internal.cli.options import COUNT, stacked
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.errors import UsageError
from leakhunt._internal.integrations.dask.cluster import connect
from leakhunt._internal.options.settings import Fields
from leakhunt._internal.workflows.cells.cells import Arrangement
from leakhunt._internal.workflows.cells.jobs import local_crew
from leakhunt._internal.workflows.gate.plan import existing_paths
from leakhunt._internal.workflows.gate.plan_gate import PlanOutcome
from leakhunt._internal.workflows.gate.target import hunt_target
from leakhunt._internal.workflows.outcome import Outcome

CELL_FLAGS = ("jobs", "scheduler", "send", "resume")

cell_options = stacked(
    click.option("--jobs", type=COUNT, help="Run this many soaks at once, on separate cores."),
    click.option("--scheduler", metavar="ADDRESS", help="Run the soaks on this Dask cluster."),
    click.option(
        "--send",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="PATH",
        help="A further file or folder that the scenario needs on a worker. May be repeated.",
    ),
    click.option("--resume", is_flag=True, help="Skip the soaks that an earlier run has finished."),
)


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """A default must not win over a plan."""
    source_of = click.get_current_context().get_parameter_source
    return {key: each for key, each in flags.items() if source_of(key) != ParameterSource.DEFAULT}


def hunt(
    target: str | None, flags: dict[str, Any], budgets: Fields | None
) -> Outcome | PlanOutcome:
    jobs, address = flags.get("jobs"), flags.get("scheduler")
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs is {jobs}. Give 1 or more.")
    if metrics_address() and (address is not None or (jobs or 1) > 1):
        raise UsageError(
            "--metrics-port follows one soak at a time, on this machine. Leave it out, or leave "
            "out --jobs and --scheduler."
        )
    sent = existing_paths(flags.get("send", ()))
    soak_flags = {name: value for name, value in flags.items() if name not in CELL_FLAGS}
    with (
        show_progress() as progress,
        with_metrics(progress) as listener,
        contextlib.nullcontext(local_crew(jobs or 1, listener.on_remark))
        if address is None
        else connect(address, jobs, listener.on_remark) as crew,
    ):
        arrangement = Arrangement(crew, flags.get("resume", False), sent)
        return hunt_target(target, soak_flags, budgets, listener, arrangement)
