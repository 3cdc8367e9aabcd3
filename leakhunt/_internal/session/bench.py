"""Runs trials on a live workload, within a budget of time and of memory."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import psutil

from ..judge.triggers.trials import SearchEndedError, Trial
from ..model.traffic import Sent
from ..model.units import format_duration
from ..pacing import Pace
from ..sources import procfs
from .gauge import Gauge, Reading, Watched

_POLL_SECONDS = 0.02
_ROOM_COST_RATIO = 10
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
        self.concurrency = concurrency
        self.has_ended = False  # a trial was cut off, and may still be under way
        self._sender, self._gauge, self._leak, self._limits = sender, gauge, leak, limits
        self._answered: set[int] = set()
        gauge.refresh(collects_garbage=leak.may_be_garbage)
        self._level = self._read_level()

    @property
    def seconds_left(self) -> float:
        return self._limits.seconds_left

    def _read_level(self) -> Reading:
        self._gauge.make_room()
        return self._gauge.read(self._leak, time.monotonic_ns())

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

    def send(self, inputs: Sequence[int], is_in_turn: bool, pause_seconds: float) -> Trial:
        gauge, leak, before = self._gauge, self._leak, self._level
        began_ns, dropped_samples = time.monotonic_ns(), gauge.dropped_samples
        self.has_ended = True
        sent = self._run(inputs, is_in_turn, pause_seconds)
        self._check_replies(sent)
        gauge.refresh()
        after = gauge.read(leak, began_ns)
        if leak.may_be_garbage and after.amount > before.amount:
            gauge.refresh(collects_garbage=True)
            after = gauge.read(leak, began_ns)
        if gauge.dropped_samples > dropped_samples and after.amount <= before.amount:
            raise SearchEndedError("ended when the probe's tables were full")
        self.has_ended = False
        gauge.forget_ended()
        self._level = self._read_level() if gauge.make_room() else after
        gains = after.blocks - before.blocks, after.amount - before.amount
        return Trial(sent, after.births_ns, after.born_blocks, *gains)
