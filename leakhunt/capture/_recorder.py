"""Assembles a recording from the probe's tables and journal, at any moment of a run."""

import bisect
import linecache
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from leakhunt.capture import _procfs
from leakhunt.capture._interpreter import Interpreter
from leakhunt.capture._journal import printable
from leakhunt.capture._probe_layout import SAMPLE
from leakhunt.capture._stacks import StackReader
from leakhunt.capture._tables import Tables, stage_name
from leakhunt.capture._target import Target
from leakhunt.record._recording import (
    FILE_MAPPING_CLASS,
    Frame,
    Inspection,
    Levels,
    Peak,
    Recording,
    Site,
    Survivors,
)

_CONTEXT_LINES = 3
_NAMES_KEPT = 8
_NO_SAMPLES: NDArray[np.void] = np.zeros(0, SAMPLE)


def _tally(names: Iterable[str]) -> dict[str, int]:
    """Numbered names, such as `Thread-17`, count as one where there are many."""
    counts = Counter(names)
    if len(counts) > _NAMES_KEPT:
        counts = Counter(re.sub(r"\d+", "*", name) for name in counts.elements())
    return dict(counts.most_common(_NAMES_KEPT))


class Recorder:
    def __init__(self, target: Target, tables: Tables, interpreter: Interpreter) -> None:
        self.stacks = StackReader(target.journal, interpreter, target.pid)
        self.samples_by_site: dict[int, NDArray[np.void]] = {}
        self.inspections: dict[int, Inspection] = {}
        self.retraced_stacks: dict[int, list[Frame]] = {}
        self.python_thread_names: dict[int, str] = {}
        self.highest_rss = 0
        self._target = target
        self._tables = tables
        self._thread_names: dict[int, str] = {}
        self._descriptors: dict[int, str] = {}
        self._regions: list[_procfs.Region] = []
        self._oldest_deaths: list[int] = []
        self._live_at_peak: dict[int, int] = {}
        self._peak = Peak()

    def read_target(self) -> None:
        """Takes in all that will be gone, or changed, once the target moves on."""
        tables, pid = self._tables, self._target.pid
        samples = tables.live_samples()
        self._oldest_deaths = tables.oldest_deaths()
        self._live_at_peak = tables.live_at_peak()
        iteration = tables.header("peak_iteration")
        stage = stage_name(tables.header("peak_stage"))
        self._peak = Peak(tables.header("peak_rss"), iteration if iteration >= 0 else None, stage)
        # Those born since the last checkpoint are in no reading of the counters.
        samples = samples[samples["iteration"] < self._target.journal.history.iterations]
        samples = samples[np.lexsort((samples["iteration"], samples["site"]))]
        sites, starts = np.unique(samples["site"], return_index=True)
        self.samples_by_site = dict(
            zip(sites.tolist(), np.split(samples, starts[1:]), strict=False)
        )
        if regions := _procfs.regions(pid):  # a dead process keeps its last reading
            self._regions = regions
            self._thread_names = _procfs.thread_names(pid)
            self._descriptors = _procfs.descriptor_targets(pid)

    def _thread_name(self, thread_id: int) -> str:
        if not thread_id:
            return "ended, but never joined"
        return self.python_thread_names.get(thread_id) or self._thread_names.get(thread_id, "ended")

    def _mapping_target(self, sample: np.void) -> str:
        if sample["size_class"] != FILE_MAPPING_CLASS:
            return "anonymous memory"
        after = bisect.bisect_right(self._regions, sample["address"], key=lambda each: each.start)
        return printable(self._regions[after - 1].path) if after else "a file"

    def _site(self, number: int, levels: Levels, stack: list[int]) -> Site:
        raw = self._target.journal.sites[number]
        samples = self.samples_by_site.get(number, _NO_SAMPLES)
        is_counted = raw.kind in ("fd", "thread")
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
            oldest_death_iterations=self._oldest_deaths[number],
            live_at_peak=0 if is_counted else self._live_at_peak.get(number, 0),
        )
        thread_ids = samples["thread_id"].tolist()
        site.threads = _tally(map(self._thread_name, thread_ids))
        site.thread_ids = sorted(set(thread_ids))
        if raw.kind == "fd":
            numbers = (samples["address"] >> 4).tolist()
            site.targets = _tally(self._descriptors[n] for n in numbers if n in self._descriptors)
        elif raw.kind == "mmap":
            site.targets = _tally(map(self._mapping_target, samples))
        return site

    def fill(self, recording: Recording) -> Recording:
        """The recording's own facts, with all that was measured as of the last `read_target`."""
        journal, tables = self._target.journal, self._tables
        levels = journal.history.site_levels()
        indexes: dict[Frame, int] = {}

        def index_frames(stack: list[Frame]) -> list[int]:
            return [indexes.setdefault(frame, len(indexes)) for frame in stack]

        sites = []
        for number in sorted({*levels, *self._live_at_peak} & journal.sites.keys()):
            stack = index_frames(self.stacks.stack_of(number))
            sites.append(self._site(number, levels.get(number, Levels()), stack))
            if inspection := self.inspections.get(number):
                retraced = index_frames(self.retraced_stacks.get(number, []))
                sites[-1].inspection = replace(inspection, retraced_stack=retraced)
        probe_bytes = tables.header("probe_bytes")
        highs = [int(each["rss_high"]) for each in journal.history.checkpoints]
        peak_rss = max(self._peak.rss, self.highest_rss, *highs) - probe_bytes
        return replace(
            recording,
            probe_bytes=probe_bytes,
            samples_taken=tables.header("samples_taken"),
            samples_dropped=tables.header("samples_dropped"),
            released_bytes=tables.header("released_bytes"),
            released_large_bytes=tables.header("released_large_bytes"),
            peak=replace(self._peak, rss=max(0, peak_rss)),
            history=journal.history.to_record(probe_bytes),
            frames=list(indexes),
            sites=sites,
            sources=_read_sources(indexes),
            descriptors=_tally(self._descriptors.values()),
            threads=_tally(map(self._thread_name, self._thread_names)),
            latency_thin=tables.latency(dense=False),
            latency_dense=tables.latency(dense=True),
        )


def _read_sources(frames: Iterable[Frame]) -> dict[str, dict[int, str]]:
    sources: dict[str, dict[int, str]] = {}
    for frame in frames:
        if frame.own and frame.file and frame.line:
            for line in range(frame.line - _CONTEXT_LINES, frame.line + _CONTEXT_LINES + 1):
                if text := linecache.getline(frame.file, line):
                    sources.setdefault(frame.file, {})[line] = text.rstrip()
    return sources
