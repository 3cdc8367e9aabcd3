"""Measures a service that does a round for each line that it is sent, and ends with its input."""

import contextlib
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.store.folder import load_run
from leakhunt._internal.store.judge_lock import has_judge

LEAKHUNT = [sys.executable, "-m", "leakhunt"]
PATIENCE_SECONDS = 120
# A monitor's probe looks four times a second, and closes a window at least every two seconds.
WINDOW_SECONDS = 2.5


class Ending(NamedTuple):
    status: int
    errors: str
    recording: Recording


@contextlib.contextmanager
def started(command, **how):
    with subprocess.Popen(list(map(str, command)), text=True, **how) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(command, variables, errors):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    with errors.open("w") as file, started(command, env=variables, stderr=file, **pipes) as service:
        assert service.stdout.readline(), errors.read_text()
        yield service


def do_round(service):
    service.stdin.write("\n")
    assert service.stdout.readline(), f"it ended with status {service.wait()}"


def work_until(service, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        do_round(service)
        time.sleep(0.02)


def end(service):
    service.stdin.close()
    return service.wait(PATIENCE_SECONDS)


def recording_of(service, out):
    with contextlib.suppress(LeakhuntError):  # it has not been written yet
        own = (each for each in load_run(out).recordings if each.pid == service.pid)
        return next((each for each in own if each.history.iteration), None)


@contextlib.contextmanager
def attached(service, out):
    command, log = (
        [*LEAKHUNT, "attach", service.pid, "--probe", "--duration=1h"],
        out.with_suffix(".log"),
    )
    with (
        log.open("w") as file,
        started([*command, "--out", out], stdout=file, stderr=file) as attacher,
    ):
        work_until(service, lambda: attacher.poll() is not None or recording_of(service, out))
        assert attacher.poll() is None, log.read_text()
        yield attacher


def attach(command, variables, rounds, folder):
    """Attach and let go, and then attach again, so that the service ends with the probe in it."""
    with serving(command, variables, folder / "errors") as service:
        with attached(service, folder / "out") as attacher:
            for _ in range(rounds):
                do_round(service)
            attacher.send_signal(signal.SIGINT)
            work_until(service, lambda: attacher.poll() is not None)
        with attached(service, folder / "again") as attacher:
            status = end(service)
            assert attacher.wait(PATIENCE_SECONDS) == 0
    return Ending(status, (folder / "errors").read_text(), recording_of(service, folder / "out"))


def monitor(command, variables, rounds, folder):
    out = folder / "out"
    with serving(
        [*LEAKHUNT, "monitor", "--out", out, "--", *command], variables, folder / "errors"
    ) as service:
        work_until(service, lambda: recording_of(service, out))
        for _ in range(rounds):
            do_round(service)
        time.sleep(WINDOW_SECONDS)
        status = end(service)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while has_judge(out):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    _, _, errors = (folder / "errors").read_text().partition("`.\n")  # after leakhunt's greeting
    return Ending(status, errors, recording_of(service, out))
