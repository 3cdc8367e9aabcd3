from pathlib import Path

import click

from leakhunt.analysis.gate._gate import run_exit_status
from leakhunt.cli._options import iterations_option, json_option, out_option
from leakhunt.cli._output import print_outcome, say
from leakhunt.cli._progress import show_progress
from leakhunt.hunt._soak import soak
from leakhunt.hunt.starting._demo import prepare_demo


@click.command(epilog="Example: leakhunt demo --no-leak")
@click.option(
    "--leak/--no-leak", default=True, help="Plant the leak, or run the pipeline as it is."
)
@iterations_option
@out_option
@json_option
def demo(leak: bool, iterations: int | None, out: Path | None, as_json: bool) -> int:
    """Hunt a planted leak in MiniLM, under three allocators."""
    options = prepare_demo(leak, iterations, out, say)
    say("")
    with show_progress() as listener:
        outcome = soak(options, listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)
