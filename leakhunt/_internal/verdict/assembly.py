"""Turns a run as it was stored into the recordings that get a verdict.

The store holds each process as it was. All choices about them are made here, whenever the run is
opened, so that better rules improve old runs too.
"""

import re

from msgspec.structs import replace

from ..judge.by_requests import counted_by_requests, share_grown_without_requests
from ..judge.thresholds import Observed, Workers
from ..judge.tree.overlay import length_of
from ..judge.tree.roster import choose_recordings, is_chosen
from ..model.domains import is_bytes
from ..model.launch import Launch
from ..model.recording import CodePlaces, Failure, Frame, Recording, Run
from ..paths import PICKLED_CODE_FILE
from ..runtimes.registry import RUNTIMES
from .process import judge

_LET_GO = (
    "The process freed what had grown only as it exited, so it is judged as it was just before "
    "that."
)
_NONE_CHOSEN = "No process has a name that matches --judge, so all of them are shown."
# Packages, the standard library, a zipped one such as PySpark, and a package's launching script.
_INSTALLED = re.compile(
    r"/(site-packages|dist-packages)/|/lib(64)?/python3\.\d+/|\.zip/|/bin/[^/.]+$"
)
# The headers and runtimes that a compiler inlines into a program.
_COMPILERS_OWN = ("/usr/include/", "/usr/lib/", "/rustc/")


def is_own(frame: Frame, code: CodePlaces) -> bool:
    file = frame.file or ""
    if frame.library:
        return frame.library == code.program and not file.startswith(_COMPILERS_OWN)
    if file in (code.scenario_file, PICKLED_CODE_FILE):
        return True
    is_foreign = file.startswith(("<", *code.foreign_folders)) or _INSTALLED.search(file)
    return not (is_foreign or any(each.owns(frame) for each in RUNTIMES))


def with_own_code(recording: Recording) -> Recording:
    """Mark the user's frames, and cut off a test runner's, which all lie outside the test's."""
    if (code := recording.code) is None:
        return recording
    foreign = {frame for each in RUNTIMES for frame in each.find_dependencies(recording)}
    frames = [
        replace(each, own=True) if is_own(each, code) and each not in foreign else each
        for each in recording.frames
    ]

    def trimmed(stack: list[int]) -> list[int]:
        return stack[next((at for at, index in enumerate(stack) if frames[index].own), 0) :]

    sites = recording.sites
    if recording.harness_modules:
        sites = [replace(each, stack=trimmed(each.stack)) for each in sites]
        for site in sites:
            if found := site.inspection:
                site.inspection = replace(found, retraced_stack=trimmed(found.retraced_stack))
    return replace(recording, frames=frames, sites=sites, code=None)


def _before_wind_down(last: Recording, earlier: Recording | None) -> Recording:
    """Return the earlier reading if it shows a leak that the program freed as it ended."""
    if earlier is None or 2 * length_of(earlier) <= length_of(last) or judge(last).findings:
        return last
    if not any(each.sites for each in judge(earlier).findings):
        return last
    facts = {name: getattr(last, name) for name in ("role", "family", "status", "stop_reason")}
    return replace(earlier, **facts, notes=[*earlier.notes, _LET_GO])


def _by_requests_if_fit(recording: Recording) -> Recording:
    """Count by the framework's requests, unless the clock shows something that they do not."""
    if not (recounted := counted_by_requests(recording)):
        return recording
    by_clock, by_requests = judge(recording), judge(recounted)
    timed = (share_grown_without_requests(recording, set(it.sites)) for it in by_clock.findings)
    clocks_rate, own_rate = (
        sum(it.per_hour for it in run.findings) for run in (by_clock, by_requests)
    )
    is_fit = (
        by_requests.verdict in (by_clock.verdict, "leak")
        and len(by_requests.findings) >= len(by_clock.findings)
        and own_rate >= Observed.LEAST_RATE_SHARE * clocks_rate
        and max(timed, default=0) < Observed.MOST_IDLE_SHARE
    )
    return recounted if is_fit else recording


def _is_bounded_by_its_life(child: Recording) -> bool:
    """Tell whether it is a scenario's child that ended before it surely leaked much."""
    is_gone = child.workers > 1 or (child.status == "completed" and not child.is_unseen)
    if child.mode != "child" or not is_gone:
        return False
    run = judge(child)
    return run.verdict in ("leak", "inconclusive") and all(
        is_bytes(each.kind) and each.per_iteration * run.iterations < Workers.LEAST_BYTES_PER_LIFE
        for each in run.findings
    )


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


def _left_out_notes(left_out: list[Recording]) -> list[str]:
    """Name the processes that --judge leaves out, so that a leak in one is not lost from sight."""
    verdicts = dict.fromkeys(f"{each.name} ({judge(each).verdict})" for each in left_out)
    return [
        f"Because of --judge, these do not count towards the verdict: {', '.join(verdicts)}."
    ] * bool(verdicts)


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
        count = launch.families[each.family].ended_count if each.workers > 1 else 1
        too_brief[each.name] = too_brief.get(each.name, 0) + count
    wanted = [each for each in chosen if is_chosen(launch, each)] or chosen
    notes = launch.notes + _left_out_notes(
        [it for it in chosen if not any(it is w for w in wanted)]
    )
    notes += [_NONE_CHOSEN] * (not is_chosen(launch, wanted[0]))
    chosen = list(map(_by_requests_if_fit, wanted))
    launch = replace(launch, is_assembled=True, too_brief=too_brief, notes=notes)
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
