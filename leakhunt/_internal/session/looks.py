"""Decides when a workload that was given no length has run for long enough."""

import collections
from collections.abc import Callable

from ..judge.stopping import Stopper, as_if_in_sight
from ..judge.thresholds import Stopping
from ..judge.tree.commands import is_idle
from ..model.launch import Launch
from ..model.recording import Recording
from ..verdict.process import judge
from .listener import Progress


class Looks:
    """Judges each process now and then, with a stopper of its own."""

    def __init__(self, new_stopper: Callable[[], Stopper]) -> None:
        self.due_seconds = Stopping.LEAST_SECONDS
        self._stoppers: dict[int | str, Stopper] = collections.defaultdict(new_stopper)

    def is_due(self, launch: Launch, at: Progress) -> bool:
        if launch.mode == "scenario":
            return self._stoppers[launch.pid].is_due(at.seconds, at.iterations, at.used_share)
        return at.seconds >= self.due_seconds  # a command's iterations may be unknown

    def reason_to_stop(self, recordings: list[Recording], at: Progress) -> str | None:
        """Stop for a leak that any process has shown twice, or when all of them are settled."""
        self.due_seconds = max(Stopping.LEAST_SECONDS, Stopping.LOOK_FACTOR * at.seconds)
        reasons: list[str | None] = []
        for recording in recordings:
            if recording.is_unseen and not recording.history.iteration:
                continue
            run = judge(as_if_in_sight(recording))
            # The mean of recycled workers bears the pid of whichever of them comes first.
            stopper = self._stoppers[run.name if run.workers > 1 else run.pid]
            run.iterations *= run.workers
            if run.mode == "child":  # it is settled at the scenario's length, whenever it was born
                run.iterations, run.seconds = at.iterations, at.seconds
                stopper.is_due(at.seconds, at.iterations, at.used_share)
            # A slow server is still warming up. Each worker sees only its share of the requests.
            is_warm = run.mode != "command" or 2 * run.iterations >= Stopping.LEAST_ITERATIONS
            reasons.append(stopper.reason_to_stop(run, at.seconds) if is_warm else None)
            if reasons[-1] and run.findings:
                return reasons[-1]
        is_settled = all(reasons) and not (is_idle(recordings) or at.may_have_stalled)
        return "nothing live was still growing" if is_settled else None
