"""Decides which of a tree's processes get a verdict: alone, together, or not at all."""

import fnmatch
import statistics
from collections import Counter, defaultdict

from msgspec.structs import replace

from ...model.axis import counts_for_itself
from ...model.launch import Family, Launch
from ...model.recording import Recording
from ..thresholds import Span, Stopping, Workers
from .commands import allocations_of, is_idle
from .overlay import length_of, overlay

_MOST_NAMES_LISTED = 12


def least_iterations(recording: Recording) -> int:
    return Workers.LEAST_ITERATIONS_TOGETHER if recording.workers > 1 else Workers.LEAST_ITERATIONS


def is_chosen(launch: Launch, recording: Recording) -> bool:
    """Say whether it is among the processes that the user wants to decide the verdict."""
    patterns = launch.judged_names or ["*"]
    return any(fnmatch.fnmatchcase(recording.name, f"*{each}*") for each in patterns)


def is_real_part_of_run(unseen_seconds: float, run_seconds: float) -> bool:
    return unseen_seconds >= Workers.LEAST_UNSEEN_SHARE * run_seconds


def _child_stands_alone(child: Recording, siblings: list[Recording], run_seconds: float) -> bool:
    """Tell a scenario's lasting child from a helper, which may be slow but spans few iterations."""
    if length_of(child) < least_iterations(child):
        # It cannot be judged, which matters unless it is brief or is seen to do nothing.
        is_seen_idle = len(child.history.iteration) > 1 and is_idle([child])
        return child.age_seconds >= Workers.LASTING_SHARE * run_seconds and not is_seen_idle
    # One that is still there, or was replaced, is a worker.
    is_worker = not all(each.has_ended for each in siblings)
    is_grown = length_of(child) >= Workers.LEAST_SHARE_OF_SIBLING * max(map(length_of, siblings))
    return (is_worker and is_grown) or _has_lasted(child, run_seconds)


def _has_lasted(recording: Recording, run_seconds: float) -> bool:
    return recording.age_seconds >= min(Stopping.LEAST_SECONDS, Workers.LASTING_SHARE * run_seconds)


def _stands_alone(recording: Recording, siblings: list[Recording], run_seconds: float) -> bool:
    if recording.mode == "child":
        return _child_stands_alone(recording, siblings, run_seconds)
    if not counts_for_itself(recording.counted_by):
        return _has_lasted(recording, run_seconds)
    longest = max(map(length_of, siblings))
    enough = min(Stopping.LEAST_ITERATIONS, Workers.LEAST_SHARE_OF_SIBLING * longest)
    return length_of(recording) >= max(enough, least_iterations(recording))


def _together(
    family: Family, siblings: list[Recording], run_seconds: float
) -> tuple[Recording | None, list[Recording]]:
    """Return the mean of the recycled workers, and the siblings that it does not stand for."""
    ended = [each for each in siblings if each.has_ended]
    if not family.is_of_workers or len(ended) < Workers.LEAST_TOGETHER:
        return None, siblings
    # Workers that end along with their pool were not recycled.
    if all(each.age_seconds > Workers.LASTING_SHARE * run_seconds for each in ended):
        return None, siblings
    usual = statistics.median(map(length_of, ended))
    shortest, longest = Workers.LEAST_SHARE_OF_USUAL * usual, Workers.ELDER_FACTOR * usual
    # The mean ends with its shortest part, so a life that is not over yet must not cut it short.
    shortest = min(length for length in map(length_of, ended) if length >= shortest)
    alike = [each for each in siblings if shortest <= length_of(each) <= longest]
    if len(alike) < Workers.LEAST_TOGETHER or any(
        len(each.history.iteration) < Span.LEAST_CHECKPOINTS for each in alike
    ):
        return None, siblings
    merged = overlay(alike[: Workers.MOST_TOGETHER])
    if length_of(merged) < least_iterations(merged):
        return None, siblings
    note = (
        f"{family.ended_count:,} of these workers ended early. The figures describe one worker "
        f"from its start to its end, as the mean of {merged.workers} workers."
    )
    shared_notes = [it for it in merged.notes if all(it in each.notes for each in alike)]
    unseen = next((each for each in alike if each.is_unseen), None)
    return replace(
        merged,
        notes=[*(unseen.notes if unseen else shared_notes), note],
        is_unseen=unseen is not None,
        unseen_remedy=unseen.unseen_remedy if unseen else "",
        samples_dropped=sum(each.samples_dropped for each in alike),
        late_samples_dropped=sum(each.late_samples_dropped for each in alike),
        stacks_dropped=sum(each.stacks_dropped for each in alike),
    ), [each for each in siblings if length_of(each) > longest]


