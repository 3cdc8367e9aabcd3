"""After the verdict, searches a live workload for the inputs that set each leak off."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import astuple, replace

from ..judge.findings import gravity, iterations_per_second
from ..judge.shapes.series import is_recycled
from ..judge.thresholds import Observed
from ..judge.tree.commands import tree_of
from ..judge.triggers.observed import telling_sites
from ..judge.triggers.search import Search
from ..judge.triggers.wording import describe_trigger, guilty_inputs
from ..launch.tree import Tree
from ..model.domains import CLASSES_OF, DOMAINS
from ..model.names import printable
from ..model.recording import Recording, Run, Site
from ..model.result import Finding
from ..model.traffic import Input, InputFile
from ..model.trigger import FoundTrigger, GuiltyLines
from ..verdict.process import judge
from .bench import Limits, LiveBench, Sender
from .gauge import Gauge, Signature, Watched, signature_of
from .process import Member

_LEAST_SECONDS, _MOST_SECONDS = 60.0, 600.0
_MOST_LEAKS = 5
_NOTE = "The search for the inputs that leak {}."
# Workers are started from different lines of their master, so a stack's outer end is left out.
_FRAMES_WITHOUT_OWN_CODE = 24
# The sites' own sum is a sample's, so a smaller difference from the finding's rate is noise.
_LEAST_SCALE = 1.25


def default_budget_seconds(run_seconds: float) -> float:
    """Allow for a slow server, whose search needs about as many requests as its run did."""
    return min(_MOST_SECONDS, max(_LEAST_SECONDS, 2 * run_seconds))


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A workload whose measurement is over, and whose processes have been released."""

    tree: Tree
    members: list[Member]
    sender: Sender
    inputs: Sequence[Input]
    concurrency: int
    soaked_count: int  # of the inputs that the measurement sent
    may_name: Callable[[str], bool]  # whether the name of a field may be stored


def _ending_of(recording: Recording, site: Site) -> Signature:
    stack = [recording.frames[at] for at in site.stack]
    first_own = next((at for at, frame in enumerate(stack) if frame.own), None)
    return signature_of(stack[-_FRAMES_WITHOUT_OWN_CODE if first_own is None else first_own :])


def _is_array(site: Site) -> bool:
    return sum(site.survivors.weight) < Observed.LEAST_STRIKES and site.oldest_death_iterations > 0


def _watch(recording: Recording, finding: Finding, concurrency: int) -> Watched | None:
    ids, kind = set(finding.sites), finding.kind
    own = [each for each in recording.sites if each.id in ids and each.kind == kind]
    steady = [each for each in telling_sites(kind, own) if each.stack and not _is_array(each)]
    # A free list's blocks are born at whichever site finds it empty, so then all are watched.
    recycled = [] if steady else [each for each in own if is_recycled([each])]
    sites = steady or recycled or [each for each in own if each.stack]
    if not DOMAINS[kind].has_counters:
        return None  # a trial must see every block, and the JVM gives only samples
    if not any(sizes := [set(each.survivors.size_class) for each in sites]):
        return None
    # A size that varies, or that of an array, may be any other in a trial.
    is_fixed = recycled or (steady and max(map(len, sizes)) == 1)
    life = max((each.oldest_death_iterations for each in steady), default=0)
    # A worker counts only its own share of the requests.
    share = recording.history.iteration[-1] / max(1, recording.work.done if recording.work else 0)
    return Watched(
        kind=kind,
        endings={()} if recycled else {_ending_of(recording, each) for each in sites},
        classes=set().union(*sizes) if is_fixed else set(CLASSES_OF[kind]),
        longest_life=math.ceil(life / min(1, share))
        if recording.workers == 1
        else life * concurrency,
        longest_life_seconds=life / iterations_per_second(recording),
        may_be_garbage=bool(recycled)
        or life > 2 * concurrency
        or any(it.collected for it in steady),
    )


def _scale_of(recording: Recording, finding: Finding, leak: Watched) -> float | None:
    """Return the factor by which a leak's rate exceeds what is watched, or None if unknown."""
    since, ids = finding.since_iteration, set(finding.sites)
    sites = (
        it for it in recording.sites if it.id in ids and _ending_of(recording, it) in leak.endings
    )
    amount = sum(
        size * weight
        for site in sites
        for born, size, weight, _ in zip(*astuple(site.survivors), strict=True)
        if born >= since
    )
    if not amount or leak.is_at_any_site:
        return None
    scale: float = finding.per_iteration * (recording.history.iteration[-1] - since) / amount
    return scale if scale > _LEAST_SCALE else 1.0


