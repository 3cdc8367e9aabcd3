"""Live progress on a terminal, and an occasional plain line anywhere else."""

import contextlib
import math
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from leakhunt._internal.cli.output import say
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.session.listener import Listener, Progress

_REDRAW_SECONDS = 0.2
_PLAIN_LINE_SECONDS = 10.0


def _position(progress: Progress) -> str:
    if progress.activity != "soaking":
        return progress.activity
    text = f"{progress.iterations:,} iterations" if progress.iterations else "soaking"
    if progress.seconds_left is not None:
        goal = "left" if progress.done_share is not None else "to the next look"
        text += f", {format_duration(max(1, round(progress.seconds_left)))} {goal}"
    return text


def _memory(progress: Progress) -> str:
    return (
        f"RSS {format_size(progress.rss_bytes)}, native heap {format_size(progress.native_bytes)}, "
        f"Python heap {format_size(progress.python_bytes)}"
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

    def on_progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PLAIN_LINE_SECONDS
            say(f"{progress.allocator}: {_position(progress)}; {_memory(progress)}")

    def on_remark(self, text: str) -> None:
        say(text)


class _LiveProgress(Listener):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._due = 0.0

    def on_progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REDRAW_SECONDS
            self._live.update(_draw(progress), refresh=True)

    def on_remark(self, text: str) -> None:
        self._live.console.print(Text(text))


@contextlib.contextmanager
def show_progress(is_shared: bool = False, is_quiet: bool = False) -> Iterator[Listener]:
    """`is_shared` says that a command prints to the same terminal, where a bar would garble it."""
    console = Console(stderr=True)
    if is_shared or is_quiet or not console.is_terminal or console.is_dumb_terminal:
        yield _PlainProgress(math.inf if is_quiet else _PLAIN_LINE_SECONDS)
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield _LiveProgress(live)
