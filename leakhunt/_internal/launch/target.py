"""The process that an agent runs in: its start, its output and its end."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping

from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.launch.output import Output
from leakhunt._internal.launch.preload import AGENT_BOOT, probe_environment
from leakhunt._internal.launch.spool import Spool
from leakhunt._internal.sources.probe.process import ProbedProcess

DUMP_SIGNAL = signal.SIGRTMIN + 9  # at which the agent's faulthandler prints each thread's stack
# They come at once, unless the machine is busy or the scenario has blocked the signal.
_DUMP_SECONDS, _DUMP_POLL_SECONDS = 3.0, 0.2


def agent_command(interpreter: Interpreter, module: str, argument: str) -> list[str]:
    return [interpreter.executable, str(AGENT_BOOT), module, argument]


class Target:
    """Use it in a `with`, which ends the process and all that it started."""

    def __init__(self, allocator: Allocator, environment: Mapping[str, str]) -> None:
        self.output = Output()
        self._spool = Spool()
        self.spool = self._spool.path
        self._process: subprocess.Popen[bytes] | None = None
        self.environment, self.preload = probe_environment(allocator, environment, self.spool)
        self.environment |= self._spool.mark

    def start(self, command: list[str]) -> None:
        # In a session of its own, Ctrl-C reaches only the supervisor, which then stops it in order.
        self._process = process = subprocess.Popen(
            command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = process.pid
        self._spool.claim_session(self.pid)
        self.probed = ProbedProcess(self.spool / f"{self.pid}-0", self.spool)

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with self._process:  # closes the pipe, and reaps
                self.kill()
                self._spool.kill_leftovers()
        self._spool.remove()

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal. The process is not reaped, so its id cannot yet be reused."""
        try:
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError as error:
            raise LeakhuntError(
                "The soaked process was reaped before leakhunt could learn how it ended. Start "
                "leakhunt from a program that neither ignores SIGCHLD nor waits for every child."
            ) from error
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    @property
    def spool_trouble(self) -> str:
        return (
            f"The probe could not write to {self.spool}, which is full or gone. Free some space "
            "there, and soak again."
        )

    @property
    def is_spool_unwritable(self) -> bool:
        return self._spool.lacks_room()

    def check_room(self) -> None:
        """For a probe that has shared no tables."""
        if self._spool.lacks_room(is_for_tables=True):
            raise LeakhuntError(self.spool_trouble)

    def print_stacks(self) -> None:
        """Into its output."""
        before = shown = self.output.content()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, DUMP_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        while self.exit_code is None and time.monotonic() < deadline:
            self.follow(_DUMP_POLL_SECONDS)
            earlier, shown = shown, self.output.content()
            if before != shown == earlier:
                return

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def follow(self, seconds: float) -> None:
        """Waits, draining the output, then reads what the probe has written."""
        assert self._process is not None
        self.output.drain(self._process.stdout, seconds)
        self.probed.catch_up()
