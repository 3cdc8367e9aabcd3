"""A cell's supervisor, in a process of its own that does not outlive whoever started it."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.launch.cores import confine_threads
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.paths import PACKAGE
from leakhunt._internal.session.listener import Listener, Progress
from leakhunt._internal.workflows.cells.cells import PlannedCell, soak_cell

_PR_SET_PDEATHSIG = 1
_ABANDONED = signal.SIGHUP
_CONFINING_SECONDS = 1.0
_LAST_WORDS_SECONDS = 15
# The path is for a leakhunt that is run from a checkout.
_START = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main()"


class CellProcess:
    """The thread that makes one must live for as long as it does."""

    def __init__(
        self,
        cell: PlannedCell,
        out: Path,
        cores: list[int],
        working_folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        # Not pipes, which would have to be served while it runs.
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as orders:
            pickle.dump((os.getpid(), cell, out, cores), orders)
            orders.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, PACKAGE.parent],
                stdin=orders,
                stdout=self._answer,
                cwd=working_folder,
                env=environment,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        """As Ctrl-C does: the first keeps what was measured, and the second does not wait."""
        self._process.terminate()

    def finish(self) -> LeakhuntError | None:
        """Why there is no run folder, if there is none. One that still runs is cut short."""
        self._process.send_signal(_ABANDONED)
        with self._answer:
            if status := self._process.wait():
                how = signal.strsignal(-status) if status < 0 else f"status {status}"
                return LeakhuntError(f"The process that supervised it ended early ({how}).")
            self._answer.seek(0)
            error: LeakhuntError | None = pickle.load(self._answer)
            return error


class _Confiner(Listener):
    def __init__(self, label: str, cores: list[int]) -> None:
        self._label, self._cores = label, cores
        self._due = 0.0

    def on_progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _CONFINING_SECONDS
            for child in psutil.Process().children():
                confine_threads(child.pid, self._cores)

    def on_remark(self, text: str) -> None:
        print(f"{self._label}: {text}", file=sys.stderr)


def _stop_at_once(*_: object) -> None:
    """To be killed outright would leave running whatever the scenario has started."""
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(_LAST_WORDS_SECONDS)  # it may be building an environment, and not listening
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)


def main() -> None:
    with open(os.dup(1), "wb") as answer, Interruption():
        os.dup2(2, 1)
        parent_pid, cell, out, cores = pickle.load(sys.stdin.buffer)
        signal.signal(_ABANDONED, _stop_at_once)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_ABANDONED))
        if os.getppid() == parent_pid:
            confine_threads(os.getpid(), cores)
            pickle.dump(soak_cell(cell, out, _Confiner(cell.label, cores)), answer)
