"""A process without the probe, which runs only during the turns that it is given."""

import contextlib
import json
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from ..agent.channel import ANSWERS, ORDERS, TURNS
from ..agent.messages import Failed, Invalid, Orders, Timed, TurnTaken
from ..allocators.catalogue import Allocator
from ..errors import UsageError
from ..judge.latency import latency_from_tally
from ..launch.cores import confine_threads
from ..launch.interpreter import Interpreter
from ..launch.output import await_readable, last_words
from ..launch.preload import agent_command
from ..launch.tree import Tree
from ..model.comparison import Figures
from ..model.launch import Status
from ..model.names import printable
from ..model.recording import Failure
from ..model.units import format_duration
from ..privacy.stored import Scrubber, secrets_in_parameters
from ..session.crashes import SignalExplainer
from ..session.limits import MemoryGuard
from ..sources import procfs
from ..sources.probe.process import decode_message, send_file

_POLL_SECONDS = 0.1
# A process that has answered for the last time gets this long to run its exit handlers.
_GRACE_SECONDS = 2.0
_Answer = TypeVar("_Answer")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What one side runs."""

    name: str  # base or new
    scenario: str
    path: str | None
    parameters: Mapping[str, str] | None
    interpreter: Interpreter
    allocator: Allocator
    environment: Mapping[str, str]
    threads: int
    stall_seconds: float
    hidden_paths: list[str]  # their frames are left out of a traceback


class EndedEarlyError(Exception):
    def __init__(self, side: str, status: Status, failure: Failure | None = None) -> None:
        super().__init__(side, status)
        self.side = side
        self.status = status
        self.failure = failure


class TimedTarget(Tree):
    """Between its turns it is stopped, so that threads that spin cannot slow the other side."""

    def __init__(self, subject: Subject, is_interrupted: Callable[[], bool]) -> None:
        super().__init__(subject.allocator, subject.environment, is_probed=False)
        self.subject = subject
        self.scrubber = Scrubber(
            os.environ, subject.environment, secrets_in_parameters(subject.parameters)
        )
        self.has_children = False
        self._is_interrupted = is_interrupted
        self._cleanup = contextlib.ExitStack()
        self._explainer = SignalExplainer()
        self._pipes = {}
        for name in (TURNS, ANSWERS):
            os.mkfifo(self.mailbox / name)
            self._pipes[name] = os.open(self.mailbox / name, os.O_RDWR)
            self._cleanup.callback(os.close, self._pipes[name])
        self._cores: list[int] = []
        self._unread = b""
        self._doing = "in setup"
        self._done = self._timed = 0
        self._seconds = self._waited_seconds = 0.0
        self._rss_bytes: list[int] = []

    def __enter__(self) -> "TimedTarget":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        super().__exit__()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.exit_code is None:
                os.killpg(self.pid, number)

    def _listen(self, seconds: float) -> bool:
        """Return whether a whole answer has come."""
        for ready in await_readable([self._pipes[ANSWERS]], seconds):
            self._unread += os.read(ready, 1 << 16)
        return b"\n" in self._unread

    def _fail(self, status: Status, failure: Failure) -> NoReturn:
        failure.message = self.scrubber.text(printable(failure.message))
        failure.details = self.scrubber.text(printable(failure.details))
        raise EndedEarlyError(self.subject.name, status, failure)

    def _fail_with_output(self, status: Status, reason: str) -> NoReturn:
        details = last_words(self.output.content(), self.subject.hidden_paths)
        self._fail(status, Failure(f"{reason} {self._doing}", details))

    def _check_health(self, code: int | None, deadline: float) -> None:
        if self._guard.is_exceeded:
            self._fail_with_output("over-limit", self._guard.reason("RSS"))
        if code is not None and code < 0:
            cause = self._explainer.cause_of(-code)
            self._fail_with_output("crashed", f"the process was ended {cause}")
        if code is not None:
            self._fail_with_output("crashed", f"the process exited by itself with status {code}")
        if self.is_lost:
            self.processes()  # which says so
        if time.monotonic() > deadline:
            self.print_stacks()
            patience = format_duration(self.subject.stall_seconds)
            self._fail_with_output("stalled", f"nothing happened for {patience}")

    def _await_answer(self, expected: type[_Answer]) -> _Answer:
        deadline = time.monotonic() + self.subject.stall_seconds
        while b"\n" not in self._unread:
            if self._is_interrupted():
                raise EndedEarlyError(self.subject.name, "interrupted")
            code = self.exit_code  # first, since an answer may come just before the exit
            if not self._listen(_POLL_SECONDS) or self._guard.is_exceeded:
                self._check_health(code, deadline)
        line, _, self._unread = self._unread.partition(b"\n")
        answer = decode_message(line)
        if isinstance(answer, Invalid):
            raise UsageError(self.scrubber.text(answer.message))
        if isinstance(answer, Failed):
            self._fail("failed", Failure(*answer))
        assert isinstance(answer, expected)
        return answer

    def _ask(self, turn: tuple[int, int, bool] | None, expected: type[_Answer]) -> _Answer:
        os.write(self._pipes[TURNS], json.dumps(turn).encode() + b"\n")
        self._signal(signal.SIGCONT)
        return self._await_answer(expected)

    def launch(self, cores: list[int], leaves_waits_out: bool) -> None:
        subject, self._cores = self.subject, cores
        scenario = subject.scenario, subject.path, subject.parameters, subject.threads
        orders = Orders(*scenario, subject.hidden_paths, harness=(cores, leaves_waits_out))
        send_file(self.mailbox, ORDERS, orders)
        self.start(agent_command(subject.interpreter, "timing", str(self.mailbox)))
        self._guard = MemoryGuard(
            None,
            lambda with_files, _: procfs.resident_bytes(self.pid, with_files),
            lambda: self.signal_command(signal.SIGKILL),
        )
        self._cleanup.enter_context(self._guard)

    def await_setup(self) -> None:
        self._await_answer(TurnTaken)
        self._signal(signal.SIGSTOP)
        confine_threads(self.pid, self._cores)

    def take_turn(self, iterations: int, is_timed: bool) -> float:
        """Runs the next iterations, and returns the seconds that they took."""
        first, self._done = self._done, self._done + iterations
        self._doing = f"in iterations {first:,} to {self._done - 1:,}"
        answer = self._ask((first, self._done, is_timed), TurnTaken)
        self._signal(signal.SIGSTOP)
        rss_bytes = procfs.resident_bytes(self.pid, with_files=True)
        if is_timed:
            self._timed += iterations
            self._seconds += answer.seconds
            self._waited_seconds += answer.waited_seconds
            self._rss_bytes.append(rss_bytes)
        else:
            confine_threads(self.pid, self._cores)  # a pool may start at its first use
            self.has_children |= answer.ran_children or procfs.has_children(self.pid)
        return answer.seconds

    @property
    def peak_rss_bytes(self) -> int:
        return procfs.memory_status(self.pid).get("VmHWM", 0)

    def tear_down(self) -> Timed:
        self._doing = "in teardown"
        answer = self._ask(None, Timed)
        self.wait(_GRACE_SECONDS, until=lambda: self.has_exited)
        return answer

    def finish(self) -> Figures:
        peak_rss_bytes = max(self.peak_rss_bytes, *self._rss_bytes)
        answer = self.tear_down()
        latency = []
        for stage, tally in answer.tallies.items():
            latency.append(latency_from_tally(stage, list(tally), list(tally.values())))
            latency[-1].mean_seconds = answer.stage_ns[stage] / self._timed / 1e9
        return Figures(
            iterations=self._timed,
            iterations_per_second=self._timed / self._seconds,
            latency=latency,
            steady_rss=int(statistics.median(self._rss_bytes[len(self._rss_bytes) * 3 // 4 :])),
            peak_rss=peak_rss_bytes,
            waited_seconds=self._waited_seconds,
        )
