"""The files through which leakhunt and the probes of one tree of processes talk."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

from ..sources.probe.layout import STRUCTS
from ..sources.probe.process import ProbedProcess

_ENDED = re.compile(r"(\d+)\.(\d+)\.ended")  # as the probe in its parent tells of a process
_MOST_SIGNALS_KEPT = 256


class ProbedTree:
    pid: int  # of its root
    is_live_service = False  # leakhunt does not own it, and must not hold it up

    def __init__(self, folder: Path, inner_folder: Path) -> None:
        """`inner_folder` is the same folder, as the tree's processes see it."""
        self.folder, self.inner_folder = folder, inner_folder
        self.mailbox = folder / "agent"
        self.ending_signals: dict[int, int] = {}  # by pid, of the last that were ended by one
        self._known: set[str] = set()
        self.board_file = folder / "board"
        mode = "r+" if self.board_file.exists() else "w+"
        self.board = np.memmap(self.board_file, STRUCTS["board"], mode, shape=(1,))  # type: ignore[call-overload]
        self.board["supervisor_pid"] = os.getpid()

    def processes(self, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Return those that still run. If all of `known` do, there is no search for others."""
        raise NotImplementedError

    @property
    def zombie_count(self) -> int:
        """How many had ended with nobody waiting for them, when `processes` was last called."""
        return 0

    def _process_at(self, stem: Path) -> ProbedProcess:
        return ProbedProcess(stem)

    def set_policy(self, for_root: bool = True, for_others: bool = True, **switches: int) -> None:
        """Set switches of the probe's `struct policy`, before the start. All are off at first."""
        for side in ["for_root"] * for_root + ["for_others"] * for_others:
            for name, value in switches.items():
                self.board[side][name] = value

    @property
    def has_newcomers(self) -> bool:
        return any(each.name not in self._known for each in self.folder.glob("*.tables"))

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
            yield self._process_at(self.folder / name.removesuffix(".tables"))

    def forget(self, process: ProbedProcess) -> None:
        """Remove its files. The tables go last, since they keep their name from being reused."""
        shutil.rmtree(process.mailbox, ignore_errors=True)
        process.journal.remove_files()
        process.tables_file.unlink(missing_ok=True)
        self._known.discard(process.tables_file.name)
