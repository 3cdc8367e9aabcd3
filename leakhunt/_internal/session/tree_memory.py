"""Measures the memory of a whole tree of processes."""

import contextlib
import time
from pathlib import Path

import psutil

from ..model.launch import Launch, TreeReading
from ..pacing import Pace
from ..sources import procfs
from ..sources.cgroup import read_cgroup
from ..sources.thinning import surplus

_MOST_READINGS = 200
_LEAST_INTERVAL_SECONDS = 0.25
# The kernel walks every page for PSS, which may take these shares of one core.
_COST_RATIO, _SETTLED_COST_RATIO = 50, 400
# A shared page that is written to becomes two, which changes nobody's RSS.
_LONGEST_UNREAD_SECONDS = 2.0


def add_tree_reading(launch: Launch, reading: TreeReading) -> None:
    readings = launch.readings
    readings.append(reading)
    launch.peak_pss = max(launch.peak_pss, reading.pss)
    for index in surplus((each.seconds for each in readings), _MOST_READINGS):
        del readings[index]


class TreeMemory:
    def __init__(self, launch: Launch, spool: Path, cgroup_pid: int | str = "self") -> None:
        """Give a pid if the tree may be in another cgroup than leakhunt."""
        self._cgroup_pid = cgroup_pid
        self._launch = launch
        self._spool = str(spool)
        self._began = time.monotonic()
        self.pace = Pace(_LEAST_INTERVAL_SECONDS, _COST_RATIO, _SETTLED_COST_RATIO)
        # The rest is for the memory guard's thread.
        self.processes: list[psutil.Process] = []  # replaced whole
        self._shares: dict[psutil.Process, int] = {}
        self._resident_bytes = 0  # when the shares were read
        self._due = 0.0

    def read(self, pids: list[int], zombie_count: int) -> dict[int, int]:
        """Add a reading to the launch, and return each process's PSS."""
        if not pids:
            return {}
        with self.pace.working():
            seconds = round(time.monotonic() - self._began, 3)
            sizes = {pid: procfs.proportional_bytes(pid, self._spool) for pid in pids}
            pss, rss, file_pss = map(sum, zip(*sizes.values(), strict=True))
            if rss:  # or else they have all just ended
                cgroup = read_cgroup(pid=self._cgroup_pid)
                reading = TreeReading(seconds, len(pids), pss, rss, cgroup, zombie_count, file_pss)
                add_tree_reading(self._launch, reading)
        return {pid: share.pss for pid, share in sizes.items() if share.pss}

    def _share_bytes(self, pid: int, with_files: bool) -> int:
        """Return one process's part of its tree's memory, as the limit counts it."""
        unreclaimable = None if with_files else procfs.unreclaimable_share_bytes(pid)
        return unreclaimable or procfs.proportional_bytes(pid, self._spool).pss

    def measure(self, with_files: bool, limit_bytes: float) -> int:
        """Return the tree's PSS. That is slow to read, so RSS stands in while under the limit."""
        processes = self.processes
        resident = sum(procfs.resident_bytes(each.pid, with_files) for each in processes)
        if resident <= limit_bytes:
            return resident
        estimate = sum(self._shares.values()) + max(0, resident - self._resident_bytes)
        if estimate <= limit_bytes and time.monotonic() < self._due:
            return estimate
        self._shares = {each: self._share_bytes(each.pid, with_files) for each in processes}
        self._resident_bytes, self._due = resident, time.monotonic() + _LONGEST_UNREAD_SECONDS
        return sum(self._shares.values())

    def kill_largest(self) -> None:
        """Kill only one, so that the others can still be measured. psutil knows a reused pid."""
        for process in sorted(self._shares, key=self._shares.__getitem__)[-1:]:
            with contextlib.suppress(psutil.Error):
                process.kill()
