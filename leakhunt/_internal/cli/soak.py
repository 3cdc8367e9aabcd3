"""The commands that measure a scenario or a program: soak, run, attach and gate."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ..errors import UsageError
from ..integrations.dask.cluster import connect
from ..integrations.prometheus.server import MetricsOptions, serve_metrics
from ..judge.gate.gate import gravest_status, run_exit_status
from ..options import settings
from ..options.budgets import BUDGETS, COMMAND_BUDGETS, budgets_for
from ..options.settings import Fields, Options, option, options_of
from ..options.soak import AttachOptions, RunOptions, SoakOptions
from ..options.traffic import TrafficOptions
from ..report.exports.ci import render_junit
from ..session.listener import Listener
from ..store.folder import is_run_folder
from ..workflows import run as run_module
from ..workflows.cells.runners import Scheduling, local_runner
from ..workflows.gate.gate import PlanOutcome, gate_command, is_saved_run, soak_or_gate
from ..workflows.gate.plan import SENT_PATHS
from ..workflows.outcome import Outcome
from .flags import Flags, flags_for, given_flags, json_flag, read_flags
from .output import check_writable, print_outcome, show_progress, tell_github, write_file

_COMMAND = "leakhunt.command"


@dataclass(frozen=True, kw_only=True)
class _CellOptions:
    """Where the soaks run. None of these changes how a soak is done."""

    jobs: int | None = option(settings.count(1), "Run this many soaks at once, on separate cores.")
    scheduler: str | None = option(settings.text("ADDRESS"), "Run the soaks on this Dask cluster.")
    send: tuple[Path, ...] = option(
        SENT_PATHS, "A further file or folder that the scenario needs on a worker. May be repeated."
    )
    resume: bool = option(settings.SWITCH, "Skip the soaks that an earlier run has finished.")


_SOAK, _RUN, _TRAFFIC = map(options_of, (SoakOptions, RunOptions, TrafficOptions))
_CHOICE = {"judge": _RUN["judge"]}
_ATTACH, _CELLS, _METRICS = map(options_of, (AttachOptions, _CellOptions, MetricsOptions))


def _refuse(flags: Flags, options: Options, problem: str) -> None:
    for key in given_flags(flags, options):
        raise UsageError(f"{options[key].flag} {problem}")


@contextlib.contextmanager
def _listening(flags: Flags, is_shared: bool = False, is_quiet: bool = False) -> Iterator[Listener]:
    """Show progress, and serve metrics if they were asked for."""
    address = MetricsOptions(**read_flags(flags, _METRICS)).metrics_port
    with (
        show_progress(is_shared, is_quiet) as progress,
        serve_metrics(address, progress) if address else contextlib.nullcontext(progress) as both,
    ):
        yield both


def _hunt(target: str | None, flags: Flags, budgets: Fields | None) -> Outcome | PlanOutcome:
    fields, cells = read_flags(flags, _SOAK), _CellOptions(**read_flags(flags, _CELLS))
    if cells.scheduler is not None or (cells.jobs or 1) > 1:
        remedy = "Leave it out, or leave out --jobs and --scheduler."
        _refuse(flags, _METRICS, f"follows one soak at a time, on this machine. {remedy}")
    with (
        _listening(flags) as listener,
        contextlib.nullcontext(local_runner(cells.jobs or 1, listener.on_remark))
        if cells.scheduler is None
        else connect(cells.scheduler, cells.jobs, listener.on_remark) as runner,
    ):
        scheduling = Scheduling(runner, cells.resume, cells.send)
        return soak_or_gate(target, fields, budgets, listener, scheduling)


def _run_options(command: tuple[str, ...], flags: Flags) -> RunOptions:
    return RunOptions(command=command, logs_output=flags["as_json"], **read_flags(flags, _RUN))


@click.command(epilog="Example: leakhunt soak scenario.py --duration 2m --allocator jemalloc")
@click.argument("scenario")
@flags_for(_SOAK, _METRICS, _CELLS)
@json_flag
def soak(scenario: str, **flags: Any) -> int:
    """Say whether a scenario leaks, how fast and where.

    SCENARIO is a Python file or a module's name. It defines step(state, i), or preprocess, infer
    and postprocess, and may define setup() and teardown(state). It may also be an .onnx file, one
    of `leakhunt scenarios`, or the folder of a DJL Serving Python model, with --input. A plan,
    PLAN.toml, soaks many.
    """
    outcome = _hunt(scenario, flags, budgets=None)
    print_outcome(outcome, flags["as_json"])
    if cells := outcome.result.cells:
        return gravest_status(cell.exit_status for cell in cells)
    return run_exit_status(outcome.result.runs)


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="Example: leakhunt run --url http://127.0.0.1:8000/embed --input texts.jsonl "
    "-- gunicorn -w 2 app:app",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@flags_for(_RUN, _METRICS)
@json_flag
def run(command: tuple[str, ...], **flags: Any) -> int:
    """Soak any program unchanged, and judge each process.

    With no length, it lasts until the command ends, or with --url until it can decide. The
    command keeps standard input and output, and the summary goes to standard error.
    """
    options = _run_options(command, flags)
    with _listening(flags, not options.logs_output, options.is_endless) as listener:
        outcome = run_module.run(options, listener)
    print_outcome(outcome, flags["as_json"], to_stderr=True)
    return run_exit_status(outcome.result.runs)


@click.command(epilog="Example: leakhunt attach 4711 --probe --duration 10m")
@click.argument("pid", type=click.IntRange(min=1))
@flags_for(_ATTACH)
@json_flag
def attach(pid: int, as_json: bool, **flags: Any) -> int:
    """Find a leak in a running process, with no restart.

    With --probe, it enters the process and its workers, and names each leak's kind, rate, line,
    holder and route. Without, it only watches them from outside: descriptors, threads or mappings
    that rise steadily are then a leak, but growth of memory is only a lead.
    """
    options = AttachOptions(pid=pid, **read_flags(flags, _ATTACH))
    with show_progress(is_quiet=not options.probe) as listener:
        outcome = run_module.attach(options, listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)


class _GateCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Take what follows `--` for a command, unless it is one word that names no program."""
        at = args.index("--") if "--" in args else len(args)
        words = args[at + 1 :]
        is_command = len(words) > 1 or bool(words and shutil.which(words[0]))
        ctx.meta[_COMMAND] = tuple(words) if is_command else ()
        return super().parse_args(ctx, args[:at] if is_command else args)


