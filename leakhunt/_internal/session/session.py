"""The one loop that follows a workload, saves it, and decides when it has run for long enough."""

import collections
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from ..errors import LeakhuntError, UsageError
from ..judge.stopping import Stopper, as_if_in_sight
from ..judge.thresholds import Stopping
from ..judge.tree.commands import is_idle
from ..launch.signals import Interruption
from ..model.launch import Launch
from ..model.recording import Recording, Run
from ..model.units import format_duration
from ..store.folder import RunFolder, SavePace
from ..verdict.assembly import assemble
from ..verdict.process import judge
from .listener import Listener, Progress


class Workload(Protocol):
    """A tree of processes. The kinds differ in how they are started and how they are let go.

    The session calls the first five methods in order, and `poll` until the launch has a status.
    """

    launch: Launch
    pace: SavePace

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        """Start it, or take hold of it. `cleanup` is unwound however the session ends."""

    def poll(self) -> Progress:
        """Read its sources. If it has ended, failed or stalled, end the launch."""

    def stop(self) -> None:
        """Take the last readings."""

    def inspect(self) -> None:
        """Learn what only the living processes can tell, such as what holds their blocks."""

    def release(self) -> None:
        """End what leakhunt started, and let go of what it did not."""

    def recordings(self) -> list[Recording]:
        """Return one or more, as they may be stored, with the root's first."""

    def logs(self, root_folder: str) -> dict[str, bytes]:
        """Return its output, by paths in the run folder."""


@dataclass(frozen=True, kw_only=True)
class StopPolicy:
    """With no length and no stopper, a workload runs until it ends or is interrupted."""

    iterations: int | None = None
    seconds: float | None = None
    new_stopper: Callable[[], Stopper] | None = None  # for use where there is no length
    most_seconds: float = Stopping.MOST_SECONDS  # with a stopper

    def done_share(self, at: Progress) -> float | None:
        if self.iterations:
            return min(1.0, at.iterations / self.iterations)
        return min(1.0, at.seconds / self.seconds) if self.seconds else None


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


class Session:
    """Sees one workload through, under one allocator."""

    def __init__(
        self, workload: Workload, policy: StopPolicy, folder: RunFolder, listener: Listener
    ) -> None:
        self._workload = workload
        self._policy = policy
        self._folder = folder
        self._listener = listener
        has_length = policy.iterations or policy.seconds
        self._looks = Looks(policy.new_stopper) if policy.new_stopper and not has_length else None

    def supervise(self, interruption: Interruption) -> str | None:
        """Return why leakhunt itself could not go on, if it could not."""
        workload, trouble = self._workload, None
        with contextlib.ExitStack() as cleanup:
            workload.start(cleanup, interruption)
            launch = workload.launch
            launch.tree = len(self._folder.manifest.launches)
            try:
                while launch.status is None:
                    self._step(workload.poll(), interruption)
            except UsageError:
                raise
            except LeakhuntError as error:
                trouble = str(error)
                launch.end("interrupted", "leakhunt could not go on")
            workload.stop()
            self._save()  # the inspection may take long, and must not put the readings at risk
            workload.inspect()
            workload.release()
            self._save()
        return trouble

    def _step(self, at: Progress, interruption: Interruption) -> None:
        launch, policy, looks = self._workload.launch, self._policy, self._looks
        launch.seconds = at.seconds
        if interruption.count:
            launch.end("interrupted", "it was interrupted")
        if looks and (at.is_at_end or at.seconds >= policy.most_seconds):
            launch.end("completed", f"it reached the cap of {format_duration(policy.most_seconds)}")
        elif at.is_at_end or policy.done_share(at) == 1:
            launch.end("completed", "it reached its length")
        self._report_progress(at)
        if launch.status:
            return
        if looks and looks.is_due(launch, at):
            if reason := looks.reason_to_stop(assemble(self._save()).recordings, at):
                launch.end("completed", reason)
        elif self._workload.pace.is_due:
            self._save()
        else:
            time.sleep(at.pause_seconds)

    def _report_progress(self, at: Progress) -> None:
        share = goal_share = self._policy.done_share(at)
        if self._looks:
            goal_share = min(1.0, at.seconds / self._looks.due_seconds)
        left = at.seconds * (1 - goal_share) / goal_share if goal_share else None
        allocator = self._workload.launch.allocator
        self._listener.on_progress(
            replace(at, allocator=allocator, done_share=share, seconds_left=left)
        )

    def _save(self) -> Run:
        workload, folder = self._workload, self._folder
        with workload.pace.working():
            recordings, tree = workload.recordings(), workload.launch.tree
            folder.manifest.launches[tree:] = [workload.launch]
            folder.write(workload.logs(folder.save_tree(tree, recordings)[0]))
            snapshot = Run(folder.manifest, recordings)
            self._listener.on_snapshot(snapshot)
        return snapshot
