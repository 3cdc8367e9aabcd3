"""Has a crew work through cells, but for those that an earlier run has finished."""

import contextlib
import glob
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from leakhunt._internal.errors import ExitStatus, LeakhuntError, UsageError
from leakhunt._internal.judge.gate.gate import apply_gate, run_exit_status
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.model.recording import Run
from leakhunt._internal.options.baselines import read_result
from leakhunt._internal.report.gate_text import STATUS_WORDS
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import (
    CELLS,
    MANIFEST,
    PROCESSES,
    RECORDING,
    REPORT,
    RESULT,
    check_plain,
    load_run,
    replace_file,
    stored_file,
)
from leakhunt._internal.verdict.run import judge_run
from leakhunt._internal.workflows.cells.cells import Arrangement, Ending, PlannedCell, Shift
from leakhunt._internal.workflows.cells.files import CellFiles
from leakhunt._internal.workflows.outcome import Outcome, fresh_folder, write_reports

FINGERPRINT = "fingerprint"  # in a cell's folder, once it has finished

# What became of a cell.
Fate = Outcome | LeakhuntError


def exit_status_of(fate: Fate) -> int:
    if isinstance(fate, LeakhuntError):
        return int(fate.exit_status)
    gate = fate.result.gate
    return gate.exit_status if gate else int(run_exit_status(fate.result.runs))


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
    try:
        (folder / CELLS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the folder {folder}: {error.strerror}. Choose another --out."
        ) from error
    # What was joined from the cells is about to be out of date.
    shutil.rmtree(folder / PROCESSES, ignore_errors=True)
    for joined in (MANIFEST, RESULT, REPORT):
        (folder / joined).unlink(missing_ok=True)
    return folder


def _judged(cell: PlannedCell, folder: Path, run: Run) -> Outcome:
    outcome = Outcome(folder, run, judge_run(run))
    if cell.budgets:
        outcome.result.gate = apply_gate(outcome.result, cell.budgets)
    write_reports(outcome)
    return outcome


def _kept(
    cell: PlannedCell, folder: Path, fingerprint: str | None, in_turn: bool
) -> Outcome | None:
    with contextlib.suppress(OSError, UnicodeError, UsageError):  # it is run again
        if stored_file(folder, FINGERPRINT).read_text() == fingerprint:
            run = load_run(folder)
            can_be_timed_better = in_turn and any(each.is_contended for each in run.recordings)
            if not (can_be_timed_better and cell.budgets and cell.budgets.p99_seconds):
                return _judged(cell, folder, run)
    return None


def _settle(ending: Ending, folder: Path, fingerprint: str | None) -> Fate:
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
    outcome = _judged(ending.cell, folder, run)
    if fingerprint and run_exit_status(outcome.result.runs) == ExitStatus.DONE:
        replace_file(folder / FINGERPRINT, fingerprint.encode())
    return outcome


def _word(fate: Fate) -> str:
    status = exit_status_of(fate)
    if isinstance(fate, Outcome) and not (status or fate.result.gate):
        return fate.result.verdict
    return STATUS_WORDS[status]


def work_through(
    cells: list[PlannedCell], folder: Path, arrangement: Arrangement, listener: Listener
) -> Iterator[tuple[PlannedCell, Fate]]:
    """In the order that they end. After Ctrl-C, some are left out."""
    files, crew = CellFiles(), arrangement.crew
    fingerprints = {cell.folder: files.fingerprint(cell) for cell in cells}
    labels = {
        cell.folder: f"[{number}/{len(cells)}] {cell.label}"
        for number, cell in enumerate(cells, start=1)
    }
    with Interruption() as interruption:
        waiting = []
        for cell in cells:
            own = folder / cell.folder
            if arrangement.resumes and (
                kept := _kept(cell, own, fingerprints[cell.folder], crew.runs_in_turn)
            ):
                listener.on_remark(f"{labels[cell.folder]}: {_word(kept)}, from the earlier run")
                yield cell, kept
                continue
            if arrangement.resumes:
                shutil.rmtree(own, ignore_errors=True)
            waiting.append(cell)
        shift = Shift(
            folder, listener, interruption, lambda cell: listener.on_remark(labels[cell.folder])
        )
        for ending in crew.run(waiting, shift):
            cell = ending.cell
            fate = _settle(ending, folder / cell.folder, fingerprints[cell.folder])
            listener.on_remark(f"{labels[cell.folder]}: {_word(fate)}")
            yield cell, fate
