"""A scenario, which the agent runs in a fresh interpreter."""

import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from leakhunt._internal.agent.channel import ORDERS, OUTPUTS, REQUEST
from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import ScenarioRefusedError
from leakhunt._internal.judge.stopping import as_if_in_sight
from leakhunt._internal.judge.thresholds import Stopping
from leakhunt._internal.launch.endings import Coroner, last_words
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.launch.takeover import verify_target
from leakhunt._internal.launch.target import DUMP_SIGNAL, Target, agent_command
from leakhunt._internal.model.launch import Status
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.recording import Event, Failure, Finiteness, Recording, Replies, Run
from leakhunt._internal.model.units import format_duration
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.privacy.stored import Privacy, secrets_in_parameters, stored_settings
from leakhunt._internal.session.inspection import Inquiry, fill_with_source_lines, open_inquiry
from leakhunt._internal.session.limits import MemoryGuard
from leakhunt._internal.session.listener import Listener, Progress
from leakhunt._internal.session.progress import seconds_left, share_of_length
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.cgroup import memory_limit_bytes
from leakhunt._internal.sources.probe.recorder import Recorder
from leakhunt._internal.store.folder import RunFolder
from leakhunt._internal.store.saving import SavePace
from leakhunt._internal.verdict.process import judge
from leakhunt._internal.workloads.harness import Harness

# The probe starts before the interpreter does, so it has either done so by now or never will.
_PROBE_SECONDS = 30.0
_POLL_SECONDS = 0.025
# How long a target gets to finish its iteration once told to stop, and to exit once finished.
_GRACE_SECONDS = 5.0
_INSPECTION_SECONDS = 90.0


def read_outputs(spool: Path, recording: Recording, scrub: Callable[[str], str]) -> None:
    """The agent replaces the file after each window, so the counts outlive a crash."""

    def storable(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: scrub(printable(value)) if isinstance(value, str) else value
            for name, value in fields.items()
        }

    if (spool / OUTPUTS).exists():
        counts = json.loads((spool / OUTPUTS).read_bytes(), object_hook=storable)
        recording.replies = msgspec.convert(counts["replies"], Replies | None)
        recording.finiteness = msgspec.convert(counts["finiteness"], Finiteness | None)


def start_agent(
    target: Target,
    options: SoakOptions,
    harness: Harness,
    allocator: Allocator,
    interpreter: Interpreter,
) -> Recording:
    """What is known of the soak before it begins. The agent then waits for its orders."""
    notes = []
    # Debug hooks pad every object, and would be measured in its place.
    for name in ("PYTHONDEVMODE", "PYTHONMALLOC"):
        if target.environment.get(name, "") not in ("", "malloc", "pymalloc", "default"):
            notes.append(f"{name}={target.environment.pop(name)} was left out of the soak.")
    for name in harness.unset_variables:
        target.environment.pop(name, None)
    target.start(agent_command(interpreter, harness.agent_module, str(target.spool)))
    deadline = time.monotonic() + _PROBE_SECONDS
    while target.probed.tables is None and target.exit_code is None and time.monotonic() < deadline:
        target.follow(0.003)
    target.follow(0.001)
    if target.probed.tables is None:
        target.check_room()
    verify_target(target, allocator)
    return Recording(
        allocator=allocator.name,
        pid=target.pid,
        allocator_library=os.path.realpath(target.probed.journal.servers["malloc"]),
        allocator_preload=allocator.preload,
        allocator_package=allocator.debian_package,
        allocator_settings=stored_settings(target.environment, allocator.variable_prefixes),
        python_version=interpreter.version_text,
        packages=interpreter.packages,
        warmup_iterations=options.warmup_iterations,
        memory_limit=options.memory_limit_bytes or memory_limit_bytes(),
        harness_modules=list(harness.modules),
        notes=notes,
    )


