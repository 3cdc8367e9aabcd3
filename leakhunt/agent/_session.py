"""The target's life: load, set up, soak, answer the supervisor's questions, tear down."""

import ctypes
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import traceback
from typing import Any

from ._allocator_statistics import held_bytes_reader
from ._channel import ORDERS, REQUEST, Channel
from ._drivers import Crew, Driver, ScenarioError
from ._probe import Probe
from ._scenario import InvalidScenarioError, Scenario, load_scenario
from ._windows import Windows

_PR_SET_PDEATHSIG = 1
# Kept between the soft and the hard limit, for when the scenario has used up all the others.
_SPARE_DESCRIPTORS = 16
_AGENT_FOLDER = os.path.dirname(__file__)


def _prepare_process(orders: dict[str, Any]) -> None:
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


def _describe(error: BaseException, stage: str, iteration: int | None) -> dict[str, object]:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if not frame.filename.startswith((_AGENT_FOLDER, "<frozen importlib"))
    ]
    return {
        "message": traceback.format_exception_only(error)[0].strip(),
        "details": "".join(summary.format()),
        "stage": stage,
        "iteration": iteration,
    }


class _Session:
    def __init__(self, channel: Channel, probe: Probe, orders: dict[str, Any]) -> None:
        self._channel = channel
        self._probe = probe
        self._orders = orders
        self._pid = os.getpid()

    def _report_failure(self, error: BaseException, stage: str) -> None:
        if os.getpid() != self._pid:
            # A forked child that called sys.exit has unwound into its parent's loop.
            cause = error.__cause__ if isinstance(error, ScenarioError) else error
            raise cause or error
        _lift_descriptor_limit()
        if isinstance(error, ScenarioError) and error.__cause__:
            self._channel.send("failed", **_describe(error.__cause__, error.stage, error.iteration))
        else:
            self._channel.send("failed", **_describe(error, stage, None))

    def run(self) -> None:
        self._probe.mark_stage("setup")
        try:
            scenario = load_scenario(self._orders["scenario"], self._orders["path"])
            self._channel.send("loaded", file=getattr(scenario.module, "__file__", None))
            driver = Driver(self._probe, scenario)
            state = driver.complete(scenario.setup()) if scenario.setup else None
        except InvalidScenarioError as error:
            self._channel.send("invalid", message=str(error))
            return
        except BaseException as error:
            self._report_failure(error, "setup")
            return
        self._soak(scenario, driver, state)
        if scenario.teardown:
            self._probe.mark_stage("teardown")
            try:
                driver.complete(scenario.teardown(state))
            except BaseException as error:
                self._report_failure(error, "teardown")

    def _soak(self, scenario: Scenario, driver: Driver, state: Any) -> None:
        orders, probe = self._orders, self._probe
        runner: Driver | Crew = driver
        if orders["threads"] > 1:
            runner = Crew(probe, lambda: Driver(probe, scenario), orders["threads"])
        first_stage = next(iter(scenario.stages))
        windows = Windows(probe, held_bytes_reader(orders["is_glibc"]), first_stage)
        probe.mark_stage(None)
        failed = False
        try:
            windows.run(lambda: runner.run_window(state), orders["iterations"], orders["seconds"])
        except ScenarioError as error:
            failed = True
            self._report_failure(error, error.stage)
        if os.getpid() != self._pid:
            os._exit(0)  # a forked child that returned from the scenario's function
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
            from ._inspection import inspect_after_soak

            def run_more(iterations: int, end_ns: int) -> int:
                begun = probe.iterations_begun
                probe.open_window(begun + iterations, end_ns, first_stage)
                runner.run_window(state)
                return probe.iterations_begun - begun

            try:
                answer = inspect_after_soak(request, scenario, state, None if failed else run_more)
            except Exception as error:  # it reads arbitrary objects; the verdict stands without it
                answer = {"problem": type(error).__name__}
        self._channel.send("inspected", **answer)


def _lift_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft


def main(spool: str) -> None:
    channel = Channel(spool)
    orders = channel.receive(ORDERS)
    _prepare_process(orders)
    probe = Probe()
    channel.send("started", reads_frames=probe.reads_frames)
    try:
        _Session(channel, probe, orders).run()
    finally:
        probe.leave_python_frames()
    channel.send("finished")
