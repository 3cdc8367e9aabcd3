"""Follows one process, from one exec, through /proc alone."""

import bisect
import collections
import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping

from ...model.names import printable
from ...model.recording import Peak, Recording, Watch
from ...model.series import WATCHED_SERIES, Series
from ...privacy.commands import process_name
from ...privacy.stored import Privacy, surroundings_of
from .. import procfs
from ..thinning import thin
from .access import live_thread, status_of
from .smaps import MOST_READING_SECONDS, mapping_group, read_smaps

_MOST_READINGS = 160
_MOST_GROUPS = 24
_OTHERS = "others"
_NAMES_KEPT = 3
# Each of the four kinds of reading may take one part in this many of a core, over all processes.
_COST_RATIO = 50
# Each may also take this much CPU time in all, so that a short watch has enough readings.
_ADVANCE_CPU_SECONDS = 1.0
_LEAST_INTERVAL_SECONDS = 0.1
_MOST_INTERVAL_SECONDS = 1.0
_INTERVAL_SHARE = 0.005  # of the time so far
# A program frees what it held as it winds down.
_WIND_DOWN_SECONDS = 0.5
_WIND_DOWN_SHARE = 0.03
_TOTALS = {"anonymous": "RssAnon", "files": "RssFile", "shared": "RssShmem", "swap": "VmSwap"}
_ALLOCATOR = re.compile(r"/lib(jemalloc|mimalloc|tcmalloc)[^/]*$")
_PYTHON = re.compile(r"/(?:lib)?python(\d\.\d+)[^/]*$")
_START_TIME_FIELD = 19  # of /proc/PID/stat, after the name


def _start_time(pid: int) -> list[str]:
    fields = procfs.read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[_START_TIME_FIELD : _START_TIME_FIELD + 1]


def _words(path: str) -> list[str]:
    return procfs.read_text(path).rstrip("\0").split("\0")


def _summed_by(key: Callable[[str], str], amounts: Mapping[str, int]) -> collections.Counter[str]:
    sums: collections.Counter[str] = collections.Counter()
    for name, amount in amounts.items():
        sums[key(name)] += amount
    return sums


def _descriptor_group(target: str) -> str:
    """Group files by folder, and sockets by protocol, since each has its own name or port."""
    return mapping_group(target).partition(" to port ")[0]


