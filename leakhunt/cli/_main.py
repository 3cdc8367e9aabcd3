"""The entry point: turns every way of ending into a message and one of the contract's statuses."""

import io
import os
import sys
import traceback

import click

import leakhunt
from leakhunt._errors import ExitStatus, LeakhuntError
from leakhunt.cli._allocators import allocators
from leakhunt.cli._attach import attach
from leakhunt.cli._bisect import bisect
from leakhunt.cli._compare import compare
from leakhunt.cli._demo import demo
from leakhunt.cli._doctor import doctor
from leakhunt.cli._gate import gate
from leakhunt.cli._init import init
from leakhunt.cli._report import report
from leakhunt.cli._run import run
from leakhunt.cli._scenarios import scenarios
from leakhunt.cli._soak import soak


@click.group(
    commands=[
        demo,
        init,
        soak,
        run,
        attach,
        gate,
        compare,
        bisect,
        report,
        scenarios,
        allocators,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Example: leakhunt soak scenario.py --allocator system --allocator jemalloc",
)
@click.version_option(leakhunt.__version__, prog_name="leakhunt")
def command_line() -> None:
    """Find slow memory leaks in native-backed inference, and name the line."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale must not cost the result
    try:
        status = command_line(prog_name="leakhunt", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = ExitStatus.USAGE
    except LeakhuntError as error:
        click.echo(f"Error: {error}", err=True)
        status = error.exit_status
    except (click.Abort, KeyboardInterrupt):
        status = ExitStatus.INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = ExitStatus.INTERNAL
    except Exception:
        traceback.print_exc()
        click.echo("Error: leakhunt itself failed. Please report the traceback above.", err=True)
        status = ExitStatus.INTERNAL
    sys.exit(int(status or 0))
