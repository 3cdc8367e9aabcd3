"""A process without the probe, which runs only during the turns that it is given."""

import contextlib
import json
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from leakhunt._internal.agent.channel import ANSWERS, ORDERS, TURNS
from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.latency import latency_from_tally
from leakhunt._internal.launch.cores import confine_threads
from leakhunt._internal.launch.endings import Coroner, last_words
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.launch.output import await_readable
from leakhunt._internal.launch.target import DUMP_SIGNAL, Target, agent_command
from leakhunt._internal.model.comparison import Figures
from leakhunt._internal.model.launch import Status
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.recording import Failure
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.privacy.stored import Scrubber, secrets_in_parameters
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.cgroup import memory_limit_bytes

_POLL_SECONDS = 0.1
# A process that has answered for the last time gets this long to run its exit handlers.
_GRACE_SECONDS = 2.0
_LIMIT_SHARE = 0.9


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


class TimedTarget(Target):
    """Between its turns it is stopped, so that threads that spin cannot slow the other side."""

    def __init__(self, subject: Subject, is_interrupted: Callable[[], bool]) -> None:
        super().__init__(subject.allocator, subject.environment)
        self.environment["LD_PRELOAD"] = self.preload
        self.subject = subject
        self.scrubber = Scrubber(
            os.environ, subject.environment, secrets_in_parameters(subject.parameters)
        )
        self.has_children = False
        self._is_interrupted = is_interrupted
        self._limit_bytes = memory_limit_bytes()
        self._coroner = Coroner()
        self._pipes = {}
        for name in (TURNS, ANSWERS):
            os.mkfifo(self.spool / name)
            self._pipes[name] = os.open(self.spool / name, os.O_RDWR)
        self._cores: list[int] = []
        self._unread = b""
        self._doing = "in setup"
        self._done = self._timed = 0
        self._seconds = self._waited_seconds = 0.0
        self._rss_bytes: list[int] = []

    def __enter__(self) -> "TimedTarget":
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for pipe in self._pipes.values():
            os.close(pipe)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _listen(self, seconds: float) -> bool:
        """Whether anything came, on the pipe for answers or as output."""
        assert self._process is not None
        assert self._process.stdout is not None
        answers, output = self._pipes[ANSWERS], self._process.stdout.fileno()
        ready = await_readable([answers, *[output] * self.output.is_open], seconds)
        if output in ready:
            self.output.read_from(output)
        if answers in ready:
            self._unread += os.read(answers, 1 << 16)
        return bool(ready)

    def _fail(self, status: Status, failure: Failure) -> NoReturn:
        failure.message = self.scrubber.text(printable(failure.message))
        failure.details = self.scrubber.text(printable(failure.details))
        raise EndedEarlyError(self.subject.name, status, failure)

    def _fail_with_output(self, status: Status, reason: str) -> NoReturn:
        self.follow(0.3)
        details = last_words(self.output.content(), self.subject.hidden_paths)
        self._fail(status, Failure(f"{reason} {self._doing}", details))

    def _check_health(self, deadline: float) -> None:
        if (code := self.exit_code) is not None and code < 0:
            cause = self._coroner.cause_of(-code)
            self._fail_with_output("crashed", f"the process was ended {cause}")
        if code is not None:
            self._fail_with_output("crashed", f"the process exited by itself with status {code}")
        if time.monotonic() > deadline:
            self.print_stacks()
            patience = format_duration(self.subject.stall_seconds)
            self._fail_with_output("stalled", f"nothing happened for {patience}")
        self._check_rss()

    def _check_rss(self) -> int:
        rss_bytes = procfs.memory_status(self.pid).get("VmRSS", 0)
        if self._limit_bytes and rss_bytes > _LIMIT_SHARE * self._limit_bytes:
            self.kill()
            limit = format_size(self._limit_bytes)
            self._fail_with_output("over-limit", f"RSS reached the memory limit of {limit}")
        return rss_bytes

    def _await_answer(self) -> dict[str, Any]:
        began = checked = time.monotonic()
        while b"\n" not in self._unread:
            if self._is_interrupted():
                raise EndedEarlyError(self.subject.name, "interrupted")
            if time.monotonic() - checked >= _POLL_SECONDS:
                checked = time.monotonic()
                # An answer that came just before the exit must not be taken for a crash.
                if self.exit_code is not None and self._listen(0) and b"\n" in self._unread:
                    break
                self._check_health(began + self.subject.stall_seconds)
            self._listen(_POLL_SECONDS)
        line, _, self._unread = self._unread.partition(b"\n")
        answer: dict[str, Any] = json.loads(line)
        subject = answer.pop("subject")
        if subject == "invalid":
            raise UsageError(self.scrubber.text(printable(answer["message"])))
        if subject == "failed":
            self._fail("failed", Failure(**answer))
        return answer

    def _ask(self, turn: tuple[int, int, bool] | None) -> dict[str, Any]:
        os.write(self._pipes[TURNS], json.dumps(turn).encode() + b"\n")
        self._signal(signal.SIGCONT)
        return self._await_answer()

    def launch(self, cores: list[int], leaves_waits_out: bool) -> None:
        subject, self._cores = self.subject, cores
        orders = {
            "scenario": subject.scenario,
            "path": subject.path,
            "parameters": subject.parameters,
            "threads": subject.threads,
            "cores": cores,
            "leaves_waits_out": leaves_waits_out,
            "preload": self.preload,
            "hidden_paths": subject.hidden_paths,
            "supervisor_pid": os.getpid(),
            "dump_signal": DUMP_SIGNAL,
        }
        self.start(agent_command(subject.interpreter, "timing", str(self.spool)))
        self.probed.send(ORDERS, orders)

    def await_setup(self) -> None:
        self._await_answer()
        self._signal(signal.SIGSTOP)
        confine_threads(self.pid, self._cores)

    def take_turn(self, iterations: int, is_timed: bool) -> float:
        """Runs the next iterations, and returns the seconds that they took."""
        first, self._done = self._done, self._done + iterations
        self._doing = f"in iterations {first:,} to {self._done - 1:,}"
        answer = self._ask((first, self._done, is_timed))
        self._signal(signal.SIGSTOP)
        rss_bytes = self._check_rss()
        if is_timed:
            self._timed += iterations
            self._seconds += answer["seconds"]
            self._waited_seconds += answer["waited_seconds"]
            self._rss_bytes.append(rss_bytes)
        else:
            confine_threads(self.pid, self._cores)  # a pool may start at its first use
            self.has_children |= answer["ran_children"] or procfs.has_children(self.pid)
        return float(answer["seconds"])

    @property
    def peak_rss_bytes(self) -> int:
        return procfs.memory_status(self.pid).get("VmHWM", 0)

    def tear_down(self) -> dict[str, Any]:
        self._doing = "in teardown"
        answer = self._ask(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.exit_code is None and time.monotonic() < deadline:
            self._listen(0.005)
        return answer

    def finish(self) -> Figures:
        peak_rss_bytes = max(self.peak_rss_bytes, *self._rss_bytes)
        answer = self.tear_down()
        latency = []
        for stage, tally in answer["tallies"].items():
            latency.append(latency_from_tally(stage, list(map(int, tally)), list(tally.values())))
            latency[-1].mean_seconds = answer["stage_ns"][stage] / self._timed / 1e9
        return Figures(
            iterations=self._timed,
            iterations_per_second=self._timed / self._seconds,
            latency=latency,
            steady_rss=int(statistics.median(self._rss_bytes[len(self._rss_bytes) * 3 // 4 :])),
            peak_rss=peak_rss_bytes,
            waited_seconds=self._waited_seconds,
        )
