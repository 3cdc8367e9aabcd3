import sys
from pathlib import Path

import click

from leakhunt.cli._output import print_outcome, write_file
from leakhunt.hunt._soak import open_run
from leakhunt.report._html import render_html
from leakhunt.report._json import render_json


@click.command(epilog="Example: leakhunt report leakhunt-runs/first --output leak.html")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["html", "json"], case_sensitive=False),
    help="Default: by the name of --output, or else the summary that the soak ended on.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Default: standard output.",
)
def report(run: Path, format_name: str | None, output: Path | None) -> None:
    """Draw a saved run again."""
    outcome = open_run(run)
    if format_name is None and output is None:
        print_outcome(outcome, as_json=False)
        return
    if format_name == "json" or (format_name is None and output and output.suffix == ".json"):
        content = render_json(outcome.result).encode()
    else:
        content = render_html(outcome.run, outcome.result).encode()
    if output:
        write_file(output, content)
    else:
        sys.stdout.buffer.write(content)
