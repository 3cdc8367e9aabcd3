"""Runs trials on a live workload, within a budget of time and of memory."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import psutil

from ..judge.thresholds import Trials
from ..judge.triggers.trials import SearchEndedError, Trial
from ..model.domains import CLASSES_OF
from ..model.traffic import Sent
from ..model.units import format_duration
from ..pacing import Pace
from ..sources import procfs
from .gauge import Gauge, Reading, Watched

_POLL_SECONDS = 0.02
_ROOM_COST_RATIO = 10
# A trial whose samples did not fit is made again, with one allocation in the next of these sampled.
_PERIODS = (1, 16, 256, 4096)
# Where every site is watched, the level wanders by some blocks with a server's own timers.
_NOISE_BLOCKS = 12
# The inputs that leak are sent more often than in the run, so they may use only a part of the room.
_ROOM_SHARE = 0.5
# A server that has run out of descriptors leaks no more, which would clear every input.
_DESCRIPTOR_SHARE = 0.9


class Sender(Protocol):
    """Gives chosen inputs to a workload whose measurement is over."""

    def begin_trial(self, inputs: Sequence[int], concurrency: int, rest_seconds: float) -> None:
        """`rest_seconds` is the pause after each input that fails."""

    def await_trial(self, seconds: float) -> list[Sent] | None:
        """Return None if it is still under way, or raise SearchEndedError."""

    def end_trials(self) -> None: ...


class Limits:
    """Ends the whole search, whichever leak it has come to."""

    def __init__(
        self, seconds: float, room_bytes: Callable[[], int], is_interrupted: Callable[[], bool]
    ) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._room_bytes, self._is_interrupted = room_bytes, is_interrupted
        self._least_room_bytes = (1 - _ROOM_SHARE) * room_bytes()
        self._pace = Pace(_POLL_SECONDS, _ROOM_COST_RATIO)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, gauge: Gauge) -> None:
        if self._is_interrupted():
            raise SearchEndedError("was interrupted")
        if self.seconds_left <= 0:
            budget = format_duration(self._seconds)
            raise SearchEndedError(f"ran out of its {budget}, which --trigger-search can raise")
        if self._pace.is_due:
            with self._pace.working():
                if self._room_bytes() <= self._least_room_bytes:
                    raise SearchEndedError("stopped short of the memory limit")
                if any(map(_lacks_descriptors, gauge.pids)):
                    raise SearchEndedError("stopped short of the limit of descriptors")


def _lacks_descriptors(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        limit = procfs.descriptor_limit(pid)
        return bool(limit and psutil.Process(pid).num_fds() > _DESCRIPTOR_SHARE * limit)
    return False


class LiveBench:
    def __init__(
        self, sender: Sender, concurrency: int, gauge: Gauge, leak: Watched, limits: Limits
    ) -> None:
        self.concurrency, self.longest_life = concurrency, leak.longest_life
        self.has_ended = False  # a trial was cut off, and may still be under way
        self._sender, self._gauge, self._leak, self._limits = sender, gauge, leak, limits
        self._answered: set[int] = set()
        self._classes = leak.classes
        self._level = self._sample_afresh(1)

    @property
    def seconds_left(self) -> float:
        return self._limits.seconds_left

    def _sample_afresh(self, period: int) -> Reading:
        """Set the sampling, and return the level from which the next gain counts."""
        self._gauge.sample(self._classes, period)
        self._gauge.refresh(collects_garbage=self._leak.may_be_garbage)
        self._gauge.make_room()
        return self._gauge.read(self._leak, time.monotonic_ns())

    def watch_all_sizes(self) -> None:
        self._classes = set(CLASSES_OF[self._leak.kind])
        self._level = self._sample_afresh(1)

    def _run(self, inputs: Sequence[int], is_in_turn: bool, pause_seconds: float) -> list[Sent]:
        sent: list[Sent] | None = None if inputs else []
        self._limits.check(self._gauge)
        if inputs:
            concurrency, rest_seconds = (1, pause_seconds) if is_in_turn else (self.concurrency, 0)
            self._sender.begin_trial(inputs, concurrency, rest_seconds)
        while sent is None:
            sent = self._sender.await_trial(_POLL_SECONDS)
            self._limits.check(self._gauge)
        end = time.monotonic() + pause_seconds
        while (seconds := end - time.monotonic()) > 0:
            time.sleep(min(seconds, _POLL_SECONDS))
            self._limits.check(self._gauge)
        return sorted(sent, key=lambda each: each.began_ns)

    def _check_replies(self, sent: list[Sent]) -> None:
        """Raise if the inputs did not reach the server, since they would then seem innocent."""
        is_silent = sent and not any(each.had_reply for each in sent)
        if is_silent and any(each.input in self._answered for each in sent):
            raise SearchEndedError("ended when the server stopped replying")
        self._answered.update(each.input for each in sent if each.had_reply)

    def _read(self, began_ns: int, ended_ns: float) -> Reading:
        """Read what a trial has left, without its garbage."""
        gauge, leak = self._gauge, self._leak
        gauge.refresh(collects_garbage=leak.is_at_any_site)
        reading = gauge.read(leak, began_ns, ended_ns)
        if leak.may_be_garbage and not leak.is_at_any_site and reading.born_blocks:
            gauge.refresh(collects_garbage=True)
            reading = gauge.read(leak, began_ns, ended_ns)
        return reading

    def _turn_cache_over(self, inputs: Sequence[int]) -> None:
        """A cache may let go by the clock, and may look at that only when it is used."""
        due = time.monotonic() + Trials.OUTLASTING_FACTOR * self._leak.longest_life_seconds
        self._run(inputs, False, 0)
        self._run([], False, due - time.monotonic())
        self._run(inputs[: Trials.OVERLAPPING_ROUNDS * self.concurrency], False, 0)

    def _try(
        self, inputs: Sequence[int], is_in_turn: bool, pause_seconds: float, later: Sequence[int]
    ) -> Trial:
        before, began_ns = self._level, time.monotonic_ns()
        self._check_replies(sent := self._run(inputs, is_in_turn, pause_seconds))
        self._level = after = self._read(began_ns, math.inf)
        if later and after.born_blocks:
            ended_ns = time.monotonic_ns()
            self._turn_cache_over(later)
            self._level = self._read(began_ns, ended_ns)
        if later:
            births_ns, blocks, amount = self._level[2:]
            return Trial(sent, births_ns, blocks, blocks, amount, after.born_blocks - blocks)
        gains = after.blocks - before.blocks, after.amount - before.amount
        is_noise = self._leak.is_at_any_site and abs(gains[0]) < _NOISE_BLOCKS
        return Trial(sent, after.births_ns, after.born_blocks, *((0, 0) if is_noise else gains))

    def send(
        self, inputs: Sequence[int], is_in_turn: bool, pause_seconds: float, later: Sequence[int]
    ) -> Trial:
        """Sample every block, if the tables allow, so that a small leak shows beside a large."""
        self.has_ended = True
        if self._leak.is_at_any_site:  # so that an input which leaks one block outdoes the noise
            inputs = list(inputs) * (_NOISE_BLOCKS + _NOISE_BLOCKS // 2)
        for period in _PERIODS:
            if period > 1:
                self._level = self._sample_afresh(period)
            dropped_samples = self._gauge.dropped_samples
            trial = self._try(inputs, is_in_turn, pause_seconds, later)
            if self._gauge.dropped_samples <= dropped_samples:
                self._gauge.forget_ended()
                if self._gauge.make_room() or period > 1:
                    self._level = self._sample_afresh(1)
                self.has_ended = False
                return trial
        raise SearchEndedError("ended when the probe's tables were full")
