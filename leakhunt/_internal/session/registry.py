"""Keeps track of a tree's processes as they come and go, and takes their last readings."""

import collections
import time
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from leakhunt._internal.allocators.catalogue import Allocator, verify_takeover
from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.programs import obstacle_in_process
from leakhunt._internal.launch.tree import Tree
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.session.casualties import Casualties
from leakhunt._internal.session.families import Families
from leakhunt._internal.session.limits import LEAST_ROOM_BYTES, MARGIN_BYTES, find_room_bytes
from leakhunt._internal.session.process import Member
from leakhunt._internal.session.tree_memory import share_bytes
from leakhunt._internal.session.unprobed import Unprobed
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.probe.layout import Order
from leakhunt._internal.sources.probe.process import ProbedProcess

_POLL_SECONDS = 0.01
# The last checkpoint needs the GIL, which a long native call may hold.
_MEASURING_SECONDS = 30.0
_STALLED_SECONDS = 2.0  # one that has stalled may hold it for ever
_INSPECTION_SECONDS = 90.0
# Questioning holds up a worker's exit, so only the first few of a kind are asked.
_QUESTIONED_PER_FAMILY = 2
_SETTLED_SECONDS = 5.0
_EXIT_SECONDS = 5.0
# While searches run, reading the tree's memory may take one part in this many of a core.
_ROOM_COST_RATIO = 10
_LEAST_ROOM_INTERVAL_SECONDS = 0.05


