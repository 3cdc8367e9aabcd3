"""Measures the memory of a whole tree of processes."""

import contextlib
import time
from pathlib import Path

import psutil

from leakhunt._internal.model.launch import Launch, TreeReading
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.cgroup import read_cgroup

_MOST_READINGS = 200
_LEAST_INTERVAL_SECONDS = 0.25
# The kernel walks every page for PSS, which may take this share of one core.
_COST_RATIO = 50
# A shared page that is written to becomes two, which changes nobody's RSS.
_LONGEST_UNREAD_SECONDS = 2.0


def add_tree_reading(launch: Launch, reading: TreeReading) -> None:
    readings = launch.readings
    readings.append(reading)
    launch.peak_pss = max(launch.peak_pss, reading.pss)
    if len(readings) > _MOST_READINGS:
        inner = range(1, len(readings) - 1)
        del readings[min(inner, key=lambda at: readings[at + 1].seconds - readings[at - 1].seconds)]


class TreeMemory:
    def __init__(self, launch: Launch, spool: Path) -> None:
        self._launch = launch
        self._spool = str(spool)
        self._began = self._due = time.monotonic()

    def read_if_due(self, pids: list[int]) -> dict[int, int]:
        """Each process's PSS, or nothing if it is too soon to ask again."""
        now, cpu_seconds = time.monotonic(), time.thread_time()
        if now < self._due or not pids:
            return {}
        sizes = {pid: procfs.proportional_bytes(pid, self._spool) for pid in pids}
        pss, rss = map(sum, zip(*sizes.values(), strict=True))
        if not rss:
            return {}  # they have all just ended
        reading = TreeReading(round(now - self._began, 3), len(pids), pss, rss, read_cgroup())
        add_tree_reading(self._launch, reading)
        cost_seconds = time.thread_time() - cpu_seconds
        self._due = now + max(_LEAST_INTERVAL_SECONDS, _COST_RATIO * cost_seconds)
        return {pid: own_pss for pid, (own_pss, _) in sizes.items()}


def share_bytes(pid: int, with_files: bool, spool: Path) -> int:
    """Return one process's part of its tree's memory, as the limit counts it."""
    unreclaimable = None if with_files else procfs.unreclaimable_share_bytes(pid)
    return unreclaimable or procfs.proportional_bytes(pid, str(spool))[0]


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
        resident = sum(procfs.resident_bytes(each.pid, with_files) for each in processes)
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
