"""Notices a server that no longer replies, or a program that no longer marks its iterations."""

import time

from ..model.axis import counts_for_itself
from ..model.units import format_duration
from ..session.process import Member
from ..sources.outside.py_spy import dump_python_stacks
from .traffic.client import REPLY_PATIENCE_SECONDS, Tally

# This many requests in a row with no reply, for each that is in flight, are no restart of a worker.
_HOPELESS_SILENT_ROUNDS = 25
# A silence of this share of a run may be a stall, so the run is not yet settled.
_DOUBTFUL_SHARE = 0.25
# A longer gap between two looks was a suspension, as by Ctrl-Z, which stops the command too.
_SUSPENDED_SECONDS = 30.0
_MOST_DUMPS = 4


class StallDetector:
    def __init__(self, stall_seconds: float, concurrency: int) -> None:
        self._concurrency = concurrency
        self._stall_seconds = stall_seconds
        self._beats = 0
        self._beat_at = self._taken_at = time.monotonic()
        self._tally: Tally | None = None

    def take(self, tally: Tally | None, marks: int, members: list[Member]) -> None:
        """Note any progress. With neither requests nor marks, a hang cannot be told from a rest."""
        now, self._tally = time.monotonic(), tally
        if now - self._taken_at > _SUSPENDED_SECONDS:
            self._beat_at += now - self._taken_at
        self._taken_at = now
        beats = tally.replied if tally else marks
        is_due = tally.is_ready if tally else any(each.counted_by == "marks" for each in members)
        if beats != self._beats or not is_due:
            self._beats, self._beat_at = beats, now

    @property
    def _silent_seconds(self) -> float:
        return time.monotonic() - self._beat_at

    @property
    def has_stopped(self) -> bool:
        return self._silent_seconds > self._stall_seconds

    @property
    def has_stopped_replying(self) -> bool:
        """Ask this at the end of a run, which may come before the stall timeout does."""
        return self._tally is not None and (
            self._tally.unreplied_in_a_row >= _HOPELESS_SILENT_ROUNDS * max(4, self._concurrency)
            or self._silent_seconds > min(self._stall_seconds, REPLY_PATIENCE_SECONDS)
        )

    def is_doubtful(self, run_seconds: float) -> bool:
        return self._silent_seconds > max(1, _DOUBTFUL_SHARE * run_seconds)

    def describe(self) -> str:
        lack = "the server gave no reply" if self._tally else "it marked no iteration"
        return f"{lack} for {format_duration(self._silent_seconds)}"


def stacks_of_stalled(members: list[Member]) -> str:
    """Return the stacks of the Python processes, with those that do the work first."""
    pythons = [each for each in members if each.is_python]
    pythons.sort(key=lambda each: not counts_for_itself(each.counted_by))
    return "\n".join(
        f"{each.recording.name} {each.process.pid}:\n{dump_python_stacks(each.process.pid)}"
        for each in pythons[:_MOST_DUMPS]
    )
