"""One process under the probe, from its exec or fork until it has been inspected."""

import collections
import contextlib
import os
import re
import time

from msgspec.structs import replace

from ..agent.channel import CALL_OFF, KEEPERS, REQUEST
from ..agent.messages import Inspected, MayKeep, Message
from ..allocators.catalogue import allocator_named_by
from ..launch.interpreter import NEWEST, OLDEST
from ..model.names import printable
from ..model.recording import CountedBy, Recording
from ..sources import procfs
from ..sources.cgroup import task_limit
from ..sources.probe.layout import COUNTERS, Order, Phase
from ..sources.probe.process import ProbedProcess, send_file
from ..sources.probe.reading import Reading
from ..sources.probe.recorder import Recorder
from .inspection import Inquiry

# A program frees what it held as it winds down, so a reading from just before that is kept.
_LEAST_READING_SECONDS = 0.1
_WIND_DOWN_SHARE = 0.03
_LEAST_LET_GO_SAMPLES = 3
_JOURNAL_BROKEN = (
    "The probe could no longer write its journal, so the recording ends early. Free some space in "
    "/dev/shm, or run the program without a chroot."
)
_BEGAN_LATE = (
    "The process was already running, so only what it has allocated since is known, and older "
    "native memory is shown as unexplained. To see all of it, start it under `leakhunt monitor`."
)
_UNANSWERED = (
    "The process did not answer when it was asked what holds its objects. It may have been busy "
    "in native code, so try again under a lighter load."
)
_OWN_MALLOC = (
    "This program has an allocator linked into it, so only its mappings, descriptors and threads "
    "were seen. To see its heap, use a build that takes malloc from glibc."
)
# PyPy, or a CPython that a program loaded when it was too late for the hooks.
_PYTHON_LIBRARY = re.compile(r"lib(python\d|pypy)")
_READABLE_PYTHON = (
    "Run it with the `python` of CPython {}.{} to {}.{}, in a build that is neither free-threaded "
    "nor for debugging.".format(*OLDEST, *NEWEST)
)
_DEBUG_ALLOCATORS = (
    "Python's own debugging of memory was on (-X dev, PYTHONMALLOC=debug or tracemalloc), so its "
    "objects are larger, and may have no line or show as native. Turn that off for the soak."
)


