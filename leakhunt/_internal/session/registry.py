"""Keeps track of a tree's processes as they come and go, and takes their last readings."""

import collections
import contextlib
import time
from collections.abc import Callable, Mapping

import psutil
from msgspec.structs import replace

from ..agent.messages import Message
from ..allocators.catalogue import Allocator, profiles, verify_takeover
from ..errors import UsageError
from ..judge.thresholds import Workers
from ..launch.probed_tree import ProbedTree
from ..launch.programs import obstacle_in_process
from ..model.launch import Launch
from ..model.names import FORKED, printable
from ..model.recording import Recording
from ..pacing import Pace, UsualPace
from ..privacy.commands import process_name
from ..privacy.stored import stored_settings
from ..sources import procfs
from ..sources.probe.layout import Order
from ..sources.probe.process import ProbedProcess
from .crashes import CrashLog
from .families import Families
from .limits import LEAST_ROOM_BYTES, MARGIN_BYTES, common_room_bytes
from .process import Member
from .unprobed import Unprobed

# The last checkpoint needs the GIL, which a long native call may hold.
_MEASURING_SECONDS = 30.0
_STALLED_SECONDS = 2.0  # one that has stalled may hold it for ever
# Questioning holds up a worker's exit, so only the first few of a kind are asked.
_QUESTIONED_PER_FAMILY = 2
_SETTLED_SECONDS = 5.0
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.01
_SETTLED_SEARCH_COST_RATIO = 500  # a search for new processes reads all those of the machine
_INSPECTION_SECONDS = 90.0
# While searches run, reading the tree's memory may take one part in this many of a core.
_ROOM_COST_RATIO = 10
_LEAST_ROOM_INTERVAL_SECONDS = 0.05


