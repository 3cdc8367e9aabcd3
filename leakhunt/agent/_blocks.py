"""Relates sampled blocks to Python objects."""

import bisect
import ctypes
import os
import struct
import sys
from collections.abc import Mapping
from typing import Any

# An object starts after the collector's header, and after a managed dict and weak references.
_HEADER_BYTES = (0, 16, 32)
_PLAUSIBLE_REFERENCES = range(1, 1 << 24)
_HAS_GC = 1 << 14


def _all_types() -> dict[int, type]:
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if id(kind) not in found:
            found[id(kind)] = kind
            pending += type.__subclasses__(kind)
    return found


class BlockReader:
    def __init__(self, reachable: Mapping[int, object]) -> None:
        self._reachable = reachable
        self._addresses = sorted(reachable)
        self._types = _all_types()
        # Another thread may free a block at any time; through this file that is only an error.
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._memory)

    def object_in(self, address: int, size_bytes: int) -> tuple[int, type] | None:
        """The address and type of the object that the block is, reachable or not."""
        for start in (address + offset for offset in _HEADER_BYTES if offset + 16 <= size_bytes):
            if start in self._reachable:
                return start, type(self._reachable[start])
            try:
                references, type_address = struct.unpack(
                    # From 3.12, the upper half of the count's word holds flags.
                    "I4xQ" if sys.version_info >= (3, 12) else "QQ",
                    os.pread(self._memory, 16, start),
                )
            except (OSError, struct.error):
                return None
            kind = self._types.get(type_address)
            is_plausible = references in _PLAUSIBLE_REFERENCES
            if kind and is_plausible and bool(kind.__flags__ & _HAS_GC) == (start > address):
                return start, kind
        return None

    def still_points(self, location: int, address: int, size_bytes: int) -> bool:
        """A stale pointer's memory may since have become an object of the inspection's own."""
        try:
            (value,) = struct.unpack("Q", os.pread(self._memory, 8, location))
        except (OSError, struct.error):
            return False
        return bool(address <= value < address + size_bytes)

    def object_around(self, location: int) -> int | None:
        """The reachable object, if any, that has a field at this address."""
        after = bisect.bisect_right(self._addresses, location)
        if after:
            start = self._addresses[after - 1]
            kind = type(self._reachable[start])
            # A compact string is shorter than its type says, and would claim its neighbour.
            if kind is not str and location < start + kind.__basicsize__:
                return start
        # In 3.11 and 3.12, an instance's attribute values hang from a word before it.
        if after < len(self._addresses) and self._addresses[after] - location in (24, 32):
            start = self._addresses[after]
            if type(self._reachable[start]).__dictoffset__ < 0:
                return start
        return None

    def fetch(self, address: int) -> Any:
        """Only for an address that `object_in` has just returned."""
        return ctypes.cast(address, ctypes.py_object).value
