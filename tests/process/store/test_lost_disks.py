"""A disk that fills, or a folder that turns read-only or vanishes, in the middle of a run."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from mishaps import ENDING, PROGRAM, names_the_leak, read_result, with_own_mounts
from places import STORED

import leakhunt
from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.model.recording import Manifest, Recording
from leakhunt._internal.store.folder import LastingFolder, load_run

SMALL_DISK = "mkdir disk spare; mount -t tmpfs -o size=8m small disk; export TMPDIR=$PWD/spare"
SMALL_SPOOL = "mount -t tmpfs -o size=64m small /dev/shm; export TMPDIR=/dev/shm"
FILL = "cat /dev/zero > {}/ballast 2> /dev/null"
SOAK = ("soak", "--out", "disk/out", ENDING, "--iterations", 3000)
RUN = ("run", "--out", "disk/out", "--iterations", 3000, *PROGRAM)


def kept_in(errors):
    return Path(re.findall(r"is kept in (\S+)\.$", errors, re.M)[-1])


@pytest.mark.parametrize(
    ("command", "mishap", "words"),
    [
        (SOAK, FILL.format("disk"), "No space left"),
        (("gate", *SOAK[1:]), "mount -o remount,bind,ro disk", "Read-only file system"),
        (RUN, FILL.format("disk"), "No space left"),
    ],
)
def test_a_run_whose_folder_fails_goes_on_and_is_kept_elsewhere(tmp_path, command, mishap, words):
    (tmp_path / "hook.sh").write_text(mishap)
    done = with_own_mounts(tmp_path, SMALL_DISK, *command)
    assert done.returncode == 5
    assert words in done.stderr
    assert "libc.malloc(64)" in done.stderr
    (refuge,) = (tmp_path / "spare").iterdir()
    assert refuge == kept_in(done.stderr)
    (run,) = leakhunt.load(refuge).runs
    assert (run.status, run.verdict, run.iterations >= 3000) == ("completed", "leak", True)


def test_a_plan_on_a_full_disk_says_where_its_cell_and_its_result_are(tmp_path):
    (tmp_path / "hook.sh").write_text(FILL.format("disk"))
    (tmp_path / "plan.toml").write_text(f'iterations = 2000\nscenarios = ["{ENDING}"]')
    done = with_own_mounts(tmp_path, SMALL_DISK, "gate", "plan.toml", "--out", "disk/out")
    (cell,) = read_result(kept_in(done.stderr))["cells"]
    assert (done.returncode, leakhunt.load(kept_in(cell["error"])).verdict) == (5, "leak")


def test_a_comparison_on_a_full_disk_keeps_its_timings(tmp_path):
    """The seventh process to come this far fills it, which is in the third pair."""
    fill = FILL.format("disk")
    (tmp_path / "hook.sh").write_text(f"echo >> count; test $(wc -l < count) = 7 && {fill}")
    command = ("compare", ENDING, ENDING, "--pairs", 3, "--iterations", 200, "--out", "disk/out")
    done = with_own_mounts(tmp_path, SMALL_DISK, *command, ENDS_AT=0)
    assert (done.returncode, "No space left" in done.stderr) == (5, True)
    assert len(read_result(kept_in(done.stderr))["new"]["processes"]) == 3


def test_with_no_room_anywhere_the_answer_is_still_shown(tmp_path):
    command = ("soak", "--out", "/dev/shm/out", *SOAK[3:])
    done = with_own_mounts(tmp_path, SMALL_SPOOL, *command, ENDING="fill-spool")
    assert done.returncode == 5
    assert "No temporary folder has room" in done.stderr
    assert "libc.malloc(64)" in done.stderr


def test_a_disk_that_is_full_from_the_start_is_refused_at_once(tmp_path):
    done = with_own_mounts(tmp_path, f"{SMALL_DISK}; {FILL.format('disk')} || :", *SOAK)
    assert (done.returncode, "No space left" in done.stderr) == (2, True)


def test_a_folder_that_vanishes_is_written_again_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hook.sh").write_text("test -e once && rm -r out; touch once")
    leakhunt.soak(ENDING, allocators=["system", "jemalloc"], iterations=2000, out="out")
    assert [run.verdict for run in leakhunt.load("out").runs] == ["leak", "leak"]


def test_a_folder_that_recovers_takes_everything_back(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    stored, said = load_run(STORED / "command-1"), []
    stored.manifest.processes = []
    folder = LastingFolder(tmp_path / "out", stored.manifest, said.append)
    shutil.rmtree(folder.path)
    folder.path.touch()
    for _ in range(2):
        folder.save_tree(0, stored.recordings[:1])
    assert len(load_run(kept_in(folder.trouble)).recordings) == 1
    folder.path.unlink()
    folder.save_tree(0, stored.recordings)
    assert (load_run(folder.path), folder.trouble, len(said)) == (stored, None, 2)
    assert list(tmp_path.iterdir()) == [folder.path]


def test_a_full_spool_is_no_sigbus_and_ends_the_soak_with_what_it_has(tmp_path):
    done = with_own_mounts(tmp_path, SMALL_SPOOL, *SOAK, ENDING="fill-spool")
    result = read_result(tmp_path / "disk/out")
    assert (done.returncode, result["runs"][0]["status"]) == (5, "interrupted")
    assert "could not write to /dev/shm" in done.stderr
    assert names_the_leak(result)


def test_a_full_spool_does_a_command_no_harm(tmp_path, allocator):
    """Its first process has tables by then, and its second finds no room for any."""
    second = "import time; kept = [bytes(n) for n in range(3000)]; time.sleep(0.3); print('whole')"
    (tmp_path / "hook.sh").write_text(f'{sys.executable} -S -c "{second}"')
    command = ("run", "--json", "--out", "out", "--allocator", allocator, *PROGRAM)
    done = with_own_mounts(tmp_path, SMALL_SPOOL, *command, ITERATIONS=3000, ENDING="fill-spool")
    result = json.loads(done.stdout)
    assert (done.returncode, result["commands"][0]["exit_status"]) == (0, 0)
    assert (tmp_path / f"out/output-{allocator}.log").read_text() == "whole\n"
    assert "could no longer write its journal" in done.stdout
    assert names_the_leak(result)


def test_tables_that_cannot_grow_do_a_command_no_harm(tmp_path):
    program = (
        "import mmap, os, time; time.sleep(1)\n"
        f"os.system('{FILL.format('/dev/shm')}')\n"
        "kept = [(mmap.mmap(-1, 1, mmap.MAP_PRIVATE),\n"
        "         mmap.mmap(-1, 1, mmap.MAP_PRIVATE)) for _ in range(10_000)]\n"
        "time.sleep(1); print('whole')"
    )
    command = ("run", "--json", "--out", "out", "--", sys.executable, "-c", program)
    done = with_own_mounts(tmp_path, SMALL_SPOOL, *command)
    result = json.loads(done.stdout)
    assert (result["commands"][0]["exit_status"], result["verdict"]) == (0, "inconclusive")
    assert (tmp_path / "out/output-system.log").read_text() == "whole\n"
    assert "could no longer write its journal" in done.stdout


def test_a_spool_that_vanishes(tmp_path, monkeypatch, run_json):
    monkeypatch.chdir(tmp_path)
    # It is moved first, since rm would race with the processes that make files in it.
    hook = (
        "until ls {}/processes/*/*.json; do sleep 0.2; done\n"
        'mv "$LEAKHUNT_WORKLOAD" "$LEAKHUNT_WORKLOAD.gone"; rm -r "$LEAKHUNT_WORKLOAD.gone"'
    )
    Path("hook.sh").write_text(hook.format("soaked"))
    with pytest.raises(LeakhuntError, match=r"full or gone.*kept in soaked"):
        leakhunt.soak(ENDING, iterations=3000, out="soaked")
    assert names_the_leak(read_result("soaked"))
    Path("hook.sh").write_text(hook.format("out"))
    status, result = run_json("--env", "ITERATIONS=3000", *PROGRAM)
    assert (status, result["commands"][0]["exit_status"], names_the_leak(result)) == (0, 0, True)


def test_a_commands_own_limit_on_files_does_not_end_it(run_json):
    status, result = run_json("--", "sh", "-c", "ulimit -f 100; exec sleep 0.5")
    assert (status, result["verdict"]) == (0, "inconclusive")


def test_a_full_disk_keeps_the_processes_that_its_manifest_names(tmp_path, monkeypatch):
    def refuse(path, _):
        raise LeakhuntError(f"Cannot write {path}.")

    folder = LastingFolder(tmp_path / "out", Manifest(1, "", "server", ""), print)
    folder.save_tree(0, [Recording(allocator="system", pid=11)])
    with monkeypatch.context() as full:
        full.setattr("leakhunt._internal.store.folder.replace_file", refuse)
        folder.save_tree(0, [Recording(allocator="system", pid=12)])
    assert [each.pid for each in load_run(folder.path).recordings] == [11]
    folder.save_tree(0, [Recording(allocator="system", pid=12)])
    assert [each.name for each in folder.path.glob("processes/*")] == ["12-0"]
