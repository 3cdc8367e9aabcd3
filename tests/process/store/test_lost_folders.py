"""Stored folders open in every later release, and damaged or hostile ones are refused by name.

Never regenerate what is in stored/: it stands for the folders that users have kept.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz_reader import STORED, invoke

from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.bisection.trials import BisectFolder


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / "folder")


def test_resuming_refuses_a_folder_with_links_or_pipes(copy, tmp_path):
    folder, theirs = copy("plan-1"), tmp_path / "elsewhere/system/precious"
    theirs.mkdir(parents=True)
    (tmp_path / "leaky.py").write_text("def step(state, i): pass")
    shutil.rmtree(folder / "cells/leaky")
    (folder / "cells/leaky").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="cells/leaky is a link"):
        invoke("gate", tmp_path / "leaky.py", "--resume", "--out", folder)
    assert theirs.exists()
    os.mkfifo(folder / "bisect.json")
    with pytest.raises(UsageError, match="special file"), BisectFolder(folder, "", print):
        pass


AUDIT = """
import contextlib, os, sys
from pathlib import Path
from fuzz_reader import UsageError, openings_of_result, openings_of_run

def audit(event, arguments):
    runs = event.startswith(("subprocess.", "os.system", "os.exec", "os.posix_spawn", "os.fork"))
    if runs or event.startswith(("socket.", "pickle.", "ctypes.dlopen")):
        print(event)
    elif event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        print("read", os.path.realpath(arguments[0]))
    elif event == "compile" and "CANARY" in str(arguments[0]):
        print(event)

def audit_aloud(event, arguments):
    with contextlib.redirect_stdout(sys.__stdout__):
        audit(event, arguments)

sys.addaudithook(audit_aloud)
for folder in map(Path, sys.argv[1:]):
    is_plan = (folder / "cells").exists()
    for opening in openings_of_result(folder) if is_plan else openings_of_run(folder):
        with contextlib.suppress(UsageError):
            opening()
            print("opened", folder.name)
"""


def test_opening_runs_nothing_and_reads_nothing_outside(tmp_path):
    theirs, outside = tmp_path / "theirs", tmp_path / "outside"
    shutil.copytree(STORED / "format-1", outside)
    shutil.copy(STORED / "plan-1/result.json", outside)
    bait = outside / "{{ CANARY }}.py"
    bait.write_text("secret\n" * 99)
    # In three, each path leads to the bait. The others have a link or a pipe in place of a file.
    for name in ("format-1", "attach-1", "plan-1"):
        for path in shutil.copytree(STORED / name, theirs / name).rglob("*.json"):
            path.write_text(re.sub(r'"[^"]*\.(py|so[.\d]*)"', f'"{bait}"', path.read_text()))
    for name, source, file in (
        ("linked-process", "format-1", "processes"),
        ("linked-manifest", "format-1", "run.json"),
        ("linked-result", "plan-1", "result.json"),
        ("piped-manifest", "format-1", "run.json"),
        ("piped-result", "plan-1", "result.json"),
    ):
        path = shutil.copytree(STORED / source, theirs / name) / file
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        path.symlink_to(outside / file) if "linked" in name else os.mkfifo(path)
    done = subprocess.run(
        [sys.executable, "-c", AUDIT, *theirs.iterdir()],
        cwd=STORED.parents[1] / "soak",
        capture_output=True,
        text=True,
        timeout=240,
        check=True,
    )
    events = set(done.stdout.splitlines())
    read = {Path(each[5:]) for each in events if each.startswith("read ")}
    assert {each for each in events if not each.startswith("read ")} == {
        f"opened {name}" for name in ("format-1", "attach-1", "plan-1")
    }
    ours = (theirs, STORED.parents[1], sys.prefix, sys.base_prefix)
    assert [path for path in read if not any(map(path.is_relative_to, ours))] == []
    assert theirs / "format-1/run.json" in read
