"""A command, which runs as it would alone, and may be sent requests."""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from ..agent.messages import Message, More
from ..allocators.catalogue import Allocator
from ..errors import LeakhuntError
from ..launch.output import last_words
from ..launch.signals import Interruption, SignalRelay, has_reached_command
from ..launch.tree import GRACE_SECONDS
from ..model.axis import counts_for_itself
from ..model.names import printable
from ..model.recording import Recording, Run, Work
from ..model.units import format_duration
from ..options.soak import DEFAULT_STALL_SECONDS, RunOptions
from ..pacing import pause_between_polls
from ..privacy.commands import process_name
from ..privacy.stored import Privacy
from ..session.crashes import FAULT_SIGNALS
from ..session.listener import Progress
from ..session.process import Member
from ..session.trigger_search import Subject
from ..sources.outside.py_spy import dump_python_stacks
from ..sources.probe.layout import Counter
from .probed import ProbedWorkload
from .traffic.load import WITHOUT_END, HttpLoad
from .traffic.tally import REPLY_PATIENCE_SECONDS, Tally

_POLL_SECONDS = 0.05
# Each look at the tree reads /proc for every process, which a long run should not pay so often.
_SETTLED_POLL_SECONDS = 0.3
_DRAIN_SECONDS = 65.0  # a little over what one request may take
# After this many failures and no success, with every input sent, the requests are surely wrong.
_HOPELESS_REQUESTS = 100
# How long --iterations waits for a program's first mark.
_UNMARKED_SECONDS = 120.0
# Turning it on unasked would replace the program's own handlers of signals.
_NO_STACK = "For the Python stack at a crash, add --env PYTHONFAULTHANDLER=1."
# This many requests in a row with no reply, for each that is in flight, are no restart of a worker.
_HOPELESS_SILENT_ROUNDS = 25
# A silence of this share of a run may be a stall, so the run is not yet settled.
_DOUBTFUL_SHARE = 0.25
# A longer gap between two looks was a suspension, as by Ctrl-Z, which stops the command too.
_SUSPENDED_SECONDS = 30.0
_MOST_DUMPS = 4


class StallDetector:
    def __init__(self, stall_seconds: float, concurrency: int) -> None:
        self._concurrency = concurrency
        self._stall_seconds = stall_seconds
        self._beats = 0
        self._beat_at = self._taken_at = time.monotonic()
        self._tally: Tally | None = None

    def take(self, tally: Tally | None, marks: int, members: list[Member]) -> None:
        """Note any progress. With neither requests nor marks, a hang cannot be told from a rest."""
        now, self._tally = time.monotonic(), tally
        if now - self._taken_at > _SUSPENDED_SECONDS:
            self._beat_at += now - self._taken_at
        self._taken_at = now
        beats = tally.replied if tally else marks
        is_due = tally.is_ready if tally else any(each.counted_by == "marks" for each in members)
        if beats != self._beats or not is_due:
            self._beats, self._beat_at = beats, now

    @property
    def _silent_seconds(self) -> float:
        return time.monotonic() - self._beat_at

    @property
    def has_stopped(self) -> bool:
        return self._silent_seconds > self._stall_seconds

    @property
    def has_stopped_replying(self) -> bool:
        """Ask this at the end of a run, which may come before the stall timeout does."""
        return self._tally is not None and (
            self._tally.unreplied_in_a_row >= _HOPELESS_SILENT_ROUNDS * max(4, self._concurrency)
            or self._silent_seconds > min(self._stall_seconds, REPLY_PATIENCE_SECONDS)
        )

    def is_doubtful(self, run_seconds: float) -> bool:
        return self._silent_seconds > max(1, _DOUBTFUL_SHARE * run_seconds)

    def describe(self) -> str:
        lack = "the server gave no reply" if self._tally else "it marked no iteration"
        return f"{lack} for {format_duration(self._silent_seconds)}"


def stacks_of_stalled(members: list[Member]) -> str:
    """Return the stacks of the Python processes, with those that do the work first."""
    pythons = [each for each in members if each.is_python]
    pythons.sort(key=lambda each: not counts_for_itself(each.counted_by))
    return "\n".join(
        f"{each.recording.name} {each.process.pid}:\n{dump_python_stacks(each.process.pid)}"
        for each in pythons[:_MOST_DUMPS]
    )


