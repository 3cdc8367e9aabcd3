"""Decides when a soak with no given length has seen enough."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..model.recording import Recording
from ..model.result import Finding, RunResult
from .thresholds import Stopping


def as_if_in_sight(recording: Recording) -> Recording:
    """Ignore blind spots when deciding to stop, since no length of run would remove them."""
    return replace(recording, is_unseen=False, late_samples_dropped=0)


def _signs(finding: Finding) -> frozenset[int | str]:
    """Identify a leak by its sites, or by its kind if it has none."""
    return frozenset(finding.sites) if finding.sites else frozenset([finding.kind])


@dataclass
class Stopper:
    next_look_seconds: float = Stopping.LEAST_SECONDS
    _next_look_used_share: float = Stopping.HASTY_USED_SHARE
    _last_leaks: frozenset[int | str] = frozenset()
    _confirmed: frozenset[int | str] = frozenset()

    def _has_least_length(self, seconds: float, iterations: int) -> bool:
        return seconds >= Stopping.LEAST_SECONDS and iterations >= Stopping.LEAST_ITERATIONS

    def is_due(self, seconds: float, iterations: int, used_share: float = 0.0) -> bool:
        """Say whether to judge now. `used_share` is of the room under the memory limit."""
        if used_share >= self._next_look_used_share:
            self._next_look_used_share = used_share * Stopping.LOOK_FACTOR
            return True
        return seconds >= self.next_look_seconds and self._has_least_length(seconds, iterations)

    def has_confirmed(self, finding: Finding) -> bool:
        """Say whether the finding showed at both of the last two looks."""
        return not self._confirmed.isdisjoint(_signs(finding))

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        self.next_look_seconds = max(Stopping.LEAST_SECONDS, seconds * Stopping.LOOK_FACTOR)
        leaks = frozenset(sign for finding in run.findings for sign in _signs(finding))
        self._confirmed, self._last_leaks = leaks & self._last_leaks, leaks
        if self._confirmed:
            return "the same growth showed at two looks in a row"
        is_open = run.verdict in ("leak", "inconclusive") or run.undecided
        # The verdict lags the loop by a window, hence the allowance.
        if is_open or not self._has_least_length(seconds, 2 * run.iterations):
            return None
        return "nothing live was still growing"


@dataclass
class SweepStopper(Stopper):
    """Clears a test early if it can. An alarm needs as much evidence as in any soak."""

    _next_glance_seconds: float = Stopping.FIRST_GLANCE_SECONDS
    _is_look: bool = False

    def is_due(self, seconds: float, iterations: int, used_share: float = 0.0) -> bool:
        is_slow = seconds >= Stopping.SLOW_GLANCE_SECONDS
        least = Stopping.SLOW_GLANCE_ITERATIONS if is_slow else Stopping.FIRST_GLANCE_ITERATIONS
        self._is_look = super().is_due(seconds, iterations, used_share)
        return self._is_look or (seconds >= self._next_glance_seconds and iterations >= least)

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        self._next_glance_seconds = seconds + min(seconds, Stopping.LEAST_SECONDS)
        if run.verdict not in ("leak", "inconclusive") and not run.undecided:
            return "nothing live was still growing"
        return super().reason_to_stop(run, seconds) if self._is_look else None