def _gate_command(command: tuple[str, ...], flags: Flags) -> Outcome:
    budgets = budgets_for(read_flags(flags, COMMAND_BUDGETS), "")
    _refuse(flags, _CELLS, "is for a scenario or a plan, not a command. Leave it out.")
    unfit = {key: each for key, each in _SOAK.items() if key not in _RUN}
    _refuse(flags, unfit, "is for a scenario, not a command. Leave it out.")
    options = _run_options(command, flags)
    with _listening(flags, is_shared=not options.logs_output) as listener:
        return gate_command(options, budgets, listener)


def _gate_target(target: str | None, flags: Flags) -> Outcome | PlanOutcome:
    budgets = read_flags(flags, COMMAND_BUDGETS if target and is_saved_run(target) else BUDGETS)
    _refuse(flags, _TRAFFIC, "drives a server. Add its command, after --.")
    _refuse(flags, _CHOICE, "chooses among a command's processes. Add the command, after --.")
    if given_flags(flags, _METRICS) and is_run_folder(Path(target or "-")):
        raise UsageError(f"{target} is a saved run, so --metrics-port has nothing to serve.")
    return _hunt(target, flags, budgets)


@click.command(
    cls=_GateCommand, epilog="Example: leakhunt gate scenario.py --max-peak 2GiB --junit leaks.xml"
)
@click.argument("target", metavar="[SCENARIO|RUN|PLAN.toml | -- COMMAND...]", required=False)
@flags_for(_SOAK, _METRICS, _CELLS, _TRAFFIC, _CHOICE, BUDGETS)
@json_flag
@click.option("--junit", type=click.Path(path_type=Path), metavar="FILE", help="Write JUnit XML.")
def gate(target: str | None, junit: Path | None, **flags: Any) -> int:
    """Pass or fail a scenario, a run, a plan or a command.

    With no argument, the plan is leakhunt.toml, or [tool.leakhunt] in pyproject.toml.
    Flags win over a plan.

    Exits 0 if it passed, 1 on a leak or a broken budget, 3 if the workload failed, and 4 if the
    run was too short to tell.
    """
    command = click.get_current_context().meta[_COMMAND]
    if command and target:
        raise UsageError(f"Give either {target} or a command after --, not both.")
    if junit:
        check_writable(junit)
    outcome = _gate_command(command, flags) if command else _gate_target(target, flags)
    print_outcome(outcome, flags["as_json"])
    tell_github(outcome.result, flags["as_json"])
    if junit:
        write_file(junit, render_junit(outcome.result).encode())
    assert outcome.result.gate is not None
    return outcome.result.gate.exit_status
