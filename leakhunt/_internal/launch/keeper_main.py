"""Starts a command, and adopts and reaps its orphans until none of its processes is left.

This runs as a script, on the standard library alone. Its argument is the descriptor of a socket,
from which it reads its orders, and to which it writes lines of a word and two numbers.

It is born with every signal blocked, and leaves them so. That lets it stay in leakhunt's process
group, so that job control treats the command as if leakhunt were its parent. An isolated command
has a session of its own instead, and is killed as soon as leakhunt is gone.
"""

import contextlib
import ctypes
import marshal
import os
import signal
import subprocess
import sys
import threading

STARTED = "started"  # with the command's pid
REFUSED = "refused"  # with the errno of the exec
ENDED = "ended"  # with a pid and its exit code, which is negative for a signal
FINISHED = "finished"  # no process is left

_PR_SET_CHILD_SUBREAPER = 36


def _report(channel: int, event: str, pid: int = 0, code: int = 0) -> None:
    # If leakhunt has been killed, the sweeper still needs this process to find the others.
    with contextlib.suppress(OSError):
        os.write(channel, f"{event} {pid} {code}\n".encode())


def _kill_when_closed(channel: int, command: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.read(channel, 1)
    command.kill()


def _start_command(channel: int) -> subprocess.Popen[bytes]:
    with open(channel, "rb", closefd=False) as orders:
        arguments, environment, blocked_signals, is_isolated = marshal.load(orders)
    if signal.getsignal(signal.SIGINT) == signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # If it stayed ignored, the kernel would throw the command's exit status away.
    inherited_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def restore_signals() -> None:
        signal.signal(signal.SIGCHLD, inherited_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)

    command = subprocess.Popen(
        arguments,
        env=environment,
        close_fds=False,
        start_new_session=is_isolated,
        preexec_fn=restore_signals,  # noqa: PLW1509 (this process has one thread so far)
    )
    if is_isolated:
        threading.Thread(target=_kill_when_closed, args=(channel, command), daemon=True).start()
    return command


def _main(channel: int) -> None:
    os.set_inheritable(channel, False)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        command = _start_command(channel)
    except OSError as error:
        _report(channel, REFUSED, code=error.errno or 0)
        return
    # Whoever reads the command's output must not have to wait for this process too.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {channel}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    _report(channel, STARTED, command.pid)
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command.pid or os.WIFSIGNALED(status):
                _report(channel, ENDED, pid, os.waitstatus_to_exitcode(status))
    _report(channel, FINISHED)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
