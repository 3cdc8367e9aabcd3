"""Decides which of a tree's processes get a verdict: alone, together, or not at all."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from leakhunt.analysis._overlay import length_of, overlay
from leakhunt.analysis._stopping import LEAST_ITERATIONS, LEAST_SECONDS
from leakhunt.analysis._verdict import least_iterations
from leakhunt.record._recording import Recording

# More workers than this add little evidence, and take time to lay over each other.
MOST_OVERLAID = 32
_LEAST_RETIRED = 2
# A sibling that lives this many times as long as the recycled ones is something else.
_ELDER_FACTOR = 4
# One that has only just been born is all warm-up.
_LEAST_SHARE_OF_SIBLING = 0.1


@dataclass
class Family:
    """Processes that run one command line but for its numbers, and count their iterations alike."""

    is_of_workers: bool
    retired: list[Recording] = field(default_factory=list)
    retired_count: int = 0

    def retire(self, recording: Recording) -> None:
        self.retired_count += 1
        self.retired.append(recording)
        if len(self.retired) > MOST_OVERLAID:
            self.retired.remove(min(self.retired, key=length_of))

    def wants(self, length: int) -> bool:
        """Whether a worker that ended at this length is worth the time to read."""
        if len(self.retired) < MOST_OVERLAID:
            return True
        return length > _ELDER_FACTOR * statistics.median(map(length_of, self.retired))


def _stands_alone(recording: Recording, longest: int, run_seconds: float) -> bool:
    length = length_of(recording)
    if length < least_iterations(recording):
        return False
    if recording.counted_by in ("marks", "own-requests"):
        return length >= min(LEAST_ITERATIONS, _LEAST_SHARE_OF_SIBLING * longest)
    return recording.history.seconds[-1] >= min(LEAST_SECONDS, run_seconds / 2)


def _together(
    family: Family, siblings: list[Recording], run_seconds: float
) -> tuple[Recording | None, list[Recording]]:
    """The recycled workers as one, and those of the siblings that it does not stand for."""
    if not family.is_of_workers or len(family.retired) < _LEAST_RETIRED:
        return None, siblings
    # Workers that end along with their pool were not recycled.
    if all(2 * max(each.history.seconds, default=0) > run_seconds for each in family.retired):
        return None, siblings
    usual = statistics.median(map(length_of, family.retired))
    elders = [each for each in siblings if length_of(each) > _ELDER_FACTOR * usual]
    # The mean is as long as its shortest part.
    alike = [each for each in siblings if 0.7 * usual <= length_of(each) <= _ELDER_FACTOR * usual]
    if len(alike) < _LEAST_RETIRED or min(len(each.history.iteration) for each in alike) < 3:
        return None, siblings
    merged = overlay(alike[:MOST_OVERLAID])
    if length_of(merged) < least_iterations(merged):
        return None, siblings
    note = (
        f"{family.retired_count:,} of these workers ended early. The figures are of one life: "
        f"the mean of {merged.workers}, each counted from its birth."
    )
    return replace(merged, notes=[note]), elders


def choose_recordings(
    family: Family, living: list[Recording], run_seconds: float
) -> tuple[list[Recording], Counter[str]]:
    """Those to judge, and how many of each name were too brief for that."""
    merged, others = _together(family, [*family.retired, *living], run_seconds)
    longest = max(map(length_of, others), default=0)
    alone = [each for each in others if _stands_alone(each, longest, run_seconds)]
    brief = Counter(each.name for each in others) - Counter(each.name for each in alone)
    if family.retired and not merged:
        brief[family.retired[0].name] += family.retired_count - len(family.retired)
    return [merged, *alone] if merged else alone, +brief
