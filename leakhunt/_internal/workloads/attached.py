"""Keeps a bounded set of a running process's descendants under watch, through exit and exec."""

import collections
import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from leakhunt._internal.judge.thresholds import Attached
from leakhunt._internal.model.launch import Launch
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.sources.outside.py_spy import Spy
from leakhunt._internal.sources.outside.watched import WatchedProcess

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
    return max(recording.watch.totals.seconds, default=0.0) if recording.watch else 0.0


def _pids(pids: list[int]) -> str:
    more = f" and {len(pids) - _PIDS_SHOWN} more" if len(pids) > _PIDS_SHOWN else ""
    return ", ".join(map(str, pids[:_PIDS_SHOWN])) + more


class WatchedTree:
    def __init__(self, root: WatchedProcess, launch: Launch, scratch: Path) -> None:
        self.root = root
        self.ending: str | None = None  # why the root can no longer be watched
        self._launch = launch
        self._scratch = scratch
        self._members: dict[int, _Member] = {}
        self._ended: list[Recording] = []
        self._search_due = 0.0
        self._admit(root)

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
        self._launch.processes_seen += 1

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
        elif recording.name in self._launch.too_brief or len(self._launch.too_brief) < _MOST_NAMES:
            brief = collections.Counter(self._launch.too_brief)
            self._launch.too_brief = dict(brief + collections.Counter([recording.name]))
        if successor:
            self._admit(successor)
        if process is self.root and successor:
            self.root, self._launch.allocator = successor, successor.recording.allocator
        elif process is self.root:
            self.ending = recording.stop_reason

    def _children(self) -> list[int]:
        """The oldest first, and without leakhunt's own: it may be watching its own shell."""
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
        cpu_seconds, refused, crowded_out = time.thread_time(), [], []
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
        self._launch.notes = [
            f"These children are not watched, {reason}: {_pids(pids)}."
            for pids, reason in (
                (refused, "since that needs their own user, or sudo and SYS_PTRACE"),
                (crowded_out, f"since {MOST_WATCHED} processes are. Attach to them apart"),
            )
            if pids
        ]
        cost_seconds = time.thread_time() - cpu_seconds
        wait_seconds = max(_LEAST_SEARCH_SECONDS, _SEARCH_COST_RATIO * cost_seconds)
        self._search_due = time.monotonic() + wait_seconds

    def follow(self) -> None:
        for process in self.living:
            process.read_what_is_due(len(self._members))
            if not process.is_there:
                self._retire(process)
        if not self.ending and time.monotonic() >= self._search_due:
            self._search()
        spies = [member.spy for member in self._members.values()]
        for spy in spies:
            spy.collect()
        waiting = sorted((spy for spy in spies if not spy.is_sampling), key=lambda spy: spy.turns)
        for spy in waiting[: _MOST_SAMPLED_AT_ONCE - (len(spies) - len(waiting))]:
            spy.begin()

    def stop_sampling(self) -> None:
        for member in self._members.values():
            member.spy.stop()

    def store_samples(self) -> None:
        for member in self._members.values():
            member.spy.store()

    def recordings(self) -> list[Recording]:
        """The root's first. A child that has only just been found has nothing to show."""
        root = self.root.recording
        least_seconds = min(Attached.LEAST_SECONDS, _seconds_of(root) / 2)
        others = [*(each.recording for each in self.living), *self._ended]
        return [
            root,
            *(each for each in others if each is not root and _seconds_of(each) >= least_seconds),
        ]

    def close(self) -> None:
        self.stop_sampling()
        for process in self.living:
            process.close()
