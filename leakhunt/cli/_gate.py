from pathlib import Path
from typing import Any

import click

from leakhunt.analysis._gate import Budgets
from leakhunt.cli._options import SIZE, soak_options
from leakhunt.cli._output import check_writable, print_outcome, write_file
from leakhunt.cli._progress import show_progress
from leakhunt.hunt import _gate
from leakhunt.hunt._options import SoakOptions
from leakhunt.report._junit import render_junit


@click.command(epilog="Example: leakhunt gate scenario.py --max-peak 2GiB --junit leaks.xml")
@click.argument("scenario", metavar="SCENARIO|RUN")
@soak_options
@click.option("--max-leak", type=SIZE, help="Allow this much an iteration. Default: none.")
@click.option("--max-peak", type=SIZE, help="Fail if RSS ever exceeds this.")
@click.option("--junit", type=click.Path(path_type=Path), metavar="FILE", help="Write JUnit XML.")
def gate(
    as_json: bool,
    max_leak: float | None,
    max_peak: float | None,
    junit: Path | None,
    **options: Any,
) -> int:
    """Pass or fail a scenario, or a saved run, for CI.

    Exits 0 if it passed, 1 on a leak or a broken budget, 3 if the workload failed, and 4 if the
    run was too short to tell.
    """
    if junit:
        check_writable(junit)
    with show_progress() as listener:
        outcome = _gate.gate(SoakOptions(**options), Budgets(max_leak, max_peak), listener)
    print_outcome(outcome, as_json)
    if junit:
        write_file(junit, render_junit(outcome.result).encode())
    assert outcome.result.gate is not None
    return outcome.result.gate.exit_status
