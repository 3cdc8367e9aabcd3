"""Turns Ctrl-C, SIGTERM and a hang-up into a request to stop, so that what was measured is kept."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


def is_signal_ours(number: int) -> bool:
    """Tell whether it is neither ignored, as under nohup, nor handled by our caller."""
    handler = signal.getsignal(number)
    is_outer = isinstance(getattr(handler, "__self__", None), Interruption)
    return is_outer or handler in (signal.SIG_DFL, signal.default_int_handler)


class Interruption:
    """One inside another takes over its count, and hands it back."""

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
            hang_up = [signal.SIGHUP] if is_signal_ours(signal.SIGHUP) else []
            for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
                self._previous[number] = signal.signal(number, self._note)
            if isinstance(owner, Interruption):
                self._outer = owner
                self.count, owner.count = self.count + owner.count, 0
        return self

    @contextlib.contextmanager
    def ignoring_as_before(self) -> Iterator[None]:
        """A shell starts a background job with SIGINT ignored, and a command must inherit that."""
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
