"""Defines the parts that a generated scenario is made of, and the pace that they are scaled to."""

import math
import random
from dataclasses import dataclass

# The default length, as the docs promise it. The yardstick does not borrow these from the judge.
LOOK_SECONDS = 9
LOOK_ITERATIONS = 500
CAP_SECONDS = 300

KIB, MIB = 1 << 10, 1 << 20
PAGE_BYTES = 4 * KIB
# A finding must name a line that ends with this.
LEAK_MARK = "  # leaks"


@dataclass(frozen=True)
class Pace:
    iteration_seconds: float  # from the start of one iteration to the start of the next
    threads: int = 1

    @property
    def look(self) -> int:
        """Count the iterations before the first look."""
        return max(LOOK_ITERATIONS, round(LOOK_SECONDS / self.iteration_seconds))

    @property
    def cap(self) -> int:
        """Count the iterations of the longest run."""
        return round(CAP_SECONDS / self.iteration_seconds)


@dataclass(frozen=True)
class Leak:
    """The truth about a leak. Amounts are those asked for, in CPython 3.11 or later."""

    kind: str
    amount: float  # lost at each strike, on average
    every_iterations: float | None  # between strikes; none where only the run can tell
    overhead: float = 0.0  # the most that a container's spare room adds to the amount
    has_rate: bool = True  # false where the pace of loss changes, or its amount is only a floor
    is_by_clock: bool = False
    may_be_inconclusive: bool = False
    is_in_inputs: bool = False  # sending every input shows it, however late the first strike


@dataclass(frozen=True)
class Part:
    definitions: str
    statement: str  # it runs in each iteration, whose number is `i`
    leak: Leak | None = None


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
