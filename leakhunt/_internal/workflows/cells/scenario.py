"""Soaks one scenario as a cell for each allocator and repeat, and makes one run of them."""

import contextlib
import itertools
import shutil
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as replace_fields

from leakhunt._internal.errors import LeakhuntError, UsageError
from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.judge.gate.gate import apply_gate, gravest_status
from leakhunt._internal.model.names import default_name, printable
from leakhunt._internal.model.recording import Failure, Manifest, Recording, Run
from leakhunt._internal.options.soak import SoakOptions, check_length
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import CELLS, OUTPUT_LOG, PROCESSES, RunFolder
from leakhunt._internal.verdict.run import judge_run
from leakhunt._internal.workflows.cells.cells import Arrangement, PlannedCell, cell_folder
from leakhunt._internal.workflows.cells.work import Fate, claim_folder, work_through
from leakhunt._internal.workflows.outcome import Outcome, new_manifest, stored_error, write_reports
from leakhunt._internal.workflows.soak import check_scenario


def _manifest(options: SoakOptions, allocators: list[str], outcomes: list[Outcome]) -> Manifest:
    if not outcomes:
        return new_manifest(options.scenario, [])
    first = outcomes[0].run.manifest
    command, at = first.command.copy(), first.command.index("--allocator")
    command[at : at + 2] = [word for name in allocators for word in ("--allocator", name)]
    command += ["--repeat", str(options.repeat)] * (options.repeat > 1)
    return replace_fields(first, command=list(map(printable, command)), processes=[])


def _recording_of(cell: PlannedCell, fate: Fate | None) -> Recording:
    if isinstance(fate, Outcome):
        return fate.run.recordings[0]
    recording = Recording(allocator=printable(cell.allocator), pid=0)
    if fate is None:
        return replace_fields(recording, status="interrupted", stop_reason="it was interrupted")
    failure = Failure(printable(str(fate)), details=printable(str(fate)))
    reason = f"it was not run: {stored_error(fate).rstrip('.')}"
    return replace_fields(recording, status="failed", stop_reason=reason, failure=failure)


def _join(folder: RunFolder, cells: list[PlannedCell], fates: dict[str, Fate]) -> Run:
    run = Run(folder.manifest, [])
    for cell in cells:
        recording = _recording_of(cell, fate := fates.get(cell.folder))
        # Two machines may have given out one pid.
        recording.exec_number = sum(each.pid == recording.pid for each in run.recordings)
        folder.save(recording)
        run.recordings.append(recording)
        if isinstance(fate, Outcome):
            log = fate.folder / PROCESSES / fate.run.manifest.processes[0] / OUTPUT_LOG
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(log, folder.process_folder(recording) / OUTPUT_LOG)
    return run


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for each in (*folder.glob(f"{CELLS}/*"), folder / CELLS, folder):
            each.rmdir()


def soak_as_cells(
    options: SoakOptions, budgets: Budgets | None, arrangement: Arrangement, listener: Listener
) -> Outcome:
    check_length(options)
    check_scenario(options)
    allocators = arrangement.crew.allocators_for(options, listener.on_remark)
    name = default_name(options.scenario)
    cells = [
        PlannedCell(
            name,
            cell_folder(name, f"{allocator}.{repeat + 1}" if repeat else allocator),
            replace(options, allocators=(allocator,), repeat=1, out=None),
            budgets,
            arrangement.sent,
        )
        for repeat, allocator in itertools.product(range(options.repeat), allocators)
    ]
    arrangement.crew.check(cells)
    path = claim_folder(options.out, options.scenario, arrangement.resumes)
    fates = {cell.folder: fate for cell, fate in work_through(cells, path, arrangement, listener)}
    outcomes = [fate for fate in fates.values() if isinstance(fate, Outcome)]
    errors = [fate for fate in fates.values() if isinstance(fate, LeakhuntError)]
    if errors and not outcomes:
        _remove_if_empty(path)
        raise next((each for each in errors if isinstance(each, UsageError)), errors[0])
    run = _join(RunFolder(path, _manifest(options, allocators, outcomes)), cells, fates)
    outcome = Outcome(path, run, judge_run(run))
    if budgets:
        outcome.result.gate = gate = apply_gate(outcome.result, budgets)
        gate.exit_status = int(
            gravest_status([gate.exit_status, *(each.exit_status for each in errors)])
        )
    write_reports(outcome)
    return outcome
