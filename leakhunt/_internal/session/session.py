"""The one loop that follows a workload, saves it, and decides when it has run for long enough."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from msgspec import structs

from ..agent.holders.budget import collector_paused
from ..errors import LeakhuntError, UsageError
from ..judge.stopping import PASS_EARNED, WORTH_INSPECTING, Stopper
from ..judge.thresholds import Stopping
from ..judge.tree.commands import tree_of
from ..launch.signals import Interruption
from ..model.launch import Launch
from ..model.recording import Recording, Run
from ..model.result import RunResult
from ..model.units import format_duration
from ..store.folder import RunFolder, SavePace
from ..verdict.assembly import assemble
from ..verdict.process import judge
from .listener import Listener, Progress


class Workload(Protocol):
    """A tree of processes. The kinds differ in how they are started and how they are let go.

    The session calls the first seven methods in order, and `poll` until the launch has a status.
    After `resume` it polls again, and it skips that method if the run needs no more time.
    """

    launch: Launch
    pace: SavePace

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        """Start it, or take hold of it. `cleanup` is unwound however the session ends."""

    def poll(self) -> Progress:
        """Read its sources. If it has ended, failed or stalled, end the launch."""

    def stop(self) -> None:
        """Take the last readings."""

    def inspect(self, announce: Callable[[], None]) -> None:
        """Learn what only the living processes can tell, such as what holds their blocks.

        Call `announce` now and then, so that the user sees that a long search is going on.
        """

    def resume(self) -> bool:
        """Go on with the measurement and take the launch's status away, or say that it cannot."""

    def find_triggers(self, save: Callable[[], Run], announce: Callable[[], None]) -> None:
        """Search for the inputs that set the leaks off. What was measured must stay as it is."""

    def release(self) -> None:
        """End what leakhunt started, and let go of what it did not."""

    def seem_lost(self, pid: int, sites: list[int]) -> bool:
        """Say whether a quick scan of the running process finds no pointers to these blocks."""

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

    def __init__(
        self,
        new_stopper: Callable[[], Stopper],
        seem_lost: Callable[[int, list[int]], bool] = lambda _pid, _sites: False,
    ) -> None:
        self._seem_lost = seem_lost
        self._has_scanned = False
        self._due_seconds = Stopping.LEAST_SECONDS
        self.wait_for_rare_leaks = new_stopper().waits_for_rare_leaks
        self._stoppers: dict[int | str, Stopper] = collections.defaultdict(new_stopper)

    def is_due(self, launch: Launch, at: Progress) -> bool:
        if launch.mode == "scenario":
            return self._stoppers[launch.pid].is_due(at.seconds, at.iterations, at.used_share)
        return at.seconds >= self._due_seconds  # a command's iterations may be unknown

    def seconds_to_next(self, launch: Launch, at: Progress) -> float:
        """Estimate the wait for the next look. A slow scenario's first waits for its iterations."""
        is_short = launch.mode == "scenario" and 0 < at.iterations < Stopping.LEAST_ITERATIONS
        warm_seconds = at.seconds * Stopping.LEAST_ITERATIONS / at.iterations if is_short else 0
        return max(self._due_seconds, warm_seconds, at.seconds) - at.seconds

    def _judged(self, snapshot: Run, at: Progress) -> list[tuple[Stopper, RunResult]]:
        judged = []
        for recording in snapshot.recordings:
            if recording.is_unseen and not recording.history.iteration:
                continue
            run = judge(recording, tree_of(snapshot, recording))
            run.iterations *= run.workers
            if run.mode == "child":  # it is settled at the scenario's length, whenever it was born
                run.iterations, run.seconds = at.iterations, at.seconds
            # The mean of recycled workers bears the pid of whichever of them comes first.
            judged.append((self._stoppers[run.name if run.workers > 1 else run.pid], run))
        return judged

    @staticmethod
    def _is_warm(run: RunResult, at: Progress) -> bool:
        """Allow for a slow server, each of whose workers sees only its share of the requests."""
        is_enough = min(2 * run.iterations, at.iterations or math.inf) >= Stopping.LEAST_ITERATIONS
        return run.mode != "command" or is_enough

    def _answer(self, judged: list[tuple[Stopper, RunResult]], at: Progress) -> str | None:
        """Answer with a leak that any process has shown twice, or when all of them are settled."""
        answers = [self._is_warm(run, at) and it.answer(run, at.seconds) for it, run in judged]
        for answer, (stopper, run) in zip(answers, judged, strict=True):
            # A leak that a gate excuses is no reason to stop waiting for the other processes.
            if answer and run.findings and (all(answers) or not stopper.excuses(run)):
                return answer
        if not all(answers) or at.may_have_stalled:
            return None
        return next((each for each in answers if each and each != PASS_EARNED), PASS_EARNED)

    def reason_to_stop(self, snapshot: Run, at: Progress) -> str | None:
        self._due_seconds = max(Stopping.LEAST_SECONDS, Stopping.LOOK_FACTOR * at.seconds)
        judged = self._judged(snapshot, at)
        warm = [(stopper, run) for stopper, run in judged if self._is_warm(run, at)]
        for stopper, run in warm:
            if run.mode == "child":
                stopper.is_due(at.seconds, at.iterations, at.used_share)
            stopper.take_look(run, at.seconds)
        reasons = [self._answer(judged, at), *(it.reason_to_inspect(run) for it, run in warm)]
        return next(filter(None, reasons), None) or self._reason_in_pointers(warm, at)

    def _reason_in_pointers(
        self, judged: list[tuple[Stopper, RunResult]], at: Progress
    ) -> str | None:
        """Scan once, at the first leak. The inspection must then find the blocks lost too."""
        for stopper, run in judged:
            is_apt = run.workers == 1 and stopper.may_be_plain_loss(run, at.seconds)
            if is_apt and not self._has_scanned and not stopper.excuses(run):
                self._has_scanned = True
                if all(self._seem_lost(run.pid, each.sites) for each in run.findings):
                    stopper.has_seen_loss = True
                    return WORTH_INSPECTING
        return None

    def final_answer(self, snapshot: Run, at: Progress) -> str | None:
        """Judge again, with the last readings and all that the inspection found."""
        return self._answer(self._judged(snapshot, at), at)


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
        self._looks = (
            Looks(policy.new_stopper, workload.seem_lost)
            if policy.new_stopper and not has_length
            else None
        )
        self._stopped_at: Progress | None = None  # by a look
        self._progress: Progress | None = None  # the last that the listener heard of
        self._paused_seconds = 0.0  # which add no evidence, so the looks leave them out

    def supervise(self, interruption: Interruption) -> str | None:
        """Return why leakhunt itself could not go on, if it could not."""
        workload = self._workload
        with contextlib.ExitStack() as cleanup:
            workload.start(cleanup, interruption)
            launch = workload.launch
            launch.tree = len(self._folder.manifest.launches)
            while True:
                trouble = self._measure(interruption)
                stopped = time.monotonic()
                self._announce("taking the last readings")
                workload.stop()
                self._save()  # the inspection may take long, and must not put the readings at risk
                announce = functools.partial(self._announce, "looking for what holds any growth")
                announce()
                workload.inspect(announce)
                if interruption.count or not self._goes_on():
                    break
                self._paused_seconds += time.monotonic() - stopped
            if launch.status == "completed" and not interruption.count:
                workload.find_triggers(
                    self._save, lambda: self._announce("looking for the inputs that leak")
                )
                if interruption.count:
                    launch.end("interrupted", "it was interrupted")
            self._announce("finishing")
            workload.release()
            self._save()
        return trouble

    def _announce(self, activity: str) -> None:
        if self._progress:
            self._listener.on_progress(replace(self._progress, activity=activity, done_share=None))

    def _measure(self, interruption: Interruption) -> str | None:
        launch, self._stopped_at = self._workload.launch, None
        try:
            while launch.status is None:
                self._step(self._workload.poll(), interruption)
        except UsageError:
            raise
        except LeakhuntError as error:
            launch.end("interrupted", "leakhunt could not go on")
            return str(error)
        return None

    def _goes_on(self) -> bool:
        """Resume a run that a look stopped, if the last readings or the inspection leave doubt."""
        workload, launch = self._workload, self._workload.launch
        if not (self._looks and self._stopped_at and launch.status == "completed"):
            return False
        answer = self._looks.final_answer(assemble(self._save()), self._stopped_at)
        launch.stop_reason = answer or "it was paused for an inspection, and could not go on"
        return not answer and workload.resume()

    def _step(self, at: Progress, interruption: Interruption) -> None:
        launch, policy, looks = self._workload.launch, self._policy, self._looks
        launch.seconds = at.seconds
        if interruption.count:
            launch.end("interrupted", "it was interrupted")
        if looks and (at.is_at_end or at.seconds >= policy.most_seconds):
            launch.end(
                "completed", f"it reached the time limit of {format_duration(policy.most_seconds)}"
            )
        elif at.is_at_end or policy.done_share(at) == 1:
            launch.end("completed", "it reached its length")
        self._report_progress(at)
        if launch.status:
            return
        at = replace(at, seconds=at.seconds - self._paused_seconds)
        if looks and looks.is_due(launch, at):
            if reason := looks.reason_to_stop(assemble(self._save()), at):
                launch.end("completed", reason)
                self._stopped_at = at
        elif self._workload.pace.is_due:
            self._save()
        else:
            time.sleep(at.pause_seconds)

    def _report_progress(self, at: Progress) -> None:
        launch, share = self._workload.launch, self._policy.done_share(at)
        left = at.seconds * (1 - share) / share if share else None
        if self._looks:
            worked = replace(at, seconds=at.seconds - self._paused_seconds)
            to_cap = max(0.0, self._policy.most_seconds - at.seconds)
            left = min(self._looks.seconds_to_next(launch, worked), to_cap)
        self._progress = replace(
            at, allocator=launch.allocator, done_share=share, seconds_left=left
        )
        self._listener.on_progress(self._progress)

    def _save(self) -> Run:
        workload, folder = self._workload, self._folder
        # A recording is very many objects with no cycles, which the collector would go through.
        with workload.pace.working(), collector_paused():
            recordings, tree = workload.recordings(), workload.launch.tree
            if self._looks and self._looks.wait_for_rare_leaks:
                recordings = [structs.replace(each, is_open_ended=True) for each in recordings]
            folder.manifest.launches[tree:] = [workload.launch]
            folder.write(workload.logs(folder.save_tree(tree, recordings)[0]))
            snapshot = Run(folder.manifest, recordings)
            self._listener.on_snapshot(snapshot)
        return snapshot
