"""Keeps count of error replies and of results that are not finite, for the supervisor to read."""

import contextlib
import os
import reprlib
import threading
from typing import Any

from .channel import OUTPUTS, Channel
from .djl_replies import Replies
from .finiteness import Search, hidden_key, key_if_in_code


class OutputWatch:
    """Its counts are the fields of `Replies` and `Finiteness` in the recording."""

    def __init__(
        self, channel: Channel, replies: Replies | None, checks_finite: bool, keeps_private: bool
    ) -> None:
        self.checks_finite = checks_finite
        self._show_key = reprlib.repr if keeps_private else key_if_in_code
        self._channel = channel
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._replies = replies
        self._finiteness: dict[str, Any] = {"checked": 0, "not_finite": 0, "first": None}
        if self._replies:
            self._replies.keeps_content = checks_finite

    def check(self, result: object, stage: str, iteration: int) -> None:
        first = self._finiteness["first"]
        # Only the first place is kept, and looking at a key may keep a copy of it for ever.
        search = Search(hidden_key if first and first["iteration"] <= iteration else self._show_key)
        if self._replies:
            name, found = "reply", self._replies.find_bad_number(search)
        else:
            name, found = "result", search.find(result)
        tally = self._finiteness
        with self._lock:
            tally["checked"] += bool(search.saw_floats or found)
            tally["not_finite"] += bool(found)
            if search.unreadable:
                tally.setdefault("unreadable", search.unreadable)
            # Among threads, a later iteration may get here sooner.
            if not found or (tally["first"] and tally["first"]["iteration"] <= iteration):
                return
            tally["first"] = {
                "iteration": iteration,
                "stage": stage,
                "where": name + found.path,
                "value": found.value,
            }
        self.publish()  # at once, since a NaN may well crash the next stage

    def publish(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child that returned from the scenario's function
        # A scenario that leaks descriptors may have left none for this file.
        with self._lock, contextlib.suppress(OSError):
            counts = {
                "replies": self._replies.tally if self._replies else None,
                "finiteness": self._finiteness if self.checks_finite else None,
            }
            self._channel.write(OUTPUTS, counts)
