"""Runs a command under a keeper process, whose descendants are exactly the command's processes.

A daemon's parent exits, so only a subreaper can keep it in sight. leakhunt cannot be that
subreaper itself: it may have other children, such as a sidecar that a shell started before it
exec'ed leakhunt, and nothing would tell their orphans from the command's.
"""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence

import psutil

from ..errors import LeakhuntError, UsageError
from . import keeper_main
from .spool import Spool

# A process that forks and exits at once can slip through a scan of /proc, which is then repeated.
_RESCAN_SECONDS, _RESCAN_PAUSE_SECONDS = 2.0, 0.005
KEEPER_LOST = (
    "The process that keeps track of the command has ended early. Check what killed it, and run "
    "it again."
)


def _is_running(process: psutil.Process) -> bool:
    """A process whose main thread has exited looks like a zombie while other threads run."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _inheritable_descriptors() -> list[int]:
    """Return those above the standard three that the command would have if it ran alone."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one was the listing's own
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


class Keeper:
    """Starts the keeper. `on_signal` gets the pid and signal of each orphan that a signal ends."""

    def __init__(
        self,
        spool: Spool,
        logs_output: bool,
        is_isolated: bool,
        on_signal: Callable[[int, int], None],
    ) -> None:
        self.command_pid = 0
        self.zombie_count = 0  # as of the last call to `running`
        self.exit_code: int | None = None  # the command's own; negative for a signal
        self._spool = spool
        self._is_isolated = is_isolated
        self._on_signal = on_signal
        self._command: psutil.Process | None = None
        self._refusal_errno: int | None = None
        self._has_finished = self._has_gone = False
        self._unread = b""
        self._channel, its_end = socket.socketpair()
        self._channel.setblocking(True)  # whatever default timeout the caller has set
        its_end.setblocking(True)
        blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._blocked_signals = list(map(int, blocked_signals))
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper_main.__file__, str(its_end.fileno())],
                env={**os.environ, **spool.keeper_mark},
                stdin=subprocess.DEVNULL if is_isolated else None,
                stdout=subprocess.PIPE if logs_output else None,
                stderr=subprocess.STDOUT if logs_output else None,
                # With close_fds=False, glibc's posix_spawn would leave its own signals ignored.
                pass_fds=[its_end.fileno(), *([] if is_isolated else _inheritable_descriptors())],
                start_new_session=is_isolated,
            )
        finally:
            its_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
        self._ancestor = psutil.Process(self.process.pid)

    def start_command(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        orders = (
            list(map(os.fsencode, command)),
            {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
            self._blocked_signals,
            self._is_isolated,
        )
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(marshal.dumps(orders))
        while not (self.command_pid or self._has_gone):
            self._receive()
        if self._refusal_errno is not None:
            cause = os.strerror(self._refusal_errno)
            raise UsageError(f"Cannot run {command[0]}: {cause}. Check its path.")
        if not self.command_pid:
            raise LeakhuntError(KEEPER_LOST)

    def _receive(self, flags: int = 0) -> None:
        try:
            data = self._channel.recv(1 << 16, flags)
        except ConnectionError:
            data = b""
        self._has_gone = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        for event, pid, code in map(bytes.split, lines):
            self._take(event.decode(), int(pid), int(code))

    def _take(self, event: str, pid: int, code: int) -> None:
        if event == keeper_main.STARTED:
            self.command_pid = pid
            with contextlib.suppress(psutil.NoSuchProcess):
                self._command = psutil.Process(pid)
        elif event == keeper_main.REFUSED:
            self._refusal_errno = code
        elif event == keeper_main.FINISHED:
            self._has_finished = True
        elif pid == self.command_pid and self.exit_code is None:
            self.exit_code = code
        elif code < 0:
            self._on_signal(pid, -code)

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while not self._has_gone:
                self._receive(socket.MSG_DONTWAIT)

    @property
    def is_lost(self) -> bool:
        return self._has_gone and not self._has_finished

    def _candidates(self) -> list[psutil.Process]:
        if not self.is_lost:
            with contextlib.suppress(psutil.NoSuchProcess):
                return self._ancestor.children(recursive=True)
            return []
        marked = []
        for pid in self._spool.leftover_pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                marked.append(psutil.Process(pid))
        return marked

    def running(self, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Return the processes that still run. Without the keeper, only marked ones are known.

        If all of `known` still run, they are returned without a search of the machine for others.
        """
        deadline = time.monotonic() + _RESCAN_SECONDS
        while True:
            self.catch_up()
            if self._has_finished:
                return []
            if known and all(map(_is_running, known)):
                return list(known)
            candidates = self._candidates()
            running = list(filter(_is_running, candidates))
            self.zombie_count = len(candidates) - len(running)
            if running or self.is_lost or time.monotonic() > deadline:
                return running
            time.sleep(_RESCAN_PAUSE_SECONDS)

    def signal_command(self, number: int) -> None:
        """Signal the command's own process. psutil refuses if its pid has been reused."""
        if self._command:
            with contextlib.suppress(psutil.Error):
                self._command.send_signal(number)

    def close(self) -> None:
        self._channel.close()
        with self.process:  # closes the pipe, and reaps
            self.process.kill()


class StrayReaper:
    """Reaps the children that leakhunt inherited by exec, or adopted as process 1."""

    # Only the command line turns this on. Under the API, such children are the caller's, and so
    # are their exit statuses.
    is_enabled = False

    def __init__(self, awaited_pids: Container[int]) -> None:
        self._awaited_pids = awaited_pids

    def reap(self) -> None:
        """Reap the children that have ended, up to the first that other code will wait for."""
        with contextlib.suppress(ChildProcessError):
            while self.is_enabled:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in self._awaited_pids:
                    return
                os.waitpid(ended.si_pid, 0)
