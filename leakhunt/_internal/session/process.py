"""One process of a command's tree, from its exec or fork until it has been questioned."""

import collections
import contextlib
import os
import re
import time
from collections.abc import Sequence

import psutil
from msgspec.structs import replace

from leakhunt._internal.agent.channel import CALL_OFF, REQUEST
from leakhunt._internal.judge.tree.overlay import length_of
from leakhunt._internal.launch.interpreter import NEWEST, OLDEST
from leakhunt._internal.model.names import FORKED, printable
from leakhunt._internal.model.recording import CountedBy, Recording
from leakhunt._internal.privacy.commands import process_name
from leakhunt._internal.privacy.stored import stored_settings
from leakhunt._internal.session.inspection import Inquiry, fill_with_source_lines, open_inquiry
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.probe.layout import COUNTERS, Order, Phase
from leakhunt._internal.sources.probe.process import ProbedProcess
from leakhunt._internal.sources.probe.recorder import Reading, Recorder
from leakhunt._internal.sources.probe.tables import Tables
from leakhunt._internal.verdict.process import judge

# A program frees what it held as it winds down, so a reading from just before that is kept.
_LEAST_READING_SECONDS = 0.1
_WIND_DOWN_SHARE = 0.03
_JOURNAL_BROKEN = (
    "The probe could no longer write its journal, after a chroot or for want of space, so the "
    "recording ends early."
)
_UNANSWERED = "It did not answer when asked what holds its objects, so holders are not known."
_OWN_MALLOC = (
    "This program has an allocator linked into it, so only its mappings, descriptors and threads "
    "were seen."
)
# PyPy, or a CPython that a program loaded when it was too late for the hooks.
_PYTHON_LIBRARY = re.compile(r"lib(python\d|pypy)")
_READABLE_PYTHON = (
    "Run it with the `python` of CPython {}.{} to {}.{}, in a build that is neither free-threaded "
    "nor for debugging.".format(*OLDEST, *NEWEST)
)
_DEBUG_ALLOCATORS = (
    "Python's own debugging of memory was on (-X dev, PYTHONMALLOC=debug or tracemalloc), so its "
    "objects are larger, and may have no line or show as native. Run it without."
)


def _own_tuning(pid: int, prefixes: tuple[str, ...], keeps_private: bool) -> dict[str, str]:
    """Its parent may have set some, as Dask's nanny does."""
    try:
        return stored_settings(psutil.Process(pid).environ(), prefixes, keeps_private)
    except psutil.Error:
        return {}


