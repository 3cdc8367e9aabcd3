"""What the process that sends requests has counted, which the supervisor reads."""

import collections
import math
from dataclasses import dataclass, field

REPLY_PATIENCE_SECONDS = 60
_STEPS_PER_OCTAVE = 32
_MOST_KINDS_OF_FAILURE = 20


@dataclass
class Answers:
    """The requests that have ended, of one route or of all."""

    answered: int = 0
    failures: collections.Counter[str] = field(default_factory=collections.Counter)
    latencies: collections.Counter[int] = field(default_factory=collections.Counter)

    def add(self, seconds: float, failure: str | None) -> None:
        self.answered += 1
        self.latencies[round(math.log2(seconds) * _STEPS_PER_OCTAVE)] += 1
        if failure:
            self.failures[failure] += 1

    def latency_seconds(self, quantile: float) -> float:
        left = quantile * self.answered
        for step, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return float(2 ** (step / _STEPS_PER_OCTAVE))
        return 0.0


@dataclass
class Tally(Answers):
    is_ready: bool = False
    last_refusal: str = ""
    lasting_refusal: str = ""  # one that no wait can end, with its remedy
    replied: int = 0  # of those answered, with any status at all
    unreplied_in_a_row: int = 0
    # For each way of failing, the last such request's number and whether it had a reply.
    last_failed: dict[str, tuple[int, bool]] = field(default_factory=dict)
    most_in_flight: int = 0
    busy_seconds: float = 0.0  # summed over the connections
    routes: dict[str, Answers] = field(default_factory=dict)

    def count(
        self, number: int, route: str, seconds: float, failure: str | None, had_reply: bool
    ) -> None:
        if failure:
            is_listed = failure in self.failures or len(self.failures) < _MOST_KINDS_OF_FAILURE
            failure = failure if is_listed else "others"
            self.last_failed[failure] = number, had_reply
        self.add(seconds, failure)
        self.routes[route].add(seconds, failure)
        self.replied += had_reply
        self.unreplied_in_a_row = 0 if had_reply else self.unreplied_in_a_row + 1
