"""Stored runs open in every later release, and damaged ones are refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from leakhunt._errors import UsageError
from leakhunt.capture.probe._history import MOST_CHECKPOINTS, Level, ThinnedHistory
from leakhunt.capture.probe._layout import CHECKPOINT
from leakhunt.hunt._outcome import open_run

FORMAT_1 = Path(__file__).parent / "stored/format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def test_a_folder_of_format_1_opens_whole():
    """Never regenerate this fixture: it stands for the folders that users have kept."""
    (run,) = open_run(FORMAT_1).result.runs
    python, native = run.findings
    assert (python.kind, python.holder, python.place.line) == ("python", ["stored.KEPT (list)"], 9)
    assert (native.kind, native.retention, native.per_iteration) == ("native", "lost", 48)
    assert native.place.source == "libc.malloc(48)"
    assert (run.status, run.iterations, len(run.latency)) == ("completed", 300, 1)


def test_a_commands_folder_of_format_1_opens_whole():
    """Never regenerate this one either."""
    result = open_run(FORMAT_1.with_name("command-1")).result
    shell, program = result.runs
    assert (shell.name, shell.verdict, program.counted_by) == ("sh -c", "clean", "clock")
    assert program.findings[0].place.source == "if (leaked_bytes) last = malloc(leaked_bytes);"
    assert (result.commands[0].status, result.commands[0].exit_status) == ("completed", -15)


def test_a_newer_format_is_refused(folder):
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="Upgrade leakhunt"):
        open_run(folder)


def test_a_recording_that_is_cut_short_or_inconsistent_is_refused_by_name(folder):
    (path,) = folder.glob("processes/*/recording.json")
    whole = path.read_text()
    lacking_frames = json.dumps(json.loads(whole) | {"frames": []})
    for content in ("", whole[: len(whole) // 2], lacking_frames):
        path.write_text(content)
        with pytest.raises(UsageError, match=r"recording\.json is damaged"):
            open_run(folder)


def test_nothing_outside_the_folder_is_read(folder, tmp_path):
    (process,) = folder.glob("processes/*")
    process.rename(tmp_path / "elsewhere")
    process.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="not a file of the run"):
        open_run(folder)


def test_a_long_history_is_thinned_evenly_and_keeps_its_floors():
    history = ThinnedHistory()
    for window in range(3000):
        checkpoint = np.zeros(1, CHECKPOINT)
        checkpoint["iteration"] = 10 * window
        floor = 0 if window == 1234 else window
        history.add(checkpoint[0], {7: Level(window, 1, floor, 0)})
    at = history.to_record(0, {}).iteration
    assert (len(at), at[0], at[-1]) == (MOST_CHECKPOINTS, 0, 29_990)
    assert np.diff(at).max() < 0.02 * at[-1]
    levels = history.site_levels()[7]
    assert levels.live == [each // 10 for each in at]
    assert levels.floor[np.searchsorted(at, 12_340)] == 0
