"""Follows the memory of a whole tree, in a bounded number of readings."""

import time
from pathlib import Path

from leakhunt.capture import _procfs
from leakhunt.capture._cgroup import read_cgroup
from leakhunt.record._launch import Launch, TreeReading

_MOST_READINGS = 200
_LEAST_INTERVAL_SECONDS = 0.25
# The kernel walks every page for PSS, which may take this share of one core.
_COST_RATIO = 50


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
        sizes = {pid: _procfs.proportional_bytes(pid, self._spool) for pid in pids}
        pss, rss = map(sum, zip(*sizes.values(), strict=True))
        if not rss:
            return {}  # they have all just ended
        reading = TreeReading(round(now - self._began, 3), len(pids), pss, rss, read_cgroup())
        add_tree_reading(self._launch, reading)
        cost_seconds = time.thread_time() - cpu_seconds
        self._due = now + max(_LEAST_INTERVAL_SECONDS, _COST_RATIO * cost_seconds)
        return {pid: own_pss for pid, (own_pss, _) in sizes.items()}
