"""Sees a command through its run under one allocator: drives it, saves it, and ends it."""

import collections
import contextlib
import math
import os
import re
import signal
import time

from msgspec.structs import replace

from leakhunt._errors import LeakhuntError
from leakhunt.allocators._catalogue import Allocator
from leakhunt.analysis._stopping import (
    LEAST_ITERATIONS,
    LEAST_SECONDS,
    LOOK_FACTOR,
    MOST_SECONDS,
    Stopper,
)
from leakhunt.analysis._verdict import judge
from leakhunt.analysis.command._commands import is_idle
from leakhunt.capture._cgroup import memory_limit_bytes
from leakhunt.capture._gpu_trail import note_peak_together
from leakhunt.capture._secrets import Scrubber, secrets_in_command, stored_settings
from leakhunt.capture._tree import Tree
from leakhunt.capture._tree_memory import TreeMemory
from leakhunt.capture.probe._journal import printable
from leakhunt.capture.traffic._http_load import WITHOUT_END, HttpLoad
from leakhunt.hunt._interruption import Interruption
from leakhunt.hunt._options import Listener, Progress, RunOptions
from leakhunt.hunt.command._census import Census
from leakhunt.hunt.command._signals import SignalRelay, has_reached_command
from leakhunt.record._folder import RunFolder, replace_file
from leakhunt.record._launch import Launch, Status
from leakhunt.record._names import process_name
from leakhunt.record._recording import Failure, Recording, Run
from leakhunt.record._units import format_duration, format_size

_POLL_SECONDS = 0.05
# Each look at the tree reads /proc for every process, which a long run should not pay so often.
_SETTLED_POLL_SECONDS = 0.3
_SAVE_SECONDS = 3.0
# Saving many large recordings must not take the command's cores.
_SAVE_COST_RATIO = 25
_RETRY_SAVE_SECONDS = 60.0
_GRACE_SECONDS = 10.0
_DRAIN_SECONDS = 65.0  # a little over what one request may take
# After this many failures and no success, the request itself is surely wrong.
_HOPELESS_REQUESTS = 100
_OUTPUT_LINES_SHOWN = 25
# How long --iterations waits for a program's first mark.
_UNMARKED_SECONDS = 120.0


