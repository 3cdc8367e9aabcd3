"""Gets surveys of the GPUs from a process that calls NVML, and never waits long for one."""

import atexit
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time

from ...paths import PACKAGE
from .nvml import Survey

_LEAST_INTERVAL_SECONDS, _LONGEST_INTERVAL_SECONDS = 0.05, 5.0
# A query takes the driver's locks, which the workload needs too.
_COST_RATIO = 20
# Most answers come within this, and so belong to the iteration at which they were asked for.
_PROMPT_SECONDS = 0.1
# NVML can take a few seconds to start. An answer that takes longer leaves a gap in the readings.
_OVERDUE_SECONDS = 5.0
_START = """
import sys
sys.path[:] = sys.argv[1:]
from leakhunt._internal.sources.gpu.nvml import serve
serve()
"""

NO_ANSWER = (
    "The driver stopped answering NVML's calls, so GPU memory was not measured throughout. Check "
    "that nvidia-smi works."
)


class _NvmlProcess:
    def __init__(self) -> None:
        self.connection, its_end = multiprocessing.Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, sys.path), PACKAGE.parent],
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.end)

    def end(self) -> None:
        """Kill it without waiting, since a process that is stuck in a driver may never exit."""
        atexit.unregister(self.end)
        self._process.kill()
        self.connection.close()


class Driver:
    def __init__(self) -> None:
        # In a container the driver may list the host's PIDs, or none. This is true after a match.
        self.lists_our_pids = False
        self._lock = threading.Lock()  # a caller of the API may soak on several threads
        self._process: _NvmlProcess | None = None
        self._latest = Survey()
        self._due = 0.0
        self._is_asking = False
        self._silent_since: float | None = None  # when the oldest unanswered request was made
        self._past_silence_seconds = 0.0

    @property
    def _silence_seconds(self) -> float:
        since = self._silent_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def is_silent(self) -> bool:
        return self._latest.problem == NO_ANSWER

    @property
    def unanswered_seconds(self) -> float:
        """Return the time, in all, that has been spent waiting for answers that were overdue."""
        return self._past_silence_seconds + (self._silence_seconds if self.is_silent else 0.0)

    def _note_silence(self) -> None:
        if not self.is_silent:
            self._latest = Survey(problem=NO_ANSWER)

    def _exchange(self, patience_seconds: float) -> None:
        if self._silent_since is None:
            self._silent_since = time.monotonic()
        self._process = self._process or _NvmlProcess()
        connection = self._process.connection
        if not self._is_asking:
            connection.send(None)
            self._is_asking = True
        if connection.poll(max(0.0, patience_seconds - self._silence_seconds)):
            survey, cost_seconds = connection.recv()
            self._past_silence_seconds = self.unanswered_seconds
            self._latest, self._is_asking, self._silent_since = survey, False, None
            interval_seconds = max(_LEAST_INTERVAL_SECONDS, _COST_RATIO * cost_seconds)
            self._due = time.monotonic() + min(interval_seconds, _LONGEST_INTERVAL_SECONDS)
        elif self._silence_seconds >= _OVERDUE_SECONDS:
            self._note_silence()

    def survey(self, is_patient: bool = False) -> Survey:
        """Return the same object until there is a newer one, so that all processes share it.

        With `is_patient`, wait until the request has been answered or is overdue.
        """
        with self._lock:
            if time.monotonic() >= self._due:
                try:
                    self._exchange(_OVERDUE_SECONDS if is_patient else _PROMPT_SECONDS)
                except (OSError, EOFError):  # it crashed, or gave up; another may do better
                    if self._process:
                        self._process.end()
                    self._process, self._is_asking = None, False
                    self._due = time.monotonic() + _LONGEST_INTERVAL_SECONDS
                    self._note_silence()
            return self._latest


@functools.cache
def _driver_of(pid: int) -> Driver:
    return Driver()


def shared_driver() -> Driver:
    """Return this process's own, since NVML is slow to start and a fork must not share a pipe."""
    return _driver_of(os.getpid())
