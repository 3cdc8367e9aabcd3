"""Runs the cells that no earlier run has finished, judges them, and joins those of one scenario."""

import contextlib
import glob
import itertools
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec.structs import replace as replace_fields

from ...errors import ExitStatus, LeakhuntError, UsageError, refusing_os_errors
from ...judge.gate.budgets import Budgets
from ...judge.gate.gate import apply_gate, gravest_status, run_exit_status
from ...launch.signals import Interruption
from ...model.names import default_name, printable
from ...model.recording import Failure, Manifest, Recording, Run
from ...model.result import Result
from ...options.baselines import read_result
from ...options.soak import SoakOptions, check_length
from ...report.facts import STATUS_WORDS
from ...session.listener import Listener
from ...store.folder import (
    CELLS,
    MANIFEST,
    OUTPUT_LOG,
    PROCESSES,
    RECORDING,
    REPORT,
    RESULT,
    RunFolder,
    check_plain,
    load_run,
    replace_file,
    stored_file,
)
from ..outcome import (
    Outcome,
    fresh_folder,
    judged,
    new_manifest,
    open_run,
    stored_error,
    write_reports,
)
from ..soak import check_scenario
from .files import CellFiles
from .runners import CellEnding, PlannedCell, RunContext, Scheduling, cell_folder

FINGERPRINT = "fingerprint"  # in a cell's folder, once it has finished

CellOutcome = Outcome | LeakhuntError


def status_of(result: Result) -> int:
    if result.gate:
        return result.gate.exit_status
    statuses = [each.exit_status for each in result.cells] or [run_exit_status(result.runs)]
    return int(gravest_status(statuses))


def exit_status_of(outcome: CellOutcome) -> int:
    return status_of(outcome.result) if isinstance(outcome, Outcome) else int(outcome.exit_status)


def _newest_folder(like: Path) -> Path | None:
    stem = re.sub(r"-\d{8}-\d{6}(-\d+)?$", "", like.name)
    dated = like.parent.glob(f"{glob.escape(stem)}-{'[0-9]' * 8}-{'[0-9]' * 6}*/{CELLS}")
    return max((each.parent for each in dated), default=None)


def _holds_cells(folder: Path) -> bool:
    if any(folder.glob(f"{CELLS}/*/*/{MANIFEST}")):
        return True
    try:
        return bool(read_result(folder / RESULT).cells)
    except UsageError:
        return False


def claim_folder(out: Path | None, name: str, resumes: bool) -> Path:
    """Create the folder for the cells, or clear the joined result out of one that is resumed."""
    folder = out or fresh_folder(name)
    if resumes and not out:
        folder = _newest_folder(folder) or folder
    if resumes:
        check_plain(folder)
    if _holds_cells(folder):
        if not resumes:
            raise UsageError(
                f"{folder} already holds a run. Choose another --out, or add --resume."
            )
    elif taken := [
        each for each in (MANIFEST, RESULT, REPORT, PROCESSES) if (folder / each).exists()
    ]:
        raise UsageError(f"{folder} already holds {taken[0]}. Choose another --out, or remove it.")
    with refusing_os_errors(f"Cannot create the folder {folder}", "Choose another --out."):
        (folder / CELLS).mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / PROCESSES, ignore_errors=True)
    for joined in (MANIFEST, RESULT, REPORT):
        (folder / joined).unlink(missing_ok=True)
    return folder


def conclude(outcome: Outcome, budgets: Budgets | None) -> Outcome:
    """Apply the gate, if there are budgets, and write the reports."""
    if budgets:
        outcome.result.gate = apply_gate(outcome.result, budgets)
    write_reports(outcome)
    return outcome


def _reusable(
    cell: PlannedCell, folder: Path, fingerprint: str | None, in_turn: bool
) -> Outcome | None:
    """Return an earlier run of the cell, if it is whole and nothing has changed since."""
    with contextlib.suppress(OSError, UnicodeError, UsageError):
        if stored_file(folder, FINGERPRINT).read_text() == fingerprint:
            earlier = open_run(folder)
            was_contended = any(each.is_contended for each in earlier.run.recordings)
            # A budget of latency cannot be judged under contention, so the cell is timed again.
            if not (in_turn and was_contended and cell.budgets and cell.budgets.p99_seconds):
                return conclude(earlier, cell.budgets)
    return None


def _settle(ending: CellEnding, folder: Path, fingerprint: str | None) -> CellOutcome:
    """Judge a cell that has just ended, and mark it as finished if it completed."""
    if ending.error:
        return ending.error
    try:
        run = load_run(folder)
    except UsageError as error:
        return LeakhuntError(str(error))
    if ending.is_contended or ending.host:
        for name, recording in zip(run.manifest.processes, run.recordings, strict=True):
            recording.is_contended, recording.host = ending.is_contended, ending.host
            replace_file(folder / PROCESSES / name / RECORDING, msgspec.json.encode(recording))
    outcome = conclude(judged(folder, run), ending.cell.budgets)
    if fingerprint and run_exit_status(outcome.result.runs) == ExitStatus.DONE:
        replace_file(folder / FINGERPRINT, fingerprint.encode())
    return outcome


