from typing import Any

import click

from leakhunt._internal.cli.cell_options import cell_options, given_flags, hunt
from leakhunt._internal.cli.options import soak_options
from leakhunt._internal.cli.output import print_outcome
from leakhunt._internal.judge.gate.gate import gravest_status, run_exit_status


@click.command(epilog="Example: leakhunt soak scenario.py --duration 2m --allocator jemalloc")
@click.argument("scenario")
@soak_options
@cell_options
def soak(scenario: str, as_json: bool, **flags: Any) -> int:
    """Say whether a scenario leaks, how fast and where.

    SCENARIO is a Python file or a module's name. It defines step(state, i), or preprocess, infer
    and postprocess, and may define setup() and teardown(state). It may also be an .onnx file, one
    of `leakhunt scenarios`, or the folder of a DJL Serving Python model, with --input. A plan,
    PLAN.toml, soaks many.
    """
    outcome = hunt(scenario, given_flags(flags), budgets=None)
    print_outcome(outcome, as_json)
    if cells := outcome.result.cells:
        return gravest_status(cell.exit_status for cell in cells)
    return run_exit_status(outcome.result.runs)
