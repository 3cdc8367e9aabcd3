"""What the tests of lost evidence share: a workload that ends badly, and a machine that fails."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ENDING = Path(__file__).parents[1] / "programs/ending.py"
LEAKHUNT = (sys.executable, "-m", "leakhunt")
PROGRAM = ("--", sys.executable, ENDING, "root")
WORKER = ("--", sys.executable, ENDING, "worker")
# What follows this runs as PID 1 of a namespace of its own.
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
CONTAINER += ["--map-root-user"] * bool(os.geteuid())


def wait_until(is_true, seconds=90):
    deadline = time.monotonic() + seconds
    while not (outcome := is_true()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return outcome


def leaking_lines(result):
    places = [each["place"] for run in result["runs"] for each in run["findings"]]
    return [each["source"] for each in places if each]


def names_the_leak(result):
    return "libc.malloc(64)" in leaking_lines(result)


def read_result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def saved_iterations(folder):
    """The most that any recording under it has."""
    counts = [0]
    for path in Path(folder).rglob("recording.json"):
        with contextlib.suppress(FileNotFoundError):
            counts += json.loads(path.read_text()).get("history", {}).get("iteration", [])
    return max(counts)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def started(folder, *arguments, before=(), **environment):
    """leakhunt in a session of its own, with its output on pipes."""
    with subprocess.Popen(
        [*before, *LEAKHUNT, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def with_own_mounts(folder, setup, *arguments, **environment):
    """Runs leakhunt where a script has mounted what it likes, unseen by the rest of the machine."""
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    before = [*unshare, "sh", "-ec", f'{setup}\nexec "$@"', "sh"]
    with started(folder, *arguments, before=before, **environment) as process:
        output, errors = process.communicate(timeout=120)
    assert "Traceback" not in errors
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
