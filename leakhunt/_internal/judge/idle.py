"""Finds where a command's work ended, since growth that stops along with the work has not stopped.

This is needed only where the clock counts. Requests and marks stand still when the work does.
"""

import numpy as np

from ..model.domains import CLASSES_OF
from ..model.recording import History, Recording
from .shapes.series import class_total, first_checkpoints
from .shapes.trend import floats
from .thresholds import Age, Idle, Level, Span, Stopping


def _idle_seconds(history: History) -> float:
    """Return for how long, at the end, the process did far less than before."""
    if len(history.iteration) < Span.LEAST_CHECKPOINTS or not history.allocations:
        return 0.0
    seconds, cpu = floats(history.seconds), floats(history.cpu_seconds)
    work = floats(history.allocations) - history.allocations[0]
    if work[-1] < Idle.LEAST_ALLOCATIONS:
        return np.inf if cpu[-1] < Idle.LEAST_CPU_SHARE * seconds[-1] else 0.0
    # Each checkpoint is tried as the last of the work.
    idle = seconds[-1] - seconds
    most_share = Level.STOPPED_SHARE * idle / np.maximum(seconds, 1e-9)
    most_cpu = np.maximum(Idle.LEAST_CPU_SHARE * idle, most_share * cpu)
    fits = (work[-1] - work < most_share * work) & (cpu[-1] - cpu < most_cpu)
    lead = np.where(fits, work / work[-1] - seconds / seconds[-1], -np.inf)
    return float(idle[np.argmax(lead)]) if fits.any() else 0.0


def was_mostly_loading(busy: Recording) -> bool:
    """Say whether it kept much of what it allocated, as when it reads data into memory."""
    history = busy.history
    classes = (*CLASSES_OF["native"], *CLASSES_OF["python"])
    kept = np.ptp(class_total(history, history.class_blocks, classes))
    made = history.allocations[-1] - history.allocations[0]
    return bool(made < Age.LEAST_ALLOCATIONS_PER_SURVIVOR * kept)


def may_have_been_starting(busy: Recording) -> bool:
    return was_mostly_loading(busy) or busy.history.seconds[-1] < Stopping.LEAST_SECONDS


def _without_heartbeats(living: list[Recording]) -> list[Recording]:
    """Leave out a process such as a master, which ticks over at one pace whatever the load."""
    histories = [each.history for each in living]
    works = [it.allocations[-1] - it.allocations[0] if it.allocations else 0 for it in histories]
    return [
        each
        for each, history, work in zip(living, histories, works, strict=True)
        if work >= Level.STOPPED_SHARE * max(works)
        or sum(history.cpu_seconds[-1:]) >= Idle.LEAST_CPU_SHARE * sum(history.seconds[-1:])
    ]


def before_idle_ending(recording: Recording, tree: list[Recording]) -> Recording | None:
    """Return the recording up to where its whole tree fell idle, or None if that did not happen."""
    measured = [each for each in tree if each.history.iteration]
    living = [each for each in measured if not each.has_ended]
    if recording.has_ended and living:
        return None  # its history does not end when theirs do
    living = living or measured or [recording]
    if any(each.counted_by != "clock" for each in (recording, *living)):
        return None
    history = recording.history
    idle_seconds = min(_idle_seconds(each.history) for each in _without_heartbeats(living))
    seconds = sum(history.seconds[-1:])
    if not (history.allocations and Age.STEADY_DEVIATION * seconds < idle_seconds < seconds):
        return None
    # The work may have ended early in its last window, which is therefore left out too.
    count = int(np.argmin(np.abs(history.seconds[-1] - idle_seconds - floats(history.seconds))))
    if count < Span.LEAST_CHECKPOINTS:
        return None
    busy = first_checkpoints(recording, count)
    # Real work may well be lighter than the loading before it.
    still_works = history.allocations[-1] - history.allocations[count] >= Idle.LEAST_ALLOCATIONS
    return None if still_works and was_mostly_loading(busy) else busy
