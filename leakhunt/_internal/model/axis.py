"""Words for rates, moments and lengths, whether a run was counted in iterations or by the clock.

Where iterations are unknown, a tick of the clock stands in for one all through the analysis. It
is never shown: these turn it into time, and the published result leaves it out.
"""

from dataclasses import dataclass

from .domains import DOMAINS, Kind, is_bytes
from .recording import CountedBy, Recording
from .result import Figure, Finding, RunResult
from .units import format_amount, format_duration, format_number

TICKS_PER_SECOND = 100
TICKS_PER_HOUR = 3600 * TICKS_PER_SECOND
# Fewer descriptors or threads than this in a period are said as one every so often.
RARE_COUNT = 2 / 3


@dataclass(frozen=True)
class Axis:
    is_clock: bool
    span_seconds: float | None = None  # where only the latest part of a life was judged

    @property
    def period(self) -> str:
        return "an hour" if self.is_clock else "an iteration"

    def amount(self, kind: Kind, per_iteration: float) -> str:
        """Format what a rate adds up to in one period."""
        return format_amount(kind, per_iteration * (TICKS_PER_HOUR if self.is_clock else 1))

    def is_rare(self, kind: Kind, per_iteration: float) -> bool:
        count = per_iteration * (TICKS_PER_HOUR if self.is_clock else 1)
        return not is_bytes(kind) and 0 < count < RARE_COUNT

    def gap(self, per_iteration: float) -> str:
        """Format how long a rate takes to add up to one."""
        iterations = 1 / per_iteration
        return (
            self.length(iterations) if self.is_clock else f"{format_number(iterations)} iterations"
        )

    def rate(self, kind: Kind, per_iteration: float) -> str:
        if self.is_rare(kind, per_iteration):
            return f"one {DOMAINS[kind].unit.removesuffix('s')} every {self.gap(per_iteration)}"
        return f"{self.amount(kind, per_iteration)} {self.period}"

    def length(self, iterations: float) -> str:
        if self.is_clock:
            return format_duration(iterations / TICKS_PER_SECOND)
        return f"{round(iterations):,} iteration{'s' * (round(iterations) != 1)}"

    def figure(self, name: str, iterations: float, threshold: float | None = None) -> Figure:
        if not self.is_clock:
            return Figure(name, iterations, threshold, "iterations")
        threshold = threshold and threshold / TICKS_PER_SECOND
        return Figure(name, iterations / TICKS_PER_SECOND, threshold, "seconds")

    def moment(self, iteration: float) -> str:
        if self.is_clock:
            span = f" of the last {format_duration(self.span_seconds)}" if self.span_seconds else ""
            return f"second {format_number(iteration / TICKS_PER_SECOND)}{span}"
        return f"iteration {round(iteration):,}"


def counts_for_itself(counted_by: CountedBy | None) -> bool:
    """Say whether an iteration is a piece of this process's own work."""
    return counted_by in ("loop", "marks", "own-requests")


def axis_of(counted: Recording | RunResult | Finding) -> Axis:
    if isinstance(counted, Finding) or not counted.span_from_seconds:
        return Axis(counted.counted_by == "clock")
    seconds = counted.seconds if isinstance(counted, RunResult) else counted.history.seconds[-1]
    return Axis(True, seconds)
