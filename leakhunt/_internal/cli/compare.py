"""The commands that set versions against each other: compare and bisect."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..options.compare import CompareOptions, Settings
from ..options.settings import Option, options_of
from ..options.soak import SoakOptions
from ..report.bisection import bisection_screen
from ..report.comparison import comparison_screen
from ..report.json import render_json
from ..store.folder import REPORT
from ..workflows.bisection import bisect as bisect_module
from ..workflows.comparison import compare as compare_module
from .flags import flags_for, json_flag, read_flags
from .output import say, show, show_progress


def _for_side(each: Option, prefix: str) -> Option:
    return replace(
        each,
        key=prefix + each.key,
        flags=(f"--{prefix}{each.flag[2:]}".replace("_", "-"),),
        help=f"For {prefix[:-1].upper()} alone." if prefix else f"{each.help}, for both sides.",
    )


_PREFIXES = ("", "base_", "new_")
_SIDES = {
    prefix + key: _for_side(each, prefix)
    for key, each in options_of(Settings).items()
    for prefix in _PREFIXES
}
_COMPARE = options_of(CompareOptions)
_BISECT, _SOAK = options_of(bisect_module.BisectOptions), options_of(SoakOptions, "bisect")


@click.command(epilog="Example: leakhunt compare scenario.py --new-allocator jemalloc")
@click.argument("base")
@click.argument("new", required=False)
@flags_for(_SIDES, _COMPARE)
@json_flag
def compare(base: str, new: str | None, as_json: bool, **flags: Any) -> int:
    """Say whether NEW is slower, larger or leakier than BASE.

    They are two scenarios, or two saved runs. Leave NEW out to compare BASE under two settings.

    Exits 0 if nothing got worse, 1 on a regression, 3 if a workload failed, and 4 if it was too
    noisy to tell.
    """
    fields = read_flags(flags, _COMPARE)
    for prefix in _PREFIXES:
        side = {prefix + key: _SIDES[prefix + key] for key in options_of(Settings)}
        fields[f"{prefix}settings"] = Settings(**read_flags(flags, side))
    with show_progress() as listener:
        result = compare_module.compare(CompareOptions(base=base, new=new, **fields), listener)
    if as_json:
        sys.stdout.buffer.write(render_json(result).encode())
        for failure in filter(None, (result.base.failure, result.new.failure)):
            say(f"{result.summary}\n{failure.details}".rstrip())
        return result.exit_status
    show(comparison_screen(result))
    if result.folder:
        click.echo(f"\nReport: {Path(result.folder, REPORT)}")
    return result.exit_status


@click.command(
    epilog="Example: leakhunt bisect scenario.py --package protobuf --good 3.20.0 --bad 4.24.2"
)
@click.argument("scenario")
@flags_for(_BISECT, _SOAK)
@json_flag
def bisect(scenario: str, as_json: bool, **flags: Any) -> int:
    """Find the release that brought a leak, or that fixed it.

    Each release is soaked in an environment of its own, which uv builds. If --good is the newer,
    it finds the fix. After an interruption, the same command resumes.
    """
    soak = SoakOptions(scenario=scenario, **read_flags(flags, _SOAK))
    options = bisect_module.BisectOptions(soak=soak, **read_flags(flags, _BISECT))
    with show_progress() as listener:
        outcome = bisect_module.bisect(options, listener)
    if as_json:
        sys.stdout.buffer.write(render_json(outcome.result).encode())
        say(outcome.result.summary)
    else:
        say("")
        show(bisection_screen(outcome.result))
        click.echo(f"\nReport: {click.format_filename(outcome.folder / REPORT)}")
    return outcome.result.exit_status
