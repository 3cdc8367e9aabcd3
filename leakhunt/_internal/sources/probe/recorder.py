"""Assembles a recording from the probe's tables and journal, at any moment of a run."""

import bisect
import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...model.domains import DOMAINS, FILE_MAPPING_CLASS, is_bytes
from ...model.names import as_on_disk, printable
from ...model.recording import (
    CodePlaces,
    Frame,
    Inspection,
    Keeper,
    Levels,
    Pauses,
    PoolState,
    Recording,
    RouteShare,
    Site,
    Survivors,
)
from ...pacing import Pace
from ...privacy.routes import OTHER_ROUTES
from ...verdict.assembly import is_own
from .. import procfs
from ..gpu.source import GpuSource
from ..symbols.stacks import StackReader
from ..trail import Source, Trail
from .layout import CONSTANTS, POOL_STATES, STRUCTS, Phase
from .process import ProbedProcess, Tables
from .reading import Reading

# Each of these is made with a pid, and followed in every probed process.
SOURCES: list[Callable[[int], Source]] = [GpuSource]

_CONTEXT_LINES = 3
_NAMES_KEPT = 8
_NAMING_COST_RATIO = 1000
_MOST_SITES_WITH_LINES = 192
_UNREAD_PYTHON_HEAP = (
    "Python's objects were not counted, since they come from an allocator that leakhunt cannot "
    "read, as they do under PYTHONMALLOC=mimalloc or in a build with huge-page arenas."
)
_READABLE_PYTHON_HEAP = (
    "Run it with PYTHONMALLOC unset, or with --env PYTHONMALLOC=malloc. Objects that leak under "
    "one allocator leak under all."
)
_FROM_HEADER = (
    *("samples_taken", "samples_dropped", "late_samples_dropped", "stacks_dropped"),
    *("most_collected_bytes", "released_bytes", "released_large_bytes", "probe_bytes"),
)
_NO_SAMPLES: NDArray[np.void] = np.zeros(0, STRUCTS["sample"])


def _tally(names: Iterable[str]) -> dict[str, int]:
    """Count names. Where there are many, numbered ones such as `Thread-17` count together."""
    counts = Counter(names)
    if len(counts) > _NAMES_KEPT:
        counts = Counter(re.sub(r"\d+", "*", name) for name in counts.elements())
    return dict(counts.most_common()[:_NAMES_KEPT])


