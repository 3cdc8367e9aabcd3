"""Gives the latest snapshot as one pprof profile, for continuous profilers to scrape."""

import functools
import time
from collections.abc import Sequence

from ...model.recording import Recording
from ...model.result import RunResult
from ...report.exports.pprof import render_heap
from ...report.processes import Process
from ...report.profile import profile_of


class HeapProfile:
    def __init__(self, judged: Sequence[tuple[Recording, RunResult]] = ()) -> None:
        self._judged = judged
        self._taken_ns = time.time_ns()

    def renewed(self, judged: Sequence[tuple[Recording, RunResult]]) -> "HeapProfile":
        is_same = [id(run) for _, run in judged] == [id(run) for _, run in self._judged]
        return self if is_same else HeapProfile(judged)

    @functools.cached_property
    def content(self) -> bytes:
        """It is encoded at the first scrape, since most snapshots get none."""
        profiles, pids = [], set()
        for recording, run in self._judged:
            profile = profile_of(Process(run.name or run.allocator, recording, run))
            # A process is there once for each span that names a leak, but its memory counts once.
            for row in profile.rows if run.pid in pids else ():
                row.end = row.peak = 0
            pids.add(run.pid)
            profiles.append(profile)
        return render_heap(profiles, self._taken_ns)
