"""Programs that the probe cannot enter, or cannot read, are refused or said to be so."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from places import PROGRAMS

from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.interpreter import find_interpreter
from leakhunt._internal.launch.programs import Obstacle, find_obstacle

NOBODY = 65534
AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file privileges")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("closed")
    ticking = ["-pthread", PROGRAMS / "ticking.c"]
    for name, command in {
        "plain": ["cc", *ticking],
        "static": ["cc", "-static", *ticking],
        "static-pie": ["cc", "-static-pie", *ticking],
        "musl": ["musl-gcc", *ticking],
        "narrow": ["cc", "-m32", "-nostdlib", "-Wl,-e,Py_GetVersion", PROGRAMS / "other_python.c"],
        "free-threaded": ["cc", "-rdynamic", *ticking, PROGRAMS / "other_python.c"],
        "libpypy3.11-c.so": ["cc", "-shared", "-fPIC", *ticking],
        "pypy": ["cc", folder / "libpypy3.11-c.so"],
    }.items():
        subprocess.run([*command, "-o", folder / name], check=True)
    return folder


@pytest.fixture
def programs(built, tmp_path):
    """In the folder that commands are run in."""
    shutil.copytree(built, tmp_path, dirs_exist_ok=True)
    tmp_path.chmod(0o755)
    return tmp_path


def make_setuid(source, path):
    shutil.copy(source, path)
    os.chown(path, NOBODY, NOBODY)
    path.chmod(0o4755)
    return path


def runs_by_name(result):
    return {run["name"]: run for run in result["runs"]}


def test_a_file_tells_whether_the_probe_can_be_loaded(programs):
    (programs / "script").write_text(f"#! {programs}/static 0\n")
    (programs / "cut").write_bytes((programs / "static").read_bytes()[:70])
    (loader,) = {word for word in Path("/proc/self/maps").read_text().split() if "/ld-" in word}
    expected = {
        "plain": None,
        loader: None,
        "cut": None,
        "missing": None,
        "static": Obstacle.STATIC,
        "static-pie": Obstacle.STATIC,
        "script": Obstacle.STATIC,
        "musl": Obstacle.MUSL,
        "narrow": Obstacle.NARROW,
    }
    assert {name: find_obstacle(str(programs / name)) for name in expected} == expected


def test_each_child_out_of_sight_is_named_beside_a_clean_one(run_json, programs):
    causes = {
        "static": ("statically linked", "linked dynamically"),
        "musl": ("built on musl", "for glibc"),
        "free-threaded": ("cannot read this build of Python 3.13.1", "CPython 3.10 to"),
        "pypy": ("cannot read libpypy", "CPython 3.10 to"),
        "sleep": ("without LD_PRELOAD", "Let LD_PRELOAD"),
    }
    script = "./static 0 & ./musl 0 & ./free-threaded 0 & ./pypy 0 & env -i sleep 99 & ./plain 0"
    status, result = run_json(
        "--duration", "4s", "--allocator", "jemalloc", "--", "sh", "-c", script, command="gate"
    )
    runs = runs_by_name(result)
    assert (status, runs["plain"]["verdict"]) == (4, "clean")
    for name, (cause, remedy) in causes.items():
        assert runs[name]["verdict"] == "inconclusive"
        assert cause in runs[name]["notes"][0]
        assert remedy in runs[name]["advice"]
    assert (programs / "out/output-jemalloc.log").read_text() == ""


def test_brief_children_count_if_they_do_the_work(run_json, programs):
    loops = [f"while :; do timeout 0.5 ./{name} 0; done &" for name in ("musl", "free-threaded")]
    script = f"{' '.join(loops)} timeout 0.1 ./static 0; ./plain 0"
    status, result = run_json("--duration", "6s", "--", "sh", "-c", script, command="gate")
    verdicts = {name: run["verdict"] for name, run in runs_by_name(result).items()}
    assert (status, verdicts["plain"]) == (4, "clean")
    assert verdicts["musl"] == verdicts["free-threaded"] == "inconclusive"
    # A helper such as ldconfig must not fail a gate.
    assert "static" not in verdicts


def test_a_leak_still_shows_in_a_python_that_cannot_be_read(run_json, programs):
    status, result = run_json("--duration", "2s", "--", "./free-threaded", "64", command="gate")
    assert (status, result["verdict"]) == (1, "leak")
    assert "cannot read" in result["runs"][0]["notes"][0]


def test_a_command_on_musl_runs_and_is_said_to_be_out_of_sight(cli, programs):
    done = cli("gate", "--duration", "1s", "--", "./musl", "0")
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 4
    assert "Only the programs that it starts can be measured" in said
    assert "It is built on musl" in said
    assert "Error" not in said


@as_root
def test_children_that_gain_privileges_are_named(run_json, programs):
    make_setuid(programs / "plain", programs / "setuid")
    shutil.copy(programs / "plain", programs / "capable")
    may_bind_low_ports = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    os.setxattr(programs / "capable", "security.capability", may_bind_low_ports)
    script = f"(sleep 0.3; exec ./setuid 0) & {AS_NOBODY} ./capable 0 & ./plain 0"
    status, result = run_json("--duration", "2s", "--", "sh", "-c", script, command="gate")
    runs = runs_by_name(result)
    assert status == 4
    assert "is setuid" in runs["setuid"]["notes"][0]
    assert "file capabilities" in runs["capable"]["notes"][0]
    assert find_obstacle(str(programs / "capable")) is None  # root gains nothing by them


@as_root
def test_a_setuid_command_is_refused(cli, programs):
    make_setuid(programs / "plain", programs / "setuid")
    done = cli("run", "--out", "out", "--", "./setuid", "0")
    assert done.returncode == 2
    assert "Run leakhunt as the user" in " ".join(done.stderr.split())
    assert not (programs / "out").exists()


@as_root
def test_a_setuid_interpreter_is_refused(tmp_path):
    python = make_setuid(sys.executable, tmp_path / "python")
    with pytest.raises(UsageError, match=r"is setuid.*--python"):
        find_interpreter(str(python))


@pytest.mark.parametrize(
    ("compiler", "cause"), [("cc -static", "statically"), ("musl-gcc", "musl")]
)
def test_an_interpreter_that_is_closed_to_the_probe_is_refused(tmp_path, compiler, cause):
    build = [*compiler.split(), "-xc", "-", "-o", tmp_path / "python"]
    subprocess.run(build, input=b"int main(void) { return 0; }", check=True)
    with pytest.raises(UsageError, match=rf"{cause}.*--python"):
        find_interpreter(str(tmp_path / "python"))
