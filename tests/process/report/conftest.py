"""Real soaks, made once, whose reports the tests read."""

import copy
import os
import subprocess
import sys
import textwrap

import pytest
from msgspec.structs import replace

from leakhunt._internal.store.folder import RunFolder
from leakhunt._internal.workflows.outcome import open_run

# A cache far larger than either leak fills first. The Python leak begins half way through.
SERVICE = """
    import ctypes

    engine = ctypes.CDLL({library!r})
    CACHE, KEPT = dict(), list()

    def preprocess(state, i):
        if i < 1000:
            CACHE[i] = bytes(20_000)
        return i

    def infer(state, i):
        if {leaks}:
            engine.lose(640)
        return i

    def postprocess(state, i):
        if {leaks} and i >= 3000:
            KEPT.append(bytes(200))
"""


@pytest.fixture(scope="session")
def command():
    def run(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run(
            [sys.executable, "-m", "leakhunt", *map(str, arguments)],
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
            timeout=120,
            check=False,
            **options,
        )

    return run


@pytest.fixture(scope="session")
def soaked(command, tmp_path_factory):
    def soak(name, source, *options, iterations=6000, status=0):
        folder = tmp_path_factory.mktemp("soak")
        scenario = folder / "service.py"
        scenario.write_text(textwrap.dedent(source))
        out = folder / name
        done = command("soak", scenario, "--iterations", iterations, "--out", out, *options)
        assert done.returncode == status, done.stderr.decode()
        return open_run(out)

    return soak


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "libengine.so"
    source = b"#include <stdlib.h>\nvoid *lose(int size) { return malloc(size); }"
    compiler = ["cc", "-O0", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(compiler, input=source, check=True, timeout=60)
    return str(path)


@pytest.fixture(scope="session")
def leaking(soaked, library):
    allocators = "--allocator", "system", "--allocator", "jemalloc"
    return soaked("leaking", SERVICE.format(library=library, leaks=True), *allocators)


@pytest.fixture(scope="session")
def mended(soaked, library):
    return soaked("mended", SERVICE.format(library=library, leaks=False), iterations=4000)


@pytest.fixture(scope="session")
def moved(leaking, tmp_path_factory):
    """The leaking run's folder, as if its code were elsewhere and had gained a line at the top."""
    run = copy.deepcopy(leaking.run)
    manifest = replace(run.manifest, processes=[])
    folder = RunFolder(tmp_path_factory.mktemp("moved"), manifest)
    for recording in run.recordings:
        recording.frames = [
            replace(frame, file=f"/elsewhere{frame.file}", line=frame.line + 1)
            if frame.own
            else frame
            for frame in recording.frames
        ]
        recording.sources = {
            f"/elsewhere{file}": {number + 1: text for number, text in lines.items()}
            for file, lines in recording.sources.items()
        }
    folder.save_tree(0, run.recordings)
    return folder.path


@pytest.fixture(scope="session")
def clean(soaked):
    source = "def setup(): return bytes(1 << 22)\ndef step(state, i): pass"
    return soaked("clean", source, iterations=1000)


@pytest.fixture(scope="session")
def descriptors(soaked):
    source = "import os\ndef step(state, i):\n    if i % 10 == 0: os.open(os.devnull, os.O_RDONLY)"
    return soaked("descriptors", source, iterations=3000)


@pytest.fixture(scope="session")
def mixed(soaked):
    """Leaks descriptors, which come first, and also memory and now and then a thread."""
    source = """
        import os, threading

        KEPT, NEVER = [], threading.Event()

        def open_log():
            os.open(os.devnull, os.O_RDONLY)

        def step(state, i):
            KEPT.append(bytes(300))
            if i % 10 == 0:
                open_log()
            if i % 100 == 0:
                threading.Thread(target=NEVER.wait, daemon=True).start()
    """
    return soaked("mixed", source, iterations=4000)


@pytest.fixture(scope="session")
def failed_setup(soaked):
    source = "def setup(): raise ValueError('no model')\ndef step(state, i): pass"
    return soaked("failed", source, status=3)


@pytest.fixture(scope="session")
def crashed(soaked):
    source = """
        import ctypes, os, signal

        def step(state, i):
            ctypes.CDLL(None).malloc(640) if i < 3000 else os.kill(os.getpid(), signal.SIGKILL)
    """
    return soaked("crashed", source, status=3)
