"""Finds one process's GPU memory in the driver's surveys."""

import re
import statistics
import time
from collections.abc import Sequence

from ...model.domains import Kind
from ...model.series import MEMORY, Series
from ...pacing import Pace
from .. import procfs
from ..trail import MOST_FAILED_SHARE, Sample, Source
from .driver import NO_ANSWER, shared_driver
from .nvml import Survey, has_library

_DRIVER_MAPPING = re.compile(r"/libcuda\.so|/dev/nvidia")
_LEAST_LOOK_SECONDS = 0.1
# Reading a process's mappings holds up its own calls to mmap.
_LOOK_COST_RATIO = 200

_NOT_LISTED = (
    "The driver does not list this process. It may have no CUDA context, or be in a container "
    "whose PIDs the driver does not show: try `docker run --pid=host`."
)
_NO_VALUE = "The driver lists this process, but does not say how much memory it has."


class GpuSource(Source):
    kind: Kind = "gpu"

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._may_use_gpu = self._was_listed = False
        self._look_pace = Pace(_LEAST_LOOK_SECONDS, _LOOK_COST_RATIO)
        self._survey: Survey | None = None
        self._late_sample: Sample | None = None
        self._first_asked: float | None = None
        self._earlier_unanswered_seconds = 0.0

    def _is_alive(self) -> bool:
        return procfs.is_alive(self._pid)

    def _has_loaded_driver(self) -> bool:
        """Look for the driver, since without it an entry with this PID is another process's."""
        with self._look_pace.working():
            maps = procfs.read_text(f"/proc/{self._pid}/maps")
            # Another user's process hides its mappings, so the driver's list has to be trusted.
            return bool(_DRIVER_MAPPING.search(maps)) if maps else self._is_alive()

    def read(self) -> Sample | None:
        if not self._may_use_gpu and has_library() and self._look_pace.is_due:
            self._may_use_gpu = self._has_loaded_driver()
        if not self._may_use_gpu:
            return None
        driver = shared_driver()
        if self._first_asked is None:
            self._first_asked = time.monotonic()
            self._earlier_unanswered_seconds = driver.unanswered_seconds
        earlier, self._survey = self._survey, driver.survey()
        return None if self._survey is earlier else self._sample_in(self._survey)

    def _sample_in(self, survey: Survey) -> Sample | None:
        devices = [each for each in survey.devices if self._pid in each.memory_by_pid]
        if not devices and not ((self._was_listed or survey.problem) and self._is_alive()):
            return None  # it has made no context yet, or it has ended
        if devices:
            self._was_listed = shared_driver().lists_our_pids = True
        amounts = [each.memory_by_pid[self._pid] for each in devices]
        busy = [each.utilisation for each in devices if each.utilisation is not None]
        names = [each.name for each in devices]
        shares = {"utilisation": round(statistics.fmean(busy), 3) if busy else None}
        if devices and None not in amounts:
            return Sample(sum(filter(None, amounts)), None, names, shares)
        problem = survey.problem or (_NO_VALUE if devices else _NOT_LISTED)
        return Sample(None, problem, names, shares)

    def _has_long_gaps(self) -> bool:
        """Tell whether the driver is silent now, or was for too much of this process's time."""
        driver = shared_driver()
        if driver.is_silent or self._first_asked is None:
            return driver.is_silent
        gap_seconds = driver.unanswered_seconds - self._earlier_unanswered_seconds
        return gap_seconds > MOST_FAILED_SHARE * (time.monotonic() - self._first_asked)

    def conclude(self, series: Series, regions: Sequence[procfs.Region]) -> Series | None:
        if not (self._may_use_gpu or any(_DRIVER_MAPPING.search(r.path) for r in regions)):
            return None
        driver = shared_driver()
        # A request that is still open may be the start of a hang.
        survey = driver.survey(is_patient=True)
        if not (series.peak or series.unknown):  # the soak was over before the first reading
            self._late_sample = self._late_sample or self._sample_in(survey)
            problem = survey.problem or (None if driver.lists_our_pids else _NOT_LISTED)
            late = self._late_sample or Sample(None, problem)
            series.peak, series.unknown = late.amount, late.problem
            series.names = {MEMORY: list(late.names)}
        series.shares.setdefault("utilisation", [])
        if self._has_long_gaps():
            series.unknown = NO_ANSWER
        # A server's master may have only imported the framework, and then has no series.
        return super().conclude(series, regions)