class Member:
    def __init__(self, process: ProbedProcess, facts: Recording) -> None:
        """Follow a process that has its tables. `facts` are what is known of it from outside."""
        assert process.tables is not None
        self.process = process
        self.tables = tables = process.tables
        self.is_forked = bool(tables.header("is_forked"))
        self.is_python = bool(tables.header("hooks_python"))
        thread_limits = procfs.thread_limit(process.pid), task_limit(process.pid)
        self.recording = replace(
            facts,
            pid=process.pid,
            allocator_library=os.path.realpath(process.journal.servers["malloc"]),
            python_version=process.journal.python_version,
            descriptor_limit=procfs.descriptor_limit(process.pid),
            thread_limit=min(filter(None, thread_limits), default=None),
            notes=list(facts.notes),
        )
        if facts.is_live_service:
            self.recording.allocator = allocator_named_by(self.recording.allocator_library)
        if tables.header("began_late"):
            self.note(_BEGAN_LATE)
        if tables.header("has_own_malloc"):
            self.recording.is_unseen = True
            self.note(_OWN_MALLOC)
        self.recorder = Recorder(process, tables)
        self.born = self._read_at = time.monotonic()
        self.wants_tracemalloc = False
        self._warmup_iterations = facts.warmup_iterations
        self._earlier: collections.deque[Reading] = collections.deque(maxlen=2)
        self._earlier_counted_by: CountedBy | None = None
        self._is_read_for_good = False
        self._inquiry: Inquiry | None = None
        self._searches_before = 0

    def note(self, text: str) -> None:
        if text not in self.recording.notes:
            self.recording.notes.append(text)

    @property
    def is_measured(self) -> bool:
        return bool(self.tables.header("phase") >= Phase.MEASURED)

    @property
    def is_exiting(self) -> bool:
        return self.is_measured and bool(self.tables.header("is_exiting"))

    @property
    def is_unanswered(self) -> bool:
        return _UNANSWERED in self.recording.notes

    @property
    def iterations(self) -> int:
        return self.tables.header("started")

    @property
    def counted_by(self) -> CountedBy | None:
        return COUNTERS[self.tables.header("counted_by")]

    def order(self, order: int) -> None:
        self.tables.set_header("order", order)

    def _notice_unread_python(self) -> None:
        """Note a Python that the probe cannot read, whose large arenas can hide a leak."""
        if self.is_python or self.recording.is_unseen:
            return
        journal = self.process.journal
        names = map(os.path.basename, journal.modules.values())
        if journal.python_version:
            python = f"this build of Python {journal.python_version}"
        elif not (python := next(filter(_PYTHON_LIBRARY.match, names), "")):
            return
        self.recording.is_unseen, self.recording.unseen_remedy = True, _READABLE_PYTHON
        self.note(
            f"leakhunt cannot read {printable(python)}, so its objects show only as mappings and "
            "native blocks, with no Python lines."
        )

    def read(self, is_routine: bool = False) -> None:
        recording, header = self.recording, self.tables.header
        if not self._is_read_for_good:
            self._is_read_for_good = self.is_measured
            self.process.catch_up()
            self.recorder.read_target(is_routine and not self._is_read_for_good)
            recording.age_seconds = time.monotonic() - self.born
        self._notice_unread_python()
        recording.counted_by = self.counted_by or recording.counted_by
        recording.collector_enabled = not header("is_collector_off")
        if self._warmup_iterations and recording.mode == "child":  # it is the scenario's
            recording.warmup_iterations = max(0, self._warmup_iterations - header("counted_from"))
        if header("journal_broken"):
            recording.is_unseen = True
            self.note(_JOURNAL_BROKEN)
        if header("lost_python_hooks"):
            self.note(_DEBUG_ALLOCATORS)

    def read_for_good(self) -> None:
        """Keep this reading, whatever the process does from now on, and give it source lines."""
        self.read()
        self._is_read_for_good = True
        self.recorder.read_source_lines()

    def follow(self) -> None:
        self.process.catch_up()
        self.recorder.follow_sources()
        now = time.monotonic()
        is_due = now - self._read_at > max(
            _LEAST_READING_SECONDS, _WIND_DOWN_SHARE * (now - self.born)
        )
        has_moved = (
            self.process.journal.history.iterations != self.recorder.reading.history.iterations
        )
        if is_due and has_moved and not self.is_measured:
            self._read_at = now
            self._forget_start_up()
            self.read(is_routine=True)
            self._earlier.append(self.recorder.reading)

    def _forget_start_up(self) -> None:
        """Drop the earlier readings once a better count of iterations has taken over."""
        if self._earlier_counted_by != (counted_by := self.counted_by):
            self._earlier.clear()
            self._earlier_counted_by = counted_by

    def snapshot(self) -> Recording:
        self.read()
        return self.recorder.fill(self.recording)

    def scan(self, span: Recording | None = None) -> Inquiry | None:
        """Scan its memory, and return the questions for its Python, if there are any.

        They are about what grew in `span`, or else in its whole recording.
        """
        inquiry = Inquiry(self.recorder, span or self.snapshot(), self.note)
        inquiry.file_scan_alone()
        is_asked = self.is_python and (inquiry.has_questions or self.wants_tracemalloc)
        return inquiry if is_asked else None

    def ask(self, inquiry: Inquiry, room_bytes: int) -> None:
        """Start its search for holders, if there is room for one."""
        request, mailbox = inquiry.request(self.wants_tracemalloc, room_bytes), self.process.mailbox
        self.recording.holder_search = inquiry.search
        try:
            if request:
                if not mailbox.exists():
                    mailbox.mkdir()
                    mailbox.chmod(0o777)  # it may have become another user
                send_file(mailbox, REQUEST, request)
                self._inquiry = inquiry
        except OSError:  # the spool is full, or gone
            self.note(_UNANSWERED)
        if self._inquiry:
            self._searches_before = self.tables.header("searches_done")
            self.order(Order.INSPECT)

    def call_off(self) -> None:
        """Tell its search to answer with what it has found so far."""
        with contextlib.suppress(OSError):
            send_file(self.process.mailbox, CALL_OFF, None)

    def take_messages(self) -> list[Message]:
        """Return its agent's new messages, having filed any answer among them."""
        messages = list(self.process.messages())
        for message in messages:
            if isinstance(message, MayKeep) and self._inquiry:
                is_waiting = message is messages[-1]  # or it has given up, behind other workers
                wanted = self._inquiry.follow_pointers(message, is_waiting)
                with contextlib.suppress(OSError):
                    send_file(self.process.mailbox, KEEPERS, wanted)
            if isinstance(message, Inspected) and self._inquiry:
                if message.problem:
                    self.note(
                        f"The search for what holds the leak raised {message.problem}. Go by the "
                        "leak's line, and please report this error."
                    )
                traced = self._inquiry.file_answers(message.answers, message.cost)
                self.recording.tracemalloc = traced if self.wants_tracemalloc else None
                self.recording.holder_search = self._inquiry.search
                self.recorder.python_thread_names |= message.thread_names
                self._inquiry = None
        return messages

    def end_inquiry(self) -> None:
        if self._inquiry:
            self.note(_UNANSWERED)
            self._inquiry = None

    @property
    def is_answering(self) -> bool:
        has_answered = self.tables.header("searches_done") > self._searches_before
        is_waited_for = self.tables.header("phase") < Phase.ANSWERED and not has_answered
        return self._inquiry is not None and is_waited_for

    @property
    def can_resume(self) -> bool:
        is_waiting = self.is_measured and self.tables.header("phase") < Phase.RELEASED
        return is_waiting and not self.is_unanswered

    def clear_mailbox(self) -> None:
        """Remove what the last search for holders was told, so that another can begin."""
        for name in (REQUEST, CALL_OFF, KEEPERS):
            (self.process.mailbox / name).unlink(missing_ok=True)

    def resume(self) -> None:
        """Have it take its measurement up again. What the inspection found is kept."""
        self.clear_mailbox()
        self.recorder.peak_before_pause = self.recorder.fill(self.recording).peak.rss
        procfs.reset_highest_rss(self.process.pid)  # the search's memory is not the workload's
        self._is_read_for_good = False
        self.order(Order.RESUME)

    def recordings_at_exit(self) -> list[Recording]:
        """Return its last recording, and one from just before if it let go of old blocks."""
        self.read_for_good()
        self._forget_start_up()
        last, final = self.recorder.fill(self.recording), self.recorder.reading
        if not (self.is_measured and self._earlier and _has_let_go(self._earlier[0], final)):
            return [last]
        # A cache that has not shrunk since held the same sites' blocks then.
        in_caches = {
            site: found
            for site, found in self.recorder.inspections.items()
            if (found.caches or found.table_slots)
            and len(self._earlier[0].samples_by_site.get(site, ()))
            <= len(final.samples_by_site.get(site, ()))
        }
        self.recorder.reading, self.recorder.inspections = self._earlier[0], in_caches
        self.recorder.read_source_lines()
        earlier = self.recorder.fill(replace(self.recording, role="before-exit"))
        for site in earlier.sites:
            released = final.collected.get(site.id, 0) - self._earlier[0].collected.get(site.id, 0)
            site.is_garbage = 2 * released > sum(site.levels.live[-1:])
        return [last, earlier]


def _has_let_go(earlier: Reading, final: Reading) -> bool:
    """Tell whether some site has lost several of the samples that it took during the work."""

    def count_old(reading: Reading, site: int) -> int:
        if (samples := reading.samples_by_site.get(site)) is None:
            return 0
        born = samples["iteration"]
        return int(((born >= 0) & (born < earlier.history.iterations)).sum())

    return any(
        count_old(earlier, site) - count_old(final, site) >= _LEAST_LET_GO_SAMPLES
        for site in earlier.samples_by_site
    )
