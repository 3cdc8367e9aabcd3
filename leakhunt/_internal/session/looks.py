"""Decides when a command that was given no length has run for long enough."""

import collections
from collections.abc import Callable

from leakhunt._internal.judge.stopping import Stopper, as_if_in_sight
from leakhunt._internal.judge.thresholds import Stopping
from leakhunt._internal.judge.tree.commands import is_idle
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.units import format_duration
from leakhunt._internal.verdict.process import judge


class Looks:
    def __init__(self, new_stopper: Callable[[], Stopper]) -> None:
        self.due_seconds = Stopping.LEAST_SECONDS
        self._stoppers: dict[int, Stopper] = collections.defaultdict(new_stopper)

    def reason_to_stop(
        self, recordings: list[Recording], seconds: float, may_have_stalled: bool
    ) -> str | None:
        """It stops for a leak that any process has shown twice, or when all are settled."""
        self.due_seconds = min(Stopping.MOST_SECONDS, Stopping.LOOK_FACTOR * seconds)
        reasons: list[str | None] = []
        for run in (
            judge(as_if_in_sight(each))
            for each in recordings
            if not each.is_unseen or each.history.iteration
        ):
            run.iterations *= run.workers
            # A slow server is still warming up. Each worker sees only its share of the requests.
            has_enough = 2 * run.iterations >= Stopping.LEAST_ITERATIONS
            reason = self._stoppers[run.pid].reason_to_stop(run, seconds) if has_enough else None
            reasons.append(reason)
            if reason and run.findings:
                return reason
        if all(reasons) and not (is_idle(recordings) or may_have_stalled):
            return "nothing live was still growing"
        is_capped = seconds >= Stopping.MOST_SECONDS
        return (
            f"it reached the cap of {format_duration(Stopping.MOST_SECONDS)}" if is_capped else None
        )
