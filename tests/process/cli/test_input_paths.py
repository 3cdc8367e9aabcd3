"""Paths that a loader, a shell, a URL or JSON would trip on, in every place that takes one."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

import pytest

import leakhunt
from leakhunt._internal.allocators.catalogue import Allocator, find_allocator
from leakhunt._internal.launch.preload import preload_environment
from leakhunt._internal.paths import PACKAGE

ODD = os.fsdecode("a b:é%20$LIB#".encode() + b"\xe9")
SHOWN = ODD.replace("\udce9", "\\udce9")
JEMALLOC = find_allocator("jemalloc").library

# A program that it starts must still get the allocator and the user's own preload.
LEAK = """\
import ctypes, os, subprocess, sys
libc = ctypes.CDLL(None)
def setup():
    maps = subprocess.run(["cat", "/proc/self/maps"], capture_output=True, check=True)
    assert maps.stderr == b"" and b"/libusers.so" in maps.stdout and libc.users_own() == 7
    assert (b"jemalloc" in maps.stdout) == (b"jemalloc" in open("/proc/self/maps", "rb").read())
def step(state, i):
    libc.malloc(200)
"""
LEAKING_LINE = 8


class Home:
    """An installation as a wheel leaves it, with all else that a soak touches, under one folder."""

    def __init__(self, root):
        self.path = root / ODD
        self.python = self.path / "venv/bin/python"
        self.library = self.path / f"libjemalloc {ODD}.so"
        self._install()
        shutil.copy(JEMALLOC, self.library)
        (self.path / "tmp").mkdir()
        (self.path / f"{ODD}.py").write_text(LEAK)
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", root / "libusers.so"]
        subprocess.run(compiler, input=b"int users_own(void) { return 7; }", check=True)
        self._environment = os.environ | {
            "LD_PRELOAD": f"{root}/libusers.so:libm.so.6",
            "LEAKHUNT_CACHE": f"{self.path}/cache",
            "TMPDIR": f"{self.path}/tmp",
            "PYTHONPATH": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        cache = self.path / "cache/allocators" / os.uname().machine
        cache.mkdir(parents=True)
        shutil.copy(JEMALLOC, cache)

    def _install(self):
        venv = self.python.parents[1]
        packages = venv / "lib/python{}.{}/site-packages".format(*sys.version_info)
        shutil.copytree(PACKAGE, packages / "leakhunt")
        for name in ("allocators", "scenarios"):
            shutil.copytree(PACKAGE.parent / name, packages / "leakhunt/_bundled" / name)
        (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
        base = Path(sys.executable).resolve()
        (venv / "pyvenv.cfg").write_text(f"home = {base.parent}\n")
        self.python.parent.mkdir()
        self.python.symlink_to(base)

    def run(self, *arguments, module="leakhunt"):
        command = [self.python, "-m", module, *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=self.path,
            env=self._environment,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=300,
            check=False,
        )

    def result(self, command, *arguments, status):
        out = self.path / f"{command} {len(os.listdir(self.path))} {ODD}"
        done = self.run(command, "--out", out, *arguments)
        assert done.returncode == status, done.stderr + done.stdout
        assert (out / "report.html").is_file()
        return json.loads((out / "result.json").read_bytes()), out


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("home"))


def assert_named(run):
    finding = run["findings"][0]
    python_frames = [frame for frame in finding["stack"] if not frame["library"]]
    assert python_frames[-1]["line"] == LEAKING_LINE
    assert python_frames[-1]["file"].endswith(f"{SHOWN}.py")
    assert not any("/agent/" in frame["file"] for frame in python_frames)
    assert finding["per_iteration"] == pytest.approx(200, rel=0.1)


def test_a_gate(home):
    (home.path / f"{ODD}.supp").write_text("leak:libgone.so")
    result, out = home.result(
        *("gate", f"{ODD}.py", "--iterations", 2000, "--python", home.python.parents[1]),
        *("--allocator", home.library, "--suppressions", f"{ODD}.supp", "--junit", f"{ODD}.xml"),
        status=1,
    )
    assert_named(result["runs"][0])
    assert "libc.malloc(200)" in (out / "report.html").read_text()
    assert "<failure" in (home.path / f"{ODD}.xml").read_text()


def test_a_command_whose_child_execs_later(home):
    loop = """
        import leakhunt, time
        setup()
        kept = []
        while True:
            leakhunt.mark()
            step(None, 0)
            kept.append(bytearray(40))
            time.sleep(0.0001)
    """
    (home.path / f"app {ODD}.py").write_text(LEAK + textwrap.dedent(loop))
    script = ("sh", "-c", 'cd / && sleep 0.2 && "$@"; true', "sh", home.python)
    options = ("--allocator", home.library, "--iterations", 3000)
    result, _ = home.result("run", *options, "--", *script, home.path / f"app {ODD}.py", status=0)
    (run,) = (run for run in result["runs"] if run["findings"])
    assert_named(run)
    assert "kept" in run["findings"][1]["holder"][0]  # which the agent was loaded to find


def test_cells_side_by_side(home):
    (home.path / f"{ODD}.toml").write_text('scenarios = ["leak.py"]\niterations = 2000')
    (home.path / "leak.py").write_text(LEAK)
    allocators = ("--allocator", "jemalloc", "--allocator", home.library)
    result, out = home.result("gate", f"{ODD}.toml", *allocators, "--jobs", 2, status=1)
    assert [cell["exit_status"] for cell in result["cells"]] == [1, 1]
    assert all((out / cell["folder"] / "report.html").is_file() for cell in result["cells"])
    (recording,) = (out / result["cells"][0]["folder"]).glob("processes/*/recording.json")
    assert f"/{SHOWN}/cache/" in json.loads(recording.read_bytes())["allocator_library"]


def test_a_comparison(home):
    sides = (f"{ODD}.py", "--new-allocator", home.library, "--iterations", 600, "--pairs", 3)
    done = home.run("compare", *sides, "--json")
    result = json.loads(done.stdout or "null")
    assert done.returncode in (0, 1, 4), done.stderr
    assert result["new"]["allocator"].endswith(f"{SHOWN}.so")
    assert result["metrics"]


def test_a_marked_test(home):
    test = """
        import pytest
        ready = pytest.fixture(name="ready")(prepare)
        @pytest.mark.leakhunt(iterations=2000, allocator="jemalloc")
        def test_it(ready):
            step(None, 0)
    """
    source = LEAK.replace("setup", "prepare") + textwrap.dedent(test)
    (home.path / "test_leak.py").write_text(source)
    done = home.run("-p", "leakhunt._internal.integrations.pytest.plugin", module="pytest")
    assert done.returncode == 1, done.stdout + done.stderr
    assert f"an iteration at test_leak.py:{LEAKING_LINE}" in done.stdout


def test_a_model_that_onnxruntime_cannot_name_is_refused(tmp_path):
    (model := tmp_path / f"{ODD}.onnx").touch()
    with pytest.raises(leakhunt.UsageError, match="needs a path in UTF-8"):
        leakhunt.soak(model, out=tmp_path / "run")


def test_a_spool_that_the_loader_would_split_too(tmp_path, monkeypatch):
    """A container's /dev/shm is small, and the spool is then under TMPDIR."""
    spool = tmp_path / ODD
    spool.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    library = Path(shutil.copy(JEMALLOC, spool))
    environment = preload_environment(Allocator("own", library), {}, spool)
    done = subprocess.run(
        ["cat", "/proc/self/maps"], env=environment, capture_output=True, check=True
    )
    assert (done.stderr, os.fsencode(library) in done.stdout) == (b"", True)


def test_an_allocator_still_finds_the_libraries_beside_it(tmp_path):
    folder = tmp_path / ODD
    folder.mkdir()
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o"]
    subprocess.run([*compiler, folder / "libbeside.so"], input=b"int beside;", check=True)
    linked = [folder / "libown.so", "-L", folder, "-lbeside", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*compiler, *linked], input=b"extern int beside; int *p = &beside;", check=True)
    environment = preload_environment(Allocator("own", folder / "libown.so"), {}, tmp_path)
    maps = subprocess.check_output(["cat", "/proc/self/maps"], env=environment)
    assert b"libbeside.so" in maps


@pytest.mark.parametrize(
    "arguments", ["run --duration 1s -- sleep 1", "compare scenario.py --new-threads 2"]
)
def test_a_preloaded_allocator_is_not_passed_off_as_the_system(cli, write_scenario, arguments):
    write_scenario("def step(state, i): pass")
    done = cli(*arguments.split(), LD_PRELOAD=JEMALLOC)
    assert done.returncode == 2
    assert "Take it out of LD_PRELOAD, and pass its path to --allocator" in done.stderr
