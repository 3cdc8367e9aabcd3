"""The command that watches a running process."""

from typing import Any

import click

from ..judge.gate.gate import run_exit_status
from ..options.attach import AttachOptions
from ..options.settings import options_of
from ..workflows import attach as attach_module
from .flags import flags_for, json_flag, read_flags
from .output import print_outcome, show_progress

_ATTACH = options_of(AttachOptions)


@click.command(epilog="Example: leakhunt attach 4711 --duration 10m")
@click.argument("pid", type=click.IntRange(min=1))
@flags_for(_ATTACH)
@json_flag
def attach(pid: int, as_json: bool, **flags: Any) -> int:
    """Watch a running process and its children from outside.

    Descriptors, threads or mappings that rise steadily are a leak. Growth of memory is only a
    lead: to judge a heap, use `leakhunt run`.
    """
    options = AttachOptions(pid=pid, **read_flags(flags, _ATTACH))
    with show_progress(is_quiet=True) as listener:
        outcome = attach_module.attach(options, listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)
