"""Stops one thread of an x86-64 process for a moment, and reads and writes its registers."""

import contextlib
import ctypes
import errno
import os
import signal
from collections.abc import Iterator

_GET_REGISTERS, _SET_REGISTERS, _DETACH = 12, 13, 17
_GET_REGISTER_SET, _SEIZE, _INTERRUPT, _GET_SIGNAL_MASK = 0x4204, 0x4206, 0x4207, 0x420A
_EXTENDED_STATE = 0x202
_ALL_THREADS = 0x40000000
_EVENT_STOP = 128
_MOST_STATE_BYTES = 32 << 10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class Registers(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx"),
            *("rdx", "rsi", "rdi", "system_call", "rip", "cs", "flags", "rsp", "ss", "fs_base"),
            *("gs_base", "ds", "es", "fs", "gs"),
        )
    ]


def _request(request: int, thread_id: int, address: int = 0, data: int = 0) -> None:
    if _libc.ptrace(request, thread_id, address, data) == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


class StoppedThread:
    def __init__(self, thread_id: int) -> None:
        self._id = thread_id
        self.registers = Registers()
        _request(_GET_REGISTERS, thread_id, 0, ctypes.addressof(self.registers))

    def set_registers(self, registers: Registers) -> None:
        _request(_SET_REGISTERS, self._id, 0, ctypes.addressof(registers))

    def signal_mask(self) -> int:
        mask = ctypes.c_uint64()
        _request(_GET_SIGNAL_MASK, self._id, ctypes.sizeof(mask), ctypes.addressof(mask))
        return mask.value

    def extended_state(self) -> bytes:
        """Return its floating-point and vector registers, as XSAVE lays them out."""
        state = ctypes.create_string_buffer(_MOST_STATE_BYTES)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(state), len(state))
        _request(_GET_REGISTER_SET, self._id, _EXTENDED_STATE, ctypes.addressof(vector))
        return state.raw[: vector[1]]


@contextlib.contextmanager
def stopped(thread_id: int) -> Iterator[StoppedThread]:
    """Stop a thread with no signal. If this process dies meanwhile, the kernel lets it go on.

    Raise InterruptedError if it was about to take a signal, which it then takes.
    """
    _request(_SEIZE, thread_id)
    pending_signal = 0
    try:
        _request(_INTERRUPT, thread_id)
        _, status = os.waitpid(thread_id, _ALL_THREADS)
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError(errno.ESRCH, "it has ended")
        if status >> 16 != _EVENT_STOP:
            pending_signal = os.WSTOPSIG(status)
        if pending_signal or os.WSTOPSIG(status) != signal.SIGTRAP:
            raise InterruptedError
        yield StoppedThread(thread_id)
    finally:
        with contextlib.suppress(ProcessLookupError):
            _request(_DETACH, thread_id, 0, pending_signal)
