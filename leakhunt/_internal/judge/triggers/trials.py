"""Sends a set of inputs until it is clear whether that set leaks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...model.traffic import Sent
from ..thresholds import Trials

_NS = 1e9


class SearchEndedError(Exception):
    """No more can be sent. Its message says why, in words that follow "The search"."""


@dataclass(frozen=True)
class Trial:
    """One batch of inputs, and what one leak's sites did meanwhile and in the pause after it."""

    sent: list[Sent]  # in the order in which they began
    births_ns: NDArray[np.int64]  # of the samples that outlived it, in order
    born_blocks: float  # that those stand for
    gained_blocks: float  # net, so that what only replaced an older block does not count
    gained_amount: float
    released_blocks: float = 0.0  # of its own, while any later inputs were sent

    def _times(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        times = np.array([(each.began_ns, each.ended_ns) for each in self.sent], np.int64)
        return times[:, 0], times[:, 1]

    def fewest_requests_behind_births(self) -> int:
        began, ended = self._times()
        latest_end = np.maximum.accumulate(ended)[
            np.maximum(1, began.searchsorted(self.births_ns)) - 1
        ]
        count, covered_ns = 0, -1
        for born_ns, end_ns in zip(self.births_ns.tolist(), latest_end.tolist(), strict=True):
            if born_ns > covered_ns:
                count += 1
                covered_ns = (
                    end_ns if end_ns >= born_ns else born_ns + Trials.LEAST_LAG_SECONDS * _NS
                )
        return min(count, len(self.sent))

    def inputs_in_flight_at_births(self, lag_seconds: float) -> list[int]:
        began, ended = self._times()
        before = self.births_ns.searchsorted(began)
        is_hit = self.births_ns.searchsorted(ended + int(lag_seconds * _NS)) > before
        return [self.sent[at].input for at in np.flatnonzero(is_hit)]

    def leaking_requests(self) -> list[Sent]:
        """Return those that left a block. They must have been sent one at a time."""
        slots = np.unique(self._times()[0].searchsorted(self.births_ns)) - 1
        # A program may keep its latest result until the next one replaces it.
        count = len(self.sent) - (self.born_blocks > self.gained_blocks)
        return [self.sent[at] for at in slots if 0 <= at < count]


class Bench(Protocol):
    """A live workload, on which one leak is watched."""

    @property
    def concurrency(self) -> int: ...

    @property
    def seconds_left(self) -> float: ...

    @property
    def longest_life(self) -> int:
        """The most requests that a block from the leak's sites outlived, and was then released."""

    def send(
        self, inputs: Sequence[int], is_in_turn: bool, pause_seconds: float, later: Sequence[int]
    ) -> Trial:
        """Send these and pause, or raise SearchEndedError. In turn, a failure has a pause too.

        Any `later` inputs are sent afterwards. The gain is then what outlives those too.
        """

    def watch_all_sizes(self) -> None:
        """Look beyond the sizes that leaked in the measurement, whatever that costs."""


@dataclass
class Evidence:
    """The trials of one set of inputs."""

    trials: list[Trial] = field(default_factory=list)
    gain: float = 0.0
    strikes: float = 0.0  # requests that leaked, by estimate
    leaks: bool = False

    @property
    def sent_count(self) -> int:
        return sum(len(each.sent) for each in self.trials)

    @property
    def strike_share(self) -> float:
        """Leave one strike out, since sending stops at a strike, and a few may be good luck."""
        return max(0.5, self.strikes - 1) / self.sent_count

    @property
    def is_each_time(self) -> bool:
        return self.strikes >= Trials.USUAL_STRIKE_SHARE * self.sent_count

    @property
    def gain_per_request(self) -> float:
        return self.gain / self.sent_count

    @property
    def clearing_count(self) -> int:
        """How many requests must leave nothing, to show that they leak less than these did."""
        return math.ceil(Trials.CLEARING_STRIKES / self.strike_share)


class Tester:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        # How long after its reply a request may still leak, as through a queue or a logger.
        self.lag_seconds: float = Trials.LEAST_LAG_SECONDS
        # An array that grows gains no blocks. Otherwise blocks are the surer, since sizes vary.
        self.counts_blocks = True
        self.outcomes: dict[int, Counter[str | None]] = defaultdict(Counter)  # None is success
        self.later: list[int] = []  # sent after each trial, where a cache holds the same blocks
        self._last_reply_ns = 0

    @property
    def pause_seconds(self) -> float:
        return max(Trials.LEAST_PAUSE_SECONDS, Trials.PAUSE_FACTOR * self.lag_seconds)

    def gain_of(self, trial: Trial) -> float:
        return trial.gained_blocks if self.counts_blocks else trial.gained_amount

    def send(self, inputs: Sequence[int], is_in_turn: bool = False, pause: float = 0.0) -> Trial:
        later = self.later if inputs else []
        trial = self.bench.send(inputs, is_in_turn, max(pause, self.pause_seconds), later)
        for each in trial.sent:
            self.outcomes[each.input][each.failure] += 1
            self._last_reply_ns = max(self._last_reply_ns, each.ended_ns)
        return trial

    def learn_lag(self, trial: Trial) -> None:
        # Where many blocks only replace others, the latest birth need not be the leak's.
        is_plain = trial.gained_blocks >= Trials.USUAL_STRIKE_SHARE * trial.born_blocks
        if len(trial.births_ns) and is_plain:
            late_seconds = (int(trial.births_ns[-1]) - self._last_reply_ns) / _NS
            self.lag_seconds = max(self.lag_seconds, late_seconds)

    def add(self, evidence: Evidence, trial: Trial) -> float:
        """Add a trial to the evidence, and return its gain."""
        evidence.trials.append(trial)
        evidence.gain += (gain := self.gain_of(trial))
        if gain > 0:
            kept_share = max(0.0, min(1.0, trial.gained_blocks / max(1.0, trial.born_blocks)))
            evidence.strikes += max(1.0, kept_share * trial.fewest_requests_behind_births())
        return gain

    def batch(self, inputs: Sequence[int], count: float, is_in_turn: bool = False) -> list[int]:
        """Repeat the inputs until there are this many, and enough of them to overlap."""
        is_serial = is_in_turn or self.bench.concurrency == 1
        least = 1 if is_serial else Trials.OVERLAPPING_ROUNDS * self.bench.concurrency
        return list(inputs) * math.ceil(max(count, least) / len(inputs))

    def test(
        self,
        inputs: Sequence[int],
        clearing_count: float,
        gains: int = 2,
        is_in_turn: bool = False,
        pause: float = 0.0,
        first_count: float = 1.0,
    ) -> Evidence:
        """Send until the level has risen in `gains` trials, or has stood for `clearing_count`.

        What a program keeps only until its next request raises the level once, and not again.
        """
        evidence, count, quiet_count = Evidence(), first_count, 0
        highest, falls = 0.0, 0
        while gains and quiet_count < clearing_count:
            trial = self.send(self.batch(inputs, count, is_in_turn), is_in_turn, pause)
            gain = self.add(evidence, trial)
            if gain < 0 and not falls:
                # An earlier trial's leftovers were released, and may have hidden a gain.
                falls, highest, evidence.gain = 1, 0.0, 0.0
            elif evidence.gain > highest:
                gains, highest, quiet_count = gains - 1, evidence.gain, 0
            else:
                quiet_count += len(trial.sent)
                count = min(2 * len(trial.sent), clearing_count - quiet_count)
        evidence.leaks = not gains
        return evidence

    def hints(self, evidence: Evidence) -> Counter[int]:
        """Count, for each input, how often it was under way when a surviving block was born."""
        gaining = (each for each in evidence.trials if self.gain_of(each) > 0)
        return Counter(
            at for it in gaining for at in it.inputs_in_flight_at_births(self.lag_seconds)
        )
