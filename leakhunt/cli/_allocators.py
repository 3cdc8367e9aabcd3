import click
from rich.table import Table
from rich.text import Text

from leakhunt._errors import ExitStatus
from leakhunt.cli._output import console, say
from leakhunt.hunt._allocators import install_missing, survey_allocators


def _print_survey() -> bool:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for heading in ("Allocator", "State", ""):
        table.add_column(heading, overflow="fold")
    states = survey_allocators()
    for each in states:
        colour = "green" if each.state == "usable" else "yellow"
        table.add_row(each.name, Text(each.state, colour), Text(each.detail))
    console().print(table)
    return all(each.state == "usable" for each in states)


@click.group(invoke_without_command=True, epilog="Example: leakhunt allocators install")
@click.pass_context
def allocators(context: click.Context) -> None:
    """List the allocators, each tried in a real process."""
    if context.invoked_subcommand is None:
        _print_survey()


@allocators.command(epilog="Example: leakhunt allocators install jemalloc")
@click.argument("names", nargs=-1)
def install(names: tuple[str, ...]) -> int:
    """Get the missing allocators into your cache. It needs no root."""
    install_missing(names, say)
    all_usable = _print_survey()
    return ExitStatus.DONE if all_usable or names else ExitStatus.USAGE