def _join(leak: Watched, other: Watched) -> None:
    """Add what another worker shows of the same leak."""
    leak.endings |= other.endings
    leak.classes |= other.classes
    leak.longest_life = max(leak.longest_life, other.longest_life)
    leak.longest_life_seconds = max(leak.longest_life_seconds, other.longest_life_seconds)
    leak.may_be_garbage |= other.may_be_garbage


def _lines_of(guilty: list[Input]) -> list[GuiltyLines]:
    by_file: dict[InputFile, set[int]] = {}
    for source in filter(None, (each.source for each in guilty)):
        by_file.setdefault(source.file, set()).add(source.line)
    return [
        GuiltyLines(
            printable(str(file.path)),
            printable(os.path.abspath(file.path)),
            file.digest,
            file.holds,
            sorted(lines),
        )
        for file, lines in by_file.items()
    ]


@dataclass
class TriggerSearch:
    """It finds nothing until it is run, and then marks each save's recordings with its results."""

    _scales: dict[Watched, float | None] = field(default_factory=dict)
    _found: dict[Watched, FoundTrigger] = field(default_factory=dict)
    _notes: dict[Watched, str] = field(default_factory=dict)
    # The leak of each site in its findings, by kind and stack.
    _marks: dict[tuple[str, Signature], Watched] = field(default_factory=dict)

    def choose_leaks(self, snapshot: Run, concurrency: int) -> bool:
        """Choose the gravest leaks of an assembled run, and say whether there are any."""
        findings = [
            (finding, each)
            for each in snapshot.recordings
            if each.history.iteration
            for finding in judge(each, tree_of(snapshot, each)).findings
        ]
        for finding, recording in sorted(findings, key=lambda each: -gravity(each[0])):
            if not (leak := _watch(recording, finding, concurrency)):
                continue
            same = (it for it in self._scales if it.kind == leak.kind and it.endings & leak.endings)
            if known := next(same, None):
                _join(known, leak)
            elif len(self._scales) < _MOST_LEAKS:
                self._scales[known := leak] = _scale_of(recording, finding, leak)
            else:
                continue
            for site in (each for each in recording.sites if each.id in finding.sites):
                self._marks[site.kind, _ending_of(recording, site)] = known
        return bool(self._scales)

    def run(self, subject: Subject, limits: Limits) -> None:
        processes = [(each.process, each.recorder.stacks) for each in subject.members]
        gauge, inputs = Gauge(subject.tree, list(self._scales), processes), subject.inputs
        for leak, scale in self._scales.items():
            bench = LiveBench(subject.sender, subject.concurrency, gauge, leak, limits)
            found = Search(bench, [each.route for each in inputs], subject.soaked_count).run()
            if leak.is_at_any_site and found.guilt and not found.cut_short:
                found.cut_short = "can count small dicts, lists, tuples and floats only roughly"
            # A scenario's inputs go with its numbers, on which a leak may depend in their place.
            is_by_number = inputs[0].name and not all(
                it.is_each_time for it in found.guilt.values()
            )
            if found.basis and not is_by_number:
                trigger = describe_trigger(found, inputs, leak.kind, scale, subject.may_name)
                self._found[leak] = FoundTrigger(trigger, _lines_of(guilty_inputs(found, inputs)))
            elif not found.basis:
                why = found.cut_short or "could not make any of them leak again"
                self._notes[leak] = _NOTE.format(why)
            if bench.has_ended:
                break

    def give_up(self, why: str) -> None:
        for leak in self._scales.keys() - self._found.keys():
            self._notes.setdefault(leak, _NOTE.format(why))

    def mark(self, recording: Recording) -> Recording:
        """Return the recording with each trigger on the sites that it is about."""
        if not (self._found or self._notes):
            return recording
        sites = []
        notes = dict.fromkeys(recording.notes)
        for site in recording.sites:
            signature = signature_of([recording.frames[at] for at in site.stack])
            keys = ((site.kind, signature[at:]) for at in range(max(1, len(signature))))
            leak = next(filter(None, map(self._marks.get, keys)), None)
            if leak in self._notes:
                notes[self._notes[leak]] = None
            is_found = leak is not None and leak in self._found
            sites.append(
                replace(site, trigger=list(self._found).index(leak)) if leak and is_found else site
            )
        # Each has all of them, so that the sites of several workers can be laid over each other.
        triggers = list(self._found.values())
        return replace(recording, sites=sites, triggers=triggers, notes=list(notes))
