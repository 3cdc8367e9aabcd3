"""Where things are printed: results on standard output, all else on standard error."""

import os
import sys
from pathlib import Path

import click
from rich.console import Console

from leakhunt._errors import UsageError
from leakhunt.hunt._outcome import Outcome
from leakhunt.hunt.gate._plan_gate import PlanOutcome
from leakhunt.record._folder import REPORT
from leakhunt.record._result import Result
from leakhunt.report._json import render_json
from leakhunt.report._markdown import render_gate_summary
from leakhunt.report._terminal import print_result
from leakhunt.report.exports._annotations import render_annotations

_WIDEST = 110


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
