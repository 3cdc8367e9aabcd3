"""The commands that set leakhunt up: allocators, demo, doctor, init and scenarios."""

import ast
from pathlib import Path
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from ..allocators.catalogue import tunings
from ..errors import ExitStatus, UsageError
from ..judge.gate.gate import run_exit_status
from ..options.settings import options_of
from ..options.soak import SoakOptions
from ..user_files import nearest
from ..workflows.allocators import install_missing, survey_allocators
from ..workflows.loading.scenario_python import read_needs
from ..workflows.loading.scenarios import ONNX_SCENARIO, is_onnx_model, ready_made_scenarios
from ..workflows.loading.sources import describe_parameters, parse_source, read_source
from ..workflows.soak import soak
from ..workflows.starting.demo import prepare_demo
from ..workflows.starting.doctor import examine
from ..workflows.starting.init import initialise
from .flags import flags_for, json_flag, read_flags
from .output import print_outcome, say, show, show_progress

_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}
_SOAK = options_of(SoakOptions)
_DEMO = {key: _SOAK[key] for key in ("iterations", "out")}


def _print_survey() -> bool:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for heading in ("Allocator", "State", ""):
        table.add_column(heading, overflow="fold")
    states = survey_allocators()
    for each in states:
        colour = "green" if each.state == "usable" else "yellow"
        table.add_row(each.name, Text(each.state, colour), Text(each.detail))
    show([table])
    return all(each.state == "usable" for each in states)


@click.group(invoke_without_command=True, epilog="Example: leakhunt allocators install")
@click.pass_context
def allocators(context: click.Context) -> None:
    """List the allocators that work here, and their tunings."""
    if context.invoked_subcommand is None:
        known = tunings()
        _print_survey()
        table = Table("Tuning", "", box=None, header_style="dim", pad_edge=False)
        for name, tuning in known.items():
            settings = " ".join(f"{key}={value}" for key, value in tuning.environment.items())
            table.add_row(
                Text(name), Text(f"{tuning.description}\n".lstrip()) + Text(settings, "dim")
            )
        show([Text(), table])


@allocators.command(epilog="Example: leakhunt allocators install jemalloc")
@click.argument("names", nargs=-1)
def install(names: tuple[str, ...]) -> int:
    """Get the missing allocators into your cache. It needs no root."""
    install_missing(names, say)
    all_usable = _print_survey()
    return ExitStatus.DONE if all_usable or names else ExitStatus.USAGE


@click.command(epilog="Example: leakhunt demo --no-leak")
@click.option(
    "--leak/--no-leak", default=True, help="Plant the leak, or run the pipeline as it is."
)
@flags_for(_DEMO)
@json_flag
def demo(leak: bool, as_json: bool, **flags: Any) -> int:
    """Hunt a planted leak in MiniLM, under three allocators."""
    options = prepare_demo(leak, say, **read_flags(flags, _DEMO))
    say("")
    with show_progress() as listener:
        outcome = soak(options, listener)
    print_outcome(outcome, as_json)
    return run_exit_status(outcome.result.runs)


@click.command(epilog="Example: leakhunt doctor --python .venv/bin/python")
@flags_for({"python": _SOAK["python"]})
def doctor(python: str | None) -> int:
    """Check the set-up, and say how to fix what is missing."""
    table = Table.grid(padding=(0, 2))
    diagnoses = examine(python)
    for each in diagnoses:
        table.add_row(Text(each.state, _COLOURS[each.state]), Text(each.subject), Text(each.detail))
    show([table])
    is_broken = any(each.state == "broken" for each in diagnoses)
    return ExitStatus.INTERNAL if is_broken else ExitStatus.DONE


@click.command(epilog="Example: leakhunt init app/main.py:app")
@click.option("--url", metavar="URL", help="Where the server listens. Its command follows --.")
@click.argument(
    "words", metavar="[MODEL.onnx|DJL_DIR|module:name|file.py:name|-- COMMAND]", nargs=-1
)
def init(url: str | None, words: tuple[str, ...]) -> None:
    """Write a plan and a CI job for your model, function or service.

    The name is a function's, or a web application's such as `app`. With no argument, you get a
    scenario to fill in. The job is for GitLab if the repository uses that, and otherwise for
    GitHub. No file is ever overwritten.
    """
    files, advice = initialise(*words, url=url)
    for path in files:
        click.echo(f"Wrote {click.format_filename(path)}")
    for text in advice:
        click.echo(f"\n{text}")


def _docstring(path: Path) -> str:
    return ast.get_docstring(parse_source(read_source(path))) or ""


def _print_columns(rows: list[tuple[str, str]]) -> None:
    width = max(len(first) for first, _ in rows)
    for first, second in rows:
        click.echo(f"  {first:{width}}  {second}".rstrip())


def _describe(path: Path) -> None:
    if docstring := _docstring(path):
        click.echo(f"{docstring}\n")
    if parameters := describe_parameters(read_source(path)):
        click.echo("Parameters, with their defaults. Set one with --param NAME=VALUE.")
        _print_columns(parameters)
        click.echo()
    if needs := read_needs(str(path)):
        python = [f"Python {needs.requires_python}"] if needs.requires_python else []
        click.echo(f"Needs: {', '.join([*python, *needs.dependencies]) or 'nothing'}")
    click.echo(f"File: {click.format_filename(path)}")


@click.command(epilog="Example: leakhunt scenarios onnx-model")
@click.argument("name", required=False)
def scenarios(name: str | None) -> None:
    """List the ready-made scenarios, or describe one.

    NAME may also be a scenario file of your own.
    """
    known = {stem.replace("_", "-"): path for stem, path in ready_made_scenarios().items()}
    if name is None:
        _print_columns([(key, _docstring(path).partition("\n")[0]) for key, path in known.items()])
        click.echo("\nRun one with `leakhunt soak NAME`. `leakhunt scenarios NAME` tells more.")
    elif is_onnx_model(Path(name)):
        _describe(ready_made_scenarios()[ONNX_SCENARIO])
    elif Path(name).is_file():
        _describe(Path(name))
    elif path := known.get(name.replace("_", "-")):
        _describe(path)
    else:
        raise UsageError(f"No scenario is named {name}. Did you mean {nearest(name, known)}?")
