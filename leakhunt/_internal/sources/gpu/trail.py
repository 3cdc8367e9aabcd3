"""Follows one process's GPU memory, in a bounded number of readings."""

import re
import statistics
import time
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from leakhunt._internal.model.gpu import GpuHistory, GpuReading
from leakhunt._internal.model.launch import Launch
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.gpu.driver import NO_ANSWER, shared_driver
from leakhunt._internal.sources.gpu.nvml import Survey, has_library
from leakhunt._internal.sources.probe.layout import Phase
from leakhunt._internal.sources.probe.tables import Tables

MOST_READINGS = 400
_DRIVER_MAPPING = re.compile(r"/libcuda\.so|/dev/nvidia")
_LEAST_LOOK_SECONDS = 0.1
# Reading a process's mappings holds up its own calls to mmap.
_LOOK_COST_RATIO = 200
# A peak can hide between any two readings, so a few that fail change nothing.
_MOST_FAILED_SHARE = 0.05

_NOT_LISTED = (
    "The driver does not list this process. It may have no CUDA context, or be in a container "
    "whose PIDs the driver does not show: try `docker run --pid=host`."
)
_NO_VALUE = "The driver lists this process, but does not say how much memory it has."


def _folded(earlier: GpuReading, later: GpuReading) -> GpuReading:
    if earlier.floor is None or later.floor is None:
        return later
    return replace(later, floor=min(earlier.floor, later.floor))


class GpuTrail:
    def __init__(self, pid: int, tables: Tables) -> None:
        self.memory: int | None = None  # as last read
        self._pid = pid
        self._tables = tables
        self._may_use_gpu = False
        self._look_due = 0.0
        self._survey: Survey | None = None
        self._counted_by = 0
        self._readings: list[GpuReading] = []
        self._peak: int | None = None
        self._devices: dict[str, None] = {}
        self._taken = self._failed = 0
        self._problem: str | None = None
        self._first_asked: float | None = None
        self._earlier_unanswered_seconds = 0.0

    def _is_alive(self) -> bool:
        return bool(procfs.memory_status(self._pid).get("VmRSS"))

    def _look_for_driver(self) -> None:
        """Without it the process has no GPU memory, and an entry with its PID is another's."""
        now, cpu_seconds = time.monotonic(), time.thread_time()
        if now >= self._look_due:
            maps = procfs.read_text(f"/proc/{self._pid}/maps")
            # Another user's process keeps its mappings to itself, and the driver's word must do.
            self._may_use_gpu = bool(_DRIVER_MAPPING.search(maps)) if maps else self._is_alive()
            cost_seconds = time.thread_time() - cpu_seconds
            self._look_due = now + max(_LEAST_LOOK_SECONDS, _LOOK_COST_RATIO * cost_seconds)

    def follow(self) -> None:
        if not self._may_use_gpu and has_library():
            self._look_for_driver()
        if not self._may_use_gpu:
            return
        driver = shared_driver()
        if self._first_asked is None:
            self._first_asked = time.monotonic()
            self._earlier_unanswered_seconds = driver.unanswered_seconds
        survey = driver.survey()
        # Asked after the survey, which must not show what teardown has freed.
        if survey is not self._survey and self._tables.header("phase") < Phase.MEASURED:
            self._survey = survey
            self._take(survey)

    def _take(self, survey: Survey) -> None:
        devices = [each for each in survey.devices if self._pid in each.memory_by_pid]
        if not devices and not ((self._devices or survey.problem) and self._is_alive()):
            return  # it has made no context yet, or it has ended
        amounts = [each.memory_by_pid[self._pid] for each in devices]
        self._devices |= dict.fromkeys(each.name for each in devices)
        shared_driver().lists_our_pids |= bool(devices)
        self._taken += 1
        if devices and None not in amounts:
            self.memory = sum(filter(None, amounts))
            self._peak = max(self._peak or 0, self.memory)
        else:
            self.memory = None
            self._failed += 1
            self._problem = survey.problem or (_NO_VALUE if devices else _NOT_LISTED)
        shares = [each.utilisation for each in devices if each.utilisation is not None]
        utilisation = round(statistics.fmean(shares), 3) if shares else None
        self._add(GpuReading(self._tables.header("started"), self.memory, self.memory, utilisation))

    def _add(self, reading: GpuReading) -> None:
        readings = self._readings
        if (counted_by := self._tables.header("counted_by")) != self._counted_by:
            self._counted_by = counted_by
            readings.clear()  # the count has begun again, by a better measure
        while readings and readings[-1].iteration >= reading.iteration:
            reading = _folded(readings.pop(), reading)
        readings.append(reading)
        if len(readings) > MOST_READINGS:
            at = np.array([each.iteration for each in readings])
            index = 1 + int(np.argmin(at[2:] - at[:-2]))
            readings[index : index + 2] = [_folded(*readings[index : index + 2])]

    def _has_long_gaps(self) -> bool:
        """Tell whether the driver is silent now, or was for too much of this process's time."""
        driver = shared_driver()
        if driver.is_silent or self._first_asked is None:
            return driver.is_silent
        gap_seconds = driver.unanswered_seconds - self._earlier_unanswered_seconds
        return gap_seconds > _MOST_FAILED_SHARE * (time.monotonic() - self._first_asked)

    def history(self, iterations: int, regions: Iterable[procfs.Region]) -> GpuHistory | None:
        """Up to the last checkpoint. None for a process that uses no GPU."""
        if not (self._may_use_gpu or any(_DRIVER_MAPPING.search(r.path) for r in regions)):
            return None
        driver = shared_driver()
        # A request that is still open may be the start of a hang.
        survey = driver.survey(is_patient=True)
        if not self._taken:
            self._take(survey)  # the soak may have been over before the first reading
        unknown = NO_ANSWER if self._has_long_gaps() else None
        if not self._taken:
            unknown = unknown or survey.problem
            if driver.lists_our_pids and not unknown:
                return None  # such as a server's master, which only imported the framework
            return GpuHistory(unknown=unknown or _NOT_LISTED)
        if self._failed > _MOST_FAILED_SHARE * self._taken:
            unknown = unknown or self._problem
        return GpuHistory(
            readings=[each for each in self._readings if each.iteration < iterations],
            peak=self._peak,
            devices=list(self._devices),
            unknown=unknown,
        )


def note_peak_together(launch: Launch, trails: Iterable[GpuTrail]) -> None:
    if total := sum(trail.memory or 0 for trail in trails):
        launch.peak_gpu = max(launch.peak_gpu or 0, total)
