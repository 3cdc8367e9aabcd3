"""Turns each snapshot into metrics. A scrape reads the latest, and never touches the soak."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from msgspec.structs import asdict, replace
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ...judge.advice import culprit, short_place
from ...judge.memory import split_rss
from ...judge.shapes.series import exact_total
from ...judge.stopping import Stopper
from ...judge.tree.commands import tree_of
from ...model.domains import DOMAINS
from ...model.launch import Launch
from ...model.names import default_name
from ...model.recording import Recording, Run
from ...model.result import Finding, Memory, RunResult, Verdict
from ...session.listener import Listener, Progress, Standing
from ...verdict.assembly import assemble
from ...verdict.process import judge
from .heap_profile import HeapProfile

# A command may start programs under ever new names, and each would be a new set of series.
MOST_NAMES = 64
_OTHER_NAME = "other"
# Without `leakhunt_`. A counter's name ends in `_total`.
HELP = {
    "snapshot_timestamp_seconds": "When these figures were taken.",
    "verdict": "1 for the process's verdict so far, and 0 for the others.",
    "leak_info": "1 for each confirmed leak. `leak` is the same in every replica.",
    "leak_bytes_per_second": "The rate of confirmed leaks.",
    "leak_bytes_per_iteration": "The rate of confirmed leaks, where iterations are known.",
    "leak_descriptors_per_second": "The rate of confirmed leaks of descriptors.",
    "leak_threads_per_second": "The rate of confirmed leaks of threads.",
    "memory_bytes": "The parts of RSS, which add up to it.",
    "memory_limit_bytes": "The limit that was given, or else the cgroup's or the machine's.",
    "open_descriptors": "Open file descriptors.",
    "threads": "Running threads.",
    "gpu_memory_bytes": "GPU memory on all devices. Absent where it is unknown.",
    "gpu_utilisation_ratio": "How busy all processes keep the devices that this one is on.",
    "iterations_total": "Iterations, marks or requests.",
    "stage_duration_seconds": "The time that one pass through a stage took.",
    "command_processes": "The command's running processes.",
    "command_pss_bytes": "The command's memory, with each shared page counted once.",
    "cgroup_charge_bytes": "What the cgroup is charged, leakhunt included.",
    "cgroup_limit_bytes": "The cgroup's limit. Absent where it has none.",
    "cgroup_page_cache_bytes": "The part of the charge that is page cache.",
    "cgroup_shared_memory_bytes": "The part of the charge that is shared memory.",
    "cgroup_oom_kills_total": "Processes of the cgroup that the OOM killer has ended.",
    "requests_total": "Requests that were sent and have ended, failed ones included.",
    "request_failures_total": "Requests that failed.",
    "request_duration_p50_seconds": "The median time of a request, over the run so far.",
    "request_duration_p99_seconds": "The 99th percentile of that.",
}
# From 10 µs, for a stage that only passes its input on, to 50 s, for a long generation.
_BUCKET_SECONDS = [float(f"{each}e{power}") for power in range(-5, 2) for each in (1, 2.5, 5)]
_LEAKS_NAMED = 5

_Labels = dict[str, str]


class Labels(NamedTuple):
    allocator: str
    process: str
    worker: str  # a number that the next process of this name takes over, where a PID would be new


@dataclass(frozen=True)
class ProcessStatus:
    """A process's latest figures, with only the verdict and leaks that have been confirmed."""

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

    def status(self, recording: Recording, run: RunResult, processes_seen: int) -> ProcessStatus:
        """Confirm leaks only when an open-ended soak would look. Any snapshot may withdraw one."""
        seconds, evidence = run.seconds, run.iterations
        if run.workers > 1:  # their figures are of one short life, however many have been lived
            seconds, evidence = time.monotonic() - self.first_seen, processes_seen
        is_new = evidence != self.evidence_at_last_look
        if is_new and self.stopper.is_due(seconds, run.iterations * run.workers):
            self.stopper.take_look(run, seconds)
            self.has_been_looked_at, self.evidence_at_last_look = True, evidence
        leaks = list(filter(self.stopper.has_confirmed, run.findings))
        is_proven = bool(leaks) or (self.has_been_looked_at and not run.findings)
        verdict = run.verdict if is_proven else "inconclusive"
        return ProcessStatus(self.labels, recording, run, verdict, leaks)


def _by_identity(recordings: Iterable[Recording]) -> dict[Hashable, Recording]:
    """Key each recording by what stays the same from one snapshot to the next."""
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


