"""Sends a stopped thread through some function calls, from which it returns to where it was.

Each call returns into glibc's `rt_sigreturn`, with a signal frame that starts the next call. The
last frame holds all of the thread's own registers. So the thread needs no tracer once it has been
started, and nothing can go wrong if leakhunt is killed at any moment.
"""

import errno
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from .images import Memory
from .ptrace import Registers, StoppedThread

STACK_BYTES = 24 << 10  # the most that a detour's own data takes
_RED_ZONE_BYTES = 128
_FRAME_BYTES = 448
_SYSTEM_CALL_BYTES = 2
# A thread that a detour starts inherits this mask. setuid waits for every thread to take signal 33.
_BLOCKED_SIGNALS = 2**64 - 1 - (1 << 32)
_HAS_EXTENDED_STATE, _HAS_STACK_SEGMENT = 1, 2
# The kernel ignores a signal stack with flags that it does not know, and keeps the present one.
_UNKNOWN_STACK_FLAGS = 0x7F
_USUAL_FLAGS = 0x202
_STATE_MARK, _STATE_END_MARK, _STATE_MARK_OFFSET = 0x46505853, 0x46505845, 464
_USED_FEATURES_OFFSET = 512
# A thread has room for Intel's matrix registers only once it has used them.
_TILE_FEATURE, _TILES_OFFSET = 1 << 18, 2816
# What a system call has in place of a result while its thread is stopped.
_RESTART_IF_NO_HANDLER = -514
_UNFINISHED = (-512, -513, _RESTART_IF_NO_HANDLER, -516, -errno.EINTR)
_SAVED_IN_ORDER = (
    *("r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "rdi", "rsi", "rbp", "rbx", "rdx"),
    *("rax", "rcx", "rsp", "rip", "flags"),
)


class Call(NamedTuple):
    function: int
    arguments: tuple[int | bytes, ...]  # bytes are passed by address, and equal ones by the same


class Landmarks(NamedTuple):
    """Places in the process's glibc."""

    sigreturn: int
    swab: int  # a function that copies, and whose address needs no resolver
    errno_offset: int  # from a thread's pointer


def is_in_system_call(registers: Registers) -> bool:
    return bool(registers.system_call >= 0 and registers.rax in _UNFINISHED)


def hide_interruption(thread: StoppedThread) -> None:
    """Have the kernel restart a call, such as epoll_wait, that any stop would otherwise fail."""
    if is_in_system_call(registers := thread.registers) and registers.rax == -errno.EINTR:
        restarted = Registers.from_buffer_copy(registers)
        restarted.rax = _RESTART_IF_NO_HANDLER
        thread.set_registers(restarted)


def _frame(return_to: int, registers: Registers, signal_mask: int, state_address: int) -> bytes:
    flags = _HAS_STACK_SEGMENT | _HAS_EXTENDED_STATE * bool(state_address)
    content = struct.pack("6Q", return_to, flags, 0, 0, _UNKNOWN_STACK_FLAGS, 0)
    content += struct.pack("18q", *(getattr(registers, name) for name in _SAVED_IN_ORDER))
    content += struct.pack(
        "4H32xQ64xQ", registers.cs, 0, 0, registers.ss, state_address, signal_mask
    )
    return content.ljust(_FRAME_BYTES, b"\0")


def _state_for_frame(state: bytes) -> bytes:
    """Mark the registers as the kernel does in a signal frame, or it restores only the oldest."""
    (features,) = struct.unpack_from("Q", state, _STATE_MARK_OFFSET)
    (used,) = struct.unpack_from("Q", state, _USED_FEATURES_OFFSET)
    if features & _TILE_FEATURE and not used & _TILE_FEATURE:
        state, features = state[:_TILES_OFFSET], features & ~_TILE_FEATURE
    marked = bytearray(state + struct.pack("I", _STATE_END_MARK))
    struct.pack_into(
        "IIQI28x", marked, _STATE_MARK_OFFSET, _STATE_MARK, len(marked), features, len(state)
    )
    return bytes(marked)


class _Stack:
    """What is to be written below a thread's stack pointer."""

    def __init__(self, top: int) -> None:
        self.address = top
        self.content = b""

    def push(self, content: bytes, alignment: int = 64, remainder: int = 0) -> int:
        address = (self.address - len(content) - remainder) // alignment * alignment + remainder
        self.content = content.ljust(self.address - address, b"\0") + self.content
        self.address = address
        return address


def send_on_detour(
    thread: StoppedThread, memory: Memory, calls: Sequence[Call], glibc: Landmarks
) -> None:
    """Make the thread call these functions in turn as soon as it goes on, with its errno kept."""
    own = Registers.from_buffer_copy(thread.registers)
    if is_in_system_call(own):
        own.rax, own.rip = own.system_call, own.rip - _SYSTEM_CALL_BYTES
    errno_address = own.fs_base + glibc.errno_offset
    first, second, third, fourth = memory.read(errno_address, 4)
    restoring = Call(glibc.swab, (bytes([second, first, fourth, third]), errno_address, 4))
    stack = _Stack(own.rsp - _RED_ZONE_BYTES)
    address_of = functools.cache(stack.push)
    steps = [
        (each.function, [address_of(it) if isinstance(it, bytes) else it for it in each.arguments])
        for each in (restoring, *reversed(calls))
    ]
    state_address = stack.push(_state_for_frame(thread.extended_state()))
    frame = _frame(glibc.sigreturn, own, thread.signal_mask(), state_address)
    for function, arguments in steps:
        # A function begins with its return address on the stack, 8 bytes off a multiple of 16.
        step = Registers(rip=function, rsp=stack.push(frame, 16, 8), cs=own.cs, ss=own.ss)
        step.rdi, step.rsi, step.rdx, step.rcx = [*arguments, 0, 0, 0][:4]
        step.flags = _USUAL_FLAGS
        frame = _frame(glibc.sigreturn, step, _BLOCKED_SIGNALS, 0)
    start = Registers.from_buffer_copy(thread.registers)
    start.rip, start.rsp, start.system_call = glibc.sigreturn, stack.push(frame, 16, 8) + 8, -1
    memory.write(stack.address, stack.content)
    thread.set_registers(start)
