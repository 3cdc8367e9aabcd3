"""Gives the series that share the timeline's axis, with a value at each checkpoint."""

from dataclasses import dataclass

import numpy as np

from ..judge.memory import split_rss
from ..judge.shapes.series import exact_total
from ..judge.shapes.trend import Floats, floats
from ..model.axis import axis_of
from ..model.recording import Recording
from ..runtimes.registry import RUNTIMES, runtimes_in

# From the bottom of the stack of RSS to its top.
PART_NAMES = {
    "python_heap": "Python heap",
    "native_heap": "Native heap",
    "allocator_slack": "Allocator slack",
    "mappings": "Mappings",
    "files": "Files",
    "stacks": "Stacks",
    "unexplained": "Unexplained",
}
RUNTIME_PART_NAMES = {name: title for each in RUNTIMES for name, title in each.band_titles.items()}


@dataclass(frozen=True)
class Timeline:
    """A process's figures by checkpoint. A mean is over the window before, so the first is None."""

    iteration: list[int]  # ticks, where the clock counted
    seconds: list[float]
    rss: list[int]
    parts: dict[str, list[int]]
    descriptors: list[int]
    threads: list[int]
    cpu_cores: list[float | None]
    stage_mean_seconds: dict[str, list[float | None]]  # an iteration
    stage_shares: dict[str, list[float | None]]  # of the time, where iterations are unknown


def whole(values: Floats) -> list[int]:
    return [round(value) for value in values.tolist()]


def _window_means(totals: list[float], over: Floats) -> list[float | None]:
    steps = zip(np.diff(totals).tolist(), np.diff(over).tolist(), strict=True)
    return [None, *(float(f"{rise / run:.4g}") if run > 0 else None for rise, run in steps)]


def runtime_bands(recording: Recording) -> dict[str, list[int]]:
    """Return the bands of RSS that the process's runtimes tell apart."""
    return {
        name: whole(np.maximum(0, levels))
        for runtime in runtimes_in(recording)
        for name, levels in runtime.bands(recording.history).items()
    }


def timeline_of(recording: Recording) -> Timeline | None:
    history, is_clock = recording.history, axis_of(recording).is_clock
    if not history.iteration:
        return None
    parts = split_rss(history)
    over = floats(history.seconds if is_clock else history.iteration)
    stages = {name: _window_means(each, over) for name, each in history.stage_seconds.items()}
    return Timeline(
        iteration=history.iteration,
        seconds=[round(each, 6) for each in history.seconds],
        rss=history.rss,
        parts={name: whole(parts[name]) for name in PART_NAMES},
        descriptors=whole(exact_total(history, "fd")),
        threads=whole(exact_total(history, "thread")),
        cpu_cores=_window_means(history.cpu_seconds, floats(history.seconds)),
        stage_mean_seconds={} if is_clock else stages,
        stage_shares=stages if is_clock else {},
    )
