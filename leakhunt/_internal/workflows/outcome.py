"""A run folder from its naming to its reports, whichever command fills it."""

import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import leakhunt
from leakhunt._internal.errors import LeakhuntError, ScenarioRefusedError
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.recording import FORMAT, Manifest, Recording, Run
from leakhunt._internal.model.result import Result
from leakhunt._internal.privacy.quotes import marked_as_quoting
from leakhunt._internal.report.html import render_html
from leakhunt._internal.report.json import render_json
from leakhunt._internal.report.screen import printed_text
from leakhunt._internal.report.terminal import print_result
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.sources.procfs import describe_machine
from leakhunt._internal.store.folder import REPORT, RESULT, load_run
from leakhunt._internal.store.saving import LastingFolder, save_or_rescue
from leakhunt._internal.verdict.run import judge_run

DEFAULT_RUNS_FOLDER = Path("leakhunt-runs")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    run: Run
    result: Result


def stored_error(error: LeakhuntError) -> str:
    """Give the message of an error that is to be part of a result."""
    message = printable(str(error))
    return marked_as_quoting(message) if isinstance(error, ScenarioRefusedError) else message


def open_run(folder: Path) -> Outcome:
    run = load_run(folder)
    return Outcome(folder if folder.is_dir() else folder.parent, run, judge_run(run))


def _reports(run: Run, result: Result) -> dict[str, bytes]:
    return {RESULT: render_json(result).encode(), REPORT: render_html(run, result).encode()}


def write_reports(outcome: Outcome) -> None:
    with Interruption():  # it is only a moment's work, and all would be lost
        save_or_rescue(outcome.folder, _reports(outcome.run, outcome.result))


def conclude_run(
    folder: LastingFolder, run: Run, listener: Listener, trouble: str | None = None
) -> Outcome:
    """Where leakhunt could not finish or could not save, it shows what it has, and then raises."""
    if trouble and all(each.status == "completed" for each in run.recordings):
        mark_cut_short(folder, run.recordings[-1], "leakhunt could not go on")
    result = judge_run(run)
    folder.write(_reports(run, result))
    if trouble or folder.trouble:
        listener.on_remark(printed_text(lambda console: print_result(console, result)))
        kept = folder.trouble or f"What was measured is kept in {folder.path}."
        raise LeakhuntError(f"{trouble} {kept}" if trouble else kept)
    return Outcome(folder.path, run, result)


def mark_cut_short(
    folder: LastingFolder, recording: Recording, reason: str = "it was interrupted"
) -> None:
    """Of the last that was soaked, lest a gate pass though other allocators were never tried."""
    if recording.status == "completed":
        recording.status, recording.stop_reason = "interrupted", reason
        folder.save(recording)


def fresh_folder(scenario: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", Path(scenario).name.removesuffix(".py"))
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    path, number = DEFAULT_RUNS_FOLDER / stem, 1
    while path.exists():
        number += 1
        path = DEFAULT_RUNS_FOLDER / f"{stem}-{number}"
    return path


def new_manifest(scenario: str, repeating_command: Iterable[str]) -> Manifest:
    return Manifest(
        format=FORMAT,
        version=leakhunt.__version__,
        scenario=printable(scenario),
        started_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=list(map(printable, repeating_command)),
        machine=describe_machine(),
    )
