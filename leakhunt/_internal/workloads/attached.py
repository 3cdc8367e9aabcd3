"""A process that was already running, and some of its descendants, as seen from outside."""

import collections
import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import UsageError
from ..judge.thresholds import Attached
from ..judge.watched import rss_of
from ..launch.signals import Interruption
from ..model.launch import Launch, TreeReading
from ..model.recording import Recording, Run
from ..model.units import format_duration, format_size
from ..options.soak import AttachOptions
from ..pacing import Pace
from ..session.listener import Progress
from ..session.tree_memory import add_tree_reading
from ..sources.cgroup import memory_limit_bytes, read_cgroup
from ..sources.outside.memray import capture_with_memray, check_memray
from ..sources.outside.py_spy import Spy
from ..sources.outside.watched import WatchedProcess
from ..store.folder import MEMRAY_CAPTURE, SavePace

_POLL_SECONDS = 0.05
_TREE_READING_SECONDS = 0.5
_SAVE_SECONDS = 2.0
_REMARK_SECONDS = 30.0
MOST_WATCHED = 16
_MOST_ENDED = 16
_MOST_SAMPLED_AT_ONCE = 4
# Finding children reads the whole machine's list of processes.
_LEAST_SEARCH_SECONDS = 1.0
_SEARCH_COST_RATIO = 100
# A child that has only just been forked is most likely about to run another program.
_LEAST_AGE_SECONDS = 0.5
_MOST_NAMES = 32
_PIDS_SHOWN = 8


@dataclass
class _Member:
    process: WatchedProcess
    spy: Spy


def _seconds_of(recording: Recording) -> float:
    return max(recording.series["totals"].at, default=0.0)


def _pids(pids: list[int]) -> str:
    more = f" and {len(pids) - _PIDS_SHOWN} more" if len(pids) > _PIDS_SHOWN else ""
    return ", ".join(map(str, pids[:_PIDS_SHOWN])) + more