class Recorder:
    def __init__(self, process: ProbedProcess, tables: Tables) -> None:
        self.stacks = StackReader(process, bool(tables.header("hooks_python")))
        self.reading = Reading()
        self.inspections: dict[int, Inspection] = {}
        self.keepers: dict[int, Keeper] = {}
        self.retraced_stacks: dict[int, list[Frame]] = {}
        self.python_thread_names: dict[int, str] = {}
        self.peak_before_pause = self._highest_rss = 0
        self._naming_pace = Pace(0, 0, _NAMING_COST_RATIO)
        sources = (make(process.pid) for make in SOURCES)
        self.trails = {source.kind: Trail(source, tables) for source in sources}
        self.pid = process.pid
        self.file_at = process.file_at
        self._journal = process.journal
        self._tables = tables
        self._thread_names: dict[int, str] = {}
        self._descriptors: dict[int, str] = {}
        self._sockets = procfs.SocketNames(process.pid)
        self._regions: list[procfs.Region] = []

    def follow_sources(self) -> None:
        for trail in self.trails.values():
            trail.follow()

    def read_target(self, is_routine: bool = False) -> None:
        """A routine reading is only in case the process dies, and may keep older names."""
        self.reading = Reading.take(self._tables, self._journal)
        if is_routine and not self._naming_pace.is_due:
            return
        is_last = bool(self.reading.header["phase"] >= Phase.MEASURED)
        with self._naming_pace.working():
            if regions := procfs.regions(self.pid):  # a dead process keeps its last reading
                self._regions = regions
                self._thread_names = procfs.thread_names(self.pid)
                self._descriptors = procfs.descriptor_targets(self.pid, self._sockets, is_last)

    def note_highest_rss(self, rss_bytes: int) -> None:
        """Take a figure that was read from outside, and so includes the probe's memory."""
        self._highest_rss = max(self._highest_rss, rss_bytes - self._tables.header("probe_bytes"))

    def read_source_lines(self) -> None:
        """Read debug information, which is slow, only for the sites with most survivors."""
        survivors = {
            site: (len(born), born["bytes"].sum())
            for site, samples in self.reading.samples_by_site.items()
            if site in self._journal.sites and len(born := samples[samples["iteration"] >= 0])
        }
        most = sorted(survivors, key=survivors.__getitem__, reverse=True)[:_MOST_SITES_WITH_LINES]
        self.stacks.add_source_lines(most)

    def _thread_name(self, thread_id: int) -> str:
        if not thread_id:
            return "ended, but never joined"
        return self.python_thread_names.get(thread_id) or self._thread_names.get(thread_id, "ended")

    def _mapping_target(self, sample: np.void) -> str:
        if sample["size_class"] != FILE_MAPPING_CLASS:
            return "anonymous memory"
        after = bisect.bisect_right(self._regions, sample["address"], key=lambda each: each.start)
        return printable(self._regions[after - 1].path) if after else "a file"

    def _route_name(self, route: int) -> str:
        return self._journal.routes.get(route, OTHER_ROUTES)

    def _route_shares(self, samples: NDArray[np.void], is_counted: bool) -> dict[str, RouteShare]:
        shares = {}
        for route in np.unique(samples["route"]).tolist():
            if route:
                own = samples[samples["route"] == route]
                amount = (own["weight"] * (1 if is_counted else own["bytes"])).sum()
                requests = len(np.unique(own["occasion"]))
                shares[self._route_name(route)] = RouteShare(int(amount), requests)
        return shares

    def _pool_state(self, pool: int) -> PoolState:
        return POOL_STATES[int(self.reading.header["pool_states"][pool])]

    def _trusted_pools(self) -> dict[int, str]:
        pools = self._journal.pools.items()
        return {pool: name for pool, name in pools if self._pool_state(pool) == "proven"}

    def _site(self, number: int, levels: Levels, stack: list[int], pools: dict[int, str]) -> Site:
        raw = self._journal.sites[number]
        samples = self.reading.samples_by_site.get(number, _NO_SAMPLES)
        is_counted = not is_bytes(raw.kind)
        is_in_rss = DOMAINS[raw.kind].has_addresses and not raw.is_in_pool
        site = Site(
            id=number,
            kind=raw.kind,
            stage=raw.stage,
            stack=stack,
            levels=levels,
            survivors=Survivors(
                iteration=samples["iteration"].tolist(),
                amount=[1] * len(samples) if is_counted else samples["bytes"].tolist(),
                weight=samples["weight"].tolist(),
                size_class=samples["size_class"].tolist(),
            ),
            oldest_death_iterations=self.reading.oldest_deaths.get(number, 0),
            collected=self.reading.collected.get(number, 0),
            live_at_peak=self.reading.live_at_peak.get(number, 0) if is_in_rss else 0,
            keeper=self.keepers.get(number),
        )
        if pool := pools.get(raw.pool):
            site.pool, site.grows_pool = (pool, None) if raw.is_in_pool else (None, pool)
        if self.reading.route_requests:
            site.routes = self._route_shares(samples, is_counted)
        thread_ids = samples["thread_id"].tolist()
        site.threads = _tally(map(self._thread_name, thread_ids))
        site.thread_ids = sorted(set(thread_ids))
        if raw.kind == "python":
            is_garbage = samples["flags"] & CONSTANTS["SAMPLE_IS_GARBAGE"] != 0
            site.garbage_samples = int((is_garbage & (samples["iteration"] >= 0)).sum())
        elif raw.kind == "fd":
            numbers = (samples["address"] >> 4).tolist()
            site.targets = _tally(self._descriptors[n] for n in numbers if n in self._descriptors)
        elif raw.kind == "mmap":
            site.targets = _tally(map(self._mapping_target, samples))
        elif raw.kind == "shm":
            site.targets = dict.fromkeys(self._journal.shm_names.get(number, ()), 1)
        return site

    def fill(self, recording: Recording) -> Recording:
        """Return the recording with all that was measured as of the last `read_target`."""
        journal, tables, reading = self._journal, self._tables, self.reading
        levels, end = reading.history.site_levels(), reading.history.iterations
        sites, pools, numbering = [], self._trusted_pools(), self.stacks.numbering()
        for number in sorted(
            {*levels, *reading.live_at_peak, *reading.collected} & journal.sites.keys()
        ):
            if journal.sites[number].is_in_pool and journal.sites[number].pool not in pools:
                continue
            stack = self.stacks.numbered_stack_of(number)
            sites.append(self._site(number, levels.get(number) or Levels(), stack, pools))
            if inspection := self.inspections.get(number):
                retraced = numbering.number(self.retraced_stacks.get(number, []))
                sites[-1].inspection = replace(inspection, retraced_stack=retraced)
        if tables.header("has_unread_python_heap"):
            recording = replace(
                recording,
                is_unseen=True,
                unseen_remedy=_READABLE_PYTHON_HEAP,
                notes=[*recording.notes, _UNREAD_PYTHON_HEAP],
            )
        code = replace(recording.code or CodePlaces(), program=self.stacks.program)
        highs = [int(each["rss_high"]) for each in reading.history.checkpoints]
        peak_rss = max(reading.peak.rss, self._highest_rss, *highs)
        peak_rss = max(self.peak_before_pause, peak_rss - max(0, reading.history.paused_rss))
        return replace(
            recording,
            pauses=Pauses(
                int(reading.header["pauses"]),
                float(reading.header["pauses_ns"] / 1e9),
                float(reading.header["longest_pause_ns"] / 1e9),
            ),
            **{name: int(reading.header[name]) for name in _FROM_HEADER},
            peak=replace(reading.peak, rss=max(0, peak_rss)),
            history=reading.history.to_record(
                journal.stages, pools, bool(reading.header["began_late"])
            ),
            pool_states={name: self._pool_state(pool) for pool, name in journal.pools.items()},
            series={
                kind: series
                for kind, trail in self.trails.items()
                if (series := trail.series(end, recording.counted_by, self._regions))
            },
            frames=list(numbering.frames),
            code=code,
            sites=sites,
            sources=_read_sources(
                (it for it in numbering.frames if is_own(it, code)), self.file_at
            ),
            descriptors=_tally(self._descriptors.values()),
            threads=_tally(map(self._thread_name, self._thread_names)),
            latency_thin=reading.latency_thin,
            latency_dense=reading.latency_dense,
            route_requests={
                self._route_name(route): count for route, count in reading.route_requests.items()
            },
        )


def _read_sources(
    frames: Iterable[Frame], file_at: Callable[[str], Path]
) -> dict[str, dict[int, str]]:
    sources: dict[str, dict[int, str]] = {}
    for frame in frames:
        if frame.file and frame.line:
            for line in range(frame.line - _CONTEXT_LINES, frame.line + _CONTEXT_LINES + 1):
                if text := linecache.getline(str(file_at(as_on_disk(frame.file))), line):
                    sources.setdefault(frame.file, {})[line] = text.rstrip()
    return sources
