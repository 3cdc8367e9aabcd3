"""Counts a DJL model's replies, and reads the numbers in them."""

import contextlib
import io
import json
import sys
import traceback
from typing import Any

from .finiteness import BadNumber, Search

_LONGEST_MESSAGE = 2000
# `Output.add_as_json` raises this for a NaN, so the number itself never reaches a reply.
_JSON_REFUSAL = "Out of range float values are not JSON compliant"


def _decoded(content: bytes) -> object:
    """By what it is, since handlers often give no content type. None if it holds no numbers."""
    if content.startswith(b"\x93NUMPY"):
        return sys.modules["numpy"].load(io.BytesIO(content))
    if content.startswith(b"PK\3\4") or content[4:10] == b"\0\4NDAR":
        return sys.modules["djl_python.np_util"].from_nd_list(content)
    with contextlib.suppress(ValueError):
        return json.loads(content.removeprefix(b"data:"))  # as a server-sent event begins
    with contextlib.suppress(ValueError):
        return [json.loads(line.removeprefix(b"data:")) for line in content.splitlines() if line]
    return None


def _refused_value(error: BaseException) -> object:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is json.dumps.__code__:
            return frame.f_locals.get("obj")
    return None


def _traceback_text(error: BaseException) -> str:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__package__") == __package__:
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry))


class Replies:
    """One reply is open at a time, between `begin` and `end`."""

    def __init__(self) -> None:
        self.tally: dict[str, Any] = {"count": 0, "errors": 0, "first_error": None}
        self.keeps_content = False
        self._iteration = 0
        self._is_error = self._was_refused = False
        self._parts: list[bytes] = []
        self._refused: object = None

    def begin(self, iteration: int) -> None:
        self._iteration, self._is_error, self._was_refused = iteration, False, False

    def add(self, *parts: bytes) -> None:
        if self.keeps_content:
            self._parts += parts

    def fail(self, message: str, error: BaseException | None = None) -> None:
        self._is_error = True
        if self.keeps_content and _JSON_REFUSAL in message:
            self._was_refused, self._refused = True, error and _refused_value(error)
        if self.tally["first_error"] is None:
            self.tally["first_error"] = {
                "message": message[:_LONGEST_MESSAGE],
                "details": _traceback_text(error) if error else "",
                "iteration": self._iteration,
            }

    def end(self) -> None:
        self.tally["count"] += 1
        self.tally["errors"] += self._is_error

    def find_bad_number(self, search: Search) -> BadNumber | None:
        """In the last reply, which is then let go. One of several parts or chunks is a list."""
        parts, refused, self._parts, self._refused = self._parts, self._refused, [], None
        if self._was_refused:
            return search.find(refused) or BadNumber("", "nan or inf")
        for index, part in enumerate(parts):
            try:
                found = search.find(_decoded(part))
            except Exception:  # it began like an array, and may be anything
                search.unreadable = "a reply's content"
                continue
            if found:
                return BadNumber(f"[{index}]" * (len(parts) > 1) + found.path, found.value)
        return None
