"""When one of the many soaks in a sweep has seen enough."""

from dataclasses import dataclass

from leakhunt.analysis._stopping import LEAST_SECONDS, Stopper
from leakhunt.record._result import RunResult

SWEEP_MOST_SECONDS = 30.0
# A sweep asks whether each call leaks, and a few hundred calls answer that. Fewer do if slow.
_FIRST_GLANCE_SECONDS, _FIRST_GLANCE_ITERATIONS = 0.3, 300
_SLOW_GLANCE_SECONDS, _SLOW_GLANCE_ITERATIONS = 3.0, 80


@dataclass
class SweepStopper(Stopper):
    """Early glances can only clear a test. An alarm needs all that it needs in any other soak."""

    _next_glance_seconds: float = _FIRST_GLANCE_SECONDS
    _is_look: bool = False

    def is_due(self, seconds: float, iterations: int, used_share: float = 0.0) -> bool:
        is_slow = seconds >= _SLOW_GLANCE_SECONDS
        least = _SLOW_GLANCE_ITERATIONS if is_slow else _FIRST_GLANCE_ITERATIONS
        self._is_look = super().is_due(seconds, iterations, used_share)
        return self._is_look or (seconds >= self._next_glance_seconds and iterations >= least)

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        self._next_glance_seconds = seconds + min(seconds, LEAST_SECONDS)
        if run.verdict not in ("leak", "inconclusive") and not run.undecided:
            return "nothing live was still growing"
        return super().reason_to_stop(run, seconds) if self._is_look else None
