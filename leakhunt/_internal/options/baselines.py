"""Reads an earlier result, as for a baseline: from a run folder, or from a `result.json` alone."""

import os
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..model.names import default_name
from ..model.result import RESULT_FORMAT, Result, RunResult
from ..store.consistency import find_result_flaw
from ..store.folder import (
    MANIFEST,
    RESULT,
    Versioned,
    check_format,
    damaged,
    is_run_folder,
    load_run,
    stored_file,
)
from ..store.migrations import upgrade_result
from ..store.published import read_published
from ..user_files import read_text
from ..verdict.run import judge_run


def baseline_runs(baseline: Result, scenario: str, name: str) -> tuple[RunResult, ...]:
    """Return a scenario's runs. In a plan's result, find it by its name or else its file."""
    runs, cells = baseline.runs, baseline.cells
    if not cells:
        return tuple(runs)
    if not (own := [cell for cell in cells if cell.name == name]):
        if is_run_folder(Path(scenario)):
            scenario = load_run(Path(scenario)).manifest.scenario
        own = [cell for cell in cells if default_name(cell.scenario) == default_name(scenario)]
    return tuple(run for at, run in enumerate(runs) if any(at in cell.runs for cell in own))


def read_result(path: Path) -> Result:
    """Judge a run folder again, or read the stored result of a plan or a lone file."""
    if is_run_folder(path) or path.name == MANIFEST:
        return judge_run(load_run(path))
    file = path / RESULT if path.is_dir() else path
    remedy = f"Give a run folder, or the {RESULT} of an earlier soak or gate."
    if not os.path.lexists(file):
        raise UsageError(f"{file} does not exist. {remedy}")
    # Only a folder's own result must be a plain file. Any other may be a link or a <(pipe).
    if path.is_dir() or path.name == RESULT:
        stored_file(file.parent, RESULT)
    text = read_text(file)
    try:
        check_format(file, msgspec.json.decode(text, type=Versioned).format, RESULT_FORMAT)
        result = upgrade_result(read_published(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not a result of leakhunt ({error}). {remedy}") from error
    if flaw := find_result_flaw(result):
        raise damaged(file, flaw)
    return result