def _choose_in_family(
    family: Family, siblings: list[Recording], run_seconds: float
) -> tuple[list[Recording], list[Recording]]:
    """Return the recordings to judge, and those that are too brief for that."""
    merged, others = _together(family, siblings, run_seconds)
    alone = [it for it in others if _stands_alone(it, others, run_seconds)]
    if not merged and not alone and any(counts_for_itself(each.counted_by) for each in others):
        # They do the work, so an idle master must not be left to pass the run alone.
        alone = [max(others, key=length_of)]
    brief = [each for each in others if not any(each is judged for judged in alone)]
    return [merged, *alone] if merged else alone, brief


def _recalled(chosen: list[Recording], brief: list[Recording], seconds: float) -> list[Recording]:
    """Return the brief processes that may be doing a command's real work.

    One is any that did more than all of the judged together. The others stand for programs that
    could not be measured, and that ran for a real part of the time.
    """
    unseen: dict[str, list[Recording]] = defaultdict(list)
    for recording in brief:
        if recording.is_unseen:
            unseen[recording.name].append(recording)
    recalled = [
        max(alike, key=length_of)
        for alike in unseen.values()
        if is_real_part_of_run(sum(each.age_seconds for each in alike), seconds)
    ]
    busiest = max(brief, key=allocations_of, default=None)
    if busiest and allocations_of(busiest) > sum(map(allocations_of, chosen)):
        recalled.append(busiest)
    return recalled


def choose_recordings(
    launch: Launch, recordings: list[Recording]
) -> tuple[list[Recording], dict[str, int]]:
    """Return the recordings to judge, the root's first, and how many were too brief, by name."""
    seconds, is_scenario = launch.seconds, launch.mode == "scenario"
    chosen: list[Recording] = []
    brief: list[Recording] = []
    counts = Counter(launch.too_brief)
    for number, family in launch.families.items():
        siblings = [it for it in recordings if it.role == "member" and it.family == number]
        judged, too_brief = _choose_in_family(family, siblings, seconds)
        chosen += judged
        brief += too_brief
        if not any(each.workers > 1 for each in judged):
            counts[family.name] += family.ended_count - sum(it.has_ended for it in siblings)
    for each in recordings:
        if each.role == "unprobed":
            (brief if is_scenario and not _stands_alone(each, [each], seconds) else chosen).append(
                each
            )
    for root in (each for each in recordings if each.role == "root"):
        is_judged = is_scenario or launch.has_failed or not chosen
        if is_judged or _choose_in_family(Family(root.name, False), [root], seconds)[0]:
            chosen.insert(0, root)
        else:
            brief.append(root)
    # A scenario's work is its own process's, so its brief helpers stay out.
    recalled = [] if is_scenario else _recalled(chosen, brief, seconds)
    for recording in brief:
        if any(recording is each for each in recalled):
            chosen.append(recording)
        elif recording.role != "root":
            counts[recording.name] += 1
    chosen = chosen or [each for each in recordings if each.role == "placeholder"] or recordings[:1]
    return chosen, dict((+counts).most_common(_MOST_NAMES_LISTED))
