"""The entry point: turns every way of ending into a message and one of the contract's statuses."""

import signal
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
from leakhunt.cli._streams import forgive_streams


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
    output = forgive_streams()
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Outside a measurement they do as Ctrl-C does, which cleans up on its way out.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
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
    except Exception:
        traceback.print_exc()
        click.echo("Error: leakhunt itself failed. Please report the traceback above.", err=True)
        status = ExitStatus.INTERNAL
    sys.stdout.flush()
    if output.failure:
        click.echo(f"Error: Cannot write to standard output: {output.failure.strerror}.", err=True)
        status = ExitStatus.INTERNAL
    sys.exit(int(status or 0))
