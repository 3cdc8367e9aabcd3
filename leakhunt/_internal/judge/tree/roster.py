"""Decides which of a tree's processes get a verdict: alone, together, or not at all."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from leakhunt._internal.judge.thresholds import Stopping
from leakhunt._internal.judge.tree.commands import allocations_of
from leakhunt._internal.judge.tree.overlay import length_of, overlay
from leakhunt._internal.model.axis import counts_for_itself
from leakhunt._internal.model.recording import Recording

# In a shorter run, start-up cannot be told from a trend.
LEAST_JUDGED_ITERATIONS = 50
# Workers that are judged together have many lives' evidence, but start-up is no shorter.
_LEAST_ITERATIONS_TOGETHER = 20
# More workers than this add little evidence, and take time to lay over each other.
MOST_OVERLAID = 32
_LEAST_RETIRED = 2
# A sibling that lives this many times as long as the recycled ones is something else.
_ELDER_FACTOR = 4
# One that has only just been born is all warm-up.
_LEAST_SHARE_OF_SIBLING = 0.1
# Brief processes that cannot be measured may still do the work, one after another.
_LEAST_UNSEEN_SHARE = 0.1


def least_iterations(recording: Recording) -> int:
    return _LEAST_ITERATIONS_TOGETHER if recording.workers > 1 else LEAST_JUDGED_ITERATIONS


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
    if not counts_for_itself(recording.counted_by):
        return recording.age_seconds >= min(Stopping.LEAST_SECONDS, run_seconds / 2)
    enough = min(Stopping.LEAST_ITERATIONS, _LEAST_SHARE_OF_SIBLING * longest)
    return length_of(recording) >= max(enough, least_iterations(recording))


def _together(
    family: Family, siblings: list[Recording], run_seconds: float
) -> tuple[Recording | None, list[Recording]]:
    """The recycled workers as one, and those of the siblings that it does not stand for."""
    if not family.is_of_workers or len(family.retired) < _LEAST_RETIRED:
        return None, siblings
    # Workers that end along with their pool were not recycled.
    if all(2 * each.age_seconds > run_seconds for each in family.retired):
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
    unseen = next((each for each in alike if each.is_unseen), None)
    return replace(
        merged,
        notes=[*unseen.notes, note] if unseen else [note],
        is_unseen=unseen is not None,
        unseen_remedy=unseen.unseen_remedy if unseen else "",
        samples_dropped=sum(each.samples_dropped for each in alike),
        late_samples_dropped=sum(each.late_samples_dropped for each in alike),
        stacks_dropped=sum(each.stacks_dropped for each in alike),
    ), elders


def busiest_left_out(chosen: list[Recording], left_out: list[Recording]) -> Recording | None:
    """One that did more than all the judged together must not be passed over, however brief."""
    busiest = max(left_out, key=allocations_of, default=None)
    return (
        busiest if busiest and allocations_of(busiest) > sum(map(allocations_of, chosen)) else None
    )


def is_real_part_of_run(unseen_seconds: float, run_seconds: float) -> bool:
    return unseen_seconds >= _LEAST_UNSEEN_SHARE * run_seconds


def unseen_left_out(left_out: list[Recording], run_seconds: float) -> list[Recording]:
    """One for each program that could not be measured, and that ran for a real part of the time."""
    by_name: dict[str, list[Recording]] = defaultdict(list)
    for recording in left_out:
        if recording.is_unseen:
            by_name[recording.name].append(recording)
    return [
        max(alike, key=length_of)
        for alike in by_name.values()
        if is_real_part_of_run(sum(each.age_seconds for each in alike), run_seconds)
    ]


def choose_recordings(
    family: Family, living: list[Recording], run_seconds: float
) -> tuple[list[Recording], list[Recording]]:
    """Those to judge, and those that were too brief for that."""
    merged, others = _together(family, [*family.retired, *living], run_seconds)
    longest = max(map(length_of, others), default=0)
    alone = [each for each in others if _stands_alone(each, longest, run_seconds)]
    if not merged and not alone and any(counts_for_itself(each.counted_by) for each in others):
        # They do the work, so an idle master must not be left to pass the run alone.
        alone = [max(others, key=length_of)]
    brief = [each for each in others if not any(each is judged for judged in alone)]
    return [merged, *alone] if merged else alone, brief
