"""Keeps leakhunt's own periodic work to a small share of a core."""

import contextlib
import time
from collections.abc import Iterator


class Pace:
    """After each piece of work, rests for `cost_ratio` times as long as the work took."""

    def __init__(self, least_seconds: float, cost_ratio: float) -> None:
        self._least_seconds = least_seconds
        self._cost_ratio = cost_ratio
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _rest_seconds(self, cost_seconds: float) -> float:
        return max(self._least_seconds, self._cost_ratio * cost_seconds)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Count CPU time, since a busy machine would stretch both the work and the rest."""
        began = time.thread_time()
        yield
        self._due = time.monotonic() + self._rest_seconds(time.thread_time() - began)
