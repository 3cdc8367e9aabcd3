from typing import Any

import click

from leakhunt.analysis._gate import run_exit_status
from leakhunt.cli._metrics import with_metrics
from leakhunt.cli._options import soak_options
from leakhunt.cli._output import print_outcome
from leakhunt.cli._progress import show_progress
from leakhunt.hunt import _soak
from leakhunt.hunt._options import SoakOptions


@click.command(epilog="Example: leakhunt soak scenario.py --duration 2m --allocator jemalloc")
@click.argument("scenario")
@soak_options
def soak(as_json: bool, **options: Any) -> int:
    """Run a scenario many times, and say whether it leaks, how fast and where.

    SCENARIO is a Python file or a module's name. It defines step(state, i), or preprocess, infer
    and postprocess, and may define setup() and teardown(state). It may also be an .onnx file, one
    of `leakhunt scenarios`, or the folder of a DJL Serving Python model, with --input.
    """
    with show_progress() as progress, with_metrics(progress) as listener:
        outcome = _soak.soak(SoakOptions(**options), listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)
