"""Follows each process from snapshot to snapshot: its labels, and which of its leaks are proven."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from leakhunt.analysis._stopping import Stopper
from leakhunt.analysis._verdict import judge
from leakhunt.analysis.command._commands import doubt_clearances
from leakhunt.record._names import default_name
from leakhunt.record._recording import Recording, Run
from leakhunt.record._result import Finding, RunResult, Verdict

# A command may start programs under ever new names, and each would be a new set of series.
MOST_NAMES = 64
_OTHER_NAME = "other"


class Labels(NamedTuple):
    allocator: str
    process: str
    worker: str  # a number that the next process of this name takes over, where a PID would be new


@dataclass(frozen=True)
class Standing:
    """What may be said of one process now."""

    labels: Labels
    recording: Recording
    run: RunResult
    verdict: Verdict
    leaks: list[Finding]


@dataclass
class _Followed:
    labels: Labels
    first_seen: float
    stopper: Stopper = field(default_factory=Stopper)
    has_been_looked_at: bool = False
    evidence_at_last_look: int = -1

    def standing(self, recording: Recording, run: RunResult, processes_seen: int) -> Standing:
        """Any snapshot can withdraw an alarm, but only the looks of an open soak raise one."""
        seconds, evidence = run.seconds, run.iterations
        if run.workers > 1:  # their figures are of one short life, however many have been lived
            seconds, evidence = time.monotonic() - self.first_seen, processes_seen
        is_new = evidence != self.evidence_at_last_look
        if is_new and self.stopper.is_due(seconds, run.iterations * run.workers):
            self.stopper.reason_to_stop(run, seconds)
            self.has_been_looked_at, self.evidence_at_last_look = True, evidence
        leaks = list(filter(self.stopper.has_confirmed, run.findings))
        is_proven = bool(leaks) or (self.has_been_looked_at and not run.findings)
        verdict = run.verdict if is_proven else "inconclusive"
        return Standing(self.labels, recording, run, verdict, leaks)


def _by_identity(recordings: Iterable[Recording]) -> dict[Hashable, Recording]:
    """Key each by what stays the same from one snapshot to the next."""
    keyed: dict[Hashable, Recording] = {}
    alike: Counter[Hashable] = Counter()
    for each in recordings:
        identity: Hashable = each.allocator, each.pid, each.exec_number, each.counted_by
        if each.workers > 1:  # it bears the PID of whichever of them comes first
            identity = each.allocator, each.name, tuple(each.command), each.counted_by
        # Two pools' command lines may differ only in what was withheld.
        alike[identity] += 1
        keyed[identity, alike[identity]] = each
    return keyed


class Watch:
    def __init__(self) -> None:
        self._followed: dict[Hashable, _Followed] = {}
        self._names: set[str] = set()

    def _free_labels(self, recording: Recording, scenario: str) -> Labels:
        name = (recording.name or default_name(scenario)) + " (recycled)" * (recording.workers > 1)
        if len(self._names) < MOST_NAMES:
            self._names.add(name)
        name = name if name in self._names else _OTHER_NAME
        taken = {each.labels for each in self._followed.values()}
        numbered = (Labels(recording.allocator, name, str(number)) for number in itertools.count())
        return next(each for each in numbered if each not in taken)

    def standings(self, snapshot: Run) -> list[Standing]:
        """A command's process that has ended is left out, unless it counts among the recycled."""
        present = _by_identity(
            each
            for each in snapshot.recordings
            if not (each.name and each.status) or each.workers > 1
        )
        self._followed = {key: each for key, each in self._followed.items() if key in present}
        for key, recording in present.items():
            if key not in self._followed:
                labels = self._free_labels(recording, snapshot.manifest.scenario)
                self._followed[key] = _Followed(labels, time.monotonic())
        seen = sum(launch.processes_seen for launch in snapshot.manifest.launches)
        runs = [judge(each) for each in present.values()]
        for launch in snapshot.manifest.launches:
            doubt_clearances(launch, snapshot.recordings, runs)
        return [
            self._followed[key].standing(recording, run, seen)
            for (key, recording), run in zip(present.items(), runs, strict=True)
        ]
