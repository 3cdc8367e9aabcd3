"""Doubts weak signs of growth in a process that is not known to repeat its work.

One that counts no iterations may be importing, or moving from one job to another. Each thing that
it does for the first time leaves a little behind, and for a while that adds up to a steady rise.
"""

from dataclasses import replace

from leakhunt._internal.judge.shapes.series import stack_of
from leakhunt._internal.judge.shapes.suspect import Suspect
from leakhunt._internal.judge.shapes.trend import Shape
from leakhunt._internal.model.axis import counts_for_itself
from leakhunt._internal.model.recording import Recording

# The probe waits no longer than this for imports to end, either.
_LEAST_SCATTERED_SECONDS = 60.0
# The program's own, and one that it may run its loop in.
_MOST_MODULE_BODIES = 2


def _is_scattered(recording: Recording, suspect: Suspect) -> bool:
    """Whether it is only a sum, which no one stack or line of the user's accounts for."""
    if len(suspect.sites) == 1:
        return False
    stacks = [stack_of(recording, site) for site in suspect.sites]
    lines = {next((frame for frame in reversed(stack) if frame.own), None) for stack in stacks}
    bodies = {frame.file for stack in stacks for frame in stack if frame.function == "<module>"}
    return len(lines) != 1 or None in lines or len(bodies) > _MOST_MODULE_BODIES


def iterations_to_trust(recording: Recording) -> int:
    """The length from which scattered growth counts. Workers that live alike do repeat it."""
    history = recording.history
    if counts_for_itself(recording.counted_by) or recording.workers > 1 or not history.seconds[-1]:
        return 0
    return round(history.iteration[-1] * _LEAST_SCATTERED_SECONDS / history.seconds[-1])


def check_by_repetition(recording: Recording, suspect: Suspect) -> Suspect:
    trend = suspect.trend
    if (
        counts_for_itself(recording.counted_by)
        or trend.shape != Shape.GROWING
        or trend.in_steps
        or suspect.kind not in ("native", "python")
    ):
        return suspect
    is_young = recording.history.iteration[-1] < iterations_to_trust(recording)
    if trend.low <= 0 or (is_young and _is_scattered(recording, suspect)):
        return replace(suspect, trend=replace(trend, shape=Shape.UNCLEAR))
    return suspect
