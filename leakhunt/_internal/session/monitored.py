"""One process under a monitor: its bounded history, and its verdicts so far."""

import functools
import time

import numpy as np
from msgspec.structs import replace

from ..judge.thresholds import Service
from ..model.axis import TICKS_PER_SECOND
from ..model.domains import DESCRIPTOR_CLASS, THREAD_CLASS
from ..model.recording import Recording
from ..privacy.stored import Privacy
from ..sources.probe.process import ProbedProcess
from ..sources.thinning import surplus_by_age
from .process import Member
from .usual_levels import UsualLevels
from .verdicts import SpanVerdicts, has_just_risen

# Over the longest span, this leaves them about a twentieth of their age apart.
_MOST_CHECKPOINTS = 240
choose_surplus = functools.partial(
    surplus_by_age,
    most=_MOST_CHECKPOINTS,
    longest_age=int(Service.SPANS_SECONDS[-1] * TICKS_PER_SECOND),
)
# Scanning a JVM's memory takes seconds.
_SECONDS_BETWEEN_SCANS = 1800.0
# These say that samples were lost at some time, which must not cast doubt on every later span.
_RUNNING_COUNTS = ("samples_dropped", "late_samples_dropped", "stacks_dropped")


class MonitoredProcess:
    def __init__(
        self, process: ProbedProcess, facts: Recording, privacy: Privacy, usual_levels: UsualLevels
    ) -> None:
        self.member = Member(process, facts)
        self.member.recorder.trails.clear()
        self.verdicts = SpanVerdicts()
        self._privacy, self._usual_levels = privacy, usual_levels
        self._counts_at_last_look = dict.fromkeys(_RUNNING_COUNTS, 0)
        self._scan_due = 0.0
        self.quick_look_due = 0.0  # by the monotonic clock

    @property
    def age_seconds(self) -> float:
        return self.member.process.journal.history.iterations / TICKS_PER_SECOND

    @property
    def is_leaking(self) -> bool:
        return any(each.run.findings for each in self.verdicts.answer())

    def has_just_risen(self) -> bool:
        checkpoints = self.member.process.journal.history.checkpoints
        if not checkpoints:
            return False
        rows = np.frombuffer(
            b"".join(each.tobytes() for each in checkpoints[-100:]), checkpoints[0].dtype
        )
        resources = rows["totals"]["blocks"][:, [DESCRIPTOR_CLASS, THREAD_CLASS]].sum(axis=1)
        totals = rows["totals"]["bytes"].sum(axis=1) + Service.BYTES_PER_RESOURCE * resources
        at = rows["iteration"].tolist()
        # The totals of a JVM leave out its heap.
        return bool(rows["jvm"]["is_present"][-1]) or has_just_risen(at, totals.tolist())

    def levels(self) -> Recording:
        """Return its latest totals, with no stacks."""
        process, began_late = self.member.process, bool(self.member.tables.header("began_late"))
        history = process.journal.history.to_record({}, {}, began_late)
        return replace(self.member.recording, history=history)

    def look(self, is_thorough: bool, was_killed: bool = False, was_recycled: bool = False) -> None:
        (whole,) = self._privacy.recordings([self.member.snapshot()])
        counts = {name: getattr(whole, name) for name in _RUNNING_COUNTS}
        recent = {name: counts[name] - self._counts_at_last_look[name] for name in counts}
        if is_thorough:
            self._counts_at_last_look = counts
        whole = replace(whole, **recent, was_killed=was_killed, was_recycled=was_recycled)
        self.verdicts.look(self._usual_levels.added_to(whole), is_thorough)
        self._usual_levels.learn(self.verdicts.spans)

    def scan_if_jvm_is_in_doubt(self) -> None:
        """With no full collection, only a lack of pointers shows that no cleaner will free it."""
        for recording, run in self.verdicts.answer():
            rules = {opinion.rule for growth in run.undecided for opinion in growth.opinions[:1]}
            is_old_enough = run.seconds >= Service.LEAST_SECONDS
            if "untested" in rules and is_old_enough and time.monotonic() >= self._scan_due:
                self._scan_due = time.monotonic() + _SECONDS_BETWEEN_SCANS
                self.member.scan(recording)
                self.look(is_thorough=True)
