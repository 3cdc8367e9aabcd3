"""A real Dask scheduler and real workers, on loopback and with no dashboards."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

DASK = (sys.executable, "-m", "dask")
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := is_so()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def running(command, folder, **environment):
    """Ends it, and all that it has started."""
    folder.mkdir(exist_ok=True)
    variables = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)} | environment
    with subprocess.Popen(command, cwd=folder, env=variables) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for child in children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()


@contextlib.contextmanager
def scheduler(folder):
    """Gives its address."""
    file = folder / "scheduler.json"
    with running([*DASK, "scheduler", *LOOPBACK, "--port", "0", "--scheduler-file", file], folder):
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        yield json.loads(file.read_text())["address"]


def worker_command(address, *options):
    return [*DASK, "worker", address, *LOOPBACK, *options]
