"""Stands where the probe would: hands a driver its iterations, and times the stages."""

import contextlib
import os
import time
from array import array
from collections.abc import Iterator

from ._channel import STAGES

# Losing the core costs more than this, so a shorter stage need not pay to ask whether it did.
_SHORTEST_WAIT_NS = 250_000


class CoreWaits:
    """Time for which this thread was ready to run while another program had its one core."""

    def __init__(self) -> None:
        self._file = -1
        self._first = self._last = (0, 0)

    def _read(self) -> tuple[int, int]:
        # The clock comes first: the kernel is apt to take the core away in the calls after it.
        idle_ns = time.perf_counter_ns() - time.process_time_ns()
        try:
            return int(os.pread(self._file, 96, 0).split()[1]), idle_ns
        except (OSError, IndexError, ValueError):  # the scenario may close any descriptor
            return self._last[0], idle_ns

    def _since(self, before: tuple[int, int]) -> int:
        """Waiting for the process's own threads is its own cost, so only idle time can count."""
        self._last = self._read()
        return max(0, min(self._last[0] - before[0], self._last[1] - before[1]))

    def start(self) -> None:
        with contextlib.suppress(OSError):  # a kernel without scheduler statistics
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._first = self._last = self._read()

    def since_last_asked_ns(self) -> int:
        return self._since(self._last)

    def stop(self) -> int:
        """All the nanoseconds since the start."""
        waited_ns = self._since(self._first)
        with contextlib.suppress(OSError):
            os.close(self._file)
        self._file = -1
        return waited_ns


class Stopwatch:
    """One thread's. All of them draw from one iterator, so that each `i` goes to one thread."""

    def __init__(self, first_stage: str) -> None:
        self._first_stage = STAGES.index(first_stage)
        self.open_window(iter(()), None)

    def open_window(self, iterations: Iterator[int], waits: CoreWaits | None) -> None:
        self._iterations = iterations
        self._waits = waits
        self.nanoseconds = [array("q") for _ in STAGES]  # the first is time outside any stage
        self._stage = 0
        self._began_ns = time.perf_counter_ns()

    def close_window(self) -> None:
        for _ in self._iterations:
            pass

    def enter_stage(self, stage: int) -> None:
        taken_ns = time.perf_counter_ns() - self._began_ns
        if taken_ns > _SHORTEST_WAIT_NS and self._waits:
            taken_ns = max(0, taken_ns - self._waits.since_last_asked_ns())
        self.nanoseconds[self._stage].append(taken_ns)
        self._stage = stage
        self._began_ns = time.perf_counter_ns()

    def next_iteration(self) -> int:
        i = next(self._iterations, -1)
        self.enter_stage(self._first_stage if i >= 0 else 0)
        return i
