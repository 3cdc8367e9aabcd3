"""The target's life: load, set up, soak, answer the supervisor's questions, tear down."""

import contextlib
import ctypes
import faulthandler
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .channel import DUMP_SIGNAL, ORDERS, POLL_SECONDS, REQUEST, Channel
from .drivers import Driver, ScenarioError, ThreadedDriver
from .guest import answer_request, thread_names
from .messages import Failed, Finished, InputsNamed, Invalid, Loaded, Measured, Orders
from .probe import Probe
from .scenario import InvalidScenarioError, Scenario, load_scenario
from .trials import TrialRunner
from .unpatched import real

_PR_SET_PDEATHSIG = 1
# Kept between the soft and the hard limit, for when the scenario has used up all the others.
_SPARE_DESCRIPTORS = 16
_EXTRA_WINDOW_NS = 100_000_000


def receive_orders(channel: Channel) -> Orders:
    """Wait for the orders, and prepare this process to carry them out."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    orders = Orders(*channel.receive(ORDERS))
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL, chain=False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard - _SPARE_DESCRIPTORS), hard))
    sys.argv[:] = [orders.scenario]
    return orders


def describe_error(
    error: BaseException, stage: str, iteration: int | None, hidden_paths: list[str]
) -> Failed:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame for frame in summary.stack if not any(path in frame.filename for path in hidden_paths)
    ]
    message = traceback.format_exception_only(error)[0].strip()
    return Failed(message, "".join(summary.format()), iteration, stage)


class _Loop(NamedTuple):
    scenario: Scenario
    state: Any
    state_name: str
    runner: Driver | ThreadedDriver

    @property
    def first_stage(self) -> str:
        return next(iter(self.scenario.stages))


class Session:
    def __init__(self, channel: Channel, probe: Probe, orders: Orders) -> None:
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
        self._channel.send(describe_error(error, stage, iteration, self._orders.hidden_paths))

    def announce(self, scenario_file: str | None) -> None:
        self._channel.send(Loaded(scenario_file))

    def run(self) -> None:
        try:
            orders = self._orders
            scenario = load_scenario(orders.scenario, orders.path, orders.parameters)
            self.announce(getattr(scenario.module, "__file__", None))
            scenario.watch_outputs(self._channel, orders.check_finite, orders.keeps_private)
            driver = Driver(self._probe, scenario)
            state = scenario.set_up(driver.complete)
            if names := scenario.name_inputs(state):
                self._channel.send(InputsNamed(names))
        except InvalidScenarioError as error:
            self._channel.send(Invalid(str(error)))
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
        orders, probe, channel = self._orders, self._probe, self._channel
        channel.end_if_forked()
        self.is_soaking = True
        driver = driver or Driver(probe, scenario)
        runner: Driver | ThreadedDriver = driver
        trials = TrialRunner(channel, scenario, driver, state)
        if orders.threads > 1:
            runner = ThreadedDriver(probe, lambda: Driver(probe, scenario), orders.threads)
        loop = _Loop(scenario, state, state_name, runner)
        while True:
            can_go_on = self._measure(loop)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            channel.send(Measured(_lift_descriptor_limit(), thread_names()))
            self._answer(loop, can_go_on)
            if not probe.await_resumption(lambda: trials.run_if_asked(probe.iterations_begun())):
                break
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        self.is_soaking = False

    def _measure(self, loop: _Loop) -> bool:
        """Run the loop until the supervisor stops it, and say whether it could go on."""
        orders, channel, can_go_on = self._orders, self._channel, True

        def run_windows(next_window: Callable[[], bool]) -> None:
            def next_window_here() -> bool:
                channel.end_if_forked()
                return next_window()

            if next_window():
                loop.runner.run_windows(loop.state, next_window_here)

        try:
            self._probe.run_loop(run_windows, loop.first_stage, orders.iterations, orders.seconds)
        except ScenarioError as error:
            can_go_on = False
            self._report_failure(error, error.stage)
        return can_go_on

    def _answer(self, loop: _Loop, can_go_on: bool) -> None:
        probe, channel, scenario = self._probe, self._channel, loop.scenario

        def run_more(iterations: int, end_ns: int) -> int:
            begun = probe.iterations_begun()
            probe.open_window(begun + iterations, end_ns, loop.first_stage)
            loop.runner.run_window(loop.state)
            channel.end_if_forked()
            return probe.iterations_begun() - begun

        # The children are inspected first, and work only while the scenario gives them work.
        while (wanted := probe.iterations_wanted()) >= 0:
            try:
                end_ns = real.monotonic_ns() + _EXTRA_WINDOW_NS
                if not (wanted and can_go_on and run_more(wanted, end_ns)):
                    real.sleep(POLL_SECONDS)
            except ScenarioError:  # it may not be written to go past its length
                channel.end_if_forked()
                can_go_on = False
        if channel.has(REQUEST):
            code = scenario.module, {loop.state_name: loop.state}, scenario.stages
            channel.send(answer_request(channel, *code, run_more if can_go_on else None))


def _lift_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft


@contextlib.contextmanager
def open_session(mailbox: str) -> Iterator[tuple[Session, Orders]]:
    channel = Channel(mailbox)
    orders = receive_orders(channel)
    probe = Probe()
    probe.spare_shared_pages()
    probe.mark_stage("setup")
    yield Session(channel, probe, orders), orders
    channel.send(Finished())


def main(mailbox: str) -> None:
    with open_session(mailbox) as (session, _):
        session.run()
