"""A command and all that it starts, with the probe in each process."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

import numpy as np
import psutil

from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.launch.keeper import KEEPER_LOST, Keeper, StrayReaper
from leakhunt._internal.launch.output import Output
from leakhunt._internal.launch.preload import AGENT_BOOT, hide_from_musl, probe_environment
from leakhunt._internal.launch.spool import Spool
from leakhunt._internal.sources.probe.layout import BOARD
from leakhunt._internal.sources.probe.process import ProbedProcess

# Each process's tables take 19 MiB, and a container's /dev/shm has 64 unless it was told otherwise.
_ROOM_WANTED_BYTES = 1 << 30
_DRAIN_SECONDS = 0.1
GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
_ENDED = re.compile(r"(\d+)\.(\d+)\.ended")  # as the probe in its parent tells of a process
_MOST_SIGNALS_KEPT = 256


class Tree:
    """Use it in a `with`, which ends every process of it."""

    def __init__(self, allocator: Allocator, environment: Mapping[str, str]) -> None:
        self.output = Output()
        self.ending_signals: dict[int, int] = {}  # by pid, of the last that were ended by one
        self._spool = Spool(_ROOM_WANTED_BYTES, GRACE_SECONDS)
        self.outsiders: set[int] = set()  # children of ours that other code will wait for
        self._strays = StrayReaper(self.outsiders)
        self._keeper: Keeper | None = None
        self._drainer: threading.Thread | None = None
        self._early_signals: list[int] = []
        self._has_reported_loss = False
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
        self._keeper = keeper = Keeper(self._spool, logs_output, self._note_signal)
        self.outsiders.add(keeper.process.pid)
        keeper.start_command(command, self.environment)
        self.pid = keeper.command_pid
        for number in self._early_signals:
            keeper.signal_command(number)
        if pipe := keeper.process.stdout:
            # On a thread, so that a command which prints a lot never waits while a run is judged.
            drainer = threading.Thread(target=self._drain, args=(pipe,), daemon=True)
            drainer.start()
            self._drainer = drainer

    def _drain(self, pipe: IO[bytes]) -> None:
        while not self._is_over:
            self.output.drain(pipe, _DRAIN_SECONDS)
        self.output.drain(pipe, _DRAIN_SECONDS / 10)

    @property
    def exit_code(self) -> int | None:
        """The command's own, as of the last look at its processes. It is negative for a signal."""
        return self._keeper.exit_code if self._keeper else None

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_: object) -> None:
        if self._keeper:
            self.end(0)
            self._keeper.close()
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

    def _running(self) -> list[psutil.Process]:
        assert self._keeper is not None
        self._strays.reap()
        return self._keeper.running()

    def processes(self) -> list[psutil.Process]:
        """Return those that still run. If the keeper has been killed, raise that, once."""
        assert self._keeper is not None
        running = self._running()
        if self._keeper.is_lost and not self._has_reported_loss:
            self._has_reported_loss = True
            raise LeakhuntError(KEEPER_LOST)
        return running

    def signal_command(self, number: int) -> None:
        if self._keeper and self._keeper.command_pid:
            self._keeper.signal_command(number)
        else:
            self._early_signals.append(number)

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self._running() and time.monotonic() < deadline and not until():
            time.sleep(_DRAIN_SECONDS / 2)

    def _signal_all(self, number: int) -> None:
        for process in self._running():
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
        if self._drainer:
            self._drainer.join()
