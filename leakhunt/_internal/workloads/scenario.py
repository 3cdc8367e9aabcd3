"""A scenario, which the agent runs in a fresh interpreter, and the processes that it starts."""

import contextlib
import json
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from ..agent import messages
from ..agent.channel import ORDERS, OUTPUTS
from ..allocators.catalogue import Allocator
from ..errors import LeakhuntError, ScenarioRefusedError
from ..judge.stopping import Stopper
from ..judge.thresholds import Stopping
from ..launch.interpreter import Interpreter
from ..launch.output import last_words
from ..launch.preload import agent_command
from ..launch.signals import Interruption
from ..model.names import default_name, printable
from ..model.recording import Event, Failure, Failures, Finiteness, Recording, Replies, Run, Work
from ..model.traffic import Input
from ..model.units import format_duration
from ..options.headers import parse_headers
from ..options.soak import SoakOptions
from ..pacing import UsualPace, pause_between_polls
from ..paths import AGENT_FOLDER
from ..privacy.stored import Privacy, secrets_in_parameters
from ..session.listener import Progress
from ..session.process import Member
from ..session.trigger_search import Subject
from ..sources import procfs
from ..sources.probe.layout import Counter, Order
from ..sources.probe.process import send_file
from ..store.folder import OUTPUT_LOG
from .probed import ProbedWorkload
from .scenario_trials import AgentSender

_POLL_SECONDS = 0.025
# Following children reads the whole machine's list of processes, so it slows down once none has
# been born for a while. Each is the least pause in seconds, and a multiple of the cost.
_BUSY_PACE, _SETTLED_PACE = (0.05, 10), (0.3, 100, 500)
# How long it gets to finish its iteration once it must stop, and to exit once it has finished.
_GRACE_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Harness:
    """What runs the loop in the target. By default, the agent loads a scenario."""

    agent_module: str = "session"
    orders: Mapping[str, object] = field(default_factory=dict)
    command: list[str] | None = None  # repeats the soak, where `leakhunt soak` cannot
    modules: tuple[str, ...] = ()  # a test runner's, whose own records are not the test's leaks
    unset_variables: tuple[str, ...] = ()
    work: Work = field(default_factory=Work)  # its inputs, if it has any
    inputs: Sequence[Input] = ()
    # For a soak with no given length:
    new_stopper: Callable[[], Stopper] = Stopper
    most_seconds: float = Stopping.MOST_SECONDS

    @property
    def hidden_paths(self) -> list[str]:
        """The parts of paths whose frames are left out of a failure's stack."""
        runner = [f"/{name[:-1]}/" for name in self.modules if name.endswith(".")]
        return [str(AGENT_FOLDER), "<frozen importlib", *runner]