class AttachedWorkload:
    """Follows a bounded number of processes through exit and exec, and never signals them."""

    def __init__(
        self, options: AttachOptions, root: WatchedProcess, folder: Path, say: Callable[[str], None]
    ) -> None:
        self.root = root
        self.launch = Launch(root.recording.allocator, root.pid, "attached", is_assembled=True)
        self.pace = SavePace(_SAVE_SECONDS, is_due=True)
        self._options = options
        self._folder = folder
        self._say = say
        self._members: dict[int, _Member] = {}
        self._ended: list[Recording] = []
        self._is_sampling = True
        self._memory_limit = memory_limit_bytes(root.pid)
        self._search_pace = Pace(_LEAST_SEARCH_SECONDS, _SEARCH_COST_RATIO)
        self._reading_due, self._remark_due = 0.0, _REMARK_SECONDS

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        options, pid = self._options, self.root.pid
        self._interruption, self._began = interruption, time.monotonic()
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leakhunt-")))
        cleanup.callback(self.release)
        self._admit(self.root)
        if pid != options.pid:
            self._say(f"{options.pid} is a thread of process {pid}.")
        self._say(
            f"Watching process {pid} and its children for "
            f"{format_duration(options.duration_seconds)}. Ctrl-C ends the watch sooner, with a "
            "report, and leaves the process running."
        )
        if options.memray:
            self._say(
                f"Then memray will track it for {options.memray_seconds} s. That pauses it "
                "briefly, loads memray into it for good, and slows it while it is tracked."
            )

    @property
    def living(self) -> list[WatchedProcess]:
        return [member.process for member in self._members.values()]

    def _admit(self, process: WatchedProcess) -> None:
        recording = process.recording
        earlier = [each.exec_number for each in self._ended if each.pid == process.pid]
        recording.exec_number = 1 + max(earlier, default=-1)
        parent = self._members.get(recording.parent_pid or 0)
        if parent and parent.process.command == process.command:
            recording.name += " worker"
        self._members[process.pid] = _Member(process, Spy(process, self._scratch))
        self.launch.processes_seen += 1

    def _retire(self, process: WatchedProcess) -> None:
        spy = self._members.pop(process.pid).spy
        spy.stop()
        spy.store()
        process.forget_wind_down()
        process.close()
        recording, successor = process.recording, None
        recording.status, recording.stop_reason = "completed", "the process ended"
        if process.has_run_another_program:
            recording.stop_reason = "the process ran another program"
            with contextlib.suppress(OSError):  # it may be setuid, or be gone already
                successor = WatchedProcess(process.pid, process.privacy)
        if _seconds_of(recording) >= Attached.LEAST_SECONDS or (
            process is self.root and not successor
        ):
            self._ended = [*self._ended[1 - _MOST_ENDED :], recording]
        elif recording.name in self.launch.too_brief or len(self.launch.too_brief) < _MOST_NAMES:
            brief = collections.Counter(self.launch.too_brief)
            self.launch.too_brief = dict(brief + collections.Counter([recording.name]))
        if successor:
            self._admit(successor)
        if process is self.root and successor:
            self.root, self.launch.allocator = successor, successor.recording.allocator
        elif process is self.root:
            self.launch.end("completed", recording.stop_reason)

    def _children(self) -> list[int]:
        """List them oldest first, without leakhunt's own, since it may be watching its shell."""
        ours = {os.getpid(), *(each.pid for each in psutil.Process().children(recursive=True))}
        if self.root.pid in ours:
            ours = set()
        born = {}
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.root.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.pid not in ours and child.memory_info().rss:
                        born[child.pid] = child.create_time() - psutil.boot_time()
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        grown = [pid for pid in born if now - born[pid] >= _LEAST_AGE_SECONDS]
        return sorted(grown, key=born.__getitem__)

    def _search(self) -> None:
        refused, crowded_out = [], []
        for pid in (each for each in self._children() if each not in self._members):
            if len(self._members) >= MOST_WATCHED:
                crowded_out.append(pid)
                continue
            try:
                self._admit(WatchedProcess(pid, self.root.privacy))
            except PermissionError:
                refused.append(pid)
            except OSError:
                continue  # it has just ended
        self.launch.notes = [
            f"These children are not watched, {reason}: {_pids(pids)}."
            for pids, reason in (
                (refused, "since that needs their own user, or sudo and SYS_PTRACE"),
                (
                    crowded_out,
                    f"since {MOST_WATCHED} processes are. Attach to each of the others by its own "
                    "pid",
                ),
            )
            if pids
        ]

    def _read_tree(self, seconds: float) -> None:
        self._reading_due = seconds + _TREE_READING_SECONDS
        read = [each for each in self.living if each.series["totals"].at]
        sizes = [(int(rss_of(each.series["totals"])[-1]), each.recording.pss) for each in read]
        rss, pss = sum(rss for rss, _ in sizes), sum(pss or rss for rss, pss in sizes)
        if read:
            cgroup = read_cgroup(pid=self.root.pid)
            add_tree_reading(
                self.launch, TreeReading(round(seconds, 3), len(read), pss, rss, cgroup)
            )
        if seconds >= self._remark_due:
            self._remark_due += _REMARK_SECONDS
            left = format_duration(max(1, round(self._options.duration_seconds - seconds)))
            self._say(f"{left} left; PSS {format_size(pss)}, RSS {format_size(rss)}")

    def poll(self) -> Progress:
        for process in self.living:
            process.read_what_is_due(len(self._members))
            if not process.is_there:
                self._retire(process)
        seconds = time.monotonic() - self._began
        if not self.launch.status and self._search_pace.is_due:
            with self._search_pace.working():
                self._search()
        if not self.launch.status and seconds >= self._reading_due:
            self._read_tree(seconds)
        spies = [member.spy for member in self._members.values()]
        for spy in spies:
            spy.collect()
        waiting = sorted((spy for spy in spies if not spy.is_sampling), key=lambda spy: spy.turns)
        for spy in waiting[: _MOST_SAMPLED_AT_ONCE - (len(spies) - len(waiting))]:
            spy.begin()
        return Progress(activity="watching", seconds=seconds, pause_seconds=_POLL_SECONDS)

    def stop(self) -> None:
        for member in self._members.values():
            member.spy.stop()
            member.spy.store()
        self._is_sampling = False

    def inspect(self, announce: Callable[[], None]) -> None:
        """Track it with memray, whose own memory and threads would have shown in the watch."""
        root, interruption = self.root, self._interruption
        if not self._options.memray:
            return
        complaint: str | None = "the watch ended early."
        if root in self.living and not interruption.count:
            capture, seconds = self._folder / MEMRAY_CAPTURE, self._options.memray_seconds
            try:
                check_memray(root)  # it may be another program by now
                complaint = capture_with_memray(
                    root, capture, seconds, lambda: interruption.count > 0
                )
            except UsageError as error:
                complaint = " ".join(str(error).split())
        if complaint:
            root.recording.notes.append(f"memray gave no stacks: {root.scrubber.text(complaint)}")
        if interruption.count:
            self.launch.end("interrupted", "it was interrupted")

    def resume(self) -> bool:
        return False  # it is watched for a given time

    def find_triggers(self, save: Callable[[], Run], announce: Callable[[], None]) -> None:
        pass  # it is sent nothing

    def seem_lost(self, pid: int, sites: list[int]) -> bool:
        return False  # no blocks are known

    def release(self) -> None:
        for member in self._members.values():
            member.spy.stop()
            member.process.close()

    def recordings(self) -> list[Recording]:
        """Leave out a child that has only just been found, which has nothing to show."""
        root, launch = self.root.recording, self.launch
        for member in self._members.values() if self._is_sampling else ():
            member.spy.store()
        for each in (root, *(it.recording for it in self.living)):
            each.status, each.stop_reason = launch.status, launch.stop_reason
        least_seconds = min(Attached.LEAST_SECONDS, _seconds_of(root) / 2)
        others = [*(each.recording for each in self.living), *self._ended]
        shown = [
            root,
            *(it for it in others if it is not root and _seconds_of(it) >= least_seconds),
        ]
        for each in shown:
            each.allocator, each.memory_limit = launch.allocator, self._memory_limit
        return shown

    def logs(self, root_folder: str) -> dict[str, bytes]:
        return {}
