"""Runs the scenario's stages in windows: plainly, on an event loop, or on several threads."""

import inspect
import os
import threading
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any, Protocol

from .channel import STAGES
from .scenario import Scenario

_NO_STAGE = STAGES.index(None)


class IterationSource(Protocol):
    """Hands out iterations and is told of stages. It is the probe, or a stopwatch in its place."""

    def next_iteration(self) -> int: ...
    def enter_stage(self, stage: int, /) -> object: ...
    def close_window(self) -> None: ...


class ScenarioError(Exception):
    """Carries the scenario's exception, as its cause, with the place where it was raised."""

    def __init__(self, stage: str, iteration: int | None = None) -> None:
        super().__init__(stage, iteration)
        self.stage = stage
        self.iteration = iteration


class Driver:
    """Runs iterations on the calling thread, which has one event loop if it needs any."""

    def __init__(self, probe: IterationSource, scenario: Scenario) -> None:
        self._probe = probe
        self._stages = [(STAGES.index(name), call) for name, call in scenario.stages.items()]
        self._is_async = any(map(inspect.iscoroutinefunction, scenario.stages.values()))
        self._loop: Any = None
        self._next_iteration = probe.next_iteration
        self._watch = watch = scenario.watch
        if watch and watch.checks_finite:
            self._add_checks(watch.check)

    def _add_checks(self, check: Callable[[object, str, int], None]) -> None:
        """Follow each stage with a check, as an unnamed stage that is neither timed nor blamed."""
        next_iteration, iteration = self._next_iteration, -1

        def note_iteration() -> int:
            nonlocal iteration
            iteration = next_iteration()
            return iteration

        def check_result(stage: str, _state: Any, result: Any) -> Any:
            check(result, stage, iteration)
            return result

        self._next_iteration = note_iteration
        self._stages = [
            each
            for stage, call in self._stages
            for each in ((stage, call), (_NO_STAGE, partial(check_result, str(STAGES[stage]))))
        ]

    def complete(self, outcome: Any) -> Any:
        if not inspect.isawaitable(outcome):
            return outcome
        if self._loop is None:
            import asyncio  # several megabytes that most scenarios do not need

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(outcome)

    def run_windows(self, state: Any, next_window: Callable[[], bool]) -> None:
        """Run the window that is open, and those that `next_window` opens, from one stack."""
        goes_on = True
        while goes_on:
            self.run_window(state)
            goes_on = next_window()

    def run_window(self, state: Any) -> None:
        try:
            if self._is_async:
                self.complete(self._run_async(state))
            else:
                self._run_plainly(state)
        except (SystemExit, KeyboardInterrupt) as error:
            # From one of the scenario's own tasks, these two go straight out of the event loop.
            self._probe.close_window()
            raise ScenarioError(str(STAGES[self._stages[0][0]])) from error
        finally:
            if self._watch:
                self._watch.publish()

    def run_chosen(self, state: Any, next_iteration: Callable[[], int]) -> None:
        """Run the iterations that this function gives, until it gives a negative one."""
        usual, self._next_iteration = self._next_iteration, next_iteration
        try:
            self.run_window(state)
        finally:
            self._next_iteration = usual

    def _run_plainly(self, state: Any) -> None:
        next_iteration, enter_stage = self._next_iteration, self._probe.enter_stage
        (first_stage, first_call), *later_stages = self._stages
        stage, i = first_stage, -1
        try:
            while (i := next_iteration()) >= 0:
                stage = first_stage
                value = first_call(state, i)
                for stage, call in later_stages:
                    # A plain wrapper, such as a decorator, can hide an async function.
                    if type(value) is CoroutineType:
                        value = self.complete(value)
                    enter_stage(stage)
                    value = call(state, value)
                if type(value) is CoroutineType:
                    self.complete(value)
                del value
        except BaseException as error:
            raise ScenarioError(str(STAGES[stage]), i) from error

    async def _run_async(self, state: Any) -> None:
        import asyncio

        first_stage = self._stages[0][0]
        stage, i = first_stage, -1
        try:
            while (i := self._next_iteration()) >= 0:
                value = i
                for stage, call in self._stages:
                    if stage != first_stage:
                        self._probe.enter_stage(stage)
                    value = call(state, value)
                    if type(value) is CoroutineType:
                        value = await value
                del value
                # Tasks that the scenario started must get to run, or they would pile up.
                await asyncio.sleep(0)
        except BaseException as error:
            raise ScenarioError(str(STAGES[stage]), i) from error


def _exit_status_for(error: BaseException | None) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code if isinstance(code, int) else int(code is not None)


class ThreadedDriver:
    """Runs iterations on threads that share the state.

    They do not meet between windows, or too few would be at work when the iterations are slow. The
    first that finds its window over takes the checkpoint, while the others are in mid-iteration.
    """

    def __init__(self, probe: IterationSource, new_driver: Callable[[], Driver], size: int) -> None:
        self._probe = probe
        # Each thread's two are held until it may start, and until it has finished. To wait at a
        # barrier would allocate, in the heap that is being measured.
        self._signals = [(threading.Lock(), threading.Lock()) for _ in range(size)]
        self._turning = threading.Lock()
        self._state: Any = None
        self._next_window: Callable[[], bool] = bool
        self._errors: list[ScenarioError] = []
        self._pid = os.getpid()
        for number, (start, finish) in enumerate(self._signals):
            start.acquire()
            finish.acquire()
            name, work = f"soak-{number + 1}", partial(self._work, new_driver(), start, finish)
            threading.Thread(target=work, name=name, daemon=True).start()

    def _goes_on(self) -> bool:
        if os.getpid() != self._pid:
            os._exit(0)  # in a forked child, no other thread waits for this one
        with self._turning:
            return not self._errors and self._next_window()

    def _work(self, driver: Driver, start: threading.Lock, finish: threading.Lock) -> None:
        while start.acquire():
            try:
                driver.run_windows(self._state, self._goes_on)
            except ScenarioError as error:
                if os.getpid() != self._pid:
                    os._exit(_exit_status_for(error.__cause__))
                with self._turning:
                    self._errors.append(error)
                    self._probe.close_window()
            finish.release()

    def run_windows(self, state: Any, next_window: Callable[[], bool]) -> None:
        self._state, self._next_window = state, next_window
        for start, _ in self._signals:
            start.release()
        for _, finish in self._signals:
            finish.acquire()
        if self._errors:
            raise self._errors.pop(0)

    def run_window(self, state: Any) -> None:
        self.run_windows(state, lambda: False)
