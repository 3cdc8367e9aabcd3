"""When a soak with no given length has seen enough."""

from dataclasses import dataclass

from leakhunt.record._result import RunResult
from leakhunt.record._units import format_duration

# The least length, before which a cache that fills steadily would too often pass for a leak.
LEAST_SECONDS = 10.0
LEAST_ITERATIONS = 500
MOST_SECONDS = 300.0
# Looks are few and far apart, and a leak must show at two in a row. Looking again can
# therefore only withdraw an alarm, or raise one that a single look at that length would raise.
_LOOK_FACTOR = 1.4


@dataclass
class Stopper:
    next_look_seconds: float = LEAST_SECONDS
    _last_leaks: frozenset[int] | None = None

    def is_due(self, seconds: float, iterations: int) -> bool:
        return seconds >= self.next_look_seconds and iterations >= LEAST_ITERATIONS

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        self.next_look_seconds = seconds * _LOOK_FACTOR
        # A leak that only the counters see has no sites, and stands for itself as -1.
        leaks = frozenset(site for finding in run.findings for site in finding.sites or [-1])
        confirmed, self._last_leaks = leaks & (self._last_leaks or frozenset()), leaks
        if confirmed:
            return "the same leak showed at two looks in a row"
        if run.verdict in ("leak", "inconclusive"):
            return None
        return "nothing live was still growing"


def cap_reason() -> str:
    return f"it reached the cap of {format_duration(MOST_SECONDS)} for a soak with no length"
