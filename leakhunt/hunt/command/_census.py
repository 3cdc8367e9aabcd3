"""Keeps track of a tree's processes as they come and go, and of what each has recorded."""

import collections
import contextlib
import re
import time
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from leakhunt._errors import UsageError
from leakhunt.allocators._catalogue import Allocator
from leakhunt.allocators._verify import verify_takeover
from leakhunt.analysis.command._roster import Family, busiest_left_out, choose_recordings
from leakhunt.capture import _procfs
from leakhunt.capture._tree import Tree
from leakhunt.capture.probe._journal import printable
from leakhunt.capture.probe._layout import Order
from leakhunt.capture.probe._probed import ProbedProcess
from leakhunt.hunt.command._member import Member
from leakhunt.record._names import process_name
from leakhunt.record._recording import Recording

_POLL_SECONDS = 0.01
# The last checkpoint needs the GIL, which a long native call may hold.
_MEASURING_SECONDS = 30.0
_INSPECTION_SECONDS = 90.0
# Questioning holds up a worker's exit, so only the first few of a kind are asked.
_QUESTIONED_PER_FAMILY = 2
# A process that has no tables after this long will never have any.
_UNSEEN_SECONDS = 2.0
_SETTLED_SECONDS = 5.0
_MOST_FAMILIES = 256
_MOST_NAMES_LISTED = 12
_UNSEEN = (
    "The probe is not in this process, or found no room for its tables, so its heap was not "
    "measured. It may be static, setuid or built on musl, or have been started without LD_PRELOAD."
)

_FamilyKey = tuple[tuple[str, ...], bool, str | None]


