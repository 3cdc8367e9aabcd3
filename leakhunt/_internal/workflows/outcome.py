"""A run folder from its naming to its reports, whichever command fills it."""

import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import leakhunt

from ..errors import LeakhuntError, ScenarioRefusedError, UsageError
from ..judge.tree.commands import gravity
from ..launch.signals import Interruption
from ..model.names import printable
from ..model.recording import FORMAT, Manifest, Recording, Run
from ..model.result import Result, RunResult
from ..privacy.quotes import marked_as_quoting
from ..report.html import render_html
from ..report.json import render_json
from ..report.screen import printed_text
from ..report.terminal import result_screen
from ..session.listener import Listener
from ..session.session import Session, StopPolicy, Workload
from ..sources.procfs import describe_machine
from ..store.folder import REPORT, RESULT, LastingFolder, load_run, save_or_rescue
from ..verdict.assembly import assemble
from ..verdict.run import judge_run
from .standing import with_present_standing

DEFAULT_RUNS_FOLDER = Path("leakhunt-runs")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    run: Run  # assembled, so that it has one recording for each of the result's runs
    result: Result

    @property
    def lead(self) -> tuple[Recording, RunResult]:
        """The process that failed, or else the one with the gravest verdict."""
        both = zip(self.run.recordings, self.result.runs, strict=True)
        return min(both, key=lambda each: (each[1].status == "completed", gravity(each[1])))


def stored_error(error: LeakhuntError) -> str:
    """Give the message of an error that is to be part of a result."""
    message = printable(str(error))
    return marked_as_quoting(message) if isinstance(error, ScenarioRefusedError) else message


def judged(folder: Path, stored: Run) -> Outcome:
    run = assemble(stored)
    return Outcome(folder, run, judge_run(run))


def open_run(folder: Path) -> Outcome:
    stored, folder = load_run(folder), folder if folder.is_dir() else folder.parent
    return judged(folder, with_present_standing(folder, stored))


def _reports(outcome: Outcome) -> dict[str, bytes]:
    page = render_html(outcome.run, outcome.result)
    return {RESULT: render_json(outcome.result).encode(), REPORT: page.encode()}


def write_reports(outcome: Outcome) -> None:
    with Interruption():  # it is only a moment's work, and all would be lost
        save_or_rescue(outcome.folder, _reports(outcome))


def _supervise_each(
    workloads: Iterable[Workload],
    policy: StopPolicy,
    folder: LastingFolder,
    listener: Listener,
    interruption: Interruption,
) -> str | None:
    """Run them in turn. Return why leakhunt itself could not go on, if it could not."""
    launches = folder.manifest.launches
    for workload in workloads:
        done_count = len(launches)
        if interruption.count and done_count:
            # This keeps a gate from passing with allocators skipped.
            launches[-1].end("interrupted", "it was interrupted")
            break
        try:
            if trouble := Session(workload, policy, folder, listener).supervise(interruption):
                return trouble
        except LeakhuntError as error:
            if done_count and not isinstance(error, UsageError):
                launches[-1].end("interrupted", "leakhunt could not go on")
                return str(error)
            if not done_count and (isinstance(error, UsageError) or not launches):
                folder.discard()
            raise
        # An exception before a scenario's loop would only be raised again under each allocator.
        launch = workload.launch
        if launch.mode == "scenario" and launch.status == "failed" and not launch.seconds:
            break
    return None


def record_run(
    workloads: Iterable[Workload],
    policy: StopPolicy,
    path: Path,
    manifest: Manifest,
    listener: Listener,
) -> Outcome:
    """Run each workload into one folder, and write its reports.

    Where leakhunt could not finish or could not save, it shows what it has, and then raises.
    """
    with Interruption() as interruption:
        folder = LastingFolder(path, manifest, listener.on_remark)
        trouble = _supervise_each(workloads, policy, folder, listener, interruption)
        folder.write(folder.manifest_file())
        outcome = judged(path, folder.run)
        folder.write(_reports(outcome))
    if trouble or folder.trouble:
        listener.on_remark(printed_text(result_screen(outcome.result)))
        kept = folder.trouble or f"What was measured is kept in {path}."
        raise LeakhuntError(f"{trouble} {kept}" if trouble else kept)
    return outcome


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
