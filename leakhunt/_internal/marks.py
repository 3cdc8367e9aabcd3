"""Lets a program mark its own iterations and stages."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager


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


class _StageEnd(AbstractContextManager[None]):
    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if function := _probe_function():
            function(b"")


_STAGE_END = _StageEnd()


def mark(stage: str | None = None) -> AbstractContextManager[None]:
    """Begin an iteration, or with a name, a stage. Outside `leakhunt run` this does nothing.

    A stage lasts until this task's or thread's next mark or, in a `with`, until the block ends.
    """
    if function := _probe_function():
        function(None if stage is None else stage.encode(errors="replace"))
    return _STAGE_END
