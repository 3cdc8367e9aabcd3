"""Lets a program mark its own iterations and stages."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextvars import ContextVar


@functools.cache
def _probe_function() -> Callable[[bytes | None], object] | None:
    if "LEAKHUNT_GUEST_AGENT" not in os.environ:
        return None
    import ctypes

    function: Callable[[bytes | None], object] | None
    # The program's copy of this package may be newer than the leakhunt that runs it.
    probe = ctypes.PyDLL(None)
    function = getattr(probe, "leakhunt_mark_task", None) or getattr(probe, "leakhunt_mark", None)
    return function


def is_marking() -> bool:
    return _probe_function() is not None


@functools.cache
def _block_stage() -> "ContextVar[bytes]":
    """Return the variable that holds the stage of the innermost `with`."""
    from contextvars import ContextVar

    return ContextVar("leakhunt_block_stage", default=b"")


class _Block(AbstractContextManager[None]):
    def __init__(self, function: Callable[[bytes | None], object], stage: bytes) -> None:
        self._function, self._stage, self._outer_stage = function, stage, b""

    def __enter__(self) -> None:
        self._outer_stage = _block_stage().get()
        _block_stage().set(self._stage)

    def __exit__(self, *_: object) -> None:
        _block_stage().set(self._outer_stage)
        self._function(self._outer_stage)


_NO_BLOCK = nullcontext()


def mark(stage: str | None = None) -> AbstractContextManager[None]:
    """Begin an iteration, or with a name, a stage. Outside `leakhunt run` this does nothing.

    A stage lasts until this task's or thread's next mark or, in a `with`, until the block ends.
    """
    if not (function := _probe_function()):
        return _NO_BLOCK
    name = None if stage is None else stage.encode(errors="replace")
    function(name)
    return _Block(function, b"step" if name is None else name)