class CommandWorkload(ProbedWorkload):
    def __init__(self, options: RunOptions, allocator: Allocator, privacy: Privacy) -> None:
        super().__init__(options, allocator, privacy, "command")
        self.launch.judged_names = list(map(printable, options.judged_names))
        self._options = options
        self._load: HttpLoad | None = None
        self._work: Work | None = None
        self._is_sending = False  # the requests that are sent now are part of the run
        self._began: float | None = None  # when it was ready, and its length began to run
        # One with no end may be a service, which only its owner's own limits may stop.
        self._stalls = StallDetector(
            options.stall_seconds or (math.inf if options.is_endless else DEFAULT_STALL_SECONDS),
            options.traffic.concurrency if options.traffic else 0,
        )
        inputs = len(options.traffic.requests) if options.traffic else 0
        self._hopeless_requests = max(_HOPELESS_REQUESTS, inputs)
        self._stacks = self._last_output = ""
        self._notes: list[str] = []

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        options, tree = self._options, self._open_tree(cleanup, interruption)
        tree.set_policy(counter=Counter.CLOCK, counts_marks=1, labels_routes=not options.traffic)
        if traffic := options.traffic:
            url = self._privacy.url(options.urls[0])
            routes = self._privacy.routes(traffic.requests, options.command)
            load = HttpLoad(traffic, tree, options.iterations or WITHOUT_END, url, routes)
            self._load = cleanup.enter_context(load)
            self._is_sending = True
        self._relay = cleanup.enter_context(SignalRelay(tree.signal_command))
        with interruption.ignoring_as_before():
            tree.start(options.command, options.logs_output)
        self._launched = time.monotonic()
        self._root_facts = facts = replace(self._facts(), counted_by="clock")
        self._follow(cleanup, facts, bool(options.memory_limit_bytes) or not options.is_endless)

    def poll(self) -> Progress:
        launch, registry, guard = self.launch, self._registry, self._guard
        try:
            registry.follow()
            self._read_tree(registry.members)
            if guard and guard.is_exceeded:
                launch.peak_pss = max(launch.peak_pss, guard.highest_bytes)
                launch.end("over-limit", guard.reason("PSS"))
            if not self._interruption.count:  # Ctrl-C reaches the command too, and is no crash
                self._watch_exit()
                self._watch_load()
        except LeakhuntError:
            self._load, self._is_sending = None, False
            raise
        heaps = [each.tables.heap_bytes() for each in registry.members]
        is_settled = registry.is_settled and not self._options.iterations
        settled_seconds = pause_between_polls(_SETTLED_POLL_SECONDS, self._seconds)
        return Progress(
            activity="soaking" if self._began else "waiting for the server",
            seconds=self._seconds,
            pause_seconds=settled_seconds if is_settled else _POLL_SECONDS,
            iterations=self._load.sent if self._load else registry.marks,
            memory_bytes=launch.readings[-1].pss if launch.readings else 0,
            native_bytes=sum(native for native, _ in heaps),
            python_bytes=sum(python for _, python in heaps),
            may_have_stalled=self._stalls.is_doubtful(self._seconds),
        )

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began if self._began else 0.0

    def _watch_exit(self) -> None:
        """End the launch with the command, unless that succeeded and left a daemon to follow."""
        code, end, registry = self._tree.exit_code, self.launch.end, self._registry
        if code == -signal.SIGHUP and self._relay.has_hung_up:
            end("interrupted", "it was interrupted")
        elif code and code < 0:
            end("crashed", f"the command was ended {self._explainer.cause_of(-code)}")
        elif code:
            end("failed", f"the command exited with status {code}")
        elif not registry.running and self._load:
            end("failed", "the command ended while it was being sent requests")
        elif not registry.running:
            end("completed", "the command ended")

    def _watch_load(self) -> None:
        tally, end = self._load.tally() if self._load else None, self.launch.end
        marks = self._registry.marks
        if tally is None or tally.is_ready:
            self._began = self._began or time.monotonic()
        elif tally.lasting_refusal:
            end("failed", tally.lasting_refusal)
        elif time.monotonic() - self._launched > self._options.ready_seconds:
            waited, reply = format_duration(self._options.ready_seconds), tally.last_refusal
            end("stalled", f"the server was not ready in {waited} ({reply or 'no reply'})")
        is_unmarked = self._options.iterations and not self._load and not marks
        if is_unmarked and self._seconds > _UNMARKED_SECONDS:
            end("stalled", "it marked no iteration; give --duration or --url, not --iterations")
        if tally and tally.failures.total() == tally.answered >= self._hopeless_requests:
            end("failed", "every request failed")
        self._stalls.take(tally, marks, self._registry.members)
        if self._stalls.has_stopped:
            end("stalled", self._stalls.describe())

    def _drain(self, load: HttpLoad) -> None:
        """Wait until no request is in flight, as the last checkpoint needs."""
        load.allow(0)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (tally := load.tally()).answered < load.sent and time.monotonic() < deadline:
            self._stalls.take(tally, 0, [])
            if self._is_hurried() or self._stalls.has_stopped:
                break
            time.sleep(_POLL_SECONDS)
        self._stalls.take(tally, 0, [])

    def stop(self) -> None:
        launch, load = self.launch, self._load
        if load:
            self._drain(load)
            launch.requests, self._work, self._is_sending = load.requests(), load.work(), False
            if launch.requests.have_all_failed:
                launch.end("failed", "every request failed")
            elif self._stalls.has_stopped_replying:
                launch.end("stalled", self._stalls.describe())
        if launch.status == "stalled":
            self._stacks = stacks_of_stalled(self._registry.members)
        elif not load and self._stalls.is_doubtful(self._seconds):
            self._notes.append(f"At the end, {self._stalls.describe()}. It may have stalled.")
        if self._guard and launch.status != "over-limit":
            self._guard.guard_machine_only()
        self._measure_tree()
        launch.seconds = self._seconds
        is_python = any(each.python_version for each in self._registry.root_recordings)
        has_faulted = launch.status == "crashed" and -(self._tree.exit_code or 0) in FAULT_SIGNALS
        if has_faulted and is_python and not self._tree.environment.get("PYTHONFAULTHANDLER"):
            self._stacks = _NO_STACK
        if launch.has_failed:
            last_output = f"{last_words(self._tree.output.content(), [])}\n{self._stacks}"
            self._last_output = last_output.strip("\n")

    def _take(self, message: Message) -> None:
        if self._load and isinstance(message, More):
            self._load.allow(WITHOUT_END)  # the one that asked may get only a share of them

    def inspect(self, announce: Callable[[], None]) -> None:
        self._questioner.announce = announce
        self._registry.inspect(self._take)
        if self._load:
            self._load.allow(0)

    def resume(self) -> bool:
        if not self._resume_tree():
            return False
        self._notes.clear()
        if self._load:
            self._load.allow(WITHOUT_END)
            self._is_sending = True
        return True

    def find_triggers(self, save: Callable[[], Run], announce: Callable[[], None]) -> None:
        load, traffic = self._load, self._options.traffic
        if load and traffic and self._may_find_triggers(save, traffic.concurrency):
            announce()
            self._drain(load)  # the search for holders may have asked for more requests
            subject = Subject(
                tree=self._tree,
                members=self._registry.members,
                sender=load,
                inputs=load.inputs(),
                concurrency=traffic.concurrency,
                soaked_count=load.sent,
                may_name=self._privacy.field_test(self._options.command),
            )
            self._find_triggers(subject)

    def release(self) -> None:
        """Signal the command first, so that it can wind its own workers down."""
        self._registry.release()
        tree, number = self._tree, self._interruption.last_signal or signal.SIGTERM
        if not has_reached_command(number):
            tree.signal_command(number)
        tree.wait(GRACE_SECONDS, until=lambda: tree.exit_code is not None or self._is_hurried())
        tree.end(0 if self._is_hurried() else GRACE_SECONDS / 2)
        self.launch.exit_status = tree.exit_code

    def recordings(self) -> list[Recording]:
        launch, recordings = self.launch, self._registry.recordings()
        launch.notes += self._notes
        if self._load and self._is_sending:
            launch.requests, self._work = self._load.requests(), self._load.work()
        if not any(each.role == "root" for each in recordings):
            # The program was found before it was started, so its name is no title.
            command = self._options.command
            name = printable(process_name(command, executable=command[0]))
            recordings.append(replace(self._root_facts, name=name, role="placeholder"))
        recordings = self._stored(recordings, self._work)
        launch.last_output = self._privacy.scrubber.text(self._last_output)
        return recordings

    def logs(self, root_folder: str) -> dict[str, bytes]:
        if not self._options.logs_output:
            return {}
        name = re.sub(r"[^\w.-]", "_", os.path.basename(self._allocator.name))
        return {f"output-{name}.log": self._privacy.scrubber.output(self._tree.output.content())}
