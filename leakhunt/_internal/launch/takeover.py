"""Proves, in a real process, that the probe loaded and that the chosen allocator took over."""

import time

from leakhunt._internal.allocators.catalogue import Allocator, verify_takeover
from leakhunt._internal.errors import LeakhuntError, UsageError
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.launch.target import Target

_PATIENCE_SECONDS = 30


def verify_target(target: Target, allocator: Allocator) -> None:
    if target.probed.tables is None:
        said = target.output.content().decode(errors="replace").strip()[-300:]
        if allocator.library:
            raise UsageError(
                f"Python did not start with {allocator.library} preloaded. "
                f"Check that it is an allocator built for this machine. {said}".strip()
            )
        raise LeakhuntError(
            "The probe did not load. The interpreter must be dynamically linked and not setuid; "
            f"choose another with --python. {said}".strip()
        )
    verify_takeover(allocator, target.probed.journal.servers)


def try_allocator(allocator: Allocator, interpreter: Interpreter) -> None:
    """Raises now, before any soak has been spent, what a soak under it would raise."""
    with Target(allocator, {}) as target:
        target.start([interpreter.executable, "-I", "-S", "-c", "pass"])
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while target.exit_code is None and time.monotonic() < deadline:
            target.follow(0.005)
        target.follow(0.001)
        verify_target(target, allocator)