class Census:
    def __init__(
        self, tree: Tree, allocator: Allocator, facts: Recording, is_hurried: Callable[[], bool]
    ) -> None:
        self._is_hurried = is_hurried
        self.members: list[Member] = []
        self.running: list[psutil.Process] = []
        self.seen = 0
        self.casualties = Casualties()
        self._last_birth = time.monotonic()
        self._tree = tree
        self._allocator = allocator
        self._facts = facts
        self._newborn: list[ProbedProcess] = []
        self._families = Families()
        self._retired_marks = 0
        self._unprobed = Unprobed(tree.folder, self._blank_recording)
        self._root: Recording | None = None
        self._folders: collections.Counter[int] = collections.Counter()

    def _blank_recording(self, pid: int) -> Recording:
        self._folders[pid] += 1
        return replace(self._facts, pid=pid, exec_number=self._folders[pid] - 1)

    def _admit(self, process: ProbedProcess) -> None:
        assert process.tables is not None
        member = Member(process, process.tables, self._facts, self._allocator.variable_prefixes)
        member.recording.exec_number = self._folders[process.pid]  # a pid may come round again
        self._folders[process.pid] += 1
        try:
            verify_takeover(self._allocator, process.journal.servers)
        except UsageError as error:
            if process.pid == self._tree.pid:
                raise
            member.recording.notes.append(str(error))
        self.members.append(member)

    def _has_ended(self, process: ProbedProcess, running: dict[int, psutil.Process]) -> bool:
        """By exit or by exec."""
        number = int(process.stem.name.partition("-")[2])
        successor = process.tables_file.with_stem(f"{process.pid}-{number + 1}")
        if process.pid not in running or successor.exists():
            return True
        if not process.tables:
            return False
        if maps := procfs.read_text(f"/proc/{process.pid}/maps"):
            return str(process.tables_file) not in maps
        # The exec of a setuid program hides them.
        return obstacle_in_process(running[process.pid]) is not None

    def _retire(self, member: Member) -> None:
        family = self._families.of(member)
        if member.is_exiting and member.tables.header("wants_farewell"):
            self._question([member], lambda: None)
        member.order(Order.RELEASE)
        if (search := member.recording.holder_search) and search.added_bytes:
            # While it lives, the tree's peak would be charged with what the search added.
            self._wait_for([member], lambda _: True, _EXIT_SECONDS)
        is_root = member.process.pid == self._tree.pid
        self._retired_marks += member.iterations if member.counted_by == "marks" else 0
        recording = member.recording  # of one that is not worth reading, only these facts are kept
        recording.counted_by = member.counted_by or "clock"
        if is_root or family.wants(member.iterations):
            recording = member.last_recording(has_ended_by_itself=True)
            recording.status, recording.stop_reason = "completed", "it ended by itself"
            if is_root:
                self._root = recording
            else:
                family.retire(recording)
        else:
            family.retired_count += 1
        if not (member.is_exiting or is_root):
            self.casualties.add(recording, member.is_python)
        self.members.remove(member)
        self._tree.forget(member.process)

    def follow(self) -> None:
        # In this order, since a process's files come after the process.
        newcomers = list(self._tree.newcomers())
        self.running = self._tree.processes()
        running = {process.pid: process for process in self.running}
        self.seen += len(newcomers)
        self._last_birth = time.monotonic() if newcomers else self._last_birth
        waiting, self._newborn = [*self._newborn, *newcomers], []
        for process in waiting:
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
                member.follow()
                is_asked = self._families.of(member).retired_count < _QUESTIONED_PER_FAMILY
                member.tables.set_header("wants_farewell", is_asked)
        self.casualties.explain(self._tree.ending_signals)
        self._families.forget_briefest()
        probed = {member.process.pid for member in self.members}
        self._unprobed.look([each for each in self.running if each.pid not in probed])

    def _wait_for(
        self, members: list[Member], is_busy: Callable[[Member], bool], seconds: float
    ) -> None:
        deadline = time.monotonic() + seconds
        while (members := list(filter(is_busy, members))) and time.monotonic() < deadline:
            if self._is_hurried():
                return
            time.sleep(_POLL_SECONDS)
            members = [
                each for each in members if procfs.memory_status(each.process.pid).get("VmRSS")
            ]

    def _room_bytes(self, member: Member) -> int:
        """Return how much the whole tree may still grow."""

        def measure(with_files: bool) -> int:
            return sum(
                share_bytes(each.pid, with_files, self._tree.folder) for each in self.running
            )

        return find_room_bytes(member.process.pid, self._facts.memory_limit, measure)

    def _start_searches(self, members: list[Member]) -> None:
        """The searches run at once, so they share the room. If it is short, the first get it."""
        scanned = [(member, member.scan()) for member in members]
        asked = [(member, inquiry) for member, inquiry in scanned if inquiry]
        # Each search may overshoot, and the room allows for only one doing so.
        total_bytes = self._room_bytes(asked[0][0]) + MARGIN_BYTES if asked else 0
        count = min(len(asked), total_bytes // (LEAST_ROOM_BYTES + MARGIN_BYTES))
        for number, (member, inquiry) in enumerate(asked):
            member.ask(inquiry, total_bytes // count - MARGIN_BYTES if number < count else 0)

    def _question(self, members: list[Member], on_more: Callable[[], None]) -> None:
        room_due = 0.0

        def watch_room(member: Member) -> None:
            """A search sees only its own process, and the others may be growing too."""
            nonlocal room_due
            if (began := time.monotonic()) < room_due:
                return
            if not self._room_bytes(member):
                for each in members:
                    each.call_off()
            pause_seconds = _ROOM_COST_RATIO * (time.monotonic() - began)
            room_due = began + max(_LEAST_ROOM_INTERVAL_SECONDS, pause_seconds)

        def is_answering(member: Member) -> bool:
            if member.is_answering:
                watch_room(member)
            was_answering = member.is_answering
            if "more" in member.take_answers():
                on_more()
            return was_answering

        for member in members:
            member.read()  # each as of its last checkpoint, before any is scanned
        self._start_searches(members)
        self._wait_for(members, is_answering, _INSPECTION_SECONDS)
        for member in members:
            member.end_inquiry()

    def finish(self, on_more: Callable[[], None], is_stalled: bool) -> None:
        """Takes each process's last checkpoint, and asks what holds the blocks that grew."""
        self.follow()
        for member in self.members:
            member.order(Order.FINISH)
        patience_seconds = _STALLED_SECONDS if is_stalled else _MEASURING_SECONDS
        self._wait_for(self.members, lambda member: not member.is_measured, patience_seconds)
        self._question([member for member in self.members if member.is_measured], on_more)
        for member in self.members:
            member.order(Order.RELEASE)

    def recordings(
        self, run_seconds: float, is_last: bool, has_failed: bool
    ) -> tuple[list[Recording], dict[str, int]]:
        """Those to judge, the command's own first; and how many were too brief, by name."""
        root = self._root
        living = []
        for member in self.members:
            recording = member.last_recording(False) if is_last else member.snapshot()
            if member.process.pid == self._tree.pid:
                root = recording
            else:
                living.append((member, recording))
        unprobed = self._unprobed.recordings()
        return self._families.choose(root, living, unprobed, run_seconds, has_failed)

    def notes(self) -> list[str]:
        return self.casualties.notes() + self._unprobed.notes()

    @property
    def is_root_python(self) -> bool:
        return bool(self._root and self._root.python_version)

    @property
    def is_settled(self) -> bool:
        return time.monotonic() - self._last_birth > _SETTLED_SECONDS

    @property
    def marks(self) -> int:
        return self._retired_marks + sum(
            each.iterations for each in self.members if each.counted_by == "marks"
        )