def _thread_group(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def add_reading(series: Series, seconds: float, levels: Mapping[str, int]) -> None:
    """Add each group's level. A group that comes when there is no room counts among the others."""
    sums: collections.Counter[str] = collections.Counter()
    for name in sorted(levels, key=lambda name: -levels[name]):
        group = name if name in series.levels or len(series.levels) < _MOST_GROUPS else _OTHERS
        sums[group] += levels[name]
        for table in (series.levels, series.floors):
            table.setdefault(group, [0] * len(series.at))
    series.at.append(round(seconds, 3))
    for group, column in (*series.levels.items(), *series.floors.items()):
        column.append(sums[group])
    thin(series, _MOST_READINGS)


class _NamedTally:
    """Counts things by group into a series, and remembers which names multiplied."""

    def __init__(self, series: Series, group_of: Callable[[str], str]) -> None:
        self._series = series
        self._group_of = group_of
        self._first: collections.Counter[str] | None = None

    def add(self, seconds: float, names: collections.Counter[str]) -> None:
        add_reading(self._series, seconds, _summed_by(self._group_of, names))
        self._first = names if self._first is None else self._first
        gained: dict[str, list[str]] = {}
        for name, _ in (names - self._first).most_common():
            group = self._group_of(name)
            kept = gained.setdefault(group if group in self._series.levels else _OTHERS, [])
            kept += [name] * (len(kept) < _NAMES_KEPT)
        # A process that is winding down has let go of them, and must not erase their names.
        self._series.names |= gained


class WatchedProcess:
    """Reads one process. Raises PermissionError if it may not, or OSError if it has gone."""

    def __init__(self, pid: int, privacy: Privacy | None = None) -> None:
        """Give the processes of one tree one `privacy`, since each may quote another's secrets."""
        self.pid = pid
        self._start_time = _start_time(pid)
        self.thread = thread = live_thread(pid) or pid
        os.listdir(f"/proc/{thread}/fd")
        # Once open, this stays with the address space, whatever becomes of the pid.
        self._maps = os.open(f"/proc/{thread}/maps", os.O_RDONLY)
        self.command = _words(f"/proc/{thread}/cmdline")
        self.environment = dict(
            each.partition("=")[::2] for each in _words(f"/proc/{thread}/environ")
        )
        self.mapped_files = sorted({region.path for region in procfs.regions(thread)})
        self.privacy = privacy or Privacy(False, {})
        self.privacy.notice_inherited(self.environment)
        self.scrubber = self.privacy.scrubber
        self.watch = Watch()
        self.series = {name: Series("seconds") for name in WATCHED_SERIES}
        self.recording = self._describe()
        self._descriptors = _NamedTally(self.series["fd"], _descriptor_group)
        self._threads = _NamedTally(self.series["thread"], _thread_group)
        self._mappings = _NamedTally(self.series["mmap"], mapping_group)
        self._began = time.monotonic()
        readers = self._read_totals, self._read_smaps, self._read_descriptors, self._read_threads
        self._due: dict[Callable[[], None], float] = dict.fromkeys(readers, 0.0)
        self._spent_seconds = dict.fromkeys(self._due, -_ADVANCE_CPU_SECONDS)

    def _describe(self) -> Recording:
        allocator = next(filter(None, map(_ALLOCATOR.search, self.mapped_files)), None)
        python = next(filter(None, map(_PYTHON.search, self.mapped_files)), None)
        return Recording(
            allocator=allocator[1] if allocator else "system",
            allocator_library=printable(allocator.string) if allocator else "",
            pid=self.pid,
            counted_by="clock",
            mode="attached",
            name=printable(process_name(self.command, surroundings_of(self.thread).executable)),
            command=self.privacy.command(self.command, self.thread),
            keeps_private=self.privacy.keeps_private,
            parent_pid=int(status_of(self.pid).get("PPid", 0)),
            python_version=python[1] if python else "",
            descriptor_limit=procfs.descriptor_limit(self.thread),
            watch=self.watch,
            series=self.series,
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_there(self) -> bool:
        """Tell whether it has neither exited nor run another program."""
        try:
            return bool(os.pread(self._maps, 1, 0))
        except ProcessLookupError:
            return False

    @property
    def has_run_another_program(self) -> bool:
        """Tell an exec from an exit, once `is_there` is false. A reused pid starts later."""
        return _start_time(self.pid) == self._start_time and live_thread(self.pid) is not None

    def private_bytes(self) -> int:
        status = procfs.memory_status(self.thread)
        return sum(status.get(name, 0) for name in ("RssAnon", "RssShmem", "VmSwap"))

    def _read_totals(self) -> None:
        status = procfs.memory_status(self.thread)
        if status and self.is_there:
            totals = {kind: status.get(name, 0) for kind, name in _TOTALS.items()}
            add_reading(self.series["totals"], self.seconds, totals)
            self.recording.peak = Peak(max(self.recording.peak.rss, status["VmRSS"]))

    def _read_smaps(self) -> None:
        try:
            smaps = read_smaps(self.thread)
        except TimeoutError:
            del self._due[self._read_smaps]
            self.recording.notes.append(
                f"Its map takes over {MOST_READING_SECONDS:g} s to read, so only the kernel's "
                "totals are followed, and mappings are not counted."
            )
            return
        if smaps.mappings and self.is_there:
            seconds, self.recording.pss = self.seconds, smaps.pss
            sizes = _summed_by(self.scrubber.text, smaps.mapped_bytes)
            add_reading(self.series["resident"], seconds, smaps.resident)
            self._mappings.add(seconds, _summed_by(self.scrubber.text, smaps.mappings))
            add_reading(self.series["mapped_bytes"], seconds, _summed_by(mapping_group, sizes))

    def _read_descriptors(self) -> None:
        os.scandir(f"/proc/{self.thread}/fd").close()  # a refusal must not read as none
        targets = collections.Counter(procfs.descriptor_targets(self.thread).values())
        if self.is_there:
            self._descriptors.add(self.seconds, _summed_by(self.scrubber.text, targets))

    def _read_threads(self) -> None:
        found = filter(None, procfs.thread_names(self.pid).values())
        names = collections.Counter(map(self.scrubber.thread_name, found))
        if self.is_there:
            self._threads.add(self.seconds, names)

    def read_what_is_due(self, watched_count: int) -> None:
        for read in [each for each, due in self._due.items() if due <= self.seconds]:
            self.thread = live_thread(self.pid) or self.pid
            cpu_seconds = time.thread_time()
            with contextlib.suppress(OSError):  # it is ending, or has become another user's
                read()
            self._spent_seconds[read] += watched_count * (time.thread_time() - cpu_seconds)
            interval = min(_MOST_INTERVAL_SECONDS, _INTERVAL_SHARE * self.seconds)
            if read in self._due:
                self._due[read] = max(
                    self.seconds + max(_LEAST_INTERVAL_SECONDS, interval),
                    _COST_RATIO * self._spent_seconds[read],
                )

    def forget_wind_down(self) -> None:
        last = self.seconds - max(_WIND_DOWN_SECONDS, _WIND_DOWN_SHARE * self.seconds)
        for series in self.series.values():
            kept = max(1, bisect.bisect_right(series.at, last))
            for column in series.columns():
                del column[kept:]

    def close(self) -> None:
        if self._maps >= 0:
            os.close(self._maps)
        self._maps = -1
