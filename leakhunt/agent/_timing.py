"""Runs the scenario without the probe, a turn at a time, and says how long each turn took."""

import json
import os
import resource
import time
from collections import Counter
from typing import Any

from ._channel import ANSWERS, ORDERS, STAGES, TURNS, Channel
from ._drivers import Crew, Driver, ScenarioError
from ._scenario import InvalidScenarioError, Scenario, load_scenario
from ._session import describe_error, prepare_process
from ._stopwatch import CoreWaits, Stopwatch

# Durations are tallied to within 1%, so that the tally stays small however long the run.
_KEPT_BITS = 7


def _rounded(nanoseconds: int) -> int:
    dropped = max(0, nanoseconds.bit_length() - _KEPT_BITS)
    return (nanoseconds >> dropped << dropped) + (1 << dropped) // 2


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class _Pipes:
    """Opened for each message: a scenario may close any descriptor."""

    def __init__(self, spool: str) -> None:
        self._spool = spool
        self._pid = os.getpid()

    def answer(self, subject: str, **content: object) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # a forked child that has unwound into its parent's loop
        with open(os.path.join(self._spool, ANSWERS), "w", encoding="ascii") as pipe:
            pipe.write(json.dumps({"subject": subject, **content}) + "\n")

    def await_turn(self) -> Any:
        with open(os.path.join(self._spool, TURNS), "rb") as pipe:
            return json.loads(pipe.readline())


class _Turns:
    def __init__(self, scenario: Scenario, orders: dict[str, Any]) -> None:
        self._scenario = scenario
        self._waits = CoreWaits() if orders["leaves_waits_out"] else None
        self._stopwatches: list[Stopwatch] = []
        self.driver = self._new_driver()
        self._runner: Driver | Crew = self.driver
        if orders["threads"] > 1:
            self._runner = Crew(self._stopwatches[0], self._new_driver, orders["threads"])
        self.tallies: dict[str, Counter[int]] = {stage: Counter() for stage in scenario.stages}
        self.stage_ns = dict.fromkeys(scenario.stages, 0)

    def _new_driver(self) -> Driver:
        self._stopwatches.append(Stopwatch(next(iter(self._scenario.stages))))
        return Driver(self._stopwatches[-1], self._scenario)

    def take(self, state: Any, first: int, end: int, is_timed: bool) -> dict[str, object]:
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
        return {
            "seconds": max(1, taken_ns - waited_ns) / 1e9,
            "waited_seconds": waited_ns / 1e9,
            "ran_children": _children_seconds() > children_seconds,
        }


def main(spool: str) -> None:
    orders = Channel(spool).receive(ORDERS)
    prepare_process(orders)
    os.sched_setaffinity(0, orders["cores"])
    pipes, stage, hidden = _Pipes(spool), "setup", orders["hidden_paths"]
    try:
        scenario = load_scenario(orders["scenario"], orders["path"], orders["parameters"])
        turns = _Turns(scenario, orders)
        state = scenario.set_up(turns.driver.complete)
        pipes.answer("ready")
        while turn := pipes.await_turn():
            pipes.answer("done", **turns.take(state, *turn))
        stage = "teardown"
        if scenario.teardown:
            turns.driver.complete(scenario.teardown(state))
        pipes.answer("finished", stage_ns=turns.stage_ns, tallies=turns.tallies)
    except InvalidScenarioError as error:
        pipes.answer("invalid", message=str(error))
    except ScenarioError as error:
        cause = error.__cause__ or error
        pipes.answer("failed", **describe_error(cause, error.stage, error.iteration, hidden))
    except BaseException as error:
        pipes.answer("failed", **describe_error(error, stage, None, hidden))