def _word(outcome: CellOutcome) -> str:
    status = exit_status_of(outcome)
    if isinstance(outcome, Outcome) and not (status or outcome.result.gate):
        return outcome.result.verdict
    return STATUS_WORDS[status]


def run_cells(
    cells: list[PlannedCell], folder: Path, scheduling: Scheduling, listener: Listener
) -> Iterator[tuple[PlannedCell, CellOutcome]]:
    """Yield the cells in the order that they end. After Ctrl-C, some are left out."""
    files, runner = CellFiles(), scheduling.runner
    fingerprints = {cell.folder: files.fingerprint(cell) for cell in cells}
    labels = {
        cell.folder: f"[{number}/{len(cells)}] {cell.label}"
        for number, cell in enumerate(cells, start=1)
    }
    with Interruption() as interruption:
        waiting = []
        for cell in cells:
            own = folder / cell.folder
            if scheduling.resumes and (
                kept := _reusable(cell, own, fingerprints[cell.folder], runner.runs_in_turn)
            ):
                listener.on_remark(f"{labels[cell.folder]}: {_word(kept)}, from the earlier run")
                yield cell, kept
                continue
            if scheduling.resumes:
                shutil.rmtree(own, ignore_errors=True)
            waiting.append(cell)
        context = RunContext(
            folder, listener, interruption, lambda cell: listener.on_remark(labels[cell.folder])
        )
        for ending in runner.run(waiting, context):
            cell = ending.cell
            outcome = _settle(ending, folder / cell.folder, fingerprints[cell.folder])
            listener.on_remark(f"{labels[cell.folder]}: {_word(outcome)}")
            yield cell, outcome


def _manifest(options: SoakOptions, allocators: list[str], outcomes: list[Outcome]) -> Manifest:
    if not outcomes:
        return new_manifest(options.scenario, [])
    first = outcomes[0].run.manifest
    command, at = first.command.copy(), first.command.index("--allocator")
    command[at : at + 2] = [word for name in allocators for word in ("--allocator", name)]
    command += ["--repeat", str(options.repeat)] * (options.repeat > 1)
    return replace_fields(first, command=list(map(printable, command)), processes=[], launches=[])


def _placeholder(cell: PlannedCell, outcome: LeakhuntError | None) -> Recording:
    recording = Recording(allocator=printable(cell.allocator), pid=0)
    if outcome is None:
        return replace_fields(recording, status="interrupted", stop_reason="it was interrupted")
    failure = Failure(printable(str(outcome)), details=printable(str(outcome)))
    reason = f"it was not run: {stored_error(outcome).rstrip('.')}"
    return replace_fields(recording, status="failed", stop_reason=reason, failure=failure)


def _join(folder: RunFolder, cells: list[PlannedCell], ended: dict[str, CellOutcome]) -> Run:
    for tree, cell in enumerate(cells):
        outcome, log = ended.get(cell.folder), None
        if isinstance(outcome, Outcome):
            stored = load_run(outcome.folder)
            recordings, launches = stored.recordings, stored.manifest.launches
            log = outcome.folder / PROCESSES / stored.manifest.processes[0] / OUTPUT_LOG
        else:
            recordings, launches = [_placeholder(cell, outcome)], []
        folder.manifest.launches += [replace_fields(each, tree=tree) for each in launches]
        root_folder, *_ = folder.save_tree(tree, recordings)
        if log and log.exists():
            shutil.copyfile(log, folder.path / root_folder / OUTPUT_LOG)
    return folder.run


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for each in (*folder.glob(f"{CELLS}/*"), folder / CELLS, folder):
            each.rmdir()


def soak_as_cells(
    options: SoakOptions, budgets: Budgets | None, scheduling: Scheduling, listener: Listener
) -> Outcome:
    """Soak one scenario as a cell for each allocator and repeat, and join them into one run."""
    check_length(options)
    check_scenario(options)
    allocators = scheduling.runner.allocators_for(options, listener.on_remark)
    name = default_name(options.scenario)
    cells = [
        PlannedCell(
            name,
            cell_folder(name, f"{allocator}.{repeat + 1}" if repeat else allocator),
            replace(options, allocators=(allocator,), repeat=1, out=None),
            budgets,
            scheduling.sent,
        )
        for repeat, allocator in itertools.product(range(options.repeat), allocators)
    ]
    scheduling.runner.check(cells)
    path = claim_folder(options.out, options.scenario, scheduling.resumes)
    ended = {cell.folder: outcome for cell, outcome in run_cells(cells, path, scheduling, listener)}
    outcomes = [outcome for outcome in ended.values() if isinstance(outcome, Outcome)]
    errors = [outcome for outcome in ended.values() if isinstance(outcome, LeakhuntError)]
    if errors and not outcomes:
        _remove_if_empty(path)
        raise next((each for each in errors if isinstance(each, UsageError)), errors[0])
    run = _join(RunFolder(path, _manifest(options, allocators, outcomes)), cells, ended)
    outcome = judged(path, run)
    if budgets:
        outcome.result.gate = gate = apply_gate(outcome.result, budgets)
        gate.exit_status = int(
            gravest_status([gate.exit_status, *(each.exit_status for each in errors)])
        )
    write_reports(outcome)
    return outcome
