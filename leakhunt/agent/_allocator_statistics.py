"""Asks the allocator how much memory it holds, in use or not."""

import ctypes
from collections.abc import Callable

UNKNOWN = -1


class _Mallinfo2(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def _jemalloc(process: ctypes.CDLL) -> int:
    value, size = ctypes.c_size_t(1), ctypes.c_size_t(ctypes.sizeof(ctypes.c_size_t))
    # Its statistics are a snapshot, which writing the epoch refreshes.
    process.mallctl(b"epoch", None, None, ctypes.byref(value), size)
    error = process.mallctl(
        b"stats.resident", ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return UNKNOWN if error else value.value


def _tcmalloc(process: ctypes.CDLL) -> int:
    value = ctypes.c_size_t()
    known = process.MallocExtension_GetNumericProperty(
        b"generic.total_physical_bytes", ctypes.byref(value)
    )
    return value.value if known & 0xFF else UNKNOWN


def _glibc(process: ctypes.CDLL) -> int:
    process.mallinfo2.restype = _Mallinfo2
    info = process.mallinfo2()
    return int(info.arena + info.hblkhd)


def held_bytes_reader(is_glibc: bool) -> Callable[[], int]:
    """Release builds of mimalloc keep no figure that can be trusted, so it reads as unknown."""
    process = ctypes.PyDLL(None)
    if is_glibc:
        readers = {"mallinfo2": _glibc}
    else:
        readers = {"mallctl": _jemalloc, "MallocExtension_GetNumericProperty": _tcmalloc}
    for symbol, reader in readers.items():
        if hasattr(process, symbol):
            return lambda: reader(process)
    return lambda: UNKNOWN
