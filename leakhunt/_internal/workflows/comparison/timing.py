"""Times two sides in pairs of fresh processes, after a trial of each that sets the plan."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...launch.cores import ThreadTime, thread_times
from ...model.comparison import Figures, Timing
from ...options.compare import CompareOptions
from ...privacy.stored import Privacy, secrets_in_parameters
from ...sources.cgroup import memory_limit_bytes
from ...store.folder import replace_file
from ...workloads.timed import Subject, TimedTarget

# Long enough to refill the caches many times over, short enough that the clock speed holds.
_TURN_SECONDS = 0.01
_MOST_TURN_ITERATIONS = 20_000
# Threads run out of work one by one at the end of a turn, which must be a small part of it.
_TURN_ITERATIONS_PER_THREAD = 8
_LEAST_WARMUP_ITERATIONS = 3
_LEAST_WARMUP_SECONDS = 0.1
# A process is timed for as long as it took to set up, which balances the two, within these bounds.
_LEAST_TIMED_SECONDS = 0.5
_MOST_TIMED_SECONDS = 5.0
_LEAST_TURNS = 6
_LEAST_TRIAL_SECONDS = 0.4
_MOST_TRIAL_SECONDS = 5.0
# A turn that is this many times slower than the last ones is still warming up.
_UNSETTLED_FACTOR = 1.5
# A thread that is ready to run for this share of the time wants a core of its own.
_BUSY_SHARE = 0.4
_MEMORY_SHARE_FOR_BOTH = 0.7


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The figures of one side's trial process, which ran alone."""

    setup_seconds: float
    iteration_seconds: float
    warmup_iterations: int
    busy_threads: int
    peak_rss_bytes: int
    has_children: bool


