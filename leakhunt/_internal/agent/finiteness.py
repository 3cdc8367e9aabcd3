"""Looks through a value for a NaN or an infinity, with the libraries that are already imported."""

import array
import cmath
import reprlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from .type_names import type_name

# Arrays are tested a piece at a time, so that the test's own result cannot set the peak.
_PIECE_ELEMENTS = 32_768
# Larger, because each piece of a tensor on a GPU costs a wait for the device.
_TENSOR_PIECE_ELEMENTS = 262_144
_NEVER_FLOATS = frozenset({str, bytes, bytearray, int, bool, type(None)})
# Those of OrtValue and TensorFlow, and of MXNet.
_TO_NUMPY = ("numpy", "asnumpy")


class BadNumber(NamedTuple):
    path: str  # from the value to the number, such as `['scores'][0, 3]`
    value: str


def _at_position(position: int, shape: Iterable[int], number: object) -> BadNumber:
    indexes: list[int] = []
    for length in reversed(tuple(shape)):
        position, index = divmod(position, length)
        indexes.insert(0, index)
    return BadNumber(str(indexes) if indexes else "", str(number))


def hidden_key(key: object) -> str:
    return f"<{type_name(type(key))}>"


def key_if_in_code(key: object) -> str:
    """Show a key only if some code has it as a name or a literal, which CPython interns."""
    if type(key) is not str:
        return hidden_key(key)
    copy = key.encode("utf-8", "surrogatepass").decode("utf-8", "surrogatepass")
    is_in_code = len(key) < 2 or sys.intern(copy) is not copy
    return reprlib.repr(key) if is_in_code else hidden_key(key)


class Search:
    """One look through one value. It runs no generator, and changes nothing."""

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
        """By its own methods, which work on any device and for types that numpy lacks."""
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
