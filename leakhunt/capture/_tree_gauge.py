"""Tells the memory guard, on its own thread, whether a whole tree is over its limit."""

import contextlib
import time
from pathlib import Path

import psutil

from leakhunt.capture import _procfs

# A shared page that is written to becomes two, which changes nobody's RSS.
_LONGEST_UNREAD_SECONDS = 2.0


def share_bytes(pid: int, with_files: bool, spool: Path) -> int:
    """Return one process's part of its tree's memory, as the limit counts it."""
    unreclaimable = None if with_files else _procfs.unreclaimable_share_bytes(pid)
    return unreclaimable or _procfs.proportional_bytes(pid, str(spool))[0]


class TreeGauge:
    def __init__(self, spool: Path) -> None:
        self.processes: list[psutil.Process] = []  # replaced whole, by another thread
        self._spool = spool
        self._shares: dict[psutil.Process, int] = {}
        self._resident_bytes = 0  # when the shares were read
        self._due = 0.0

    def measure(self, with_files: bool, limit_bytes: float) -> int:
        """PSS is dear to read, so RSS stands in for it while that leaves no doubt."""
        processes = self.processes
        resident = sum(_procfs.resident_bytes(each.pid, with_files) for each in processes)
        if resident <= limit_bytes:
            return resident
        estimate = sum(self._shares.values()) + max(0, resident - self._resident_bytes)
        if estimate <= limit_bytes and time.monotonic() < self._due:
            return estimate
        self._shares = {each: share_bytes(each.pid, with_files, self._spool) for each in processes}
        self._resident_bytes, self._due = resident, time.monotonic() + _LONGEST_UNREAD_SECONDS
        return sum(self._shares.values())

    def kill_largest(self) -> None:
        """The others can still be measured, and wound down. psutil knows a pid that was reused."""
        with contextlib.suppress(psutil.Error):
            max(self._shares, key=self._shares.__getitem__).kill()