class ProcessTracker:
    def __init__(self) -> None:
        self._followed: dict[Hashable, _Followed] = {}
        self._names: set[str] = set()

    def _free_labels(self, recording: Recording, scenario: str) -> Labels:
        name = (
            default_name(scenario) if recording.mode == "scenario" else recording.name
        ) + " (recycled)" * (recording.workers > 1)
        if len(self._names) < MOST_NAMES:
            self._names.add(name)
        name = name if name in self._names else _OTHER_NAME
        taken = {each.labels for each in self._followed.values()}
        numbered = (Labels(recording.allocator, name, str(number)) for number in itertools.count())
        return next(each for each in numbered if each not in taken)

    def _follow(self, present: Mapping[Hashable, Recording], scenario: str) -> None:
        self._followed = {key: each for key, each in self._followed.items() if key in present}
        for key, recording in present.items():
            if key not in self._followed:
                labels = self._free_labels(recording, scenario)
                self._followed[key] = _Followed(labels, time.monotonic())

    def monitored_statuses(self, standings: list[Standing]) -> list[ProcessStatus]:
        """A monitor's verdicts need no second look, since it names only growth that has lasted."""
        self._follow({each.levels.pid: each.levels for each in standings}, "")
        statuses = []
        for verdicts, levels in standings:
            parts = {name: int(each[-1]) for name, each in split_rss(levels.history).items()}
            run = replace(verdicts[0][1], memory=Memory(**parts))
            leaks = list(run.findings)
            for _, other in verdicts[1:]:
                known = {each.identity for each in leaks}
                leaks += [each for each in other.findings if each.identity not in known]
            labels = self._followed[levels.pid].labels
            statuses.append(ProcessStatus(labels, levels, run, run.verdict, leaks))
        return statuses

    def statuses(self, snapshot: Run) -> list[ProcessStatus]:
        """Judge the live processes. One that has ended counts only among the recycled workers."""
        present = _by_identity(
            each
            for each in snapshot.recordings
            if each.mode == "scenario" or not each.status or each.workers > 1
        )
        self._follow(present, snapshot.manifest.scenario)
        seen = sum(launch.processes_seen for launch in snapshot.manifest.launches)
        runs = [judge(each, tree_of(snapshot, each)) for each in present.values()]
        return [
            self._followed[key].status(recording, run, seen)
            for (key, recording), run in zip(present.items(), runs, strict=True)
        ]


class _Metrics:
    def __init__(self) -> None:
        self.families: dict[str, Metric] = {}

    def _family(self, name: str, type_name: str) -> Metric:
        if name not in self.families:
            stem = f"leakhunt_{name}".removesuffix("_total")
            self.families[name] = Metric(stem, HELP[name], type_name)
        return self.families[name]

    def add(self, labels: _Labels, **values: float | None) -> None:
        """Add a sample for each value. An unknown one is left out, since zero would be a claim."""
        for name, value in values.items():
            if value is not None:
                family = self._family(name, "counter" if name.endswith("_total") else "gauge")
                family.add_sample(f"leakhunt_{name}", labels, float(value))

    def add_latency(self, labels: _Labels, tally: list[tuple[float, int]]) -> None:
        family = self._family("stage_duration_seconds", "histogram")
        for bound in (*_BUCKET_SECONDS, float("inf")):
            within = sum(count for seconds, count in tally if seconds <= bound)
            bucket = labels | {"le": floatToGoString(bound)}  # type: ignore[no-untyped-call]
            family.add_sample(f"{family.name}_bucket", bucket, within)
        family.add_sample(f"{family.name}_count", labels, sum(count for _, count in tally))
        family.add_sample(f"{family.name}_sum", labels, sum(each * count for each, count in tally))


def _add_leaks(metrics: _Metrics, labels: _Labels, status: ProcessStatus) -> None:
    run = status.run
    for verdict in get_args(Verdict):
        metrics.add(labels | {"verdict": verdict}, verdict=verdict == status.verdict)
    named = {leak.identity: leak for leak in reversed(status.leaks[:_LEAKS_NAMED])}
    for identity, leak in named.items():
        place = short_place(leak.place) if leak.place else culprit(leak.stack) or ""
        metrics.add(labels | {"leak": identity, "kind": leak.kind, "place": place}, leak_info=1)
    for domain in DOMAINS.values() if run.memory else ():
        kind, series = domain.kind, status.recording.series.get(domain.kind)
        leaks = [each for each in status.leaks if each.kind == kind]
        per_second = sum(each.per_hour for each in leaks) / 3600
        if kind == "fd":
            metrics.add(labels, leak_descriptors_per_second=per_second)
        elif kind == "thread":
            metrics.add(labels, leak_threads_per_second=per_second)
        elif (domain.classes and domain.has_counters) or leaks or (series and not series.unknown):
            per_iteration = sum(each.per_iteration for each in leaks)
            metrics.add(
                labels | {"kind": kind},
                leak_bytes_per_second=per_second,
                leak_bytes_per_iteration=None if run.counted_by == "clock" else per_iteration,
            )


