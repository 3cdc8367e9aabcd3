"""Turns a run as it was stored into the recordings that get a verdict.

The store holds each process as it was. All choices about them are made here, whenever the run is
opened, so that better rules improve old runs too.
"""

from msgspec.structs import replace

from ..judge.tree.overlay import length_of
from ..judge.tree.roster import choose_recordings
from ..model.launch import Launch
from ..model.recording import Failure, Recording, Run
from .own_code import with_own_code
from .process import judge

_LET_GO = "It let go of what grew only as it ended, so it is judged as it was just before."


def _before_wind_down(last: Recording, earlier: Recording | None) -> Recording:
    """Return the earlier reading if it shows a leak that the program freed as it ended."""
    if earlier is None or 2 * length_of(earlier) <= length_of(last) or judge(last).findings:
        return last
    if not any(each.sites for each in judge(earlier).findings):
        return last
    facts = {name: getattr(last, name) for name in ("role", "family", "status", "stop_reason")}
    return replace(earlier, **facts, notes=[*earlier.notes, _LET_GO])


def _is_bounded_by_its_life(recording: Recording) -> bool:
    """Tell whether it is a scenario's recycled workers, whose lives were too short to judge."""
    is_recycled_child = recording.mode == "child" and recording.workers > 1
    return is_recycled_child and judge(recording).verdict == "inconclusive"


def _with_status(recording: Recording, launch: Launch, is_speaker: bool) -> Recording:
    """Put the launch's status on the speaker, and on those that were there until the end."""
    # Where the root was too brief to be judged, a worker speaks.
    has_own_ending = launch.status == "completed" and recording.pid != launch.pid
    if (not is_speaker or has_own_ending) and (recording.status or launch.has_failed):
        reason = recording.stop_reason or launch.stop_reason
        return replace(recording, status=recording.status or "completed", stop_reason=reason)
    failure = recording.failure
    if launch.has_failed and not failure:
        failure = Failure(launch.stop_reason, launch.last_output)
    return replace(recording, status=launch.status, stop_reason=launch.stop_reason, failure=failure)


def _assemble_tree(launch: Launch, stored: list[Recording]) -> tuple[Launch, list[Recording]]:
    earlier = {(it.pid, it.exec_number): it for it in stored if it.role == "before-exit"}
    processes = [
        _before_wind_down(each, earlier.get((each.pid, each.exec_number)))
        for each in stored
        if each.role != "before-exit"
    ]
    chosen, too_brief = choose_recordings(launch, processes)
    for each in [each for each in chosen if _is_bounded_by_its_life(each)]:
        chosen.remove(each)
        too_brief[each.name] = (
            too_brief.get(each.name, 0) + launch.families[each.family].ended_count
        )
    launch = replace(launch, is_assembled=True, too_brief=too_brief)
    speaker = chosen[0]
    # A brief helper that crashed may have been meant to, as in a suite of tests.
    crashed = {each.name: each for each in reversed(chosen) if each.status == "crashed"}
    for crash in launch.crashes:
        if launch.status == "completed" and (crash.was_at_work or crash.name in crashed):
            launch.end("crashed", crash.sentence)
            speaker = crashed.get(crash.name, speaker)
    return launch, [_with_status(each, launch, each is speaker) for each in chosen]


def assemble(run: Run) -> Run:
    """Return the run as it is judged and shown. Doing this twice changes nothing more."""
    trees: dict[int, list[Recording]] = {}
    for recording in run.recordings:
        trees.setdefault(recording.tree, []).append(with_own_code(recording))
    launches = []
    for launch in (each for each in run.manifest.launches if each.tree in trees):
        whole = launch
        if not launch.is_assembled:
            whole, trees[launch.tree] = _assemble_tree(launch, trees[launch.tree])
        # A scenario's tree is worth showing only if it had children.
        if whole.mode != "scenario" or whole.readings or len(trees[whole.tree]) > 1:
            launches.append(whole)
    recordings = [recording for each in trees.values() for recording in each]
    return Run(replace(run.manifest, launches=launches), recordings)
