import click
from rich.table import Table
from rich.text import Text

from leakhunt._errors import ExitStatus
from leakhunt.cli._options import python_option
from leakhunt.cli._output import console
from leakhunt.hunt.starting._doctor import examine
from leakhunt.report._screen import print_tidily

_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


@click.command(epilog="Example: leakhunt doctor --python .venv/bin/python")
@python_option
def doctor(python: str | None) -> int:
    """Prove the set-up, and say how to mend what is missing."""
    table = Table.grid(padding=(0, 2))
    diagnoses = examine(python)
    for each in diagnoses:
        table.add_row(Text(each.state, _COLOURS[each.state]), Text(each.subject), Text(each.detail))
    print_tidily(console(), [table])
    is_broken = any(each.state == "broken" for each in diagnoses)
    return ExitStatus.INTERNAL if is_broken else ExitStatus.DONE
