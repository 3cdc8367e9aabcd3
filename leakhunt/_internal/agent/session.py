"""The target's life: load, set up, soak, answer the supervisor's questions, tear down."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from .channel import ORDERS, REQUEST, Channel
from .drivers import Crew, Driver, ScenarioError
from .probe import Probe
from .scenario import InvalidScenarioError, Scenario, load_scenario
from .unpatched import real
from .windows import Windows

_PR_SET_PDEATHSIG = 1
# Kept between the soft and the hard limit, for when the scenario has used up all the others.
_SPARE_DESCRIPTORS = 16


def prepare_process(orders: dict[str, Any]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != orders["supervisor_pid"]:
        os._exit(1)
    # Programs that the scenario starts get the allocator, and not the probe.
    del os.environ["LEAKHUNT_SPOOL"], os.environ["LD_PRELOAD"]
    if orders["preload"]:
        os.environ["LD_PRELOAD"] = orders["preload"]
    faulthandler.enable()
    faulthandler.register(orders["dump_signal"], chain=False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard - _SPARE_DESCRIPTORS), hard))
    sys.argv[:] = [orders["scenario"]]


def describe_error(
    error: BaseException, stage: str, iteration: int | None, hidden_paths: list[str]
) -> dict[str, object]:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame for frame in summary.stack if not any(path in frame.filename for path in hidden_paths)
    ]
    return {
        "message": traceback.format_exception_only(error)[0].strip(),
        "details": "".join(summary.format()),
        "stage": stage,
        "iteration": iteration,
    }


class Session:
    def __init__(self, channel: Channel, probe: Probe, orders: dict[str, Any]) -> None:
        self._channel = channel
        self._probe = probe
        self._orders = orders
        self._pid = real.getpid()
        self.is_soaking = False

    def _report_failure(self, error: BaseException, stage: str) -> None:
        if real.getpid() != self._pid:
            # A forked child that called sys.exit has unwound into its parent's loop.
            cause = error.__cause__ if isinstance(error, ScenarioError) else error
            raise cause or error
        _lift_descriptor_limit()
        iteration = None
        if isinstance(error, ScenarioError) and error.__cause__:
            stage, iteration, error = error.stage, error.iteration, error.__cause__
        hidden_paths = self._orders["hidden_paths"]
        self._channel.send("failed", **describe_error(error, stage, iteration, hidden_paths))

    def announce(self, scenario_file: str | None) -> None:
        self._channel.send("loaded", file=scenario_file)

    def run(self) -> None:
        try:
            orders = self._orders
            scenario = load_scenario(orders["scenario"], orders["path"], orders["parameters"])
            self.announce(getattr(scenario.module, "__file__", None))
            scenario.watch_outputs(
                self._channel, self._orders["check_finite"], self._orders["keeps_private"]
            )
            driver = Driver(self._probe, scenario)
            state = scenario.set_up(driver.complete)
        except InvalidScenarioError as error:
            self._channel.send("invalid", message=str(error))
            return
        except BaseException as error:
            self._report_failure(error, "setup")
            return
        self.soak(scenario, state, driver)
        if scenario.teardown:
            self._probe.mark_stage("teardown")
            try:
                driver.complete(scenario.teardown(state))
            except BaseException as error:
                self._report_failure(error, "teardown")

    def soak(
        self,
        scenario: Scenario,
        state: Any,
        driver: Driver | None = None,
        state_name: str = "state",
    ) -> None:
        self._channel.end_if_forked()
        orders, probe = self._orders, self._probe
        self.is_soaking = True
        runner: Driver | Crew = driver or Driver(probe, scenario)
        if orders["threads"] > 1:
            runner = Crew(probe, lambda: Driver(probe, scenario), orders["threads"])
        first_stage = next(iter(scenario.stages))
        windows = Windows(probe, first_stage)
        probe.mark_stage(None)
        failed = False

        def run_window() -> None:
            runner.run_window(state)
            self._channel.end_if_forked()

        try:
            windows.run(run_window, orders["iterations"], orders["seconds"])
        except ScenarioError as error:
            failed = True
            self._report_failure(error, error.stage)
        self._channel.send(
            "measured",
            descriptor_limit=_lift_descriptor_limit(),
            collector_enabled=gc.isenabled() and gc.get_threshold()[0] > 0,
            thread_names={str(each.native_id): each.name for each in threading.enumerate()},
        )
        request = self._channel.receive(REQUEST)
        answer: dict[str, object] = {}
        if request["sites"] or request["tracemalloc"]:
            # Imported only now, so that none of it is in the measurement.
            from .holders.budget import Budget

            budget = Budget(request["room_bytes"])  # first, so that it counts the next import
            from .holders.search import Subject, inspect_after_soak

            def run_more(iterations: int, end_ns: int) -> int:
                begun = probe.iterations_begun
                probe.open_window(begun + iterations, end_ns, first_stage)
                run_window()
                return probe.iterations_begun - begun

            try:
                subject = Subject(scenario.module, {state_name: state}, scenario.stages)
                answer = inspect_after_soak(request, subject, budget, None if failed else run_more)
            except Exception as error:  # it reads arbitrary objects; the verdict stands without it
                answer = {"problem": type(error).__name__}
            answer["cost"] = budget.cost()
        self._channel.send("inspected", **answer)
        self.is_soaking = False


def _lift_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft


@contextlib.contextmanager
def open_session(spool: str) -> Iterator[tuple[Session, dict[str, Any]]]:
    channel = Channel(spool)
    orders = channel.receive(ORDERS)
    prepare_process(orders)
    probe = Probe()
    channel.send("started", reads_frames=probe.reads_frames)
    probe.mark_stage("setup")
    try:
        yield Session(channel, probe, orders), orders
    finally:
        probe.leave_python_frames()
    channel.send("finished")


def main(spool: str) -> None:
    with open_session(spool) as (session, _):
        session.run()
