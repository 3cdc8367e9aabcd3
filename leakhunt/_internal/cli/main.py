"""Runs a command, and turns every way of ending into a message and a documented status."""

import errno
import os
import signal
import sys
import threading
import traceback

import click

import leakhunt

from ..errors import ExitStatus, LeakhuntError
from ..launch.keeper import StrayReaper
from .compare import bisect, compare
from .loading import describe_tight_limits
from .monitor import inspect, monitor
from .output import forgive_streams
from .report import report
from .small_commands import allocators, demo, doctor, init, scenarios
from .soak import attach, gate, run, soak

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REDELIVERY_SECONDS = 0.01


@click.group(
    commands=[
        demo,
        init,
        soak,
        run,
        attach,
        monitor,
        inspect,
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


def _redeliver_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send a Ctrl-C again if it landed in a finalizer, where Python prints it and carries on."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        number = next(each for each in _STOPPING_SIGNALS if callable(signal.getsignal(each)))
        threading.Timer(_REDELIVERY_SECONDS, os.kill, [os.getpid(), number]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _was_interrupted(error: BaseException | None) -> bool:
    """Look for a Ctrl-C in the chain, since click, imports and clean-up may each replace it."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt | click.Abort) or _was_interrupted(error.__context__)
    )


def _describe_shortage(error: BaseException) -> str | None:
    """Say what the system ran out of, if that is what the error means."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        remedy = describe_tight_limits() or "Free some, or raise the container's limit."
        return f"leakhunt ran out of memory. {remedy}"
    if number == errno.EAGAIN or str(error) == "can't start new thread":
        remedy = describe_tight_limits() or "Raise `ulimit -u`, or the container's limit on pids."
        return f"leakhunt could not start a thread or a process. {remedy}"
    if number == errno.EMFILE:
        return "leakhunt ran out of file descriptors. Raise `ulimit -n`."
    if isinstance(error, ImportError):
        remedy = describe_tight_limits() or "Reinstall leakhunt."
        return f"leakhunt could not import what it needs ({error}). {remedy}"
    return None


def _explain(error: BaseException) -> ExitStatus:
    if _was_interrupted(error):
        return ExitStatus.INTERRUPTED
    if isinstance(error, click.ClickException):
        error.show()
        return ExitStatus.USAGE
    if isinstance(error, LeakhuntError):
        click.echo(f"Error: {error}", err=True)
        return error.exit_status
    if not (message := _describe_shortage(error)):
        traceback.print_exception(error)
        message = "leakhunt itself failed. Please report the traceback above."
        message = f"{message} {describe_tight_limits()}".strip()
    click.echo(f"Error: {message}", err=True)
    return ExitStatus.INTERNAL


def _handle_stopping_signals(handler: "signal._HANDLER") -> None:
    for number in _STOPPING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def main() -> int:
    """Take over this process's streams, signals and children, and return its exit status."""
    output = forgive_streams()
    StrayReaper.is_enabled = True
    sys.unraisablehook = _redeliver_interrupt
    try:
        try:
            # Outside a measurement they do as Ctrl-C does, which cleans up on its way out.
            _handle_stopping_signals(signal.default_int_handler)
            status = command_line(prog_name="leakhunt", standalone_mode=False)
        finally:
            # From here on, and while Python shuts down, an exception would print a traceback.
            _handle_stopping_signals(lambda *_: os._exit(ExitStatus.INTERRUPTED))
    except (Exception, KeyboardInterrupt) as error:
        status = _explain(error)
    sys.stdout.flush()
    if output.failure:
        click.echo(f"Error: Cannot write to standard output: {output.failure.strerror}.", err=True)
        status = ExitStatus.INTERNAL
    return int(status or 0)
