"""The probe's functions, as the agent calls them."""

import ctypes
import sys
from collections.abc import Callable

from .channel import STAGES


class Probe:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, so pymalloc's pools stand still while a checkpoint reads them.
        self._library = library = ctypes.PyDLL(None)
        library.leakhunt_header.restype = ctypes.c_void_p
        library.leakhunt_builtin.restype = ctypes.py_object
        library.leakhunt_open_window.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
        self._header = (ctypes.c_int64 * 4).from_address(library.leakhunt_header())
        self.next_iteration: Callable[[], int] = library.leakhunt_builtin(0)
        self.enter_stage: Callable[[int], object] = library.leakhunt_builtin(1)
        library.leakhunt_hook_python()
        self.reads_frames = bool(library.leakhunt_read_python_frames(sys.version_info.minor))

    @property
    def stop_requested(self) -> bool:
        return bool(self._header[2])

    @property
    def iterations_begun(self) -> int:
        return int(self._header[3])

    def open_window(self, end_iteration: int, end_ns: int, first_stage: str) -> None:
        self._library.leakhunt_open_window(end_iteration, end_ns, STAGES.index(first_stage))

    def close_window(self) -> None:
        self._library.leakhunt_open_window(0, 0, 0)

    def mark_stage(self, stage: str | None) -> None:
        self._library.leakhunt_mark_stage(STAGES.index(stage))

    def checkpoint(self, final: bool) -> None:
        self._library.leakhunt_checkpoint(final)

    def leave_python_frames(self) -> None:
        self._library.leakhunt_leave_python_frames()