def _settled_pace(paces: list[float]) -> float:
    return statistics.median(paces[len(paces) * 2 // 3 :])


def _has_seen_enough(paces: list[float], seconds: float) -> bool:
    if seconds >= _MOST_TRIAL_SECONDS:
        return True
    if seconds < _LEAST_TRIAL_SECONDS or len(paces) < _LEAST_TURNS:
        return False
    before = paces[len(paces) // 3 : len(paces) * 2 // 3]
    return statistics.median(before) < _UNSETTLED_FACTOR * _settled_pace(paces)


def _turns(iterations: int, turn_iterations: int) -> Iterator[int]:
    for first in range(0, iterations, turn_iterations):
        yield min(turn_iterations, iterations - first)


@dataclass(frozen=True)
class Timer:
    options: CompareOptions
    subjects: list[Subject]
    folder: Path
    is_interrupted: Callable[[], bool]

    @contextlib.contextmanager
    def _process(
        self, subject: Subject, cores: list[int], leaves_waits_out: bool
    ) -> Iterator[TimedTarget]:
        with TimedTarget(subject, self.is_interrupted) as target:
            withheld = secrets_in_parameters(subject.parameters, subject.path)
            privacy = Privacy(self.options.keeps_private, subject.environment, withheld)
            target.scrubber = privacy.scrubber
            try:
                target.launch(cores, leaves_waits_out)
                yield target
            finally:
                output = target.scrubber.output(target.output.content())
                replace_file(self.folder / f"{subject.name}.log", output)

    def try_out(self, subject: Subject, cores: list[int]) -> Trial:
        """Run a side alone to learn its pace. This also warms the file and bytecode caches."""
        began, most_iterations = time.monotonic(), self.options.iterations or 2**53
        with self._process(subject, cores, len(cores) == subject.threads == 1) as target:
            target.await_setup()
            waited_seconds = thread_times(target.pid).get(target.pid, ThreadTime()).waiting_seconds
            setup_seconds = time.monotonic() - began - waited_seconds
            # The first iteration may load a model, and says nothing of the rest.
            firsts, paces, done = [0], [target.take_turn(1, is_timed=False)], 1
            times_before, began = thread_times(target.pid), time.monotonic()
            seconds, count = 0.0, subject.threads
            while done < most_iterations and not _has_seen_enough(paces, seconds):
                count = min(count, most_iterations - done)
                taken = target.take_turn(count, is_timed=False)
                firsts.append(done)
                paces.append(taken / count)
                done, seconds = done + count, seconds + taken
                fitting = min(4 * count, int(_TURN_SECONDS / paces[-1]), _MOST_TURN_ITERATIONS)
                count = max(subject.threads, fitting)
            least_busy_seconds = _BUSY_SHARE * (time.monotonic() - began)
            pace = _settled_pace(paces)
            trial = Trial(
                setup_seconds=setup_seconds,
                iteration_seconds=pace,
                warmup_iterations=next(
                    first
                    for first, each in zip(firsts, paces, strict=True)
                    if each < _UNSETTLED_FACTOR * pace
                ),
                busy_threads=sum(
                    sum(times) - sum(times_before.get(thread, ())) > least_busy_seconds
                    for thread, times in thread_times(target.pid).items()
                ),
                peak_rss_bytes=target.peak_rss_bytes,
                has_children=target.has_children,
            )
            target.tear_down()
        return trial

    def plan(self, trials: list[Trial], cores: list[int]) -> Timing:
        options = self.options
        threads = max(each.threads or 1 for _, each in options.sides().values())
        pace = max(each.iteration_seconds for each in trials)
        turn = min(math.ceil(_TURN_SECONDS / pace), _MOST_TURN_ITERATIONS)
        if threads > 1:
            turn = max(turn, _TURN_ITERATIONS_PER_THREAD * threads)
        warmup = options.warmup_iterations
        if warmup is None:
            seen = max(each.warmup_iterations for each in trials)
            # The faster side's count could take the slower side for ever.
            seen = min(seen, int(_MOST_TRIAL_SECONDS / pace))
            warmup = max(seen, _LEAST_WARMUP_ITERATIONS, int(_LEAST_WARMUP_SECONDS / pace))
            warmup = min(warmup, (options.iterations or 2 * warmup) // 2)
        seconds = max(each.setup_seconds for each in trials)
        seconds = min(max(seconds, _LEAST_TIMED_SECONDS), _MOST_TIMED_SECONDS)
        timed = turn * max(_LEAST_TURNS, round(seconds / pace / turn))
        room_bytes = _MEMORY_SHARE_FOR_BOTH * (memory_limit_bytes() or math.inf)
        fit_together = sum(each.peak_rss_bytes for each in trials) < room_bytes
        has_children = any(each.has_children for each in trials)
        return Timing(
            cores=sorted(cores),
            warmup_iterations=warmup,
            timed_iterations=options.iterations - warmup if options.iterations else timed,
            turn_iterations=turn,
            together=fit_together and not options.one_at_a_time,
            # Otherwise a wait may be for the scenario's own work.
            waits_left_out=len(cores) == threads == 1 and not has_children,
        )

    def _time(self, subjects: list[Subject], timing: Timing) -> dict[str, Figures]:
        with contextlib.ExitStack() as stack:
            targets = [
                stack.enter_context(self._process(subject, timing.cores, timing.waits_left_out))
                for subject in subjects
            ]
            # They set up at once. One after the other, they get pages of different quality,
            # and MiniLM then runs some 4% slower in the first.
            for target in targets:
                target.await_setup()
            for iterations, is_timed in (
                (timing.warmup_iterations, False),
                (timing.timed_iterations, True),
            ):
                for count in _turns(iterations, timing.turn_iterations):
                    for target in targets:
                        target.take_turn(count, is_timed)
                    targets.reverse()  # so that a steady drift favours neither
            return {target.subject.name: target.finish() for target in targets}

    def time_pair(self, number: int, timing: Timing) -> dict[str, Figures]:
        subjects = self.subjects[:: -1 if number % 2 else 1]
        if timing.together:
            return self._time(subjects, timing)
        return self._time(subjects[:1], timing) | self._time(subjects[1:], timing)
