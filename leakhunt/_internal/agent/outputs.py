"""Counts error replies, and results that hold a NaN or an infinity, for the supervisor to read.

Results are read only with libraries that the scenario has already imported.
"""

import array
import cmath
import contextlib
import io
import json
import os
import reprlib
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from .channel import OUTPUTS, Channel
from .type_names import hidden_key, type_name

# Arrays are tested a piece at a time, so that the test's own result cannot set the peak.
_PIECE_ELEMENTS = 32_768
# Larger, because each piece of a tensor on a GPU costs a wait for the device.
_TENSOR_PIECE_ELEMENTS = 262_144
_NEVER_FLOATS = frozenset({str, bytes, bytearray, int, bool, type(None)})
# The methods by which OrtValue and TensorFlow, and MXNet, give a numpy array.
_TO_NUMPY = ("numpy", "asnumpy")

_LONGEST_MESSAGE = 2000
# `Output.add_as_json` raises this for a NaN, so the number itself never reaches a reply.
_JSON_REFUSAL = "Out of range float values are not JSON compliant"


class BadNumber(NamedTuple):
    path: str  # from the value to the number, such as `['scores'][0, 3]`
    value: str


def _at_position(position: int, shape: Iterable[int], number: object) -> BadNumber:
    indexes: list[int] = []
    for length in reversed(tuple(shape)):
        position, index = divmod(position, length)
        indexes.insert(0, index)
    return BadNumber(str(indexes) if indexes else "", str(number))


def key_if_in_code(key: object) -> str:
    """Show a key only if some code has it as a name or a literal, which CPython interns."""
    if type(key) is not str:
        return hidden_key(key)
    copy = key.encode("utf-8", "surrogatepass").decode("utf-8", "surrogatepass")
    is_in_code = len(key) < 2 or sys.intern(copy) is not copy
    return reprlib.repr(key) if is_in_code else hidden_key(key)


class BadNumberSearch:
    """Searches one value for a NaN or an infinity. It runs no generator, and changes nothing."""

    def __init__(self, show_key: Callable[[object], str] = reprlib.repr) -> None:
        self._show_key = show_key
        self.saw_floats = False
        self.unreadable: str | None = None  # a type that raised when it was read
        # The objects are kept, or a later one could be given the id of one that was converted.
        self._seen: dict[int, object] = {}

    def find(self, value: Any) -> BadNumber | None:
        kind = type(value)
        if kind in _NEVER_FLOATS:
            return None
        if issubclass(kind, (float, complex)):
            self.saw_floats = True
            return None if cmath.isfinite(value) else BadNumber("", str(value))
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        try:
            return self._in_object(value, kind)
        except Exception:  # any library's object may turn up, and the soak must go on
            self.unreadable = self.unreadable or type_name(kind)
            return None

    def _in_object(self, value: Any, kind: type) -> BadNumber | None:
        numpy = sys.modules.get("numpy")
        if issubclass(kind, Mapping):
            return self._among(value.items(), self._key_step)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return self._among(zip(value._fields, value, strict=True), ".{}".format)
        if issubclass(kind, (list, tuple, deque, set, frozenset)):
            return self._among(enumerate(value))
        if issubclass(kind, array.array):
            return self._among(enumerate(value)) if value.typecode in "fd" else None
        if hasattr(kind, "__dataclass_fields__"):
            fields = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
            return self._among(fields, ".{}".format)
        if issubclass(kind, SimpleNamespace):
            return self._among(vars(value).items(), self._attribute_step)
        if numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
            return self._in_array(numpy, numpy.asanyarray(value))
        if all(hasattr(kind, name) for name in ("detach", "isfinite", "is_floating_point")):
            return self._in_tensor(value.detach())
        for name in _TO_NUMPY:
            if callable(getattr(kind, name, None)):
                return self.find(getattr(value, name)())
        # Converting a Dask collection would compute it.
        if numpy and hasattr(kind, "__array__") and not hasattr(kind, "__dask_graph__"):
            return self._in_array(numpy, numpy.asarray(value))
        return None

    def _key_step(self, key: object) -> str:
        return f"[{self._show_key(key)}]"

    def _attribute_step(self, name: object) -> str:
        return "." + self._show_key(name).strip("'")

    def _among(
        self, members: Iterable[tuple[Any, object]], step_to: Callable[[Any], str] = "[{}]".format
    ) -> BadNumber | None:
        for key, member in members:
            if found := self.find(member):
                return BadNumber(step_to(key) + found.path, found.value)
        return None

    def _in_array(self, numpy: Any, values: Any) -> BadNumber | None:
        dtype = values.dtype
        if dtype.names:
            return self._among(((name, values[name]) for name in dtype.names), self._key_step)
        if dtype.kind == "O":
            for position, member in enumerate(values.flat):
                if found := self.find(member):
                    step = _at_position(position, values.shape, None).path
                    return BadNumber(step + found.path, found.value)
            return None
        # Types that other packages add, such as bfloat16, have no kind of their own.
        if not values.size or not (dtype.kind in "fc" or "float" in dtype.type.__name__):
            return None
        self.saw_floats = True
        if hasattr(values, "filled"):
            values = values.filled(0)  # what is masked is not part of the result
        start = 0
        flags = ("external_loop", "buffered")
        for piece in numpy.nditer(values, flags, order="C", buffersize=_PIECE_ELEMENTS):
            finite = numpy.isfinite(piece)
            if not finite[index := int(finite.argmin())]:
                return _at_position(start + index, values.shape, piece[index])
            start += len(piece)
        return None

    def _in_tensor(self, tensor: Any) -> BadNumber | None:
        """Test a tensor by its own methods, which work on any device and for types numpy lacks."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return None
        flat = tensor.reshape(-1)
        for start in range(0, len(flat), _TENSOR_PIECE_ELEMENTS):
            piece = flat[start : start + _TENSOR_PIECE_ELEMENTS]
            finite = piece.isfinite()
            is_finite = bool(finite.all())
            self.saw_floats = True
            if not is_finite:
                index = finite.tolist().index(False)
                return _at_position(start + index, tensor.shape, piece[index].item())
        return None


def _decoded(content: bytes) -> object:
    """Decode a reply by its bytes, since handlers often give no type. Return None if unknown."""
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


class ReplyCounter:
    """Counts a DJL model's replies and errors. One reply is open between `begin` and `end`."""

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

    def find_bad_number(self, search: BadNumberSearch) -> BadNumber | None:
        """Search the last reply, and release it. Its parts or chunks are indexed like a list."""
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


class OutputWatch:
    """Checks results, and publishes the fields of a recording's `Replies` and `Finiteness`."""

    def __init__(
        self,
        channel: Channel,
        replies: ReplyCounter | None,
        checks_finite: bool,
        keeps_private: bool,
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
        search = BadNumberSearch(
            hidden_key if first and first["iteration"] <= iteration else self._show_key
        )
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
