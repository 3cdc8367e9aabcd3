"""The probe's functions, as the agent calls them. The probe cuts the loop into windows."""

import ctypes
import gc
import os
from collections.abc import Callable
from functools import partial

from .channel import POLL_SECONDS, STAGES
from .unpatched import real

_FOREVER_NS = 2**62


class Probe:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, so pymalloc's pools stand still while a checkpoint reads them.
        self._library = library = ctypes.PyDLL(None)
        library.leakhunt_builtin.restype = ctypes.py_object
        for function in (library.leakhunt_open_window, library.leakhunt_next_window):
            function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
        for function in (library.leakhunt_iterations, library.leakhunt_iterations_wanted):
            function.restype = ctypes.c_int64
        self.next_iteration: Callable[[], int] = library.leakhunt_builtin(0)
        self.enter_stage: Callable[[int], object] = library.leakhunt_builtin(1)
        self.iterations_begun: Callable[[], int] = library.leakhunt_iterations
        self.iterations_wanted: Callable[[], int] = library.leakhunt_iterations_wanted
        # ctypes caches each function at its first use, which must not be in the measurement.
        self._collect, self._checkpoint = library.leakhunt_collect, library.leakhunt_checkpoint
        self._has_forked = self._has_looped = False

    def spare_shared_pages(self) -> None:
        """Keep collections off what a forked child shares, since they would copy all of it."""
        pid = real.getpid()

        def before_fork() -> None:
            if real.getpid() == pid:
                self._has_forked = True
                if not self.iterations_begun():
                    self._set_aside()

        os.register_at_fork(before=before_fork)

    def _set_aside(self) -> None:
        """Freeze what setup has made, so that a collection looks only at what the loop makes."""
        self._collect()
        gc.freeze()

    def open_window(self, end_iteration: int, end_ns: int, first_stage: str) -> None:
        self._library.leakhunt_open_window(end_iteration, end_ns, STAGES.index(first_stage))

    def close_window(self) -> None:
        self._library.leakhunt_open_window(0, 0, 0)

    def mark_stage(self, stage: str | None) -> None:
        self._library.leakhunt_mark_stage(STAGES.index(stage))

    def run_loop(
        self,
        run_windows: Callable[[Callable[[], bool]], None],
        first_stage: str,
        iterations: int | None,
        seconds: float | None,
    ) -> None:
        """Run the loop, or go on with it. End with a final checkpoint, even if it raises.

        `run_windows` is given a function that opens the next window, or says that there is none.
        """
        self.mark_stage(None)
        if self._has_looped:
            self.close_window()
            self._library.leakhunt_resume()
        else:
            self._set_aside()
        self._has_looped = True
        end_ns = real.monotonic_ns() + int(seconds * 1e9) if seconds else _FOREVER_NS
        stage = STAGES.index(first_stage)
        try:
            run_windows(partial(self._library.leakhunt_next_window, iterations or 0, end_ns, stage))
        finally:
            self.mark_stage(None)
            if not self._has_forked:
                gc.unfreeze()  # garbage that was frozen might be all that holds something newer
            self._collect()
            self._checkpoint(True)

    def await_resumption(self, meanwhile: Callable[[], None]) -> bool:
        """Wait for the supervisor's last order, and say whether it is to go on with the loop."""
        while not (answer := self._library.leakhunt_resumption_wanted()):
            self._library.leakhunt_attend_trials()
            meanwhile()
            real.sleep(POLL_SECONDS)
        return bool(answer > 0)
