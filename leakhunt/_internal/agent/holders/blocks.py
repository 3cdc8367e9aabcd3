"""Relates sampled blocks to Python objects, by reading memory and taking no references."""

import struct
from typing import NamedTuple

from .budget import PAGE_BYTES, Budget
from .own_memory import WORD_BYTES, OwnMemory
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
        for at in reversed(range(1, len(words))):
            if words[at] in self._types:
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

    def read(self, is_python: bool, address: int, size_bytes: int, locations: list[int]) -> Block:
        """`locations` are where the supervisor saw pointers to the block. Some may be stale."""
        self._budget.check()
        offsets = _HEADER_BYTES if is_python else ()
        starts = [address + each for each in offsets if each + _OBJECT_HEAD.size <= size_bytes]
        owners = [
            owner
            for location in locations
            for value in self._memory.words(location, 1)
            if address <= value < address + size_bytes
            for owner in self._objects_around(location)
        ]
        found = self._object_in(address, starts)
        return Block(address, size_bytes, found, starts, owners[:_OWNERS_KEPT])
