"""Turns Ctrl-C and SIGTERM into a request to stop, and passes other signals on to a command."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_PASSED_ON = (
    *(signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
    *(signal.SIGTTIN, signal.SIGTTOU, signal.SIGALRM),
)
# A terminal sends these to all of its foreground group, which the command is in too.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, signal.SIGTTIN, signal.SIGTTOU)


def _is_signal_ours(number: int) -> bool:
    """Say whether a signal is neither ignored, as under nohup, nor handled by our caller."""
    handler = signal.getsignal(number)
    is_outer = isinstance(getattr(handler, "__self__", None), Interruption)
    return is_outer or handler in (signal.SIG_DFL, signal.default_int_handler)


class Interruption:
    """Counts requests to stop. A nested one takes over the outer's count, and hands it back."""

    def __init__(self) -> None:
        self.count = 0
        self.last_signal: int | None = None
        self._previous: dict[int, Any] = {}
        self._outer: Interruption | None = None

    def _note(self, number: int, _: object) -> None:
        # Closing a terminal may hang up twice, which is no sign of haste.
        self.count += not (number == self.last_signal == signal.SIGHUP)
        self.last_signal = number

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            owner = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
            hang_up = [signal.SIGHUP] if _is_signal_ours(signal.SIGHUP) else []
            for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
                self._previous[number] = signal.signal(number, self._note)
            if isinstance(owner, Interruption):
                self._outer = owner
                self.count, owner.count = self.count + owner.count, 0
        return self

    @contextlib.contextmanager
    def ignoring_as_before(self) -> Iterator[None]:
        """Ignore again the signals that were, so that a background job's command inherits that."""
        outermost = self
        while outermost._outer:
            outermost = outermost._outer
        ignored = [each for each, was in outermost._previous.items() if was == signal.SIG_IGN]
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in ignored}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._outer:
            self._outer.count += self.count


def _terminal_group() -> int | None:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def has_reached_command(number: int) -> bool:
    return number in _FROM_TERMINAL and _terminal_group() == os.getpgrp()


class SignalRelay:
    """Passes signals on to a command, but for SIGINT and SIGTERM, which await the measurement."""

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
                if number not in job_control and _is_signal_ours(number):
                    self._previous[number] = signal.signal(number, self._pass_on)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
