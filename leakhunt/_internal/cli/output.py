"""Prints results on standard output and all else on standard error, even if a reader leaves."""

import errno
import io
import os
import select
import sys
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.result import Result
from leakhunt._internal.report.exports.annotations import render_annotations
from leakhunt._internal.report.json import render_json
from leakhunt._internal.report.markdown import render_gate_summary
from leakhunt._internal.report.terminal import print_result
from leakhunt._internal.store.folder import REPORT
from leakhunt._internal.workflows.gate.plan_gate import PlanOutcome
from leakhunt._internal.workflows.outcome import Outcome

# As after `| head`, or once a terminal has hung up.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
_WIDEST = 110


class ForgivingFile(io.FileIO):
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
    """Returns what is under standard output. An ASCII locale must not cost the result either."""
    output = _forgive("stdout", 1, "replace")
    _forgive("stderr", 2, "backslashreplace")
    return output


def console(to_stderr: bool = False) -> Console:
    shown = Console(highlight=False, stderr=to_stderr)
    shown.width = min(shown.width, _WIDEST) if shown.is_terminal else _WIDEST
    return shown


def say(text: str) -> None:
    click.echo(text, err=True)


def print_outcome(outcome: Outcome | PlanOutcome, as_json: bool, to_stderr: bool = False) -> None:
    if as_json:
        sys.stdout.buffer.write(render_json(outcome.result).encode())
        for run in outcome.result.runs:
            if run.failure:
                say(run.failure.details or run.failure.message)
        return
    print_result(console(to_stderr), outcome.result)
    if (outcome.folder / REPORT).exists():
        click.echo(f"\nReport: {click.format_filename(outcome.folder / REPORT)}", err=to_stderr)


def tell_github(result: Result, as_json: bool) -> None:
    """Under GitHub Actions, which reads commands from both streams."""
    if os.environ.get("GITHUB_ACTIONS") != "true" or result.gate is None:
        return
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ""))
    click.echo(render_annotations(result.gate, workspace), nl=False, err=as_json)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(render_gate_summary(result))
        except OSError as error:
            say(f"The step summary could not be written to {summary}: {error.strerror}.")


def check_writable(path: Path) -> None:
    """Before a soak, so that its result is not lost to a typing mistake."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give a file's name.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir():
        raise UsageError(f"Cannot write {path}: {parent} is not a folder.")


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
