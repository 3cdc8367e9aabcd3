"""Sees a command through its run under one allocator: drives it, saves it, and ends it."""

import contextlib
import math
import os
import re
import signal
import time

from msgspec.structs import replace

from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import LeakhuntError, UsageError
from leakhunt._internal.launch.endings import FAULT_SIGNALS, Coroner, last_words
from leakhunt._internal.launch.signals import Interruption, SignalRelay, has_reached_command
from leakhunt._internal.launch.tree import GRACE_SECONDS, Tree
from leakhunt._internal.model.launch import Launch, Status
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.recording import Failure, Recording, Run
from leakhunt._internal.model.units import format_duration
from leakhunt._internal.options.soak import DEFAULT_STALL_SECONDS, RunOptions
from leakhunt._internal.privacy.commands import process_name
from leakhunt._internal.privacy.stored import Privacy, stored_settings
from leakhunt._internal.session.limits import MemoryGuard
from leakhunt._internal.session.listener import Listener, Progress
from leakhunt._internal.session.looks import Looks
from leakhunt._internal.session.progress import seconds_left, share_of_length
from leakhunt._internal.session.registry import Census
from leakhunt._internal.session.tree_memory import TreeGauge, TreeMemory
from leakhunt._internal.sources.cgroup import memory_limit_bytes
from leakhunt._internal.sources.gpu.trail import note_peak_together
from leakhunt._internal.store.folder import RunFolder
from leakhunt._internal.store.saving import SavePace
from leakhunt._internal.workloads.stalls import Pulse, stacks_of_stalled
from leakhunt._internal.workloads.traffic.load import WITHOUT_END, HttpLoad

_POLL_SECONDS = 0.05
# Each look at the tree reads /proc for every process, which a long run should not pay so often.
_SETTLED_POLL_SECONDS = 0.3
_DRAIN_SECONDS = 65.0  # a little over what one request may take
# After this many failures and no success, the request itself is surely wrong.
_HOPELESS_REQUESTS = 100
# How long --iterations waits for a program's first mark.
_UNMARKED_SECONDS = 120.0
# Turning it on unasked would replace the program's own handlers of signals.
_NO_STACK = "For the Python stack at a crash, add --env PYTHONFAULTHANDLER=1."


