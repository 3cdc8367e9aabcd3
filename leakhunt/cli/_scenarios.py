import ast
from pathlib import Path

import click

from leakhunt._errors import UsageError
from leakhunt._user_files import nearest
from leakhunt.hunt.loading._inline_metadata import read_needs
from leakhunt.hunt.loading._parameters import describe_parameters, parse_source, read_source
from leakhunt.hunt.loading._scenarios import ONNX_SCENARIO, is_onnx_model, ready_made_scenarios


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
        _print_columns([(f"{each.name} = {each.default}", each.purpose) for each in parameters])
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
