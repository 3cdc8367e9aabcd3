"""The process that an agent runs in: its start, its output and its end."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from leakhunt.allocators._catalogue import Allocator
from leakhunt.capture._interpreter import Interpreter
from leakhunt.capture._output_log import Output
from leakhunt.capture.probe._preload import AGENT_BOOT, probe_environment
from leakhunt.capture.probe._probed import ProbedProcess
from leakhunt.capture.probe._spool import Spool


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
        self.probed = ProbedProcess(self.spool / f"{self.pid}-0", self.spool)

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with self._process:  # closes the pipe, and reaps
                self.kill()
        self._spool.remove()

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal. The process is not reaped, so its id cannot yet be reused."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def follow(self, seconds: float) -> None:
        """Waits, draining the output, then reads what the probe has written."""
        assert self._process is not None
        self.output.drain(self._process.stdout, seconds)
        self.probed.catch_up()