class TreeSupervisor:
    def __init__(
        self,
        options: RunOptions,
        allocator: Allocator,
        privacy: Privacy,
        folder: RunFolder,
        interruption: Interruption,
        listener: Listener,
    ) -> None:
        self.trouble: str | None = None  # why leakhunt could not see it through
        self._options = options
        self._allocator = allocator
        self._folder = folder
        self._interruption = interruption
        self._listener = listener
        self._earlier = list(folder.manifest.processes)
        self._privacy = privacy
        privacy.notice_variables(allocator.environment)
        self._load: HttpLoad | None = None
        self._began: float | None = None  # when it was ready, and its length began to run
        self._pace = SavePace()
        self._coroner = Coroner()
        # One with no end may be a service, which only its owner's own limits may stop.
        self._pulse = Pulse(
            options.stall_seconds or (math.inf if options.is_endless else DEFAULT_STALL_SECONDS),
            options.traffic.concurrency if options.traffic else 0,
        )
        self._guard: MemoryGuard | None = None
        self._stacks = ""
        self._notes: list[str] = []
        self._looks = Looks(options.new_stopper) if options.new_stopper else None

    def run(self) -> list[Recording]:
        options = self._options
        with contextlib.ExitStack() as stack:
            self._tree = tree = stack.enter_context(Tree(self._allocator, options.environment))
            if options.traffic:
                most_requests = options.iterations or WITHOUT_END
                url = self._privacy.url(options.traffic.url)
                load = HttpLoad(options.traffic, tree, most_requests, url)
                self._load = stack.enter_context(load)
            self._relay = stack.enter_context(SignalRelay(tree.signal_command))
            with self._interruption.ignoring_as_before():
                tree.start(options.command, options.logs_output)
            self._launched = time.monotonic()
            self._launch = Launch(allocator=printable(self._allocator.name), pid=tree.pid)
            self._folder.manifest.launches.append(self._launch)
            self._memory = TreeMemory(self._launch, tree.folder)
            self._gauge = TreeGauge(tree.folder)
            self._census = Census(tree, self._allocator, self._facts(), self._is_hurried)
            if options.memory_limit_bytes or not options.is_endless:
                gauge, limit = self._gauge, options.memory_limit_bytes
                guard = MemoryGuard(limit, gauge.measure, gauge.kill_largest)
                self._guard = stack.enter_context(guard)
            try:
                self._follow()
            except UsageError:
                raise
            except LeakhuntError as error:
                self.trouble, self._load = str(error), None
                self._end("interrupted", "leakhunt could not go on")
            return self._conclude()

    def _follow(self) -> None:
        while self._launch.status is None:
            is_settled = self._census.is_settled and not self._options.iterations
            time.sleep(_SETTLED_POLL_SECONDS if is_settled else _POLL_SECONDS)
            self._census.follow()
            self._watch()

    def _facts(self) -> Recording:
        allocator, options = self._allocator, self._options
        return Recording(
            allocator=allocator.name,
            pid=self._tree.pid,
            counted_by="clock",
            allocator_preload=allocator.preload,
            allocator_package=allocator.debian_package,
            allocator_settings=stored_settings(
                self._tree.environment, allocator.variable_prefixes, options.keeps_private
            ),
            keeps_private=options.keeps_private,
            warmup_iterations=options.warmup_iterations,
            memory_limit=options.memory_limit_bytes or memory_limit_bytes(),
        )

    def _end(self, status: Status, reason: str) -> None:
        if self._launch.status is None:
            self._launch.status, self._launch.stop_reason = status, reason

    @property
    def _has_failed(self) -> bool:
        return self._launch.status not in (None, "completed", "interrupted")

    def _is_hurried(self) -> bool:
        """By a second Ctrl-C."""
        return self._interruption.count > 1

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began if self._began else 0.0

    @property
    def _iterations(self) -> int:
        if self._load:
            return self._load.sent
        return self._census.marks

    @property
    def _done_share(self) -> float | None:
        return share_of_length(self._options, self._iterations, self._seconds)

    def _watch(self) -> None:
        census = self._census
        self._gauge.processes = census.running
        pss_of = self._memory.read_if_due([process.pid for process in census.running])
        for member in census.members:
            self._privacy.notice_command(member.recording.command, member.process.pid)
            member.recording.pss = pss_of.get(member.process.pid, member.recording.pss)
        note_peak_together(self._launch, [member.gpu for member in census.members])
        if self._interruption.count:
            self._end("interrupted", "it was interrupted")
        if self._guard and self._guard.is_exceeded:
            self._launch.peak_pss = max(self._launch.peak_pss, self._guard.highest_bytes)
            self._end("over-limit", self._guard.reason("PSS"))
        self._watch_exit()
        self._watch_load()
        if self._done_share == 1:
            self._end("completed", "it reached its length")
        self._listener.on_progress(self._progress())
        if self._launch.status:
            return
        if self._looks and (seconds := self._seconds) >= self._looks.due_seconds:
            may_have_stalled = self._pulse.is_doubtful(seconds)
            if reason := self._looks.reason_to_stop(self._save(), seconds, may_have_stalled):
                self._end("completed", reason)
        elif self._pace.is_due:
            self._save()

    def _watch_exit(self) -> None:
        """A command may succeed and leave a daemon, which is then followed in its place."""
        code = self._tree.exit_code
        if code == -signal.SIGHUP and self._relay.has_hung_up:
            self._end("interrupted", "it was interrupted")
        elif code and code < 0:
            self._end("crashed", f"the command was ended {self._coroner.cause_of(-code)}")
            if -code in FAULT_SIGNALS and self._census.is_root_python:
                self._stacks = "" if self._tree.environment.get("PYTHONFAULTHANDLER") else _NO_STACK
        elif code:
            self._end("failed", f"the command exited with status {code}")
        elif not self._census.running and self._load:
            self._end("failed", "the command ended while it was being sent requests")
        elif not self._census.running:
            self._end("completed", "the command ended")

    def _watch_load(self) -> None:
        tally = self._load.tally() if self._load else None
        if tally is None or tally.is_ready:
            self._began = self._began or time.monotonic()
        elif time.monotonic() - self._launched > self._options.ready_seconds:
            waited = format_duration(self._options.ready_seconds)
            self._end(
                "stalled",
                f"the server was not ready in {waited} ({tally.last_refusal or 'no reply'})",
            )
        is_unmarked = self._options.iterations and not self._load and not self._census.marks
        if is_unmarked and self._seconds > _UNMARKED_SECONDS:
            self._end(
                "stalled", "it marked no iteration; give --duration or --url, not --iterations"
            )
        if tally and tally.failures.total() == tally.answered >= _HOPELESS_REQUESTS:
            self._end("failed", "every request failed")
        self._pulse.take(tally, self._census.marks, self._census.members)
        if self._pulse.has_stopped:
            self._end("stalled", self._pulse.describe())

    def _progress(self) -> Progress:
        heaps = [member.tables.heap_bytes() for member in self._census.members]
        return Progress(
            allocator=self._allocator.name,
            activity="soaking" if self._began else "waiting for the server",
            iterations=self._iterations,
            done_share=self._done_share,
            seconds_left=seconds_left(self._seconds, self._done_share),
            rss_bytes=self._launch.readings[-1].pss if self._launch.readings else 0,
            native_bytes=sum(native for native, _ in heaps),
            python_bytes=sum(python for _, python in heaps),
        )

    def _drain(self, load: HttpLoad) -> None:
        """The last checkpoint is taken with no request in flight."""
        load.allow(0)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (tally := load.tally()).answered < load.sent and time.monotonic() < deadline:
            self._pulse.take(tally, 0, [])
            if self._is_hurried() or self._pulse.has_stopped:
                break
            time.sleep(_POLL_SECONDS)
        self._pulse.take(tally, 0, [])

    def _conclude(self) -> list[Recording]:
        launch, load, tree = self._launch, self._load, self._tree
        if load:
            self._drain(load)
            launch.requests = requests = load.requests()
            if launch.status == "completed" and requests.have_all_failed:
                launch.status, launch.stop_reason = "failed", "every request failed"
            elif launch.status == "completed" and self._pulse.has_stopped_replying:
                launch.status, launch.stop_reason = "stalled", self._pulse.describe()
        if launch.status == "stalled":
            self._stacks = stacks_of_stalled(self._census.members)
        elif not load and self._pulse.is_doubtful(self._seconds):
            self._notes.append(f"At the end, {self._pulse.describe()}. It may have stalled.")
        if self._guard and launch.status != "over-limit":
            self._guard.guard_machine_only()
        self._load = None  # what is sent from here on is not part of the run
        self._census.finish(
            lambda: load.allow(WITHOUT_END) if load else None, launch.status == "stalled"
        )
        if load:
            load.allow(0)
        recordings = self._save(is_last=True)
        # The command goes first, so that it can wind its own workers down.
        number = self._interruption.last_signal or signal.SIGTERM
        if not has_reached_command(number):
            tree.signal_command(number)
        tree.wait(GRACE_SECONDS, until=lambda: tree.exit_code is not None or self._is_hurried())
        tree.end(0 if self._is_hurried() else GRACE_SECONDS / 2)
        launch.exit_status = tree.exit_code
        return self._store(recordings)

    def _save(self, is_last: bool = False) -> list[Recording]:
        launch, census = self._launch, self._census
        with self._pace.saving():
            recordings, launch.too_brief = census.recordings(
                self._seconds, is_last, self._has_failed
            )
            crash = census.casualties.failure(recordings)
            speakers = recordings
            if crash and launch.status == "completed":
                launch.status, launch.stop_reason = "crashed", crash
                speakers = [each for each in recordings if each.status == "crashed"]
            launch.processes_seen = census.seen
            launch.notes = census.notes() + self._notes
            if self._load:
                launch.requests = self._load.requests()
            if not recordings:
                # The program was found before it was started, so its name is no title.
                command = self._options.command
                name = printable(process_name(command, executable=command[0]))
                recordings = [replace(self._facts(), name=name)]
            speaker = (speakers or recordings)[0]
            recordings = self._store([self._with_status(it, it is speaker) for it in recordings])
            self._listener.on_snapshot(Run(self._folder.manifest, recordings))
        return recordings

    def _with_status(self, recording: Recording, is_speaker: bool) -> Recording:
        """One speaks for the command: the first, or else the worker whose crash failed it."""
        launch = self._launch
        is_failure = self._has_failed
        # Where the command's own process was too brief to be judged, a worker is the first.
        has_own_ending = launch.status == "completed" and recording.pid != launch.pid
        if (not is_speaker or has_own_ending) and (recording.status or is_failure):
            return replace(
                recording,
                status=recording.status or "completed",
                stop_reason=recording.stop_reason or launch.stop_reason,
            )
        failure = None
        if is_failure:
            details = f"{last_words(self._tree.output.content(), [])}\n{self._stacks}"
            failure = Failure(launch.stop_reason, details.strip("\n"))
        return replace(
            recording, status=launch.status, stop_reason=launch.stop_reason, failure=failure
        )

    def _store(self, recordings: list[Recording]) -> list[Recording]:
        recordings = self._privacy.recordings(recordings)
        self._folder.save_all(recordings, keep=self._earlier)
        if self._options.logs_output:
            name = re.sub(r"[^\w.-]", "_", os.path.basename(self._allocator.name))
            log = self._privacy.scrubber.output(self._tree.output.content())
            self._folder.write({f"output-{name}.log": log})
        return recordings
