"""Relates sampled blocks to Python objects, and objects to the buffers that they hold in arenas."""

import struct
import sys
from collections.abc import Iterable
from itertools import chain, compress, count, islice
from typing import Any, NamedTuple

from .borrowed import WORD_BYTES, OwnMemory
from .budget import PAGE_BYTES, Budget
from .referents import HAS_GC

# An object starts after the collector's header, and after a managed dict and weak references.
_HEADER_BYTES = (0, 16, 32)
_PLAUSIBLE_REFERENCES = range(1, 1 << 24)
# From 3.12 the count's word ends in flags. In a freed block that word is often a pointer.
_OBJECT_HEAD = struct.Struct("IH2xQ")
# No field is looked for further than this from the start of its object.
_LARGEST_FIELD_OFFSET_BYTES = 2048
# In 3.11 and 3.12, an instance's attribute values hang from a word this far before it.
_VALUES_POINTER_BYTES = (24, 32)
_OWNERS_KEPT = 8
# Reading a type writes to it, so after a fork each may cost a page.
_TYPES_BETWEEN_CHECKS = 64

Buffer = tuple[int, int]  # address, bytes


class Block(NamedTuple):
    address: int
    size_bytes: int
    found: tuple[int, type] | None  # the object that it seems to be, reachable or not
    starts: list[int]  # where an object in it could start
    owners: list[int]  # what seem to be objects with a field that points at it


def _all_types(budget: Budget) -> dict[int, type]:
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if id(kind) not in found:
            found[id(kind)] = kind
            pending += type.__subclasses__(kind)
            if len(found) % _TYPES_BETWEEN_CHECKS == 0:
                budget.check()
    return found


class BlockReader:
    def __init__(self, memory: OwnMemory, budget: Budget) -> None:
        self._memory = memory
        self._budget = budget
        self._types = _all_types(budget)

    @property
    def types(self) -> Iterable[type]:
        return self._types.values()

    def type_at(self, address: int) -> type | None:
        """Return the type of the live object that seems to start here."""
        head = self._memory.read(address, _OBJECT_HEAD.size)
        if len(head) < _OBJECT_HEAD.size:
            return None
        references, upper_bits, type_address = _OBJECT_HEAD.unpack(head)
        is_live = references in _PLAUSIBLE_REFERENCES and not upper_bits
        return self._types.get(type_address) if is_live else None

    def _object_in(self, address: int, starts: list[int]) -> tuple[int, type] | None:
        for start in starts:
            kind = self.type_at(start)
            if kind is not None and bool(kind.__flags__ & HAS_GC) == (start > address):
                return start, kind
        return None

    def _objects_around(self, location: int) -> list[int]:
        """Return the objects that may have a field at this address, the likeliest first."""
        first = location - _LARGEST_FIELD_OFFSET_BYTES
        words = self._memory.words(first, _LARGEST_FIELD_OFFSET_BYTES // WORD_BYTES)
        if not words:  # the page before is not mapped
            first = location - location % PAGE_BYTES
            words = self._memory.words(first, (location - first) // WORD_BYTES)
        around = []
        typed = compress(count(1), map(self._types.__contains__, words[1:]))
        for at in reversed(list(typed)):
            start = first + (at - 1) * WORD_BYTES
            kind = self._types[words[at]]
            # A compact string is shorter than its type says, and would claim its neighbour.
            covers = kind is not str and location < start + kind.__basicsize__
            if covers and self.type_at(start) is kind:
                around.append(start)
        for start in (location + offset for offset in _VALUES_POINTER_BYTES):
            if (after := self.type_at(start)) is not None and after.__dictoffset__ < 0:
                around.append(start)
        return around

    def owners_at(self, locations: list[int]) -> list[int]:
        """Return what seem to be the objects with fields at these addresses, in their order."""
        self._budget.check()
        return list(islice(chain.from_iterable(map(self._objects_around, locations)), _OWNERS_KEPT))

    def read(self, is_python: bool, address: int, size_bytes: int, locations: list[int]) -> Block:
        """Read a block. `locations` held pointers to it when the supervisor looked, if not now."""
        offsets = _HEADER_BYTES if is_python else ()
        starts = [address + each for each in offsets if each + _OBJECT_HEAD.size <= size_bytes]
        current = [
            location
            for location in locations
            for value in self._memory.words(location, 1)
            if address <= value < address + size_bytes
        ]
        found = self._object_in(address, starts)
        return Block(address, size_bytes, found, starts, self.owners_at(current))


def _array_buffers(array: Any) -> list[Buffer]:
    # A view counts through the array at the end of its chain, and one that owns its data got it
    # from malloc. What is left was lent by native code, which hangs a capsule on the array.
    if type(array.base).__name__ != "PyCapsule":
        return []
    return [(array.__array_interface__["data"][0], array.nbytes)]


def _ort_value_buffers(value: Any) -> list[Buffer]:
    if not (value.has_value() and value.is_tensor() and value.device_name().lower() == "cpu"):
        return []
    size = getattr(value, "tensor_size_in_bytes", None)
    return [(value.data_ptr(), size() if size else value.numpy().nbytes)]


def _binding_buffers(binding: Any) -> list[Buffer]:
    outputs = binding.get_outputs()
    return [buffer for at in range(len(outputs)) for buffer in _ort_value_buffers(outputs[at])]


def _arrow_buffers(data: Any) -> list[Buffer]:
    parts = getattr(data, "columns", None) or getattr(data, "chunks", None)
    if parts:
        return [buffer for part in parts for buffer in _arrow_buffers(part)]
    buffers = data.buffers() if hasattr(data, "buffers") else [data]
    return [(buffer.address, buffer.size) for buffer in buffers if buffer is not None]


_ORT = "onnxruntime.capi.onnxruntime_pybind11_state"
_READERS = [
    ("numpy", "ndarray", _array_buffers),
    (_ORT, "OrtValue", _ort_value_buffers),
    (_ORT, "SessionIOBinding", _binding_buffers),
    *(
        ("pyarrow.lib", name, _arrow_buffers)
        for name in ("Array", "ChunkedArray", "RecordBatch", "Table", "Buffer")
    ),
]


def _reader_for(kind: type) -> Any:
    for module, name, reader in _READERS:
        known = getattr(sys.modules.get(module), name, None)
        if known and issubclass(kind, known):
            return reader
    return None


def may_lend(kind: type) -> bool:
    return _reader_for(kind) is not None


def foreign_buffers(lender: object) -> list[Buffer]:
    """Return the memory that an object keeps alive in an arena or a pool, hidden from malloc."""
    try:
        return list(_reader_for(type(lender))(lender))
    except Exception:  # these interfaces differ by release, and the finding stands without them
        return []
