"""A command and all that it starts, with the probe in each process."""

import contextlib
import ctypes
import os
import re
import secrets
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import psutil

from leakhunt._errors import UsageError
from leakhunt.allocators._catalogue import Allocator
from leakhunt.capture._output_log import Output
from leakhunt.capture.probe._layout import BOARD
from leakhunt.capture.probe._musl import hide_from_musl
from leakhunt.capture.probe._preload import AGENT_BOOT, probe_environment
from leakhunt.capture.probe._probed import ProbedProcess
from leakhunt.capture.probe._spool import Spool
from leakhunt.capture.probe._sweeper import stat_fields

_PR_SET_CHILD_SUBREAPER = 36
# Each process's tables take 19 MiB, and a container's /dev/shm has 64 unless it was told otherwise.
_ROOM_WANTED_BYTES = 1 << 30
_DRAIN_SECONDS = 0.1
GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
_ENDED = re.compile(r"(\d+)\.(\d+)\.ended")  # as the probe in its parent tells of a process
_MOST_SIGNALS_KEPT = 256
_EXIT_STATUS_FIELD = 49  # of a zombie, among its stat_fields


def _adopt_orphans(is_wanted: bool) -> None:
    """A daemon's parent exits. Its children then become ours, and so stay in sight."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(is_wanted))


class Tree:
    """Use it in a `with`, which ends every process of it."""

    def __init__(self, allocator: Allocator, environment: Mapping[str, str]) -> None:
        self.output = Output()
        self.exit_code: int | None = None  # the command's own; negative for a signal
        self.ending_signals: dict[int, int] = {}  # by pid, of the last that were ended by one
        self._spool = Spool(_ROOM_WANTED_BYTES, GRACE_SECONDS)
        self.outsiders = {each.pid for each in psutil.Process().children()}
        self._process: subprocess.Popen[bytes] | None = None
        self._known: set[str] = set()
        self._is_over = False
        self.folder = self._spool.path / secrets.token_hex(16)
        self.folder.mkdir()
        self._spool.lock(self.folder)
        self.board_file = self.folder / "board"
        self.board = np.memmap(self.board_file, BOARD, "w+", shape=(1,))
        self.board["supervisor_pid"] = os.getpid()
        if os.geteuid() == 0:
            # Its workers may drop to another user. Only they know the inner folder's name.
            for path, mode in (
                (self._spool.path, 0o711),
                (self.folder, 0o777),
                (self.board_file, 0o644),
            ):
                path.chmod(mode)
        self.environment, _ = probe_environment(allocator, environment, self.folder)
        self.environment["LD_PRELOAD"] = hide_from_musl(
            self.environment["LD_PRELOAD"], 1 + bool(allocator.library), self.folder
        )
        self.environment["LEAKHUNT_GUEST_AGENT"] = str(AGENT_BOOT)
        self.environment |= self._spool.mark

    def start(self, command: Sequence[str], logs_output: bool) -> None:
        """It shares our terminal, process group and descriptors, as if it had been run alone."""
        _adopt_orphans(True)
        try:
            self._process = subprocess.Popen(
                command,
                env=self.environment,
                stdout=subprocess.PIPE if logs_output else None,
                stderr=subprocess.STDOUT if logs_output else None,
                close_fds=False,
            )
        except OSError as error:
            raise UsageError(
                f"Cannot run {command[0]}: {error.strerror}. Check its path."
            ) from error
        self.pid = self._process.pid
        # On a thread, so that a command which prints a lot never waits while a run is judged.
        self._drainer = threading.Thread(target=self._drain, args=(self._process,), daemon=True)
        self._drainer.start()

    def _drain(self, process: subprocess.Popen[bytes]) -> None:
        while process.stdout and not self._is_over:
            self.output.drain(process.stdout, _DRAIN_SECONDS)

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self.end(0)
            if self._process.stdout:
                self._process.stdout.close()
        _adopt_orphans(False)
        self._spool.remove()

    def _note_signal(self, pid: int, number: int) -> None:
        self.ending_signals[pid] = number
        if len(self.ending_signals) > _MOST_SIGNALS_KEPT:
            del self.ending_signals[next(iter(self.ending_signals))]

    def newcomers(self) -> Iterator[ProbedProcess]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return  # those that are known still have their tables
        for name in names:
            if ended := _ENDED.fullmatch(name):
                self._note_signal(int(ended[1]), int(ended[2]))
                (self.folder / name).unlink(missing_ok=True)
        for name in sorted({each for each in names if each.endswith(".tables")} - self._known):
            self._known.add(name)
            stem = self.folder / name.removesuffix(".tables")
            yield ProbedProcess(stem, stem.with_suffix(".mail"))

    def forget(self, process: ProbedProcess) -> None:
        """The tables go last, since their name is what keeps the stem from being taken again."""
        shutil.rmtree(process.mailbox, ignore_errors=True)
        process.journal.remove_files()
        process.tables_file.unlink(missing_ok=True)
        self._known.discard(process.tables_file.name)

    def processes(self) -> list[psutil.Process]:
        """Those that still run. Orphans that have ended are reaped, as PID 1 must."""
        assert self._process is not None
        self.exit_code = self._process.poll()
        running = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if process.pid in self.outsiders:
                    continue
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    running.append(process)
                elif process.pid != self.pid or self.exit_code is not None:
                    for status in map(int, stat_fields(process.pid)[_EXIT_STATUS_FIELD:][:1]):
                        if os.WIFSIGNALED(status):
                            self._note_signal(process.pid, os.WTERMSIG(status))
                    os.waitpid(process.pid, os.WNOHANG)
        if not running:
            self.exit_code = self._process.wait()
        return running

    def signal_command(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self.processes() and time.monotonic() < deadline and not until():
            time.sleep(_DRAIN_SECONDS / 2)

    def _signal_all(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def end(self, grace_seconds: float) -> None:
        if self._is_over:
            return
        if grace_seconds:
            self._signal_all(signal.SIGTERM)
            self.wait(grace_seconds)
        # More than once, since one of them may have been forking.
        for patience_seconds in (0.1, 1, 5):
            self._signal_all(signal.SIGKILL)
            self.wait(patience_seconds)
        self._is_over = True
        self._drainer.join()
        assert self._process is not None
        self.output.drain(self._process.stdout, _DRAIN_SECONDS / 10)
