"""Cuts the soak into windows, and takes a checkpoint after each."""

import gc
import random
import sys
from collections.abc import Callable

from .probe import Probe
from .unpatched import real

# A soak of known length gets about this many windows: enough to judge a shape.
_WINDOWS = 96
# With no known length, a window is this part of the soak so far.
_OPEN_ENDED_DIVISOR = 40
# A crash loses the window in progress, so none lasts longer than this.
_LONGEST_WINDOW_NS = 2_000_000_000
# Windows of one length could beat against a cycle in the scenario, and look like a slow trend.
_JITTER = 0.3
# Collecting may take this share of the CPU time. Skipping it is safe: the analysis follows floors.
_COLLECTION_SHARE = 0.006

_FOREVER = 2**62


def drop_garbage() -> int:
    """A program that turned the collector off really does keep its cycles, so they stay."""
    # The type cache keeps attribute names alive, and takes very long to fill.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return gc.collect() if gc.isenabled() and gc.get_threshold()[0] else 0


class Windows:
    def __init__(self, probe: Probe, first_stage: str) -> None:
        self._probe = probe
        self._first_stage = first_stage
        self._collection_due_ns = 0
        self._random = random.Random()  # the scenario's own sequence must not move

    def _checkpoint(self, final: bool) -> None:
        began_ns = real.process_time_ns()
        if final or began_ns >= self._collection_due_ns:
            drop_garbage()
            spent_ns = real.process_time_ns() - began_ns
            self._collection_due_ns = began_ns + int(spent_ns / _COLLECTION_SHARE)
        self._probe.checkpoint(final)

    def _window_iterations(self, done: int, iterations: int | None) -> int:
        usual = (
            (iterations / _WINDOWS) if iterations else max(done / _OPEN_ENDED_DIVISOR, done**0.5)
        )
        # The first are short: sampling learns its rates from them, and a doubling buffer
        # takes most of its steps there.
        length = min(usual, done / 2) * self._random.uniform(1 - _JITTER, 1 + _JITTER)
        return max(1, round(length))

    def run(
        self, run_window: Callable[[], None], iterations: int | None, seconds: float | None
    ) -> None:
        """Ends with the final checkpoint, even if the scenario raises."""
        drop_garbage()
        # What setup left is set aside, so that a collection looks only at what the loop made.
        gc.freeze()
        probe = self._probe
        last_iteration = iterations or _FOREVER
        end_ns = real.monotonic_ns() + int(seconds * 1e9) if seconds else _FOREVER
        try:
            while (
                (done := probe.iterations_begun) < last_iteration
                and real.monotonic_ns() < end_ns
                and not probe.stop_requested
            ):
                self._checkpoint(final=False)
                probe.open_window(
                    min(last_iteration, done + self._window_iterations(done, iterations)),
                    min(end_ns, real.monotonic_ns() + _LONGEST_WINDOW_NS),
                    self._first_stage,
                )
                run_window()
        finally:
            probe.mark_stage(None)
            # Garbage that was frozen might be all that holds something newer.
            gc.unfreeze()
            self._checkpoint(final=True)
