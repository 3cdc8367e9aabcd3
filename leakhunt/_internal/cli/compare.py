import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from leakhunt._internal.cli.options import (
    COUNT,
    DURATION,
    PERCENTAGE,
    json_option,
    keep_private_option,
    out_option,
    parse_environment,
    parse_parameters,
)
from leakhunt._internal.cli.output import console, say
from leakhunt._internal.cli.progress import show_progress
from leakhunt._internal.options.compare import CompareOptions, Settings
from leakhunt._internal.options.soak import DEFAULT_STALL_SECONDS
from leakhunt._internal.report.comparison_views import print_comparison
from leakhunt._internal.report.json import render_json
from leakhunt._internal.store.folder import REPORT
from leakhunt._internal.workflows.comparison import compare as compare_module

# By the field of Settings: the flag, what it is for, and how it is read.
_SETTINGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "python": ("python", "The interpreter", {"metavar": "PATH"}),
    "allocator": ("allocator", "The allocator, a tuning or a library", {"metavar": "NAME"}),
    "threads": ("threads", "The threads that run iterations", {"type": COUNT}),
    "environment": (
        "env",
        "Set a variable",
        {"metavar": "NAME=VALUE", "multiple": True, "callback": parse_environment},
    ),
    "parameters": (
        "param",
        "Set one of the scenario's PARAMS",
        {"metavar": "NAME=VALUE", "multiple": True, "callback": parse_parameters},
    ),
    "requirements": (
        "with",
        "Build an environment with this, such as numpy==2.3.2",
        {"metavar": "REQUIREMENT", "multiple": True},
    ),
}
_SIDES = ("", "base_", "new_")


def _settings_options(command: Callable[..., int]) -> Callable[..., int]:
    for field, (flag, purpose, reading) in reversed(_SETTINGS.items()):
        for side in reversed(_SIDES):
            described = f"For {side[:-1].upper()} alone." if side else f"{purpose}, for both sides."
            name = f"--{side}{flag}".replace("_", "-")
            command = click.option(name, side + field, help=described, **reading)(command)
    return command


@click.command(epilog="Example: leakhunt compare scenario.py --new-allocator jemalloc")
@click.argument("base")
@click.argument("new", required=False)
@_settings_options
@click.option(
    "--margin",
    metavar="PERCENT",
    type=PERCENTAGE,
    help="A change of speed or RSS up to this counts as none. Default: 5%.",
)
@click.option(
    "--pairs", type=COUNT, help="Time this many pairs of processes. Default: 6 to 16, as needed."
)
@click.option("--iterations", type=COUNT, help="The length of each process, warm-up included.")
@click.option(
    "--warmup", "warmup_iterations", type=COUNT, help="Leave this many iterations untimed."
)
@click.option("--cores", type=COUNT, help="Pin both sides to this many cores. Default: as needed.")
@click.option(
    "--one-at-a-time",
    is_flag=True,
    help="Never run both sides at once, as when they need the same port or GPU. It is noisier.",
)
@click.option(
    "--stall-timeout",
    "stall_seconds",
    type=DURATION,
    default=DEFAULT_STALL_SECONDS,
    help="Stop if setup or one turn takes this long. Default: 10m.",
)
@keep_private_option
@out_option
@json_option
def compare(as_json: bool, **options: Any) -> int:
    """Say whether NEW is slower, larger or leakier than BASE.

    They are two scenarios, or two saved runs. Leave NEW out to compare BASE under two settings.

    Exits 0 if nothing got worse, 1 on a regression, 3 if a workload failed, and 4 if it was too
    noisy to tell.
    """
    for side in _SIDES:
        options[f"{side}settings"] = Settings(**{key: options.pop(side + key) for key in _SETTINGS})
    with show_progress() as listener:
        result = compare_module.compare(CompareOptions(**options), listener)
    if as_json:
        sys.stdout.buffer.write(render_json(result).encode())
        for failure in filter(None, (result.base.failure, result.new.failure)):
            say(f"{result.summary}\n{failure.details}".rstrip())
        return result.exit_status
    print_comparison(console(), result)
    if result.folder:
        click.echo(f"\nReport: {Path(result.folder, REPORT)}")
    return result.exit_status
