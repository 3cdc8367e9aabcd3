"""Holds a workload to its memory limit, and works out how much room is left under it."""

import os
import threading
from collections.abc import Callable

from ..model.units import MIB, format_size
from ..sources import procfs
from ..sources.cgroup import memory_limit_bytes, read_cgroup

# The machine's own limit is the kernel's to enforce, messily; a run stops short of it.
_DEFAULT_SHARE = 0.9
# In a small container that is not enough for leakhunt itself, and for a moment of a fast leak.
_LEAST_MARGIN_BYTES = 48 * MIB
_PROBE_BYTES = 20 * MIB
# Past the limit there is this much room for a last checkpoint, and then it is killed.
_OVERRUN_SHARE = 0.05
_LEAST_OVERRUN_BYTES = 64 * MIB
# No workload faults memory in faster, so there is no need to look sooner than this could reach it.
_FASTEST_BYTES_PER_SECOND = 20e9
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.25
# A search looks at its memory between steps, and this covers the last step and its request.
MARGIN_BYTES = 4 * MIB
# With less, loading the search's own code would leave it nothing to work with.
LEAST_ROOM_BYTES = 8 * MIB
# Other processes draw on a cgroup and on the machine too, and running out there means a kill.
_COMMON_SHARE = 0.5


def _default_bytes() -> float:
    if not (whole := memory_limit_bytes()):
        return float("inf")
    ours = procfs.memory_status(os.getpid()).get("RssAnon", 0) + _PROBE_BYTES
    room = (whole - ours - _LEAST_MARGIN_BYTES) / (1 + _OVERRUN_SHARE)
    # A caller of the Python API may be large itself, and that must not leave a workload nothing.
    return min(_DEFAULT_SHARE * whole, max(whole / 2, room))


class MemoryGuard:
    """Kills a workload that overruns its limit. It calls `measure` and `kill` on its own thread.

    `measure` is told whether the pages of files count, and above what it must be exact. The kernel
    can take those pages back, so they do not count against the default limit.
    """

    def __init__(
        self,
        given_bytes: int | None,
        measure: Callable[[bool, float], int],
        kill: Callable[[], None],
    ) -> None:
        default_bytes = _default_bytes()
        self.limit_bytes = given_bytes or default_bytes
        self.highest_bytes = 0
        self.has_killed = False
        self._is_given = bool(given_bytes)
        self._last_resort_bytes = (1 + _OVERRUN_SHARE) * max(default_bytes, self.limit_bytes)
        overrun_bytes = max(_LEAST_OVERRUN_BYTES, _OVERRUN_SHARE * self.limit_bytes)
        self._usual_kill_bytes = min(self.limit_bytes + overrun_bytes, self._last_resort_bytes)
        self._kill_bytes = self._usual_kill_bytes
        self._measure, self._kill = measure, kill
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "MemoryGuard":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    @property
    def is_exceeded(self) -> bool:
        return self.highest_bytes > self.limit_bytes

    def reason(self, measure: str) -> str:
        reached = " reached the" if self._is_given else ", less files, reached the default"
        return f"{measure}{reached} memory limit of {format_size(self.limit_bytes)}"

    def guard_machine_only(self) -> None:
        """Kill only to save the machine from now on: a search for holders is not the workload's."""
        self._kill_bytes = self._last_resort_bytes

    def guard_workload_again(self) -> None:
        self._kill_bytes, self.highest_bytes = self._usual_kill_bytes, 0

    def _watch(self) -> None:
        pause_seconds = 0.0
        while not self._is_over.wait(pause_seconds):
            used_bytes = self._measure(self._is_given, self.limit_bytes)
            self.highest_bytes = max(self.highest_bytes, used_bytes)
            if used_bytes > self._kill_bytes:
                self.has_killed = True
                self._kill()
            soonest_seconds = (self._kill_bytes - used_bytes) / _FASTEST_BYTES_PER_SECOND
            if soonest_seconds < 0:  # what was killed needs a moment to give its memory back
                soonest_seconds = _LONGEST_PAUSE_SECONDS
            pause_seconds = min(_LONGEST_PAUSE_SECONDS, max(_LEAST_PAUSE_SECONDS, soonest_seconds))


def _available_bytes() -> int | None:
    for line in procfs.read_text("/proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return None


def find_room_bytes(pid: int, limit_bytes: int | None, measure: Callable[[bool], int]) -> int:
    """Return the least room under the workload's limit, its cgroup's and the machine's.

    `limit_bytes` is the recording's, which is the machine's or the cgroup's unless the user gave
    one. `measure` gives the workload's size, and is told whether the pages of files count.
    """
    if limit_bytes and limit_bytes != memory_limit_bytes():
        rooms: list[float] = [limit_bytes - measure(True)]
    else:
        used_bytes, ceiling_bytes = measure(False), _default_bytes()
        if used_bytes > ceiling_bytes:  # it is being stopped already, and is killed at this size
            ceiling_bytes *= 1 + _OVERRUN_SHARE
        rooms = [ceiling_bytes - used_bytes]
    return int(max(0, min(*rooms, common_room_bytes(pid)) - MARGIN_BYTES))


def common_room_bytes(pid: int) -> float:
    """Return how much leakhunt may take of what is free in a process's cgroup and the machine."""
    rooms: list[float] = [1 << 50]
    # The kernel takes the page cache back before it kills anything.
    if (cgroup := read_cgroup(pid=pid)) and cgroup.limit:
        rooms.append(_COMMON_SHARE * (cgroup.limit - cgroup.charge + cgroup.page_cache))
    if (available_bytes := _available_bytes()) is not None:
        rooms.append(_COMMON_SHARE * available_bytes)
    return min(rooms)
