"""Runs a scenario without the probe, a turn at a time, and times its stages."""

import contextlib
import json
import os
import resource
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .channel import ANSWERS, STAGES, TURNS, Channel
from .drivers import Driver, ScenarioError, ThreadedDriver
from .messages import Invalid, Message, Timed, TurnTaken
from .scenario import InvalidScenarioError, Scenario, load_scenario
from .session import describe_error, receive_orders

# Losing the core costs more than this, so a shorter stage need not pay to ask whether it did.
_SHORTEST_WAIT_NS = 250_000
# Durations are tallied to within 1%, so that the tally stays small however long the run.
_KEPT_BITS = 7


class CoreWaits:
    """Measures how long this thread was ready to run while another program had its one core."""

    def __init__(self) -> None:
        self._file = -1
        self._first = self._last = (0, 0)

    def _read(self) -> tuple[int, int]:
        # The clock comes first: the kernel is apt to take the core away in the calls after it.
        idle_ns = time.perf_counter_ns() - time.process_time_ns()
        try:
            return int(os.pread(self._file, 96, 0).split()[1]), idle_ns
        except (OSError, IndexError, ValueError):  # the scenario may close any descriptor
            return self._last[0], idle_ns

    def _since(self, before: tuple[int, int]) -> int:
        """Return the wait since `before`. Waiting for the process's own threads does not count."""
        self._last = self._read()
        return max(0, min(self._last[0] - before[0], self._last[1] - before[1]))

    def start(self) -> None:
        with contextlib.suppress(OSError):  # a kernel without scheduler statistics
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._first = self._last = self._read()

    def since_last_asked_ns(self) -> int:
        return self._since(self._last)

    def stop(self) -> int:
        """Stop measuring, and return the whole wait in nanoseconds."""
        waited_ns = self._since(self._first)
        with contextlib.suppress(OSError):
            os.close(self._file)
        self._file = -1
        return waited_ns


class Stopwatch:
    """Times one thread's stages. All threads share one iterator, so each `i` is run once."""

    def __init__(self, first_stage: str) -> None:
        self._first_stage = STAGES.index(first_stage)
        self.open_window(iter(()), None)

    def open_window(self, iterations: Iterator[int], waits: CoreWaits | None) -> None:
        self._iterations = iterations
        self._waits = waits
        self.nanoseconds = [array("q") for _ in STAGES]  # the first is time outside any stage
        self._stage = 0
        self._began_ns = time.perf_counter_ns()

    def close_window(self) -> None:
        for _ in self._iterations:
            pass

    def enter_stage(self, stage: int) -> None:
        taken_ns = time.perf_counter_ns() - self._began_ns
        if taken_ns > _SHORTEST_WAIT_NS and self._waits:
            taken_ns = max(0, taken_ns - self._waits.since_last_asked_ns())
        self.nanoseconds[self._stage].append(taken_ns)
        self._stage = stage
        self._began_ns = time.perf_counter_ns()

    def next_iteration(self) -> int:
        i = next(self._iterations, -1)
        self.enter_stage(self._first_stage if i >= 0 else 0)
        return i


def _rounded(nanoseconds: int) -> int:
    dropped = max(0, nanoseconds.bit_length() - _KEPT_BITS)
    return (nanoseconds >> dropped << dropped) + (1 << dropped) // 2


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class _Pipes:
    """Talks to the supervisor. A scenario may close any descriptor, so none is kept open."""

    def __init__(self, mailbox: str) -> None:
        self._mailbox = mailbox
        self._pid = os.getpid()

    def answer(self, message: Message) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # a forked child that has unwound into its parent's loop
        with open(os.path.join(self._mailbox, ANSWERS), "w", encoding="ascii") as pipe:
            pipe.write(json.dumps((type(message).__name__, message)) + "\n")

    def await_turn(self) -> Any:
        with open(os.path.join(self._mailbox, TURNS), "rb") as pipe:
            return json.loads(pipe.readline())


class _Turns:
    def __init__(self, scenario: Scenario, threads: int, leaves_waits_out: bool) -> None:
        self._scenario = scenario
        self._waits = CoreWaits() if leaves_waits_out else None
        self._stopwatches: list[Stopwatch] = []
        self.driver = self._new_driver()
        self._runner: Driver | ThreadedDriver = self.driver
        if threads > 1:
            self._runner = ThreadedDriver(self._stopwatches[0], self._new_driver, threads)
        self.tallies: dict[str, Counter[int]] = {stage: Counter() for stage in scenario.stages}
        self.stage_ns = dict.fromkeys(scenario.stages, 0)

    def _new_driver(self) -> Driver:
        self._stopwatches.append(Stopwatch(next(iter(self._scenario.stages))))
        return Driver(self._stopwatches[-1], self._scenario)

    def take(self, state: Any, first: int, end: int, is_timed: bool) -> TurnTaken:
        waits, iterations = self._waits, iter(range(first, end))
        children_seconds = _children_seconds()
        if waits:
            waits.start()
        for stopwatch in self._stopwatches:
            stopwatch.open_window(iterations, waits)
        began_ns = time.perf_counter_ns()
        self._runner.run_window(state)
        taken_ns = time.perf_counter_ns() - began_ns
        waited_ns = waits.stop() if waits else 0
        for stopwatch in self._stopwatches if is_timed else ():
            for stage, tally in self.tallies.items():
                durations = stopwatch.nanoseconds[STAGES.index(stage)]
                self.stage_ns[stage] += sum(durations)
                tally.update(map(_rounded, durations))
        ran_children = _children_seconds() > children_seconds
        return TurnTaken(max(1, taken_ns - waited_ns) / 1e9, waited_ns / 1e9, ran_children)


def main(mailbox: str) -> None:
    orders = receive_orders(Channel(mailbox))
    cores, leaves_waits_out = orders.harness
    os.sched_setaffinity(0, cores)
    pipes, stage, hidden = _Pipes(mailbox), "setup", orders.hidden_paths
    try:
        scenario = load_scenario(orders.scenario, orders.path, orders.parameters)
        turns = _Turns(scenario, orders.threads, leaves_waits_out)
        state = scenario.set_up(turns.driver.complete)
        pipes.answer(TurnTaken())
        while turn := pipes.await_turn():
            pipes.answer(turns.take(state, *turn))
        stage = "teardown"
        if scenario.teardown:
            turns.driver.complete(scenario.teardown(state))
        pipes.answer(Timed(turns.stage_ns, {**turns.tallies}))
    except InvalidScenarioError as error:
        pipes.answer(Invalid(str(error)))
    except ScenarioError as error:
        pipes.answer(describe_error(error.__cause__ or error, error.stage, error.iteration, hidden))
    except BaseException as error:
        pipes.answer(describe_error(error, stage, None, hidden))
