"""Has a running process load a library, on a thread that none of its own can be waiting for.

At any moment another thread may take one of the loader's locks, and then wait for the one that was
borrowed, as from a library's constructor. So the borrowed thread only starts a helper thread, which
sleeps until it is sent to load the library. If leakhunt is killed, the helper wakes and ends.
"""

import contextlib
import os
import random
import struct
import time
from collections.abc import Callable
from pathlib import Path

from ...sources import procfs
from .detours import Call, Landmarks, is_in_system_call, send_on_detour
from .images import Image, Memory
from .loader_locks import BusyLoaderError, LoaderLocks
from .ptrace import StoppedThread, stopped

PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.002
_BIND_NOW, _AS_DLOPEN = 2, 0x80000000
_ATTRIBUTES_BYTES, _DETACHED = 64, 1
_STACK_BYTES = 8 << 20  # the program may have made the default too small for the loader
# The argument that holds the time, in nanosleep, in clock_nanosleep, and as that is restarted.
_TIME_ARGUMENTS = {35: 0, 230: 2, 219: 2}
_NS_PER_US, _US_PER_SECOND = 1000, 1_000_000


class NoHelperError(Exception):
    """The helper was not started, or was woken early by a call such as setuid."""


class Loading:
    """One attempt to load a library. `begin` acts on a thread that is at a safe point."""

    def __init__(
        self, pid: int, memory: Memory, glibc: list[Image], landmarks: Landmarks, library: Path
    ) -> None:
        self._pid = pid
        self._memory = memory
        self._glibc = glibc
        self._landmarks = landmarks
        self._has_helper = False
        # The length of its sleep tells the helper from the program's own threads.
        self._sleep_us = int(PATIENCE_SECONDS * _US_PER_SECOND) + random.randrange(_US_PER_SECOND)
        # Before glibc 2.34, dlopen is in libdl, which need not be loaded.
        is_old = not self._address_of("dlopen")
        dlopen = self._address_of("__libc_dlopen_mode" if is_old else "dlopen")
        flags = _BIND_NOW | _AS_DLOPEN * is_old
        self._load = Call(dlopen, (os.fsencode(library) + b"\0", flags))
        # dlopen would wait for the lock of the list of libraries while it held the other locks.
        self._await_list = Call(self._address_of("dl_iterate_phdr"), (self._address_of("getpid"),))
        # Equal bytes are passed at one address, so these calls share the attributes.
        attributes, handle = bytes(_ATTRIBUTES_BYTES), bytes(8)
        sleep = self._address_of("usleep"), self._sleep_us
        self._start_helper = [
            Call(self._address_of("pthread_attr_init"), (attributes,)),
            Call(self._address_of("pthread_attr_setdetachstate"), (attributes, _DETACHED)),
            Call(self._address_of("pthread_attr_setstacksize"), (attributes, _STACK_BYTES)),
            Call(self._address_of("pthread_create"), (handle, attributes, *sleep)),
        ]

    def _address_of(self, name: str) -> int:
        return next(filter(None, (each.address_of(name) for each in self._glibc)), 0)

    def begin(self, thread: StoppedThread) -> None:
        # A lone thread has no other to wait for, and could fork while a helper was in the loader.
        is_lone = len(procfs.thread_names(self._pid)) == 1
        self._has_helper = not is_lone and all(each.function for each in self._start_helper)
        calls = self._start_helper if self._has_helper else [self._load]
        send_on_detour(thread, self._memory, calls, self._landmarks)

    def finish(self, locks: LoaderLocks, is_called_off: Callable[[], bool]) -> None:
        """Send the helper to load the library, once the loader is free."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._has_helper and not (locks.are_free() and self._send_helper()):
            if not procfs.is_alive(self._pid):
                raise ProcessLookupError
            if time.monotonic() > deadline or is_called_off():
                raise NoHelperError if locks.are_free() else BusyLoaderError
            time.sleep(_POLL_SECONDS)

    def _is_sleeping_helper(self, thread_id: int) -> bool:
        call = procfs.thread_activity(self._pid, thread_id)
        if not isinstance(call, procfs.SystemCall) or call.number not in _TIME_ARGUMENTS:
            return False
        time_address = call.arguments[_TIME_ARGUMENTS[call.number]]
        seconds, us = divmod(self._sleep_us, _US_PER_SECOND)
        wanted = struct.pack("2q", seconds, us * _NS_PER_US)
        with contextlib.suppress(OSError):  # the thread has ended, and its stack is gone
            return self._memory.read(time_address, len(wanted)) == wanted
        return False

    def _send_helper(self) -> bool:
        """Return False if the helper was not found asleep."""
        for thread_id in filter(self._is_sleeping_helper, procfs.thread_names(self._pid)):
            with (
                contextlib.suppress(InterruptedError, ProcessLookupError),
                stopped(thread_id) as thread,
            ):
                if is_in_system_call(thread.registers):
                    thread.registers.rax = 0  # its sleep then returns as if it were over
                    calls = [self._await_list, self._load]
                    send_on_detour(thread, self._memory, calls, self._landmarks)
                    return True
        return False
