import sys
from pathlib import Path
from typing import Any

import click

from leakhunt._internal.cli.options import SIZE, json_option
from leakhunt._internal.cli.output import console, say
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.cli.soak import soak
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.report.bisection import print_bisection
from leakhunt._internal.report.json import render_json
from leakhunt._internal.store.folder import REPORT
from leakhunt._internal.workflows.bisection import bisect as bisect_module

_SOAK_FLAGS = (
    "--iterations",
    "--duration",
    "--warmup",
    "--threads",
    "--env",
    "--param",
    "--input",
    "--memory-limit",
    "--stall-timeout",
    "--keep-private",
)


@click.command(
    epilog="Example: leakhunt bisect scenario.py --package protobuf --good 3.20.0 --bad 4.24.2"
)
@click.argument("scenario")
@click.option("--package", required=True, metavar="NAME", help="As pip names it.")
@click.option("--good", required=True, metavar="VERSION", help="A release without the fault.")
@click.option("--bad", required=True, metavar="VERSION", help="A release with it.")
@click.option(
    "--with",
    "requirements",
    multiple=True,
    metavar="REQUIREMENT",
    help="Install this too, such as numpy==2.3.2. May be repeated.",
)
@click.option(
    "-r",
    "--requirements",
    "requirement_files",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Install what this file lists, but for the package itself. May be repeated.",
)
@click.option("--max-peak", type=SIZE, help="Bisect this budget of RSS, and not a leak.")
@click.option("--python", metavar="PATH", help="The interpreter to make environments from.")
@click.option(
    "--allocator", "allocators", multiple=True, metavar="NAME", help="Soak under this allocator."
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The bisect's folder. Default: one under leakhunt-runs/ for this command.",
)
@json_option
def bisect(
    as_json: bool,
    package: str,
    good: str,
    bad: str,
    requirements: tuple[str, ...],
    requirement_files: tuple[Path, ...],
    max_peak: float | None,
    **soak_options: Any,
) -> int:
    """Find the release that brought a leak, or that fixed it.

    Each release is soaked in an environment of its own, which uv builds. If --good is the newer,
    it finds the fix. After an interruption, the same command resumes.
    """
    options = bisect_module.BisectOptions(
        soak=SoakOptions(**soak_options),
        package=package,
        good=good,
        bad=bad,
        requirements=requirements,
        requirement_files=requirement_files,
        max_peak_bytes=max_peak,
    )
    with show_progress() as listener:
        outcome = bisect_module.bisect(options, listener)
    if as_json:
        sys.stdout.buffer.write(render_json(outcome.result).encode())
        say(outcome.result.summary)
    else:
        say("")
        print_bisection(console(), outcome.result)
        click.echo(f"\nReport: {click.format_filename(outcome.folder / REPORT)}")
    return outcome.result.exit_status


bisect.params += [each for each in soak.params if each.opts[0] in _SOAK_FLAGS]
