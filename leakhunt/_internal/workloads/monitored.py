"""A service that is judged for as long as it runs, in bounded memory and at little cost."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from ..judge.thresholds import Stopping
from ..launch.live.entry import Entrance
from ..launch.live.spools import ForeignFolder
from ..launch.signals import Interruption
from ..model.launch import Family, LoggedLeak, Service
from ..model.recording import Recording
from ..pacing import Pace
from ..session.crashes import BY_OOM_KILLER
from ..session.ended_processes import EndedProcesses
from ..session.limits import common_room_bytes
from ..session.listener import Listener, Progress, Standing
from ..session.monitored import MonitoredProcess, choose_surplus
from ..session.registry import describe_member
from ..session.usual_levels import UsualLevels
from ..session.verdicts import Judged, LeakLog, after_end
from ..sources import procfs
from ..sources.cgroup import read_cgroup
from ..sources.probe.layout import Order
from ..sources.probe.process import ProbedProcess
from ..store.folder import INSPECTION_REQUEST, SavePace
from .live import LiveWorkload

MOST_PROCESSES = 64
_POLL_SECONDS = 1.0
# Each is the least rest in seconds, and then the rest as a multiple of the work's CPU time.
_SEARCH_PACE, _EXEC_PACE, _LEVELS_PACE = (5, 2000), (30, 2000), (10, 1000)
_QUICK_LOOK_PACE, _THOROUGH_LOOK_PACE = (10, 300), (15, 500)
_LONGEST_REST_SECONDS = 600.0
# Past this, a new leak would be named late. Once one is open, the service's cores matter more.
_LONGEST_QUICK_REST_SECONDS = 45.0
_READING_COST_RATIO = 2000
_STARTING_SECONDS = 10.0
_NOT_MEASURED = (
    "Let LD_PRELOAD and the LEAKHUNT_ variables through to it, link it dynamically with glibc, and "
    f"leave it 19 MiB in /dev/shm. A monitor judges at most {MOST_PROCESSES} processes."
)


class _SaveWhenChanged(SavePace):
    has_news = True

    @property
    def is_due(self) -> bool:
        return self.has_news


class MonitoredWorkload(LiveWorkload):
    """Give it the spool of a service that has the probe, or the entrance of one that has not."""

    def __init__(
        self,
        pid: int,
        way_in: ForeignFolder | Entrance,
        folder: Path,
        listener: Listener,
        keeps_private: bool,
        command: Sequence[str] = (),
    ) -> None:
        super().__init__(pid, keeps_private, command)
        self.pace: SavePace = _SaveWhenChanged()
        self.launch.is_assembled = True
        self.launch.families[0] = Family(self.name, is_of_workers=True)
        self._service = self.launch.service = Service(psutil.Process(pid).create_time())
        self._way_in, self._folder, self._listener = way_in, folder, listener
        self._log = LeakLog(self._service.leaks)
        self._monitored: list[MonitoredProcess] = []
        self._newborn: list[ProbedProcess] = []
        self._unjudged: list[ProbedProcess] = []  # they are only kept from filling the spool
        self._ended, self._usual_levels = EndedProcesses(), UsualLevels()
        self._running: list[psutil.Process] = []
        self._numbers = itertools.count()
        self._search_pace, self._exec_pace = Pace(*_SEARCH_PACE), Pace(*_EXEC_PACE)
        self._levels_pace = Pace(*_LEVELS_PACE)
        self._thorough_due = 0.0
        self._has_answered = False
        self._ending = "the service ended"
        self._oom_kills = self._count_oom_kills()

    def take_over(self, leaks: list[LoggedLeak], verdicts: list[Judged]) -> None:
        """Keep what an earlier judge had found, until this one has had the time to find it."""
        self._service.leaks += leaks
        for each in (each for each in verdicts if each.run.findings):
            self._ended.add(after_end(each, "an earlier judge had measured it until then"))

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        self._began, self._interruption = time.monotonic(), interruption
        if isinstance(way_in := self._way_in, Entrance):
            self._enter(cleanup, interruption, way_in, is_monitored=True)
        else:
            self._follow(cleanup, way_in, is_monitored=True)
            # While the service lives, another judge may want its spool.
            cleanup.callback(lambda: None if self._tree.processes() else way_in.remove())
        self._memory.pace = Pace(_LEVELS_PACE[0], _READING_COST_RATIO)
        self._left_by_earlier_judge = list(self._tree.newcomers())

    # ---- Following the processes

    def _count_oom_kills(self) -> int:
        return (
            cgroup.oom_kills if (cgroup := read_cgroup(pid=self.launch.pid) or read_cgroup()) else 0
        )

    def _is_recycled_with_leak(self, monitored: MonitoredProcess) -> bool:
        """Workers that never live for long enough to raise an alarm may do so together."""
        is_brief = monitored.age_seconds < Stopping.LEAST_SECONDS
        if is_brief or monitored.is_leaking or not monitored.has_just_risen():
            return False
        monitored.member.read_for_good()
        monitored.look(is_thorough=False, was_recycled=True)
        return self._ended.add_recycled(
            after_end(monitored.verdicts.answer()[0], "it was recycled")
        )

    def _retire(self, monitored: MonitoredProcess, has_gone: bool) -> None:
        member, kills_before = monitored.member, self._oom_kills
        self._oom_kills = self._count_oom_kills()
        was_killed = has_gone and not member.is_exiting
        is_oom = was_killed and self._oom_kills > kills_before
        reason = f"it was ended {BY_OOM_KILLER if is_oom else 'by a signal'}"
        reason = reason if was_killed else "it ended" if has_gone else "it began a new recording"
        if was_killed or not self._running or not has_gone:
            member.read_for_good()
            monitored.look(is_thorough=True, was_killed=was_killed)
        ended = [after_end(each, reason, was_killed) for each in monitored.verdicts.answer()]
        if not self._running:
            self._ended.add_last(ended)
        elif was_killed or not has_gone or not self._is_recycled_with_leak(monitored):
            for each in ended:
                self._ended.add(each)
        if member.process.pid == self.launch.pid and has_gone:
            self._ending = f"the service{reason.removeprefix('it')}"
        self._monitored.remove(monitored)
        self._tree.forget(member.process)

    def _admit(self, process: ProbedProcess) -> None:
        if len(self._monitored) >= MOST_PROCESSES:
            self._unjudged.append(process)
            return
        facts = replace(self._facts, exec_number=next(self._numbers))
        monitored = MonitoredProcess(process, facts, self._privacy, self._usual_levels)
        self._monitored.append(monitored)
        describe_member(monitored.member, self._tree, None)
        self._privacy.notice_command(monitored.member.recording.command, process.pid)
        if process.pid == self.launch.pid:
            self.launch.allocator = monitored.member.recording.allocator
        self.launch.processes_seen += 1
        self._thorough_due = min(self._thorough_due, time.monotonic() + _THOROUGH_LOOK_PACE[0])

    def _sort_newcomers(self, newcomers: list[ProbedProcess], pids: set[int]) -> None:
        waiting, self._newborn = [*self._newborn, *newcomers], []
        for process in waiting:
            process.journal.history.choose_surplus = choose_surplus
            process.catch_up()
            if process.pid not in pids or process.has_successor:
                self._tree.forget(process)
            elif process.tables:
                self._admit(process)
            else:
                self._newborn.append(process)

    def _drop_unread(self, processes: list[ProbedProcess], pids: set[int]) -> list[ProbedProcess]:
        """Remove the files of those that have ended or begun again, and return the others."""
        gone = [each for each in processes if each.pid not in pids or each.has_successor]
        for process in gone:
            self._tree.forget(process)
        return [each for each in processes if each not in gone]

    def _follow_processes(self) -> None:
        newcomers = list(self._tree.newcomers())
        if newcomers or self._search_pace.is_due:
            with self._search_pace.working():
                self._running = self._tree.processes()
        else:
            self._running = self._tree.processes(self._running)
        pids = {each.pid for each in self._running}
        # An earlier judge has read the start of their journals, so they must begin again.
        self._left_by_earlier_judge = self._drop_unread(self._left_by_earlier_judge, pids)
        for process in self._left_by_earlier_judge:
            process.open_tables()
            if process.tables:
                process.tables.set_header("order", Order.BEGIN_AGAIN)
        self._unjudged = self._drop_unread(self._unjudged, pids)
        self._sort_newcomers(newcomers, pids)
        checks_maps = self._exec_pace.is_due
        with self._exec_pace.working() if checks_maps else contextlib.nullcontext():
            for monitored in self._monitored.copy():
                process = monitored.member.process
                process.catch_up()
                maps = procfs.read_text(f"/proc/{process.pid}/maps") if checks_maps else ""
                has_gone = process.pid not in pids
                if has_gone or process.has_successor or (maps and not process.is_among(maps)):
                    self._retire(monitored, has_gone)
        if newcomers:
            tables_bytes = sum(it.member.tables.header("probe_bytes") for it in self._monitored)
            is_short = tables_bytes > common_room_bytes(self._tree.pid)
            self._tree.board["is_full"] = is_short or len(self._monitored) >= MOST_PROCESSES
        elif self._tree.board["is_full"] and checks_maps:
            self._tree.board["is_full"] = len(self._monitored) >= MOST_PROCESSES
        self._enter_others(self._running)

    # ---- Judging

    def _verdicts(self) -> list[Judged]:
        living = [each for it in self._monitored for each in it.verdicts.answer()]
        named = {identity for each in living for identity in each.identities}
        return [*living, *self._ended.beside(named)]

    def _look(self, processes: list[MonitoredProcess], is_thorough: bool) -> float:
        """Return the CPU time that it took."""
        began = time.thread_time()
        for monitored in processes:
            self._tree.beat()
            monitored.look(is_thorough)
        cost_seconds = time.thread_time() - began
        for monitored in processes:
            monitored.scan_if_jvm_is_in_doubt()
        return cost_seconds

    def _look_if_due(self) -> bool:
        """Return whether anything was judged."""
        now, old_enough = time.monotonic(), [it for it in self._monitored if it.age_seconds > 1]
        if now >= self._thorough_due and old_enough:
            least_seconds, cost_ratio = _THOROUGH_LOOK_PACE
            rest_seconds = cost_ratio * self._look(old_enough, is_thorough=True)
            self._thorough_due = now + min(_LONGEST_REST_SECONDS, max(least_seconds, rest_seconds))
            return True
        due = [each for each in old_enough if now >= each.quick_look_due]
        rising = [each for each in due if each.has_just_risen()]
        least_seconds, cost_ratio = _QUICK_LOOK_PACE
        for each in due:
            cost_seconds = self._look([each], is_thorough=False) if each in rising else 0
            rest_seconds = cost_ratio * cost_seconds * len(self._monitored)
            most_seconds = _LONGEST_REST_SECONDS if each.is_leaking else _LONGEST_QUICK_REST_SECONDS
            each.quick_look_due = now + min(most_seconds, max(least_seconds, rest_seconds))
        return bool(rising)

    def _find_holders(self) -> None:
        """Do what `leakhunt inspect` has asked for."""
        self._look(self._monitored, is_thorough=True)
        spans = {it.member: span for it in self._monitored if (span := it.verdicts.unsettled())}
        for member in spans:
            member.clear_mailbox()
        self._questioner.announce = self._tree.beat
        self._questioner.question(list(spans), spans=spans)
        for member in spans:
            member.recorder.read_source_lines()
        self._look(self._monitored, is_thorough=True)

    def _publish(self) -> None:
        standings = [
            Standing(each.verdicts.answer(), each.levels())
            for each in self._monitored
            if each.verdicts.answer()
        ]
        self._listener.on_standings(self.launch, standings)

    def _note_verdicts(self, is_news: bool) -> None:
        news = self._log.update(self._verdicts())
        for text in news:
            self._listener.on_remark(text)
        assert isinstance(self.pace, _SaveWhenChanged)
        self.pace.has_news |= is_news or bool(news)

    def poll(self) -> Progress:
        self._tree.beat()
        request = self._folder / INSPECTION_REQUEST
        if self._has_answered:  # and has saved the answer since
            self._has_answered = False
            request.unlink(missing_ok=True)
        shown_before = self._verdicts()
        self._follow_processes()
        self._read_memory(self._running)
        if request.exists():
            self._find_holders()
            self._has_answered = True
        has_looked = self._has_answered or self._look_if_due()
        self._note_verdicts(has_looked or self._verdicts() != shown_before)
        if has_looked or self._levels_pace.is_due:
            with self._levels_pace.working():
                self._publish()
        if not self._running:
            self.launch.end("completed", self._ending)
        seconds = time.monotonic() - self._began
        return Progress(activity="monitoring", seconds=seconds, pause_seconds=_POLL_SECONDS)

    def stop(self) -> None:
        self._look(self._monitored, is_thorough=True)
        self._note_verdicts(is_news=True)

    def inspect(self, announce: Callable[[], None]) -> None:
        pass

    def release(self) -> None:
        if self._attachments:
            self._attachments.let_go()

    def recordings(self) -> list[Recording]:
        assert isinstance(self.pace, _SaveWhenChanged)
        self.pace.has_news, self._service.saved_at = False, time.time()
        measured = {each.member.process.pid for each in self._monitored}
        absent = {
            each: _NOT_MEASURED
            for each in self._running
            if each.pid not in measured and time.time() - each.create_time() > _STARTING_SECONDS
            if time.monotonic() - self._began > _STARTING_SECONDS
        }
        recordings = [*(each.recording for each in self._verdicts()), *self._unmeasured(absent)]
        recordings.sort(key=lambda each: each.role != "root")
        ending = {"status": self.launch.status, "stop_reason": self.launch.stop_reason}
        return [
            it if it.status else replace(it, **ending) for it in recordings or [self._placeholder()]
        ]
