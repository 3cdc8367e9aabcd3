"""Decides when to judge a monitored process, and keeps the spans that tell the most."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ..judge.advice import where
from ..judge.spans import latest_span, spans_of
from ..judge.thresholds import Service
from ..model.axis import TICKS_PER_SECOND, axis_of
from ..model.launch import LoggedLeak
from ..model.recording import Recording
from ..model.result import Finding, RunResult
from ..verdict.assembly import with_own_code
from ..verdict.process import judge

_MOST_LOGGED_LEAKS = 50
# A leak may be missed at one look, and an alert should not end and begin again for that.
_CLOSING_SECONDS = 45.0


class Judged(NamedTuple):
    recording: Recording
    run: RunResult

    @property
    def identities(self) -> set[str]:
        return {each.identity for each in self.run.findings}


def judged(recording: Recording) -> Judged:
    return Judged(recording, judge(recording))


class SpanVerdicts:
    """Holds one process's latest verdict on each span."""

    def __init__(self) -> None:
        self._by_span: dict[float, Judged] = {}
        self._latest: Judged | None = None

    def look(self, whole: Recording, is_thorough: bool) -> None:
        """Judge every span or, since something has just risen, only the shortest."""
        whole = with_own_code(whole)
        spans = spans_of(sum(whole.history.iteration[-1:]) / TICKS_PER_SECOND)
        for seconds in spans if is_thorough else spans[:1]:
            self._latest = self._by_span[seconds] = judged(latest_span(whole, seconds))

    @property
    def spans(self) -> list[Judged]:
        """The shortest comes first."""
        return [each for _, each in sorted(self._by_span.items())]

    def answer(self) -> list[Judged]:
        """Return the shortest span that names each leak or, with no leak, the latest judged."""
        chosen: list[Judged] = []
        for each in self.spans:
            if each.identities - {identity for it in chosen for identity in it.identities}:
                chosen.append(each)
        return chosen or ([self._latest] if self._latest else [])

    def unsettled(self) -> Recording | None:
        """Return the span in which to search for holders."""
        spans = self.spans
        grown = [it for it in spans if it.run.findings] + [it for it in spans if it.run.undecided]
        return grown[0].recording if grown else None


def has_just_risen(at: list[int], totals: list[int]) -> bool:
    """Say whether the floor of the exact totals rose enough in the shortest span to be judged."""
    start = sum(at[-1:]) - Service.SPANS_SECONDS[0] * TICKS_PER_SECOND
    recent = [total for moment, total in zip(at, totals, strict=True) if moment >= start]
    if len(recent) < 2 * Service.FLOOR_CHECKPOINTS:
        return False
    return min(recent[-Service.FLOOR_CHECKPOINTS :]) - min(recent) >= Service.LEAST_GAIN_BYTES / 2


def after_end(each: Judged, reason: str, was_killed: bool = False) -> Judged:
    """Mark a verdict as that of a process which is no longer measured."""
    ending = {"status": "completed", "stop_reason": reason}
    recording = replace(each.recording, **ending, has_ended=True, was_killed=was_killed)
    return Judged(recording, replace(each.run, **ending))


def _describe(finding: Finding, run: RunResult) -> str:
    return f"{axis_of(run).rate(finding.kind, finding.per_iteration)}{where(finding)}"


class LeakLog:
    """Opens a leak when any process is found to have it, and closes it when none has."""

    def __init__(self, leaks: list[LoggedLeak]) -> None:
        self._leaks = leaks
        self._last_named: dict[str, float] = {}

    def update(self, verdicts: Iterable[Judged], now: float | None = None) -> list[str]:
        """Return a sentence on each change."""
        now = time.time() if now is None else now
        findings = [(each, run) for _, run in verdicts for each in run.findings]
        named = {each.identity: _describe(each, run) for each, run in findings}
        # A search for holders may show that an open leak is a part of another. It has not stopped.
        parts = {it.identity for each, _ in findings for it in each.parts} & self._last_named.keys()
        self._last_named |= dict.fromkeys([*named, *parts], now)
        news = []
        for leak in (each for each in self._leaks if each.closed_at is None):
            leak.text = named.pop(leak.identity, leak.text)
            if now - self._last_named.setdefault(leak.identity, now) >= _CLOSING_SECONDS:
                leak.closed_at = self._last_named.pop(leak.identity)
                news.append(f"Leak {leak.identity} has stopped. It was {leak.text}.")
        for identity, text in named.items():
            self._leaks[:] = [each for each in self._leaks if each.identity != identity]
            self._leaks.append(LoggedLeak(identity, text, now))
            news.append(f"Leak {identity}: {text}.")
        closed = [each for each in self._leaks if each.closed_at is not None]
        for leak in closed[: max(0, len(self._leaks) - _MOST_LOGGED_LEAKS)]:
            self._leaks.remove(leak)
        return news