class TreeSupervisor:
    def __init__(
        self,
        options: RunOptions,
        allocator: Allocator,
        folder: RunFolder,
        interruption: Interruption,
        listener: Listener,
    ) -> None:
        self._options = options
        self._allocator = allocator
        self._folder = folder
        self._interruption = interruption
        self._listener = listener
        self._earlier = list(folder.manifest.processes)
        secrets = secrets_in_command(options.command)
        secrets |= options.traffic.secrets if options.traffic else set()
        self._scrubber = Scrubber(
            os.environ, {**options.environment, **allocator.environment}, secrets
        )
        self._load: HttpLoad | None = None
        self._began: float | None = None  # when it was ready, and its length began to run
        self._save_due = time.monotonic() + _SAVE_SECONDS
        self._look_due_seconds = LEAST_SECONDS
        self._stoppers: dict[int, Stopper] = collections.defaultdict(options.new_stopper or Stopper)

    def run(self) -> list[Recording]:
        options = self._options
        with contextlib.ExitStack() as stack:
            self._tree = tree = stack.enter_context(Tree(self._allocator, options.environment))
            if options.traffic:
                most_requests = options.iterations or WITHOUT_END
                self._load = stack.enter_context(HttpLoad(options.traffic, tree, most_requests))
            stack.enter_context(SignalRelay(tree.signal_command))
            tree.start(options.command, options.logs_output)
            self._launched = time.monotonic()
            self._launch = Launch(allocator=printable(self._allocator.name), pid=tree.pid)
            self._folder.manifest.launches.append(self._launch)
            self._memory = TreeMemory(self._launch, tree.folder)
            self._census = Census(tree, self._allocator, self._facts(), self._is_hurried)
            while self._launch.status is None:
                is_settled = self._census.is_settled and not options.iterations
                time.sleep(_SETTLED_POLL_SECONDS if is_settled else _POLL_SECONDS)
                self._census.follow()
                self._watch()
            return self._conclude()

    def _facts(self) -> Recording:
        allocator, options = self._allocator, self._options
        return Recording(
            allocator=allocator.name,
            pid=self._tree.pid,
            counted_by="clock",
            allocator_preload=allocator.preload,
            allocator_package=allocator.debian_package,
            allocator_settings=stored_settings(self._tree.environment, allocator.variable_prefixes),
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
    def _done_share(self) -> float:
        if length := self._options.iterations:
            return self._iterations / length
        return self._seconds / (self._options.duration_seconds or math.inf)

    def _watch(self) -> None:
        options, census = self._options, self._census
        pss_of = self._memory.read_if_due([process.pid for process in census.running])
        for member in census.members:
            member.recording.pss = pss_of.get(member.process.pid, member.recording.pss)
        note_peak_together(self._launch, [member.gpu for member in census.members])
        if self._interruption.count:
            self._end("interrupted", "it was interrupted")
        self._watch_exit()
        self._watch_load()
        if (limit := options.memory_limit_bytes) and self._launch.peak_pss > limit:
            self._end("over-limit", f"PSS reached the memory limit of {format_size(limit)}")
        if self._done_share >= 1:
            self._end("completed", "it reached its length")
        self._listener.on_progress(self._progress())
        if self._launch.status:
            return
        if options.new_stopper and self._seconds >= self._look_due_seconds:
            self._look()
        elif time.monotonic() >= self._save_due:
            try:
                self._save()
            except LeakhuntError as error:  # a full disk must not take a service down
                self._listener.on_remark(f"{error} The command goes on.")
                self._save_due = time.monotonic() + _RETRY_SAVE_SECONDS

    def _watch_exit(self) -> None:
        """A command may succeed and leave a daemon, which is then followed in its place."""
        code = self._tree.exit_code
        if code and code < 0:
            hint = ", perhaps by the OOM killer" * (code == -signal.SIGKILL)
            self._end(
                "crashed", f"the command was ended by a signal ({signal.strsignal(-code)}){hint}"
            )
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

    def _look(self) -> None:
        """It stops for a leak that any process has shown twice, or when all are settled."""
        seconds, recordings = self._seconds, self._save()
        reasons: list[str | None] = []
        # No length would clear one that is partly out of sight, so it goes by what can be seen.
        for run in (
            judge(replace(each, is_unseen=False, samples_dropped=0))
            for each in recordings
            if not each.is_unseen or each.history.iteration
        ):
            run.iterations *= run.workers
            # A slow server is still warming up. Each worker sees only its share of the requests.
            has_enough = 2 * run.iterations >= LEAST_ITERATIONS
            reason = self._stoppers[run.pid].reason_to_stop(run, seconds) if has_enough else None
            reasons.append(reason)
            if reason and run.findings:
                self._end("completed", reason)
        if all(reasons) and not is_idle(recordings):
            self._end("completed", "nothing live was still growing")
        elif seconds >= MOST_SECONDS:
            self._end("completed", f"it reached the cap of {format_duration(MOST_SECONDS)}")
        self._look_due_seconds = min(MOST_SECONDS, LOOK_FACTOR * seconds)

    def _progress(self) -> Progress:
        options, seconds, share = self._options, self._seconds, min(1.0, self._done_share)
        has_length = bool(options.duration_seconds or options.iterations)
        heaps = [member.tables.heap_bytes() for member in self._census.members]
        return Progress(
            allocator=self._allocator.name,
            activity="soaking" if self._began else "waiting for the server",
            iterations=self._iterations,
            done_share=share if has_length else None,
            seconds_left=seconds * (1 - share) / share if has_length and share else None,
            rss_bytes=self._launch.readings[-1].pss if self._launch.readings else 0,
            native_bytes=sum(native for native, _ in heaps),
            python_bytes=sum(python for _, python in heaps),
        )

    def _drain(self, load: HttpLoad) -> None:
        """The last checkpoint is taken with no request in flight."""
        load.allow(0)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (
            load.tally().answered < load.sent
            and time.monotonic() < deadline
            and not self._is_hurried()
        ):
            time.sleep(_POLL_SECONDS)

    def _conclude(self) -> list[Recording]:
        launch, load, tree = self._launch, self._load, self._tree
        if load:
            self._drain(load)
            launch.requests = requests = load.requests()
            if launch.status == "completed" and requests.have_all_failed:
                launch.status, launch.stop_reason = "failed", "every request failed"
        self._load = None  # what is sent from here on is not part of the run
        self._census.finish(lambda: load.allow(WITHOUT_END) if load else None)
        if load:
            load.allow(0)
        recordings = self._save(is_last=True)
        # The command goes first, so that it can wind its own workers down.
        number = self._interruption.last_signal or signal.SIGTERM
        if not has_reached_command(number):
            tree.signal_command(number)
        tree.wait(_GRACE_SECONDS, until=lambda: tree.exit_code is not None or self._is_hurried())
        tree.end(0 if self._is_hurried() else _GRACE_SECONDS / 2)
        launch.exit_status = tree.exit_code
        return self._store(recordings)

    def _save(self, is_last: bool = False) -> list[Recording]:
        began, launch = time.monotonic(), self._launch
        recordings, launch.too_brief = self._census.recordings(
            self._seconds, is_last, self._has_failed
        )
        launch.processes_seen, launch.notes = self._census.seen, self._census.notes()
        if self._load:
            launch.requests = self._load.requests()
        if not recordings:
            recordings = [replace(self._facts(), name=process_name(self._options.command))]
        recordings = self._store(
            [self._with_status(each, each is recordings[0]) for each in recordings]
        )
        self._listener.on_snapshot(Run(self._folder.manifest, recordings))
        now = time.monotonic()
        self._save_due = now + max(_SAVE_SECONDS, _SAVE_COST_RATIO * (now - began))
        return recordings

    def _with_status(self, recording: Recording, is_first: bool) -> Recording:
        """The first speaks for the command."""
        launch = self._launch
        is_failure = self._has_failed
        if not is_first and (recording.status or is_failure):
            return replace(
                recording,
                status="completed",
                stop_reason=recording.stop_reason or launch.stop_reason,
            )
        lines = (
            self._tree.output.content().decode(errors="replace").splitlines() if is_failure else []
        )
        details = "\n".join(lines[-_OUTPUT_LINES_SHOWN:])
        failure = Failure(launch.stop_reason, details) if is_failure else None
        return replace(
            recording, status=launch.status, stop_reason=launch.stop_reason, failure=failure
        )

    def _store(self, recordings: list[Recording]) -> list[Recording]:
        recordings = list(map(self._scrubber.recording, recordings))
        self._folder.save_all(recordings, keep=self._earlier)
        if self._options.logs_output:
            name = re.sub(r"[^\w.-]", "_", os.path.basename(self._allocator.name))
            log = self._scrubber.output(self._tree.output.content())
            replace_file(self._folder.path / f"output-{name}.log", log)
        return recordings
