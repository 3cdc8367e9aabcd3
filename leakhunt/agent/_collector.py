"""Keeps the garbage collector out of the search's steps, but not out of the whole search."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[bool]:
    """Yield whether the collector was on."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield was_enabled
    finally:
        if was_enabled:
            gc.enable()


def collect_young_if_due() -> None:
    """Do what the collector would have done by now, short of going through the whole heap."""
    counts, thresholds = gc.get_count(), gc.get_threshold()
    if 0 < thresholds[0] < counts[0]:
        gc.collect(1 if counts[1] > thresholds[1] else 0)