class Member:
    def __init__(
        self, process: ProbedProcess, tables: Tables, facts: Recording, prefixes: tuple[str, ...]
    ) -> None:
        """`facts` are the whole tree's. `prefixes` are those of the allocator's variables."""
        journal = process.journal
        self.process = process
        self.tables = tables
        self.is_forked = bool(tables.header("is_forked"))
        self.is_python = bool(tables.header("hooks_python"))
        self.recording = replace(
            facts,
            pid=process.pid,
            parent_pid=tables.header("parent_pid"),
            name=printable(
                process_name(journal.command, journal.program) + FORKED * self.is_forked
            ),
            command=list(map(printable, journal.command)),
            allocator_library=os.path.realpath(journal.servers["malloc"]),
            python_version=journal.python_version,
            descriptor_limit=procfs.descriptor_limit(process.pid),
            allocator_settings=facts.allocator_settings
            | _own_tuning(process.pid, prefixes, facts.keeps_private),
            notes=[],
        )
        if tables.header("has_own_malloc"):
            self.recording.is_unseen = True
            self.recording.notes.append(_OWN_MALLOC)
        self._recorder = Recorder(process, tables)
        self.gpu = self._recorder.gpu
        self._born = self._read_at = time.monotonic()
        self._earlier: collections.deque[Reading] = collections.deque(maxlen=2)
        self._earlier_counted_by: CountedBy | None = None
        self._is_read_for_good = False
        self._inquiry: Inquiry | None = None

    @property
    def is_measured(self) -> bool:
        return self.tables.header("phase") >= Phase.MEASURED

    @property
    def is_exiting(self) -> bool:
        return self.is_measured and bool(self.tables.header("is_exiting"))

    @property
    def iterations(self) -> int:
        return self.tables.header("started")

    @property
    def counted_by(self) -> CountedBy | None:
        return COUNTERS[self.tables.header("counted_by")]

    def order(self, order: Order) -> None:
        self.tables.set_header("order", order)

    def _notice_unread_python(self) -> None:
        """Its objects lie in large arenas, which can hide a leak for a long time."""
        if self.is_python or self.recording.is_unseen:
            return
        journal = self.process.journal
        names = map(os.path.basename, journal.modules.values())
        if journal.python_version:
            python = f"this build of Python {journal.python_version}"
        elif not (python := next(filter(_PYTHON_LIBRARY.match, names), "")):
            return
        self.recording.is_unseen, self.recording.unseen_remedy = True, _READABLE_PYTHON
        self.recording.notes.append(
            f"leakhunt cannot read {printable(python)}, so its objects show only as mappings and "
            "native blocks, with no Python lines."
        )

    def read(self) -> None:
        if not self._is_read_for_good:
            self._is_read_for_good = self.is_measured
            self.process.catch_up()
            self._recorder.read_target()
            self.recording.age_seconds = time.monotonic() - self._born
        self._notice_unread_python()
        self.recording.counted_by = self.counted_by or "clock"
        self.recording.collector_enabled = not self.tables.header("is_collector_off")

    def follow(self) -> None:
        self.process.catch_up()
        self.gpu.follow()
        now = time.monotonic()
        is_due = now - self._read_at > max(
            _LEAST_READING_SECONDS, _WIND_DOWN_SHARE * (now - self._born)
        )
        has_moved = (
            self.process.journal.history.iterations != self._recorder.reading.history.iterations
        )
        if is_due and has_moved and not self.is_measured:
            self._read_at = now
            self._forget_start_up()
            self.read()
            self._earlier.append(self._recorder.reading)

    def _forget_start_up(self) -> None:
        """Once a better count of iterations takes over, all that was read before is start-up."""
        if self._earlier_counted_by != (counted_by := self.counted_by):
            self._earlier.clear()
            self._earlier_counted_by = counted_by

    def snapshot(self) -> Recording:
        self.read()
        return self._recorder.fill(self.recording)

    def scan(self) -> Inquiry | None:
        """Scan its memory. Return the questions for its Python, or else let it go on."""
        inquiry = open_inquiry(self._recorder, self.snapshot(), self.recording.notes)
        inquiry.file_scan_alone()
        if self.is_python and inquiry.has_questions:
            return inquiry
        self.order(Order.RELEASE)
        return None

    def ask(self, inquiry: Inquiry, room_bytes: int) -> None:
        """Start its search for holders, or let it go on if there is no room for one."""
        request = inquiry.request(with_tracemalloc=False, room_bytes=room_bytes)
        self.recording.holder_search = inquiry.search
        if not request["sites"]:
            self.order(Order.RELEASE)
            return
        try:
            self.process.mailbox.mkdir()
            self.process.mailbox.chmod(0o777)  # it may have become another user
            self.process.send(REQUEST, request)
        except OSError:  # the spool is full, or gone
            self.recording.notes.append(_UNANSWERED)
            self.order(Order.RELEASE)
            return
        self._inquiry = inquiry
        self.order(Order.INSPECT)

    def call_off(self) -> None:
        """Tell its search to answer with what it has found so far."""
        with contextlib.suppress(OSError):
            self.process.send(CALL_OFF, None)

    def take_answers(self) -> Sequence[str]:
        """The subjects of its new messages."""
        messages = list(self.process.messages()) if self._inquiry else []
        for message in messages:
            if message["subject"] == "inspected" and self._inquiry:
                if problem := message.get("problem"):
                    note = f"Inspecting it raised {problem}, so holders are not known."
                    self.recording.notes.append(note)
                self._inquiry.file_answer(message)
                self.recording.holder_search = self._inquiry.search
                names = message["thread_names"].items()
                self._recorder.python_thread_names = {int(key): name for key, name in names}
                self._inquiry = None
        return [message["subject"] for message in messages]

    def end_inquiry(self) -> None:
        """A process may answer and be gone between two looks at it."""
        self.take_answers()
        if self._inquiry:
            self.recording.notes.append(_UNANSWERED)
            self._inquiry = None

    @property
    def is_answering(self) -> bool:
        return self._inquiry is not None and self.tables.header("phase") < Phase.RELEASED

    def last_recording(self, has_ended_by_itself: bool) -> Recording:
        self.read()
        if self.tables.header("journal_broken"):
            self.recording.is_unseen = True
            self.recording.notes.append(_JOURNAL_BROKEN)
        if self.tables.header("lost_python_hooks"):
            self.recording.notes.append(_DEBUG_ALLOCATORS)
        last = fill_with_source_lines(self._recorder, self.recording)
        self._forget_start_up()
        if not (has_ended_by_itself and self.is_measured and self._earlier) or judge(last).findings:
            return last
        earlier = self._as_it_was(self._earlier[0])
        if length_of(earlier) > length_of(last) / 2 and any(
            each.sites for each in judge(earlier).findings
        ):
            return earlier
        return last

    def _as_it_was(self, reading: Reading) -> Recording:
        collected = self._recorder.reading.collected
        self._recorder.reading, self._recorder.inspections = reading, {}
        earlier = fill_with_source_lines(self._recorder, self.recording)
        for site in earlier.sites:
            released = collected.get(site.id, 0) - reading.collected.get(site.id, 0)
            site.is_garbage = 2 * released > sum(site.levels.live[-1:])
        note = "It let go of what grew only as it ended, so it is judged as it was just before."
        return replace(earlier, notes=[*earlier.notes, note])
