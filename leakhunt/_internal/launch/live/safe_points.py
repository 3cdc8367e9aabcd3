"""Finds a thread that can call the loader and the allocator without waiting for itself.

A thread holds none of their locks while it runs outside their code, or waits in a system call that
they never make. The loader calls the program's code with a lock held, so its locks must be seen to
be free too. The thread must also be on its own stack, and not on a coroutine's small one.
"""

import bisect
import contextlib
import random
import re
import time
from collections.abc import Callable, Collection, Iterator

from ...agent.holders.budget import collector_paused
from ...sources import procfs
from . import detours
from .images import file_name
from .loader_locks import BusyLoaderError, LoaderLocks
from .ptrace import Registers, StoppedThread, stopped

_PATIENCE_SECONDS = 10.0
_PAUSE_SECONDS = 0.001
_MAPS_SECONDS = 0.25
_LEAST_STACK_BYTES = detours.STACK_BYTES + (40 << 10)  # the loader takes up to half of the rest
_UNSAFE_CODE = re.compile(r"(libc|ld|libpthread|libdl|libgcc_s|libunwind|libleakhunt)[-.]|\[")
_ALLOCATORS_THREADS = ("jemalloc", "leakhunt")

# x86-64's numbers. A call is made again after the detour, so a timeout that is relative starts
# again too. Each of these gives the argument that holds such a timeout.
_WITH_MILLISECONDS = {7: 2, 232: 3, 281: 3}  # poll, epoll_wait, epoll_pwait
# select, nanosleep, rt_sigtimedwait, pselect6, ppoll, epoll_pwait2
_WITH_TIME = {23: 4, 35: 0, 128: 2, 270: 4, 271: 2, 441: 3}
# pause, accept, recvfrom, recvmsg, wait4, waitid, accept4
_WITHOUT_TIMEOUT = (34, 43, 45, 47, 61, 247, 288)
_READ, _FUTEX, _CLOCK_NANOSLEEP = 0, 202, 230
# Conditions and semaphores wait by this operation, until a fixed time. Locks use another.
_WAIT_BITSET, _OPERATION_MASK = 9, 0x7F

# The kinds of safe point, the least disturbing first.
_IDLE, _RUNNING, _TIMED = range(3)
_SECONDS_PER_KIND = 0.1


class NoSafePointError(Exception):
    pass


def _kind_of_wait(number: int, arguments: list[int]) -> int | None:
    if number in _WITH_MILLISECONDS:
        return _IDLE if arguments[_WITH_MILLISECONDS[number]] & 1 << 31 else _TIMED
    if number in _WITH_TIME:
        return _TIMED if arguments[_WITH_TIME[number]] else _IDLE
    if number == _CLOCK_NANOSLEEP:
        return _IDLE if arguments[1] & 1 else _TIMED
    if number == _FUTEX:
        return _IDLE if arguments[1] & _OPERATION_MASK == _WAIT_BITSET else None
    return _IDLE if number == _READ or number in _WITHOUT_TIMEOUT else None


def _candidates(pid: int, worst_kind: int) -> Iterator[int]:
    """Yield the threads that seem to be at a safe point, without stopping any."""
    threads = list(procfs.thread_names(pid).items())
    random.shuffle(threads)
    for thread_id, name in threads:
        if (activity := procfs.thread_activity(pid, thread_id)) is None:
            continue
        kind = _RUNNING if activity == "running" else _kind_of_wait(*activity)
        if kind is not None and kind <= worst_kind and not name.startswith(_ALLOCATORS_THREADS):
            yield thread_id


class _Map:
    def __init__(self, pid: int, allocator_paths: Collection[str]) -> None:
        self.read_at = time.monotonic()
        self._regions = procfs.regions(pid)
        self._starts = [each.start for each in self._regions]
        self._allocator_paths = allocator_paths

    def _index_of(self, address: int) -> int | None:
        at = bisect.bisect_right(self._starts, address) - 1
        return at if at >= 0 and address < self._regions[at].end else None

    def _is_safe_code(self, address: int) -> bool:
        if (at := self._index_of(address)) is None:
            return False
        region = self._regions[at]
        return not (_UNSAFE_CODE.match(file_name(region)) or region.path in self._allocator_paths)

    def _has_own_roomy_stack(self, registers: Registers) -> bool:
        if not (at := self._index_of(registers.rsp)):
            return False
        guard, stack = self._regions[at - 1 : at + 1]
        if stack.path == "[stack]":  # it grows as it is used, but not as it is written from outside
            return bool(registers.rsp - stack.start > detours.STACK_BYTES)
        # glibc keeps a thread's own data at the top of its stack.
        is_own = registers.rsp < registers.fs_base < stack.end and guard.permissions == "---p"
        is_roomy = registers.rsp - stack.start > _LEAST_STACK_BYTES
        return bool(is_own and guard.end == stack.start and is_roomy)

    def is_safe_point(self, registers: Registers, worst_kind: int) -> bool:
        if detours.is_in_system_call(registers):
            names = "rdi", "rsi", "rdx", "r10", "r8", "r9"
            kind = _kind_of_wait(registers.system_call, [getattr(registers, it) for it in names])
        else:
            kind = _RUNNING if self._is_safe_code(registers.rip) else None
        return kind is not None and kind <= worst_kind and self._has_own_roomy_stack(registers)


def at_safe_point(
    pid: int,
    allocator_paths: Collection[str],
    locks: LoaderLocks,
    act: Callable[[StoppedThread], None],
    is_called_off: Callable[[], bool],
) -> None:
    """Stop one thread at a time until one is at a safe point, and act on that one."""
    began, known = time.monotonic(), _Map(pid, allocator_paths)
    while (seconds := time.monotonic() - began) < _PATIENCE_SECONDS and not is_called_off():
        if not procfs.is_alive(pid):
            raise ProcessLookupError
        if time.monotonic() - known.read_at > _MAPS_SECONDS:
            known = _Map(pid, allocator_paths)
        worst_kind = int(seconds / _SECONDS_PER_KIND)
        for thread_id in _candidates(pid, worst_kind):
            if not locks.are_free():
                break
            with (
                contextlib.suppress(InterruptedError, ProcessLookupError),
                collector_paused(),
                stopped(thread_id) as thread,
            ):
                detours.hide_interruption(thread)
                if known.is_safe_point(thread.registers, worst_kind) and locks.are_free():
                    return act(thread)
        time.sleep(_PAUSE_SECONDS)
    raise NoSafePointError if locks.are_free() else BusyLoaderError