def give_orders(
    target: Target, options: SoakOptions, harness: Harness, scenario_path: str | None
) -> None:
    orders = {
        "scenario": options.scenario,
        "path": scenario_path,
        "parameters": options.parameters,
        "iterations": options.iterations,
        "seconds": options.duration_seconds if options.has_length else harness.most_seconds,
        "threads": options.threads,
        "check_finite": options.check_finite,
        "keeps_private": options.keeps_private,
        "preload": target.preload,
        "supervisor_pid": os.getpid(),
        "dump_signal": DUMP_SIGNAL,
        "hidden_paths": harness.hidden_paths,
        "harness": harness.orders,
    }
    target.probed.send(ORDERS, orders)


class Supervisor:
    def __init__(
        self,
        options: SoakOptions,
        harness: Harness,
        allocator: Allocator,
        interpreter: Interpreter,
        folder: RunFolder,
        interruption: Interruption,
    ) -> None:
        self.trouble: str | None = None  # why leakhunt could not see it through
        self._options = options
        self._harness = harness
        self._allocator = allocator
        self._interpreter = interpreter
        self._folder = folder
        self._interruption = interruption
        self._has_length = options.has_length
        self._coroner = Coroner()
        self._stopper = harness.new_stopper()
        self._activity = "setting up"
        self._is_measured = self._is_finished = False
        self._inquiry: Inquiry | None = None
        self._began = self._moved = time.monotonic()
        self._loop_began: float | None = None
        self._pace = SavePace()
        self._kill_due = float("inf")
        self._position = (0, 0)

    def run(self, scenario_path: str | None, listener: Listener) -> Recording:
        self._listener, options = listener, self._options
        self._privacy = Privacy(
            options.keeps_private,
            {**options.environment, **self._allocator.environment},
            secrets_in_parameters(options.parameters, scenario_path),
        )
        self._scrubber = self._privacy.scrubber
        with Target(self._allocator, self._options.environment) as self._target:
            self._launch(scenario_path)
            limit = self._options.memory_limit_bytes
            with MemoryGuard(
                limit, lambda files, _: self._rss_bytes(files), self._target.kill
            ) as self._guard:
                while self._target.exit_code is None:
                    self._target.follow(_POLL_SECONDS)
                    self._take_messages()
                    self._watch(listener)
            self._target.follow(_POLL_SECONDS)
            self._take_messages()
            self._explain_exit(self._target.exit_code)
            return self._save(is_last=True)

    def _launch(self, scenario_path: str | None) -> None:
        target, options, harness = self._target, self._options, self._harness
        self._recording = start_agent(target, options, harness, self._allocator, self._interpreter)
        self._recording.keeps_private = options.keeps_private
        self._recording.allocator_settings = stored_settings(
            target.environment, self._allocator.variable_prefixes, options.keeps_private
        )
        assert target.probed.tables is not None
        self._tables = target.probed.tables
        self._recorder = Recorder(target.probed, self._tables, self._interpreter.standard_library)
        self._recorder.stacks.scenario_file = scenario_path
        self._recorder.stacks.has_harness = bool(harness.modules)
        self._moved = time.monotonic()
        try:
            give_orders(target, options, harness, scenario_path)
        except OSError:
            self._give_up()

    def _give_up(self) -> None:
        """The spool has failed. That spoils nothing once the soak has been measured."""
        if not self._is_measured:
            self.trouble = self._target.spool_trouble
            self._end("interrupted", "the probe could no longer write its journal")
        self._kill_due = 0.0

    def _log(self, text: str) -> None:
        self._recording.journal.append(Event(round(time.monotonic() - self._began, 3), text))

    def _note(self, text: str) -> None:
        if text not in self._recording.notes:
            self._recording.notes.append(text)

    def _end(self, status: Status, reason: str) -> None:
        """The first cause stands, except that a failure in teardown spoils a completed soak."""
        if self._recording.status in (None, "completed"):
            self._recording.status, self._recording.stop_reason = status, reason
            self._log(f"{status}: {reason}")

    def _stop(self, status: Status, reason: str) -> None:
        self._end(status, reason)
        self._tables.request_stop()
        if status != "completed":
            self._kill_due = min(self._kill_due, time.monotonic() + _GRACE_SECONDS)

    def _take_messages(self) -> None:
        for message in self._target.probed.messages():
            subject = message.pop("subject")
            self._moved = time.monotonic()
            self._log(subject)
            if subject == "invalid":
                raise ScenarioRefusedError(self._scrubber.text(message["message"]))
            if subject == "loaded":
                self._recorder.stacks.scenario_file = message["file"]
            elif subject == "failed":
                self._recording.failure = Failure(**message)
                raised = self._scrubber.code(message["message"].partition(":")[0])
                self._end("failed", f"the scenario raised {raised}")
            elif subject == "measured":
                self._question(message)
            elif subject == "inspected" and self._inquiry:
                if problem := message.get("problem"):
                    self._note(f"Inspecting the target raised {problem}, so holders are not known.")
                traced = self._inquiry.file_answer(message)
                self._recording.holder_search = self._inquiry.search
                self._recording.tracemalloc = traced if self._options.tracemalloc else None
                self._activity, self._kill_due = "tearing down", float("inf")
                self._inquiry = None
            elif subject == "finished":
                self._is_finished = True
                if not self._is_measured:
                    self._end("failed", "it never came to its loop")
                self._kill_due = time.monotonic() + _GRACE_SECONDS

    def _question(self, measured: dict[str, Any]) -> None:
        recording, recorder = self._recording, self._recorder
        self._target.probed.journal.catch_up()
        if self._tables.header("journal_broken"):
            self._give_up()
        if recording.status is None:
            cap = f"the cap of {format_duration(self._harness.most_seconds)} for an open soak"
            self._end("completed", f"it reached {'its length' if self._has_length else cap}")
        recording.descriptor_limit = measured["descriptor_limit"]
        recording.collector_enabled = measured["collector_enabled"]
        recorder.python_thread_names = {
            int(key): name for key, name in measured["thread_names"].items()
        }
        self._note_children()
        snapshot = self._save()
        self._is_measured, self._activity = True, "inspecting"
        self._guard.guard_machine_only()
        self._inquiry = open_inquiry(recorder, snapshot, recording.notes)
        # Only a soak that ended well is asked for the few iterations that tracemalloc needs.
        self._tables.request_stop(recording.status != "completed")
        self._kill_due = time.monotonic() + _INSPECTION_SECONDS
        try:
            self._target.probed.send(REQUEST, self._inquiry.request(self._options.tracemalloc))
        except OSError:
            self._give_up()

    def _note_children(self) -> None:
        if procfs.has_children(self._target.pid):
            self._note("The scenario started other processes. Their memory is not in this verdict.")

    def _read_position(self) -> tuple[int, int]:
        return self._tables.header("started"), self._tables.header("stage")

    def _rss_bytes(self, with_files: bool = True) -> int:
        rss_bytes = procfs.resident_bytes(self._target.pid, with_files)
        return max(0, rss_bytes - self._tables.header("probe_bytes"))

    def _watch(self, listener: Listener) -> None:
        now, position = time.monotonic(), self._read_position()
        if position != self._position:
            self._position, self._moved = position, now
        if self._loop_began is None and position[0]:
            self._loop_began, self._activity = now, "soaking"
        rss_bytes = self._rss_bytes()
        if not self._is_measured:
            highest_rss = procfs.memory_status(self._target.pid).get("VmHWM", 0)
            self._recorder.highest_rss = max(self._recorder.highest_rss, highest_rss)
        self._recorder.gpu.follow()
        listener.on_progress(self._progress(now, rss_bytes))
        self._enforce_limits(now)
        if self._is_measured or self._recording.status:
            return
        seconds = now - (self._loop_began or now)
        if not self._has_length and self._stopper.is_due(
            seconds, position[0], self._used_share(rss_bytes)
        ):
            run = judge(as_if_in_sight(self._save()))
            self._log(f"looked after {run.iterations:,} iterations: {run.verdict}")
            if reason := self._stopper.reason_to_stop(run, seconds):
                self._stop("completed", reason)
        elif self._pace.is_due:
            self._note_children()
            self._save()

    def _used_share(self, rss_bytes: int) -> float:
        limit, checkpoints = (
            self._recording.memory_limit,
            self._target.probed.journal.history.checkpoints,
        )
        if not limit or not checkpoints:
            return 0.0
        at_start = int(checkpoints[0]["rss_anonymous"] + checkpoints[0]["rss_files"])
        return (rss_bytes - at_start) / max(1, limit - at_start)

    def _enforce_limits(self, now: float) -> None:
        if self._tables.header("journal_broken") and not self._is_measured:
            self._give_up()
        if self._interruption.count:
            self._stop("interrupted", "it was interrupted")
        if self._guard.is_exceeded and not self._is_measured:
            self._stop("over-limit", self._guard.reason("RSS"))
        is_waited_for = not (self._inquiry or self._is_finished) and now < self._kill_due
        if is_waited_for and now - self._moved > self._options.stall_seconds:
            patience = format_duration(self._options.stall_seconds)
            self._end("stalled", f"nothing happened for {patience}")
            self._target.print_stacks()
            self._file_failure(*self._position)  # the signal may have woken it, and it has moved on
            self._kill_due = 0.0
        if now >= self._kill_due or self._interruption.count > 1:
            if not self._is_measured:
                self._recorder.read_target()  # while /proc still knows it
            self._target.kill()

    def _progress(self, now: float, rss_bytes: int) -> Progress:
        options, iterations = self._options, self._position[0]
        seconds = now - (self._loop_began or now)
        share = share_of_length(options, iterations, seconds)
        look_share = min(
            1.0, seconds / max(self._stopper.next_look_seconds, Stopping.LEAST_SECONDS)
        )
        native_bytes, python_bytes = self._tables.heap_bytes()
        return Progress(
            allocator=self._allocator.name,
            activity=self._activity,
            iterations=min(iterations, options.iterations or iterations),
            done_share=share,
            seconds_left=seconds_left(seconds, look_share if share is None else share),
            rss_bytes=rss_bytes,
            native_bytes=native_bytes,
            python_bytes=python_bytes,
        )

    def _explain_exit(self, exit_code: int) -> None:
        self._log(f"exited with status {exit_code}")
        if self._is_finished:
            if exit_code and exit_code != -signal.SIGKILL:
                self._note(f"After the soak, the interpreter shut down with status {exit_code}.")
            return
        if self._inquiry:
            self._note("The target ended while it was being inspected, so holders are not known.")
            return
        if self._guard.has_killed:
            self._end("over-limit", self._guard.reason("RSS"))
            if not self._is_measured:
                highest_rss = self._guard.highest_bytes + self._tables.header("probe_bytes")
                self._recorder.highest_rss = max(self._recorder.highest_rss, highest_rss)
        elif exit_code < 0:
            self._end("crashed", f"the process was ended {self._coroner.cause_of(-exit_code)}")
        elif self._target.is_spool_unwritable:  # the agent could not send its message
            self._give_up()
        else:
            self._end("crashed", f"the process exited by itself with status {exit_code}")
        self._file_failure(*self._read_position())

    def _file_failure(self, begun: int, stage: int) -> None:
        recording = self._recording
        if recording.failure is None and recording.status not in ("interrupted", "completed"):
            recording.failure = Failure(
                message=recording.stop_reason,
                details=last_words(self._target.output.content(), self._harness.hidden_paths),
                iteration=begun - 1 if begun and not self._is_measured else None,
                stage=self._target.probed.journal.stages.get(stage),
            )

    def _save(self, is_last: bool = False) -> Recording:
        with self._pace.saving():
            if not self._is_measured:
                self._recorder.read_target()
                read_outputs(self._target.spool, self._recording, self._scrubber.text)
            fill = fill_with_source_lines if is_last else Recorder.fill
            (snapshot,) = self._privacy.recordings([fill(self._recorder, self._recording)])
            self._folder.save(snapshot, self._scrubber.output(self._target.output.content()))
            self._listener.on_snapshot(Run(self._folder.manifest, [snapshot]))
        return snapshot