class Questioner:
    def __init__(self, room_bytes: Callable[[int], int], is_hurried: Callable[[], bool]) -> None:
        """Take a function that says how much the tree of a given pid may still grow."""
        self._room_bytes = room_bytes
        self._is_hurried = is_hurried
        self.announce: Callable[[], None] = lambda: None  # is called while a search goes on

    def wait_for(
        self, members: list[Member], is_busy: Callable[[Member], bool], seconds: float
    ) -> None:
        """Wait until none that lives is busy."""
        deadline = time.monotonic() + seconds
        while (members := list(filter(is_busy, members))) and time.monotonic() < deadline:
            if self._is_hurried():
                return
            time.sleep(_POLL_SECONDS)
            members = [it for it in members if procfs.is_alive(it.process.pid)]

    def _start_searches(self, members: list[Member], spans: Mapping[Member, Recording]) -> None:
        """Share the room among the searches. If it is short, the first get it."""
        scanned = [(member, member.scan(spans.get(member))) for member in members]
        asked = [(member, inquiry) for member, inquiry in scanned if inquiry]
        # Each search may overshoot, and the room allows for only one doing so.
        total_bytes = self._room_bytes(asked[0][0].process.pid) + MARGIN_BYTES if asked else 0
        count = min(len(asked), total_bytes // (LEAST_ROOM_BYTES + MARGIN_BYTES))
        for number, (member, inquiry) in enumerate(asked):
            member.ask(inquiry, total_bytes // count - MARGIN_BYTES if number < count else 0)

    def question(
        self,
        members: list[Member],
        on_message: Callable[[Message], None] = lambda _: None,
        spans: Mapping[Member, Recording] | None = None,
    ) -> None:
        pace = Pace(_LEAST_ROOM_INTERVAL_SECONDS, _ROOM_COST_RATIO)

        def is_answering(member: Member) -> bool:
            was_answering = member.is_answering
            self.announce()
            if was_answering and pace.is_due:
                # A search sees only its own process, and the others may be growing too.
                with pace.working():
                    for each in [] if self._room_bytes(member.process.pid) else members:
                        each.call_off()
            for message in member.take_messages():
                on_message(message)
            return was_answering

        for member in members:
            member.read()  # each as of its last checkpoint, before any is scanned
        self._start_searches(members, spans or {})
        self.wait_for(members, is_answering, _INSPECTION_SECONDS)
        for member in members:
            is_answering(member)  # it may answer and be gone between two looks at it
            member.end_inquiry()


def describe_member(member: Member, tree: ProbedTree, allocator: Allocator | None) -> None:
    """Give its recording its name, its place in the tree and its allocator's settings."""
    recording, journal, pid = member.recording, member.process.journal, member.process.pid
    recording.role = "root" if pid == tree.pid else "member"
    recording.parent_pid = member.tables.header("parent_pid")
    if str(tree.mailbox) not in journal.command:  # a scenario's fork goes by its name
        recording.name = printable(process_name(journal.command, journal.program))
        recording.command = list(map(printable, journal.command))
    is_forked = member.is_forked
    with contextlib.suppress(psutil.Error):  # its parent may have tuned its allocator
        process, profile = psutil.Process(pid), profiles().get(recording.allocator)
        prefixes = (
            allocator.variable_prefixes if allocator else profile.variables if profile else []
        )
        own_settings = stored_settings(process.environ(), tuple(prefixes), recording.keeps_private)
        recording.allocator_settings = recording.allocator_settings | own_settings
        if member.tables.header("began_late") and pid != tree.pid:  # the probe saw no fork
            recording.parent_pid = process.ppid()
            is_forked |= process.cmdline() == psutil.Process(process.ppid()).cmdline()
    recording.name += FORKED * is_forked


class ProcessRegistry:
    """Follows all of a command's processes, or all of a scenario's but its own."""

    def __init__(
        self,
        tree: ProbedTree,
        launch: Launch,
        allocator: Allocator | None,
        facts: Recording,
        questioner: Questioner,
    ) -> None:
        """Begin every process's recording with `facts`. A live service has its own allocator."""
        self.members: list[Member] = []
        self.running: list[psutil.Process] = []
        # Those seen twice. Between its vfork and its exec, a child shows all its parent's memory.
        self.established: list[psutil.Process] = []
        self.root_recordings: list[Recording] = []  # of a command's root, once that has ended
        self._tree = tree
        self._launch = launch
        self._allocator = allocator
        self._facts = facts
        self._questioner = questioner
        self._is_of_children = facts.mode == "child"
        self._last_birth = time.monotonic()
        self._newborn: list[ProbedProcess] = []
        self._families = Families(launch)
        self._crashes = CrashLog()
        self._unprobed = Unprobed(tree.folder, self._blank_recording)
        self._search_pace = UsualPace(0, 0, _SETTLED_SEARCH_COST_RATIO)
        self._retired_marks = 0
        self._recordings_by_pid: collections.Counter[int] = collections.Counter()

    def _blank_recording(self, pid: int) -> Recording:
        self._recordings_by_pid[pid] += 1  # a pid may come round again
        return replace(self._facts, pid=pid, exec_number=self._recordings_by_pid[pid] - 1)

    def _admit(self, process: ProbedProcess) -> None:
        member = Member(process, self._blank_recording(process.pid))
        describe_member(member, self._tree, self._allocator)
        try:
            if self._allocator:
                verify_takeover(self._allocator, process.journal.servers)
        except UsageError as error:
            if process.pid == self._tree.pid:
                raise
            member.note(str(error))
        self.members.append(member)

    def _has_ended(self, process: ProbedProcess, running: dict[int, psutil.Process]) -> bool:
        """Tell whether it has exited, or has run another program."""
        if process.pid not in running or process.has_successor:
            return True
        if not process.tables:
            return False
        # If its count has moved, it has not called exec, and its maps are slow to read.
        before, process.seen_iterations = process.seen_iterations, process.tables.header("started")
        if before is not None and before != process.seen_iterations:
            return False
        if maps := procfs.read_text(f"/proc/{process.pid}/maps"):
            return not process.is_among(maps)
        # The exec of a setuid program hides them.
        return obstacle_in_process(running[process.pid]) is not None

    @property
    def _is_before_loop(self) -> bool:
        """Whether a scenario is still setting up. What its children do then is not judged."""
        return self._is_of_children and not self._tree.board["begun"][0]

    def _retire(self, member: Member) -> None:
        recording = member.recording
        if member.is_exiting and member.tables.header("wants_farewell"):
            self._questioner.question([member])
        member.order(Order.RELEASE)
        if recording.holder_search and recording.holder_search.added_bytes:
            # While it lives, the tree's peak would be charged with what the search added.
            self._questioner.wait_for([member], lambda _: True, _EXIT_SECONDS)
        self._retired_marks += member.iterations if member.counted_by == "marks" else 0
        recording.counted_by = member.counted_by or recording.counted_by
        recording.status, recording.stop_reason = "completed", "it ended by itself"
        recording.has_ended = True
        if recording.role == "root":
            self.root_recordings = member.recordings_at_exit()
        elif not self._is_before_loop:
            recording = self._families.retire(member)
            if not member.is_exiting:
                self._crashes.add(recording, member.is_python)
        self.members.remove(member)
        self._tree.forget(member.process)

    def _follow_member(self, member: Member) -> None:
        member.follow()
        if self._is_before_loop:
            member.born = time.monotonic()
        is_asked = self._families.of(member).ended_count < _QUESTIONED_PER_FAMILY
        # A scenario may be waiting for a helper, which must not be held up for nothing.
        is_helper = self._is_of_children and member.iterations < Workers.LEAST_ITERATIONS_TOGETHER
        may_wait = not (is_helper or self._tree.is_live_service)
        member.tables.set_header("wants_farewell", is_asked and may_wait)

    def follow(self) -> None:
        own_pids = {self._tree.pid} if self._is_of_children else set()
        # In this order, since a process's files come after the process.
        newcomers = list(self._tree.newcomers())
        seen_before = set(self.running)
        if newcomers or self._newborn or self._search_pace.is_due:
            with self._search_pace.working():
                self.running = self._tree.processes()
        else:  # only a process without the probe could have been born unseen
            self.running = self._tree.processes(self.running)
        self.established = [each for each in self.running if each in seen_before]
        running = {process.pid: process for process in self.running}
        self._launch.processes_seen += len(newcomers)
        self._last_birth = time.monotonic() if newcomers else self._last_birth
        waiting, self._newborn = [*self._newborn, *newcomers], []
        for process in (each for each in waiting if each.pid not in own_pids):
            has_ended = self._has_ended(process, running)
            process.catch_up()
            if process.tables:
                self._admit(process)
            elif has_ended:
                self._tree.forget(process)
            else:
                self._newborn.append(process)
        for member in self.members.copy():
            if member.is_exiting or self._has_ended(member.process, running):
                self._retire(member)
            else:
                self._follow_member(member)
        if waiting:  # each process's tables are memory too, and there may be any number of them
            tables_bytes = sum(each.tables.header("probe_bytes") for each in self.members)
            self._tree.board["is_full"] = tables_bytes > common_room_bytes(self._tree.pid)
        self._crashes.explain(self._tree.ending_signals)
        self._families.forget_oldest()
        probed = own_pids | {member.process.pid for member in self.members}
        others = [] if self._is_before_loop else [it for it in self.running if it.pid not in probed]
        if not self._tree.is_live_service:  # whose processes are entered one by one
            self._unprobed.look(others, {each.pid for each in self._newborn})

    def measure(self, is_stalled: bool) -> None:
        """Have each process take its last checkpoint."""
        for member in self.members:
            member.process.seen_iterations = None
        self._search_pace = UsualPace(0, 0, _SETTLED_SEARCH_COST_RATIO)
        self.follow()
        for member in self.members:
            member.order(Order.FINISH)
        seconds = _STALLED_SECONDS if is_stalled else _MEASURING_SECONDS
        self._questioner.wait_for(self.members, lambda member: not member.is_measured, seconds)

    def inspect(self, on_message: Callable[[Message], None]) -> None:
        """Ask what holds the blocks that grew."""
        self._questioner.question([each for each in self.members if each.is_measured], on_message)
        for member in self.members:
            member.read_for_good()

    def resume(self, root: Member | None = None) -> bool:
        """Take every measurement up again, or say that one of them cannot be."""
        members = [each for each in (root, *self.members) if each and not each.is_exiting]
        if not all(each.can_resume for each in members):
            return False
        for member in members:
            member.resume()
        self._questioner.wait_for(members, lambda member: member.is_measured, _MEASURING_SECONDS)
        return True

    def release(self) -> None:
        for member in self.members:
            member.order(Order.RELEASE)

    def recordings(self) -> list[Recording]:
        """Return the root's first, and bring the launch's account of the others up to date."""
        root, living = self.root_recordings, []
        for member in [] if self._is_before_loop else self.members:
            self._families.of(member)
            if member.recording.role == "root":
                root = [member.snapshot()]
            else:
                living.append(member.snapshot())
        self._launch.crashes = self._crashes.crashes()
        self._launch.notes = self._crashes.notes() + self._unprobed.notes()
        return [*root, *self._families.ended, *living, *self._unprobed.recordings()]

    @property
    def is_settled(self) -> bool:
        return time.monotonic() - self._last_birth > _SETTLED_SECONDS

    @property
    def marks(self) -> int:
        return self._retired_marks + sum(
            each.iterations for each in self.members if each.counted_by == "marks"
        )