class Census:
    def __init__(
        self, tree: Tree, allocator: Allocator, facts: Recording, is_hurried: Callable[[], bool]
    ) -> None:
        self._is_hurried = is_hurried
        self.members: list[Member] = []
        self.running: list[psutil.Process] = []
        self.seen = 0
        self._last_birth = time.monotonic()
        self._tree = tree
        self._allocator = allocator
        self._facts = facts
        self._newborn: list[ProbedProcess] = []
        self._families: dict[_FamilyKey, Family] = {}
        self._forgotten = self._retired_marks = 0
        self._vanished: collections.Counter[str] = collections.Counter()
        self._unprobed_since: dict[int, float] = {}
        self._unseen: dict[str, Recording] = {}
        self._root: Recording | None = None
        self._folders: collections.Counter[int] = collections.Counter()

    def _family(self, member: Member) -> Family:
        # Workers' command lines differ in their numbers, of descriptors or of their own.
        words = tuple(re.sub(r"\d+", "", word) for word in member.recording.command)
        key = words, member.is_forked, member.counted_by
        is_worker = (
            member.is_forked or member.is_python or member.counted_by in ("marks", "own-requests")
        )
        return self._families.setdefault(key, Family(is_worker))

    def _forget_briefest_family(self) -> None:
        """A build or a script may run any number of commands. Those still alive join anew."""
        key, family = min(
            self._families.items(),
            key=lambda item: max((each.age_seconds for each in item[1].retired), default=0),
        )
        del self._families[key]
        self._forgotten += family.retired_count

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

    def _has_ended(self, process: ProbedProcess, pids: set[int]) -> bool:
        """By exit or by exec."""
        number = int(process.stem.name.partition("-")[2])
        successor = process.tables_file.with_stem(f"{process.pid}-{number + 1}")
        if process.pid not in pids or successor.exists():
            return True
        maps = _procfs.read_text(f"/proc/{process.pid}/maps") if process.tables else ""
        return bool(maps) and str(process.tables_file) not in maps

    def _retire(self, member: Member) -> None:
        family = self._family(member)
        if member.is_exiting and member.tables.header("wants_farewell"):
            self._question([member], lambda: None)
        member.order(Order.RELEASE)
        is_root = member.process.pid == self._tree.pid
        self._retired_marks += member.iterations if member.counted_by == "marks" else 0
        # Only Python says farewell on every way out that is not a signal's.
        if (
            member.is_python
            and member.counted_by == "own-requests"
            and not (member.is_exiting or is_root)
        ):
            self._vanished[member.recording.name] += 1
        if is_root or family.wants(member.iterations):
            recording = member.last_recording(has_ended_by_itself=True)
            recording.status, recording.stop_reason = "completed", "it ended by itself"
            if is_root:
                self._root = recording
            else:
                family.retire(recording)
        else:
            family.retired_count += 1
        self.members.remove(member)
        self._tree.forget(member.process)

    def _notice_unprobed(self) -> None:
        probed = {member.process.pid for member in self.members}
        now, before = time.monotonic(), self._unprobed_since
        self._unprobed_since = {
            each.pid: before.get(each.pid, now) for each in self.running if each.pid not in probed
        }
        for process in self.running:
            if now - self._unprobed_since.get(process.pid, now) > _UNSEEN_SECONDS:
                with contextlib.suppress(psutil.Error):
                    # One that has said farewell may take long to shut down.
                    if str(self._tree.folder / f"{process.pid}-") not in _procfs.read_text(
                        f"/proc/{process.pid}/maps"
                    ):
                        self._note_unseen(process.pid, process.cmdline())

    def _note_unseen(self, pid: int, command: list[str]) -> None:
        name = printable(process_name(command))
        unseen = replace(self._facts, pid=pid, name=name, notes=[_UNSEEN], is_unseen=True)
        unseen.exec_number = self._folders[pid]
        self._unseen.setdefault(name, unseen)

    def follow(self) -> None:
        # In this order, since a process's files come after the process.
        newcomers = list(self._tree.newcomers())
        self.running = self._tree.processes()
        pids = {process.pid for process in self.running}
        self.seen += len(newcomers)
        self._last_birth = time.monotonic() if newcomers else self._last_birth
        waiting, self._newborn = [*self._newborn, *newcomers], []
        for process in waiting:
            has_ended = self._has_ended(process, pids)
            process.catch_up()
            if process.tables:
                self._admit(process)
            elif has_ended:
                self._tree.forget(process)
            else:
                self._newborn.append(process)
        for member in self.members.copy():
            if member.is_exiting or self._has_ended(member.process, pids):
                self._retire(member)
            else:
                member.follow()
                is_asked = self._family(member).retired_count < _QUESTIONED_PER_FAMILY
                member.tables.set_header("wants_farewell", is_asked)
        while len(self._families) > _MOST_FAMILIES:
            self._forget_briefest_family()
        self._notice_unprobed()

    def _wait_for(
        self, members: list[Member], is_busy: Callable[[Member], bool], seconds: float
    ) -> None:
        deadline = time.monotonic() + seconds
        while (members := list(filter(is_busy, members))) and time.monotonic() < deadline:
            if self._is_hurried():
                return
            time.sleep(_POLL_SECONDS)
            members = [
                each for each in members if _procfs.memory_status(each.process.pid).get("VmRSS")
            ]

    def _question(self, members: list[Member], on_more: Callable[[], None]) -> None:
        def is_answering(member: Member) -> bool:
            was_answering = member.is_answering
            if "more" in member.take_answers():
                on_more()
            return was_answering

        for member in members:
            member.read()  # each as of its last checkpoint, before any is scanned
        for member in members:
            member.begin_inquiry()
        self._wait_for(members, is_answering, _INSPECTION_SECONDS)
        for member in members:
            member.end_inquiry()

    def finish(self, on_more: Callable[[], None]) -> None:
        """Takes each process's last checkpoint, and asks what holds the blocks that grew."""
        self.follow()
        for member in self.members:
            member.order(Order.FINISH)
        self._wait_for(self.members, lambda member: not member.is_measured, _MEASURING_SECONDS)
        self._question([member for member in self.members if member.is_measured], on_more)
        for member in self.members:
            member.order(Order.RELEASE)

    def recordings(
        self, run_seconds: float, is_last: bool, has_failed: bool
    ) -> tuple[list[Recording], dict[str, int]]:
        """Those to judge, the command's own first; and how many were too brief, by name."""
        root = self._root
        living: dict[int, list[Recording]] = collections.defaultdict(list)
        for member in self.members:
            recording = member.last_recording(False) if is_last else member.snapshot()
            if member.process.pid == self._tree.pid:
                root = recording
            else:
                living[id(self._family(member))].append(recording)
        chosen: list[Recording] = []
        left_out: list[Recording] = []
        brief = collections.Counter({"others": self._forgotten})
        for family in self._families.values():
            judged, too_brief = choose_recordings(family, living[id(family)], run_seconds)
            chosen += judged
            left_out += too_brief
            if family.retired and not any(each.workers > 1 for each in judged):
                brief[family.retired[0].name] += family.retired_count - len(family.retired)
        chosen += self._unseen.values()
        if root and (
            has_failed or not chosen or choose_recordings(Family(False), [root], run_seconds)[0]
        ):
            chosen.insert(0, root)
        elif root:
            left_out.append(root)
        busiest = busiest_left_out(chosen, left_out)
        brief.update(each.name for each in left_out if each is not busiest and each is not root)
        chosen += [busiest] if busiest else []
        return chosen, dict((+brief).most_common(_MOST_NAMES_LISTED))

    def notes(self) -> list[str]:
        return [
            f"{count:,} of {name} vanished while at work: a crash, a kill, or the OOM killer."
            for name, count in self._vanished.items()
        ]

    @property
    def is_settled(self) -> bool:
        return time.monotonic() - self._last_birth > _SETTLED_SECONDS

    @property
    def marks(self) -> int:
        return self._retired_marks + sum(
            each.iterations for each in self.members if each.counted_by == "marks"
        )
