import click

from leakhunt.hunt.gate._plan import DEFAULT_PLAN
from leakhunt.hunt.starting._init import initialise


@click.command(epilog="Example: leakhunt init app/model.py:predict")
@click.argument(
    "target", metavar="[MODEL.onnx|DJL_DIR|module:function|file.py:function]", required=False
)
def init(target: str | None) -> None:
    """Write a scenario, a plan and a CI job for your model.

    The job is for GitLab if the repository uses that, and otherwise for GitHub. No file is ever
    overwritten. With no argument, the scenario is one to fill in.
    """
    written = initialise(target)
    for path in written.files:
        click.echo(f"Wrote {click.format_filename(path)}")
    for advice in written.advice:
        click.echo(f"\n{advice}")
    click.echo(f"\nNext: leakhunt gate {DEFAULT_PLAN}")
