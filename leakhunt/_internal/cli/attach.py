from typing import Any

import click

from leakhunt._internal.cli.options import DURATION, json_option, keep_private_option, out_option
from leakhunt._internal.cli.output import print_outcome
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.judge.gate.gate import run_exit_status
from leakhunt._internal.options.attach import DEFAULT_SECONDS, AttachOptions
from leakhunt._internal.workflows import attach as attach_module


@click.command(epilog="Example: leakhunt attach 4711 --duration 10m")
@click.argument("pid", type=click.IntRange(min=1))
@click.option(
    "--duration",
    "duration_seconds",
    type=DURATION,
    default=DEFAULT_SECONDS,
    help="How long to watch. Default: 10m.",
)
@click.option(
    "--memray",
    is_flag=True,
    help="Afterwards, load memray into the process for allocation stacks. It pauses and slows it.",
)
@keep_private_option
@out_option
@json_option
def attach(as_json: bool, **options: Any) -> int:
    """Watch a running process and its children from outside.

    Descriptors, threads or mappings that rise steadily are a leak. Growth of memory is only a
    lead: to judge a heap, use `leakhunt run`.
    """
    with show_progress(is_quiet=True) as listener:
        outcome = attach_module.attach(AttachOptions(**options), listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)
