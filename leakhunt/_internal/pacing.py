"""Keeps leakhunt's own periodic work to a small share of a core."""

import contextlib
import time
from collections.abc import Iterator

# Looking at a workload this much later, as a share of its age, changes no figure that matters.
_POLL_AGE_SHARE, _LONGEST_POLL_SECONDS = 0.01, 0.5
_REST_AGE_SHARE = 0.1


def pause_between_polls(least_seconds: float, age_seconds: float) -> float:
    return max(least_seconds, min(_LONGEST_POLL_SECONDS, _POLL_AGE_SHARE * age_seconds))


class Pace:
    """After each piece of work, rests for `cost_ratio` times as long as the work took.

    A young run needs its readings close together. As it ages, the ratio rises to `settled_ratio`.
    """

    def __init__(self, least_seconds: float, cost_ratio: float, settled_ratio: float = 0) -> None:
        self._born = time.monotonic()
        self._settled_ratio = settled_ratio
        self._least_seconds = least_seconds
        self._cost_ratio = cost_ratio
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _rest_seconds(self, cost_seconds: float) -> float:
        age_seconds = time.monotonic() - self._born
        settled_seconds = min(self._settled_ratio * cost_seconds, _REST_AGE_SHARE * age_seconds)
        return max(self._least_seconds, self._cost_ratio * cost_seconds, settled_seconds)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Count CPU time, since a busy machine would stretch both the work and the rest."""
        began = time.thread_time()
        yield
        self._due = time.monotonic() + self._rest_seconds(time.thread_time() - began)


class UsualPace(Pace):
    """Goes by the lesser of the last two costs, since one slow turn says nothing of the next."""

    _last_cost_seconds = 0.0

    def _rest_seconds(self, cost_seconds: float) -> float:
        usual_seconds = min(self._last_cost_seconds, cost_seconds)
        self._last_cost_seconds = cost_seconds
        return self._usual_rest_seconds(usual_seconds)

    def _usual_rest_seconds(self, usual_seconds: float) -> float:
        return super()._rest_seconds(usual_seconds)
