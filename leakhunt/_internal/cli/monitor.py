"""The commands for a service in production: monitor and inspect."""

import contextlib
from pathlib import Path
from typing import Any

import click

from ..errors import UsageError
from ..integrations.prometheus.server import MetricsOptions, check_extra, serve_metrics
from ..judge.gate.gate import run_exit_status
from ..options.settings import options_of
from ..options.soak import MonitorOptions
from ..session.listener import Listener
from ..workflows.monitor import inspect_service, monitor_command, monitor_process
from .flags import flags_for, json_flag, read_flags
from .output import print_outcome, say, show_progress

_MONITOR, _METRICS = options_of(MonitorOptions), options_of(MetricsOptions)


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="Example: leakhunt monitor --out /var/lib/leakhunt -- gunicorn -w 2 app:app",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@flags_for(_MONITOR, _METRICS)
def monitor(command: tuple[str, ...], **flags: Any) -> int:
    """Stay on a service in production, and name leaks as they begin.

    With a command, leakhunt becomes that command, which keeps its pid, signals and exit status.
    A judge runs beside it, and `leakhunt report` on its folder gives the answer so far.

    With --pid, this process is the judge of one that is already running. That is also how a judge
    that has died is replaced.
    """
    options = MonitorOptions(command=command, **read_flags(flags, _MONITOR))
    if bool(command) == bool(options.pid):
        raise UsageError("Give either a command after --, or --pid, and not both.")
    if address := MetricsOptions(**read_flags(flags, _METRICS)).metrics_port:
        check_extra()

    def serving(listener: Listener) -> contextlib.AbstractContextManager[Listener]:
        return serve_metrics(address, listener) if address else contextlib.nullcontext(listener)

    if command:
        monitor_command(options, serving, say)
    with show_progress(is_quiet=True) as progress, serving(progress) as listener:
        outcome = monitor_process(options, listener)
    print_outcome(outcome, as_json=False)
    return run_exit_status(outcome.result.runs)


@click.command(epilog="Example: leakhunt inspect /var/lib/leakhunt")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@json_flag
def inspect(folder: Path, as_json: bool) -> None:
    """Find what holds a monitored service's leaks.

    The service goes on meanwhile. The search works in slices of a millisecond, for up to 70
    seconds, and adds under 64 MiB to each process that has grown.
    """
    say("Asking the judge to search for what holds the growth.")
    print_outcome(inspect_service(folder), as_json)