class ScenarioWorkload(ProbedWorkload):
    def __init__(
        self,
        options: SoakOptions,
        harness: Harness,
        allocator: Allocator,
        interpreter: Interpreter,
        scenario_path: str | None,
    ) -> None:
        withheld = secrets_in_parameters(options.parameters, scenario_path)
        privacy = Privacy(options.keeps_private, options.environment, withheld)
        privacy.notice_headers(parse_headers(options.headers))
        super().__init__(options, allocator, privacy, "scenario")
        self._options = options
        self._harness = harness
        self._inputs = harness.inputs
        self._interpreter = interpreter
        self._scenario_path = scenario_path
        self._busy_pace, self._settled_pace = UsualPace(*_BUSY_PACE), UsualPace(*_SETTLED_PACE)
        self._is_measured = self._is_finished = self._is_exit_explained = False
        self._launched = self._moved = time.monotonic()
        self._loop_began: float | None = None
        self._kill_due = math.inf
        self._bytes_before_loop = 0
        self._place = (0, 0)  # the iterations begun, and the stage

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        options, harness, interpreter = self._options, self._harness, self._interpreter
        tree, notes = self._open_tree(cleanup, interruption), []
        tree.set_policy(for_others=False, counter=Counter.LOOP, has_watcher=0)
        tree.set_policy(for_root=False, counter=Counter.SCENARIO)
        # Debug hooks pad every object, and would be measured in its place.
        for name in ("PYTHONDEVMODE", "PYTHONMALLOC"):
            if tree.environment.get(name, "") not in ("", "malloc", "pymalloc", "default"):
                notes.append(f"{name}={tree.environment.pop(name)} was left out of the soak.")
        for name in harness.unset_variables:
            tree.environment.pop(name, None)
        tree.start(agent_command(interpreter, harness.agent_module, str(tree.mailbox)))
        facts = replace(self._facts(), harness_modules=list(harness.modules))
        assert facts.code is not None
        self._code = facts.code  # every process's recording shares it
        self._code.scenario_file = self._scenario_path and printable(self._scenario_path)
        self._code.foreign_folders.append(printable(f"{interpreter.standard_library}/"))
        own = replace(facts, packages=interpreter.packages, notes=notes, journal=[])
        self._root = Member(tree.await_probe(), own)
        self._root.wants_tracemalloc = options.tracemalloc
        name = printable(default_name(options.scenario))
        self._follow(cleanup, replace(facts, mode="child", counted_by="scenario", name=name), True)
        orders = messages.Orders(
            options.scenario,
            self._scenario_path,
            options.parameters,
            options.threads,
            harness.hidden_paths,
            options.iterations,
            options.duration_seconds if options.has_length else harness.most_seconds,
            options.check_finite,
            options.keeps_private,
            harness.orders,
        )
        try:
            send_file(tree.mailbox, ORDERS, orders)
        except OSError as error:
            raise LeakhuntError(tree.spool.trouble) from error
        self._moved = time.monotonic()

    def _rss_bytes(self, with_files: bool = True) -> int:
        rss_bytes = procfs.resident_bytes(self._tree.pid, with_files)
        return max(0, rss_bytes - self._root.tables.header("probe_bytes"))

    @property
    def _has_children(self) -> bool:
        return len(self._registry.established) > 1

    def _measure(self, with_files: bool, limit_bytes: float) -> int:
        """Return its own RSS or, if that is more, the PSS of its whole tree."""
        tree_bytes = super()._measure(with_files, limit_bytes) if self._has_children else 0
        return max(self._rss_bytes(with_files), tree_bytes)

    def _members(self) -> list[Member]:
        return [self._root, *super()._members()]

    def _kill(self) -> None:
        self._tree.signal_command(signal.SIGKILL)
        for process in self._registry.running:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _used_share(self, used_bytes: int) -> float:
        """Return how much of the room under the memory limit the loop has taken."""
        if self._loop_began is None or not self._limit_bytes:
            self._bytes_before_loop = used_bytes
            return 0.0
        room_bytes = max(1, self._limit_bytes - self._bytes_before_loop)
        return (used_bytes - self._bytes_before_loop) / room_bytes

    def _log(self, text: str) -> None:
        self._root.recording.journal.append(
            Event(round(time.monotonic() - self._launched, 3), text)
        )

    def _take(self, message: messages.Message) -> None:
        root, scrubber = self._root, self._privacy.scrubber
        self._moved = time.monotonic()
        self._log(type(message).__name__.lower())
        match message:
            case messages.Invalid():
                raise ScenarioRefusedError(scrubber.text(message.message))
            case messages.Loaded():
                self._code.scenario_file = message.file
            case messages.InputsNamed():
                self._inputs = [Input(name=scrubber.text(each)) for each in message.names]
            case messages.Failed():
                root.recording.failure = Failure(*message)
                raised = scrubber.code(message.message.partition(":")[0])
                self.launch.end("failed", f"the scenario raised {raised}")
            case messages.Measured():
                self._is_measured = True
                root.recording.descriptor_limit = message.descriptor_limit
                root.recorder.python_thread_names = message.thread_names
                self._read_outputs()
            case messages.Finished():
                self._is_finished = True
                self._kill_due = min(self._kill_due, time.monotonic() + _GRACE_SECONDS)
                if not self._is_measured:
                    self.launch.end("failed", "it never came to its loop")

    def _take_from_child(self, message: messages.Message) -> None:
        if isinstance(message, messages.More):
            board = self._tree.board
            board["allowed"] = max(board["allowed"][0], board["begun"][0] + message.iterations)

    def _read_outputs(self) -> None:
        """Read the counts that the agent saves after each window, so that they outlive a crash."""
        scrub, recording = self._privacy.scrubber.text, self._root.recording

        def storable(fields: dict[str, Any]) -> dict[str, Any]:
            return {
                name: scrub(printable(value)) if isinstance(value, str) else value
                for name, value in fields.items()
            }

        with contextlib.suppress(FileNotFoundError):
            counts = json.loads((self._tree.mailbox / OUTPUTS).read_bytes(), object_hook=storable)
            recording.replies = msgspec.convert(counts["replies"], Replies | None)
            recording.finiteness = msgspec.convert(counts["finiteness"], Finiteness | None)

    def _watch_root(self) -> None:
        """Take its messages, and notice an exit, a stall or too much memory."""
        root, guard, now = self._root, self._guard, time.monotonic()
        exit_code = self._tree.exit_code  # first, so that no last message is missed
        root.process.catch_up()
        for message in root.take_messages():
            self._take(message)
        if (place := (root.iterations, root.tables.header("stage"))) != self._place:
            self._place, self._moved = place, now
        if self._loop_began is None and root.iterations:
            self._loop_began = now
        assert guard is not None
        if not self._is_measured:
            root.recorder.note_highest_rss(procfs.memory_status(self._tree.pid).get("VmHWM", 0))
            root.recorder.follow_sources()
        if guard.has_killed or (guard.is_exceeded and not self._is_measured):
            self._end_over_limit(guard.highest_bytes, guard.reason)
        if exit_code is not None:
            self._explain_exit(exit_code)
        elif now - self._moved > self._options.stall_seconds and self._kill_due == math.inf:
            patience = format_duration(self._options.stall_seconds)
            self.launch.end("stalled", f"nothing happened for {patience}")
            self._tree.print_stacks()
            self._file_failure()  # now, since the signal may have woken it
            self._kill_due = 0.0

    def _end_over_limit(self, highest_bytes: int, reason: Callable[[str], str]) -> None:
        launch, root = self.launch, self._root
        launch.end("over-limit", reason("PSS" if launch.readings else "RSS"))
        self._kill_due = min(self._kill_due, time.monotonic() + _GRACE_SECONDS)
        if launch.readings:
            launch.peak_pss = max(launch.peak_pss, highest_bytes)
        elif not self._is_measured:
            root.recorder.note_highest_rss(highest_bytes + root.tables.header("probe_bytes"))

    def _explain_exit(self, code: int) -> None:
        if self._is_exit_explained:
            return
        self._is_exit_explained = True
        self._log(f"exited with status {code}")
        if self._is_finished:
            if code and code != -signal.SIGKILL:
                self._root.note(f"After the soak, the interpreter shut down with status {code}.")
            return
        if code < 0:
            self.launch.end("crashed", f"the process was ended {self._explainer.cause_of(-code)}")
        elif not self._tree.spool.lacks_room():  # or else the agent could not send its message
            self.launch.end("crashed", f"the process exited by itself with status {code}")
        self._file_failure()

    def _file_failure(self) -> None:
        root, (begun, stage) = self._root, self._place
        if root.recording.failure is None and self.launch.has_failed:
            root.recording.failure = Failure(
                message=self.launch.stop_reason,
                details=last_words(self._tree.output.content(), self._harness.hidden_paths),
                iteration=begun - 1 if begun and not self._is_measured else None,
                stage=root.process.journal.stages.get(stage),
            )

    def _follow_children(self) -> None:
        began, registry = time.monotonic(), self._registry
        is_settled = registry.is_settled and not self._tree.has_newcomers
        if (pace := self._settled_pace if is_settled else self._busy_pace).is_due:
            with pace.working():
                registry.follow()
        # Reading PSS holds up the scenario's own calls to mmap, and alone it has its RSS.
        reads_pss = self._has_children or bool(self.launch.readings) or self._tree.zombie_count > 1
        self._read_tree(self._members(), reads_pss)
        self._moved += time.monotonic() - began  # it may have waited for a child that we held up

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._loop_began if self._loop_began else 0.0

    def poll(self) -> Progress:
        launch, root = self.launch, self._root
        self._watch_root()
        if root.tables.header("journal_broken") or (self._is_exit_explained and not launch.status):
            self._kill_due = 0.0
            launch.end("interrupted", "the probe could no longer write its journal")
            raise LeakhuntError(self._tree.spool.trouble)
        self._follow_children()
        heaps = [each.tables.heap_bytes() for each in self._members()]
        memory_bytes = max([self._rss_bytes(), *(each.pss for each in launch.readings[-1:])])
        return Progress(
            activity="soaking" if self._loop_began else "setting up",
            seconds=self._seconds,
            pause_seconds=pause_between_polls(_POLL_SECONDS, self._seconds),
            iterations=self._place[0],
            memory_bytes=memory_bytes,
            native_bytes=sum(native for native, _ in heaps),
            python_bytes=sum(python for _, python in heaps),
            used_share=self._used_share(memory_bytes),
            is_at_end=self._is_measured,
        )

    def _is_hurried(self) -> bool:
        if self._interruption.count:
            self.launch.end("interrupted", "it was interrupted")
            self._kill_due = min(self._kill_due, time.monotonic() + _GRACE_SECONDS)
        return super()._is_hurried() or time.monotonic() >= self._kill_due

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for that or for its exit. Kill it if it takes longer than it may."""
        while not (is_done() or self._is_exit_explained or self._tree.is_lost):
            if self._is_hurried():
                self._root.read()  # while /proc still knows it
                self._tree.signal_command(signal.SIGKILL)
            time.sleep(_POLL_SECONDS / 5)
            self._watch_root()

    def stop(self) -> None:
        launch = self.launch
        self._root.tables.request_stop()
        self._wait_until(lambda: self._is_measured or self._is_finished)
        launch.seconds = self._seconds
        self._root.read()
        if self._guard and self._is_measured:
            self._guard.guard_machine_only()
        if launch.status == "over-limit" and self._is_measured:
            self._kill_due = math.inf
        self._measure_tree(reads_pss=bool(launch.readings))

    def inspect(self, announce: Callable[[], None]) -> None:
        self._questioner.announce = announce
        root = self._root
        # Only a soak that ended well is asked for more iterations.
        root.tables.request_stop(self.launch.status != "completed")
        self._registry.inspect(self._take_from_child)
        if self._is_measured:
            self._tree.board["allowed"] = 0
            self._questioner.wait_for(
                [root], lambda _: root.tables.header("stage") > 0, _GRACE_SECONDS
            )
            self._questioner.question([root], self._take)
        root.read_for_good()

    def resume(self) -> bool:
        if self._is_exit_explained or not self._resume_tree(self._root):
            return False
        self._is_measured, self._moved = False, time.monotonic()
        return True

    def find_triggers(self, save: Callable[[], Run], announce: Callable[[], None]) -> None:
        root, threads = self._root, self._options.threads
        is_there = root.can_resume and not self._is_exit_explained
        if len(self._inputs) > 1 and is_there and self._may_find_triggers(save, threads):
            announce()
            sender = AgentSender(self._tree, root)
            subject = Subject(
                tree=self._tree,
                members=self._members(),
                sender=sender,
                inputs=self._inputs,
                concurrency=1,
                soaked_count=root.iterations,
                may_name=self._privacy.field_test([self._options.scenario]),
            )
            self._find_triggers(subject)
            if sender.is_under_way:  # the verdict stands without its teardown
                self._is_finished, self._kill_due = True, 0.0

    def release(self) -> None:
        """Let it tear down and exit, and then end whatever it has left running."""
        self._registry.release()
        self._root.order(Order.RELEASE)
        self._moved = time.monotonic()
        if self._root.is_unanswered:  # it has died, or hangs, and the verdict stands without it
            self._is_finished, self._kill_due = True, 0.0
        self._wait_until(lambda: False)
        self._tree.end(0)

    def recordings(self) -> list[Recording]:
        root, launch = self._root, self.launch
        if not self._is_measured:
            self._read_outputs()
        root.recording.status, root.recording.stop_reason = launch.status, launch.stop_reason
        replies, work = root.recording.replies, replace(self._harness.work)
        work.done = root.iterations
        work.failures = [Failures(replies.errors)] if replies and replies.errors else []
        work.concurrency = self._options.threads
        work.most_in_flight = root.tables.header("most_in_flight")
        recordings = [root.snapshot(), *self._registry.recordings()]
        return self._stored(recordings, work)

    def logs(self, root_folder: str) -> dict[str, bytes]:
        output = self._privacy.scrubber.output(self._tree.output.content())
        return {f"{root_folder}/{OUTPUT_LOG}": output}