def _add_levels(metrics: _Metrics, labels: _Labels, status: ProcessStatus) -> None:
    run, recording = status.run, status.recording
    if run.memory:
        for part, amount in asdict(run.memory).items():
            metrics.add(labels | {"part": part}, memory_bytes=amount)
        metrics.add(
            labels,
            memory_limit_bytes=run.memory_limit,
            open_descriptors=exact_total(recording.history, "fd")[-1],
            threads=exact_total(recording.history, "thread")[-1],
        )
    if run.gpu and (busy := recording.series["gpu"].shares.get("utilisation")):
        metrics.add(labels, gpu_memory_bytes=run.gpu.memory, gpu_utilisation_ratio=busy[-1])


def _add_work(metrics: _Metrics, labels: _Labels, status: ProcessStatus) -> None:
    recording = status.recording
    if recording.counted_by != "clock":
        metrics.add(labels, iterations_total=status.run.iterations)
    tallies: dict[str, list[tuple[float, int]]] = {}
    for stage, histogram in (*recording.latency_thin.items(), *recording.latency_dense.items()):
        seconds = (nanoseconds / 1e9 for nanoseconds in histogram.nanoseconds)
        tallies.setdefault(stage, []).extend(zip(seconds, histogram.count, strict=True))
    for stage, tally in tallies.items():
        metrics.add_latency(labels | {"stage": stage}, tally)


def _add_command(metrics: _Metrics, launch: Launch) -> None:
    labels = {"allocator": launch.allocator}
    for reading in launch.readings[-1:]:
        metrics.add(labels, command_processes=reading.processes, command_pss_bytes=reading.pss)
        if cgroup := reading.cgroup:
            metrics.add(
                labels,
                cgroup_charge_bytes=cgroup.charge,
                cgroup_limit_bytes=cgroup.limit,
                cgroup_page_cache_bytes=cgroup.page_cache,
                cgroup_shared_memory_bytes=cgroup.shared_memory,
                cgroup_oom_kills_total=cgroup.oom_kills,
            )
    if requests := launch.requests:
        metrics.add(
            labels,
            requests_total=requests.sent,
            request_failures_total=sum(requests.failures.values()),
            request_duration_p50_seconds=requests.p50_seconds or None,
            request_duration_p99_seconds=requests.p99_seconds or None,
        )


class Exporter(Listener, Collector):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._tracker = ProcessTracker()
        self._latest: list[Metric] = []  # replaced whole, since scrapes come on other threads
        self.heap = HeapProfile()

    def on_progress(self, progress: Progress) -> None:
        self._listener.on_progress(progress)

    def on_remark(self, text: str) -> None:
        self._listener.on_remark(text)

    def on_snapshot(self, snapshot: Run) -> None:
        self._listener.on_snapshot(snapshot)
        if any(each.service for each in snapshot.manifest.launches):
            return
        snapshot = assemble(snapshot)
        statuses = self._tracker.statuses(snapshot)
        self.heap = HeapProfile([(each.recording, each.run) for each in statuses])
        self._publish(statuses, snapshot.manifest.launches[-1:])

    def on_standings(self, launch: Launch, standings: list[Standing]) -> None:
        self.heap = self.heap.renewed([it for each in standings for it in each.verdicts])
        self._publish(self._tracker.monitored_statuses(standings), [launch])

    def _publish(self, statuses: list[ProcessStatus], launches: list[Launch]) -> None:
        metrics = _Metrics()
        metrics.add({}, snapshot_timestamp_seconds=time.time())
        for status in statuses:
            labels = status.labels._asdict()
            _add_leaks(metrics, labels, status)
            _add_levels(metrics, labels, status)
            # The counts of one typical life go down as well as up, which a counter may not.
            if status.run.workers == 1:
                _add_work(metrics, labels, status)
        for launch in launches:
            _add_command(metrics, launch)
        self._latest = list(metrics.families.values())

    def collect(self) -> Iterable[Metric]:
        return self._latest
