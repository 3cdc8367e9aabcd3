"""Reads the libraries of a running process from its memory.

Their files may be in another mount namespace, or may have been replaced by an upgrade.
"""

import functools
import os
import re
import struct

import numpy as np

from ...sources.procfs import Region
from ...sources.symbols.elf import SYMBOL

_LOAD, _DYNAMIC = 1, 2
_STRING_TABLE, _SYMBOL_TABLE, _STRING_TABLE_BYTES = 5, 6, 10
_MOST_SYMBOLS = 1 << 20


def file_name(region: Region) -> str:
    return os.path.basename(region.path.removesuffix(" (deleted)"))


class Memory:
    """A process's memory. Opening it needs the same permission as tracing it."""

    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDWR)

    def read(self, address: int, size_bytes: int) -> bytes:
        return os.pread(self._descriptor, size_bytes, address)

    def write(self, address: int, content: bytes) -> None:
        if os.pwrite(self._descriptor, content, address) < len(content):
            raise OSError("its memory could not be written")

    def close(self) -> None:
        os.close(self._descriptor)


class Image:
    """A 64-bit program or library, as it is mapped."""

    def __init__(self, memory: Memory, regions: list[Region], path: str) -> None:
        self.regions = [each for each in regions if each.path == path]
        self.start = self.regions[0].start
        self._memory = memory

    @property
    def is_64_bit(self) -> bool:
        return self._memory.read(self.start, 5) == b"\x7fELF\x02"

    @functools.cached_property
    def _tables(self) -> tuple[int, bytes, np.ndarray]:
        """Return its bias, the names that it exports and imports, and their symbols."""
        head = self._memory.read(self.start, 4096)
        (offset,), (count,) = struct.unpack_from("Q", head, 32), struct.unpack_from("H", head, 56)
        segments = [struct.unpack_from("I12xQ8xQ", head, offset + 56 * at) for at in range(count)]
        bias = self.start - next(address for kind, address, _ in segments if kind == _LOAD)
        address, size_bytes = next(each[1:] for each in segments if each[0] == _DYNAMIC)
        entries = dict(struct.iter_unpack("QQ", self._memory.read(bias + address, size_bytes)))
        names = self._memory.read(entries[_STRING_TABLE], entries[_STRING_TABLE_BYTES])
        # Linkers put the names straight after the symbols, whose number is not stated.
        count = (entries[_STRING_TABLE] - entries[_SYMBOL_TABLE]) // SYMBOL.itemsize
        table = self._memory.read(entries[_SYMBOL_TABLE], SYMBOL.itemsize * (count % _MOST_SYMBOLS))
        return bias, names, np.frombuffer(table, SYMBOL, len(table) // SYMBOL.itemsize)

    @property
    def names(self) -> bytes:
        return self._tables[1]

    def address_of(self, name: str) -> int | None:
        """Return the address of what it defines and exports under this name."""
        bias, names, symbols = self._tables
        offsets = [each.start() for each in re.finditer(re.escape(name.encode()) + b"\0", names)]
        defined = symbols[np.isin(symbols["name"], offsets) & (symbols["section"] != 0)]
        return bias + int(defined["start"][0]) if len(defined) else None

    def find_code(self, pattern: bytes) -> int | None:
        for region in (each for each in self.regions if "x" in each.permissions):
            code = self._memory.read(region.start, region.end - region.start)
            if found := re.search(pattern, code):
                return region.start + found.start()
        return None
