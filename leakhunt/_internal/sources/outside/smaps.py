"""Reads a process's resident memory by kind of mapping, in pieces and within a budget."""

import collections
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...model.domains import ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS
from ...model.names import printable
from ...model.units import KIB, MIB

KINDS = ("heap", "anonymous", "stacks", "files", "shared", "swap")

_ENTRY = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ \S+ *(.*)\n(?:[A-Z].*\n)*?"
    rb"Rss: +(\d+) kB\nPss: +(\d+) kB\n(?:[A-Z].*\n)*?Swap: +(\d+)",
    re.M,
)
_LIBRARY = re.compile(r"\.so(\.\d+)*( \(deleted\))?$")
_PIECE_BYTES = MIB
# The kernel holds the process's map while it walks each mapping's pages.
MOST_READING_SECONDS = 2.0
# A thread's stack lies just above an unreadable guard, of a page or a few.
_LARGEST_GUARD_BYTES = 64 * KIB


@dataclass
class Smaps:
    resident: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    pss: int = 0
    mappings: collections.Counter[str] = field(default_factory=collections.Counter)  # by file
    mapped_bytes: collections.Counter[str] = field(default_factory=collections.Counter)


def mapping_group(name: str) -> str:
    if _LIBRARY.search(name):
        return LIBRARY_MAPPINGS
    return os.path.join(os.path.dirname(name), "*") if name.startswith("/") else name


def _entries(pid: int) -> Iterator[tuple[bytes, ...]]:
    deadline, rest = time.thread_time() + MOST_READING_SECONDS, b""
    with open(f"/proc/{pid}/smaps", "rb") as file:
        while piece := file.read(_PIECE_BYTES):
            if time.thread_time() > deadline:
                raise TimeoutError
            whole, _, rest = (rest + piece).rpartition(b"\nVmFlags:")
            yield from _ENTRY.findall(whole)


def read_smaps(pid: int) -> Smaps:
    """Raise TimeoutError for a map that is too large, and OSError if the process has gone."""
    smaps, guard_end = Smaps(), None
    for low, high, permissions, path, rss_kib, pss_kib, swap_kib in _entries(pid):
        start, end, name = int(low, 16), int(high, 16), ANONYMOUS_MAPPINGS
        if permissions.endswith(b"s") or path.startswith(b"/"):
            kind = "shared" if permissions.endswith(b"s") else "files"
            name = printable(os.fsdecode(path))
        elif path == b"[heap]":
            kind = "heap"
        else:
            kind = "stacks" if path == b"[stack]" or start == guard_end else "anonymous"
        is_guard = permissions == b"---p" and not path and end - start <= _LARGEST_GUARD_BYTES
        guard_end = end if is_guard else None
        smaps.resident[kind] += KIB * int(rss_kib)
        smaps.resident["swap"] += KIB * int(swap_kib)
        smaps.pss += KIB * int(pss_kib)
        smaps.mappings[name] += 1
        smaps.mapped_bytes[name] += end - start
    return smaps
