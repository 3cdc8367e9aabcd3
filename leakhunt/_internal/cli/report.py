"""The command that draws a saved run again."""

import os
import sys
from pathlib import Path
from typing import get_args

import click

from ..errors import UsageError
from ..model.domains import Unit
from ..report.formats import FORMATS, Option, OtherRun, Request, format_of_file
from ..report.html import render_plan_html
from ..report.json import render_json, render_schema
from ..report.markdown import render_gate_summary
from ..report.profile import View
from ..report.terminal import explanation_screen
from ..store.folder import CELLS
from ..workflows.gate.gate import PlanOutcome, open_plan
from ..workflows.guilty_requests import render_guilty_requests
from ..workflows.outcome import open_run
from .output import check_writable, print_outcome, say, show, write_file

# This one is read from the user's own files, and not drawn from the run.
_REQUESTS = "requests"


def _print_schema(context: click.Context, _: click.Parameter, is_wanted: bool) -> None:
    if is_wanted:
        click.echo(render_schema(), nl=False)
        context.exit()


def _refuse_unused(format_name: str | None, given: dict[Option, object]) -> None:
    """An option that was silently ignored would leave the wrong report looking right."""
    for option, value in given.items():
        able = [name for name, each in FORMATS.items() if option in each.options]
        if value and format_name not in able:
            raise UsageError(
                f"--{option} does not apply to {format_name or 'the summary'}. "
                f"Add --format, or name --output, for one of: {', '.join(able)}."
            )


def _other_run(folder: Path) -> OtherRun:
    outcome = open_run(folder)
    name = click.format_filename(outcome.folder.resolve().name)
    return OtherRun(name, outcome.run, outcome.result)


def _render_plan(
    plan: PlanOutcome, format_name: str, output: Path | None, has_options: bool
) -> str:
    if has_options or format_name not in ("html", "json", "markdown"):
        raise UsageError(
            f"{plan.folder} is a plan's folder, which is drawn whole, as html, json or markdown. "
            f"For anything else, give one of the run folders under {plan.folder / CELLS}."
        )
    if format_name == "html":
        return render_plan_html(plan.result, os.path.relpath(plan.folder, output and output.parent))
    return render_json(plan.result) if format_name == "json" else render_gate_summary(plan.result)


def _deliver(rendered: str | bytes, output: Path | None) -> None:
    content = rendered.encode() if isinstance(rendered, str) else rendered
    if output:
        write_file(output, content)
    else:
        sys.stdout.buffer.write(content)


@click.command(epilog="Example: leakhunt report runs/new --against runs/old --output change.html")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice([*FORMATS, _REQUESTS], case_sensitive=False),
    help="Default: by the name of --output, or else the summary that the soak ended on.",
)
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="FILE", help="Default: standard output."
)
@click.option(
    "--process",
    metavar="NAME",
    help="An allocator, a repeat such as jemalloc#2, a pid, a process's name, or several with "
    "commas between. Default: the one with the run's verdict.",
)
@click.option(
    "--view",
    type=click.Choice(get_args(View), case_sensitive=False),
    help="Weigh stacks by their growth, or by what was live at the end or at the peak. "
    "Default: growth, if there is any.",
)
@click.option(
    "--unit",
    type=click.Choice(get_args(Unit), case_sensitive=False),
    help="Default: that of the first leak, or else bytes.",
)
@click.option(
    "--against",
    type=click.Path(path_type=Path),
    metavar="OTHER_RUN",
    help="Draw the difference from another run.",
)
@click.option(
    "--against-process",
    metavar="NAME",
    help="The process to compare with: in OTHER_RUN, or else in this run.",
)
@click.option("--timeline", is_flag=True, help="In CSV, a row for each checkpoint, not each stack.")
@click.option(
    "--explain",
    is_flag=True,
    help="Print the rule behind each verdict and finding, with its figures.",
)
@click.option(
    "--schema",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_schema,
    help="Print the JSON Schema of the json format, and exit.",
)
def report(
    run: Path,
    format_name: str | None,
    output: Path | None,
    process: str | None,
    view: View | None,
    unit: Unit | None,
    against: Path | None,
    against_process: str | None,
    timeline: bool,
    explain: bool,
) -> None:
    """Draw a saved run or plan again, or export it."""
    if explain and any(
        (format_name, output, process, view, unit, against, against_process, timeline)
    ):
        raise UsageError(
            "--explain prints text about the whole run, and takes no other option. For the same "
            "reasons as data, use --format json alone, and read each `opinions`."
        )
    outcome = open_plan(run) or open_run(run)
    if explain:
        show(explanation_screen(outcome.result))
        return
    if output:
        check_writable(output)
        is_of_requests = output.suffix.lower() == ".jsonl"
        format_name = format_name or (_REQUESTS if is_of_requests else format_of_file(output))
    compared = against or against_process
    _refuse_unused(
        format_name,
        {"process": process, "view": view, "unit": unit, "against": compared, "timeline": timeline},
    )
    if format_name is None:
        print_outcome(outcome, as_json=False)
        return
    if isinstance(outcome, PlanOutcome):
        _deliver(_render_plan(outcome, format_name, output, bool(process or compared)), output)
        return
    if format_name == _REQUESTS:
        _deliver(render_guilty_requests(outcome, output), output)
        return
    if format_name == "pprof" and not output and sys.stdout.isatty():
        raise UsageError("pprof is a binary format. Add --output profile.pb.gz, or redirect it.")
    other = _other_run(against) if against else None
    request = Request(
        outcome.run, outcome.result, process, view, unit, other, against_process, timeline
    )
    rendered = FORMATS[format_name].render(request)
    is_of_stacks = "view" in FORMATS[format_name].options
    if is_of_stacks and request.process.result.mode == "attached":
        say("Of an attached process, this shows only what --memray saw allocated and not freed.")
    elif is_of_stacks and view is None and request.view != "growth":
        say("Nothing grew, so this shows what was live at the end.")
    _deliver(rendered, output)
