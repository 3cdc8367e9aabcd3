"""Passes signals on to a command, as if they had been sent to it."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from leakhunt.hunt._interruption import is_signal_ours

_PASSED_ON = (
    *(signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
    *(signal.SIGTTIN, signal.SIGTTOU, signal.SIGALRM),
)
# A terminal sends these to all of its foreground group, which the command is in too.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, signal.SIGTTIN, signal.SIGTTOU)


def _terminal_group() -> int | None:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def has_reached_command(number: int) -> bool:
    return number in _FROM_TERMINAL and _terminal_group() == os.getpgrp()


class SignalRelay:
    """SIGINT and SIGTERM are not among them: they wait until the last measurement is taken."""

    def __init__(self, send: Callable[[int], None]) -> None:
        self.has_hung_up = False
        self._send = send
        self._previous: dict[int, Any] = {}

    def _pass_on(self, number: int, _: object) -> None:
        self.has_hung_up |= number == signal.SIGHUP
        if not has_reached_command(number):
            self._send(number)

    def __enter__(self) -> "SignalRelay":
        # Under a terminal, the last two are how a background job is stopped, leakhunt included.
        job_control = (signal.SIGTTIN, signal.SIGTTOU) if _terminal_group() is not None else ()
        if threading.current_thread() is threading.main_thread():
            for number in _PASSED_ON:
                # One that is ignored, as under nohup, must stay so for the command to inherit.
                # One that our caller handles, as for a deadline by SIGALRM, is meant for it.
                if number not in job_control and is_signal_ours(number):
                    self._previous[number] = signal.signal(number, self._pass_on)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
