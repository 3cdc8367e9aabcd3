"""Turns Ctrl-C and SIGTERM into a request to stop, so that what was measured is kept."""

import signal
import threading
from typing import Any


class Interruption:
    def __init__(self) -> None:
        self.count = 0
        self._previous: dict[int, Any] = {}

    def _note(self, *_: object) -> None:
        self.count += 1

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
