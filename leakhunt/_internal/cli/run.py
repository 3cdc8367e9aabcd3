from typing import Any

import click

from leakhunt._internal.cli.command_options import (
    command_options,
    read_run_options,
    traffic_options,
)
from leakhunt._internal.cli.metrics import with_metrics
from leakhunt._internal.cli.output import print_outcome
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.judge.gate.gate import run_exit_status
from leakhunt._internal.workflows import run as run_module


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog="Example: leakhunt run --url http://127.0.0.1:8000/embed --input texts.jsonl "
    "-- gunicorn -w 2 app:app",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@command_options
@traffic_options
def run(command: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Soak any program unchanged, and judge each process.

    With no length, it lasts until the command ends, or with --url until it can decide. The
    command keeps standard input and output, and the summary goes to standard error.
    """
    options = read_run_options(command, flags, logs_output=as_json)
    with (
        show_progress(is_shared=not as_json, is_quiet=options.is_endless) as progress,
        with_metrics(progress) as listener,
    ):
        outcome = run_module.run(options, listener)
    print_outcome(outcome, as_json, to_stderr=True)
    return run_exit_status(outcome.result.runs)
