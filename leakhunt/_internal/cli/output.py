"""Prints results on standard output, and progress and all else on standard error."""

import contextlib
import errno
import io
import math
import os
import select
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..errors import UsageError, refusing_os_errors
from ..model.result import Result
from ..model.units import format_duration, format_size
from ..pacing import Pace
from ..report.exports.ci import render_annotations
from ..report.json import render_json
from ..report.markdown import render_gate_summary
from ..report.screen import print_tidily
from ..report.terminal import result_screen
from ..session.listener import Listener, Progress
from ..store.folder import REPORT
from ..workflows.gate.gate import PlanOutcome
from ..workflows.outcome import Outcome

# A write fails with these after `| head`, or once a terminal has hung up.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
_WIDEST = 110
_MOST_SUMMARY_BYTES = 1 << 20  # GitHub shows nothing of a step's summary that is any larger
_REDRAW_SECONDS, _REDRAW_COST_RATIO = 0.2, 300
_PLAIN_LINE_SECONDS = 10.0


class ForgivingFile(io.FileIO):
    """A stream that notes a failure to write, and does not raise it."""

    failure: OSError | None = None  # other than that nobody was reading

    def write(self, data: Any) -> int:
        try:
            # A command that shares the descriptor may have made it non-blocking.
            while (written := super().write(data)) is None:
                poller = select.poll()
                poller.register(self, select.POLLOUT)
                poller.poll()
        except OSError as error:
            if error.errno not in _READER_HAS_GONE:
                self.failure = error
            return len(data)
        return written


def _forgive(name: str, descriptor: int, errors: str) -> ForgivingFile:
    before = getattr(sys, name)
    if before is None:  # it was closed, and the next file to be opened would take its number
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    file = ForgivingFile(descriptor, "w", closefd=False)
    stream = io.TextIOWrapper(
        io.BufferedWriter(file), before and before.encoding, errors, line_buffering=True
    )
    setattr(sys, name, stream)
    return file


def forgive_streams() -> ForgivingFile:
    """Make both streams survive a lost reader and an ASCII locale. Return stdout's file."""
    output = _forgive("stdout", 1, "replace")
    _forgive("stderr", 2, "backslashreplace")
    return output


def show(parts: Iterable[RenderableType], to_stderr: bool = False) -> None:
    console = Console(highlight=False, stderr=to_stderr)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    print_tidily(console, parts)


def say(text: str) -> None:
    click.echo(text, err=True)


def print_outcome(outcome: Outcome | PlanOutcome, as_json: bool, to_stderr: bool = False) -> None:
    if as_json:
        sys.stdout.buffer.write(render_json(outcome.result).encode())
        for run in outcome.result.runs:
            if run.failure:
                say(run.failure.details or run.failure.message)
        return
    show(result_screen(outcome.result), to_stderr)
    if (outcome.folder / REPORT).exists():
        click.echo(f"\nReport: {click.format_filename(outcome.folder / REPORT)}", err=to_stderr)


def tell_github(result: Result, as_json: bool) -> None:
    """Write annotations and a step summary, if this runs under GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") != "true" or result.gate is None:
        return
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ""))
    click.echo(render_annotations(result.gate, workspace), nl=False, err=as_json)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(render_gate_summary(result, _MOST_SUMMARY_BYTES - file.tell()))
        except OSError as error:
            say(f"The step summary could not be written to {summary}: {error.strerror}.")


def check_writable(path: Path) -> None:
    """Check an output's path before the soak, so that a typing mistake loses no result."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give a file's name.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir():
        raise UsageError(f"Cannot write {path}: {parent} is not a folder.")


def write_file(path: Path, content: bytes) -> None:
    with refusing_os_errors(f"Cannot write {path}", "Choose another path."):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _position(progress: Progress) -> str:
    if progress.activity != "soaking":
        return progress.activity
    text = f"{progress.iterations:,} iterations" if progress.iterations else "soaking"
    if progress.seconds_left is not None:
        goal = "left" if progress.done_share is not None else "to the next look"
        text += f", {format_duration(max(1, round(progress.seconds_left)))} {goal}"
    return text


def _memory(progress: Progress) -> str:
    python = f", Python heap {format_size(progress.python_bytes)}" * bool(progress.python_bytes)
    return (
        f"RSS {format_size(progress.memory_bytes)}, "
        f"native heap {format_size(progress.native_bytes)}{python}"
    )


def _draw(progress: Progress) -> Group:
    line = Table.grid(padding=(0, 1))
    share = progress.done_share
    bar = ProgressBar(total=None if share is None else 1, completed=share or 0, width=24)
    line.add_row(Text(progress.allocator, "bold"), bar, Text(_position(progress)))
    return Group(line, Text(_memory(progress), "dim"))


class _PlainProgress(Listener):
    def __init__(self, first_line_seconds: float) -> None:
        self._due = time.monotonic() + first_line_seconds
        self._shown: str | None = None

    def on_progress(self, progress: Progress) -> None:
        # A new activity is announced only if a line has been shown already.
        if time.monotonic() >= self._due or self._shown not in (None, progress.activity):
            self._shown = progress.activity
            self._due = time.monotonic() + _PLAIN_LINE_SECONDS
            say(f"{progress.allocator}: {_position(progress)}; {_memory(progress)}")

    def on_remark(self, text: str) -> None:
        say(text)


class _LiveProgress(Listener):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._pace = Pace(_REDRAW_SECONDS, _REDRAW_COST_RATIO)
        self._shown = ""

    def on_progress(self, progress: Progress) -> None:
        if self._pace.is_due or progress.activity != self._shown:
            self._shown = progress.activity
            with self._pace.working():
                self._live.update(_draw(progress), refresh=True)

    def on_remark(self, text: str) -> None:
        self._live.console.print(Text(text))


@contextlib.contextmanager
def show_progress(is_shared: bool = False, is_quiet: bool = False) -> Iterator[Listener]:
    """Show a live bar, or plain lines if a command shares the terminal (`is_shared`)."""
    console = Console(stderr=True)
    if is_shared or is_quiet or not console.is_terminal or console.is_dumb_terminal:
        yield _PlainProgress(math.inf if is_quiet else _PLAIN_LINE_SECONDS)
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield _LiveProgress(live)
