import click
from rich.table import Table
from rich.text import Text

from leakhunt._errors import ExitStatus
from leakhunt.allocators._catalogue import tunings
from leakhunt.cli._output import console, say
from leakhunt.hunt._allocators import install_missing, survey_allocators
from leakhunt.report._screen import print_tidily


def _print_survey() -> bool:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for heading in ("Allocator", "State", ""):
        table.add_column(heading, overflow="fold")
    states = survey_allocators()
    for each in states:
        colour = "green" if each.state == "usable" else "yellow"
        table.add_row(each.name, Text(each.state, colour), Text(each.detail))
    print_tidily(console(), [table])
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
        print_tidily(console(), [Text(), table])


@allocators.command(epilog="Example: leakhunt allocators install jemalloc")
@click.argument("names", nargs=-1)
def install(names: tuple[str, ...]) -> int:
    """Get the missing allocators into your cache. It needs no root."""
    install_missing(names, say)
    all_usable = _print_survey()
    return ExitStatus.DONE if all_usable or names else ExitStatus.USAGE
