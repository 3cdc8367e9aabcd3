"""Keeps the verdicts of a monitored service's ended processes, for as long as they matter."""

import collections
import math
import time
from collections.abc import Set

from msgspec.structs import replace

from ..judge.thresholds import Service
from .verdicts import Judged

_MOST_KEPT = 4
_LEAST_KEEPING_SECONDS = 600.0
_LIVES_COMPARED = 8
# A service ends its workers first, and may wait this long for the last of them.
_SHUTDOWN_SECONDS = 60.0


class EndedProcesses:
    def __init__(self) -> None:
        self._kept: list[tuple[float, Judged]] = []  # each with when it is to be forgotten
        self._latest: collections.deque[tuple[float, Judged]] = collections.deque(maxlen=_MOST_KEPT)
        self._growth_of_lives: collections.deque[set[str]] = collections.deque(
            maxlen=_LIVES_COMPARED
        )

    def add(self, ended: Judged) -> None:
        """Keep a leak for long enough to be seen, and the rest in case the service is ending."""
        if not ended.run.findings:
            self._latest.append((time.monotonic(), ended))
            return
        seconds = max(_LEAST_KEEPING_SECONDS, 2 * ended.run.seconds)
        others = [each for each in self._kept if each[1].identities != ended.identities]
        self._kept = [*others[1 - _MOST_KEPT :], (time.monotonic() + seconds, ended)]

    def add_recycled(self, ended: Judged) -> bool:
        """Keep a worker that grew to its end, and say so, if that has become the workers' habit."""
        self._growth_of_lives.append(ended.identities)
        lives = sum(bool(each & ended.identities) for each in self._growth_of_lives)
        if lives < Service.LEAST_RECYCLED_WORKERS:
            return False
        note = (
            f"{lives} of the latest workers grew like this until they were recycled. The memory "
            "comes back each time, but would not if they lived for longer."
        )
        recording = replace(ended.recording, notes=[*ended.recording.notes, note])
        self.add(Judged(recording, ended.run))
        return True

    def add_last(self, ended: list[Judged]) -> None:
        """Keep for good the service's last process, and those that ended just before it."""
        since = time.monotonic() - _SHUTDOWN_SECONDS
        ended = [*ended, *(each for moment, each in self._latest if moment > since)]
        self._latest.clear()
        self._kept += [(math.inf, each) for each in ended]

    def beside(self, named: Set[str]) -> list[Judged]:
        """Return those that add something to the leaks that living processes are found to have."""
        now = time.monotonic()
        self._kept = [
            (due, each)
            for due, each in self._kept
            if now < due and (due == math.inf or each.identities - named)
        ]
        return [each for _, each in self._kept]
