"""Sees one process through its soak: follows it, saves it, stops it and questions it."""

import contextlib
import os
import signal
import time
from typing import Any

from leakhunt._errors import LeakhuntError, UsageError
from leakhunt.agent._channel import ORDERS, REQUEST
from leakhunt.allocators._catalogue import Allocator
from leakhunt.analysis._stopping import LEAST_SECONDS
from leakhunt.analysis._verdict import judge
from leakhunt.capture import _procfs
from leakhunt.capture._cgroup import memory_limit_bytes
from leakhunt.capture._inspection import Inquiry
from leakhunt.capture._interpreter import Interpreter
from leakhunt.capture._output_counts import read_outputs
from leakhunt.capture._secrets import Scrubber, secrets_in_parameters, stored_settings
from leakhunt.capture._target import Target, agent_command
from leakhunt.capture.probe._recorder import Recorder
from leakhunt.capture.probe._takeover import verify_target
from leakhunt.hunt._interruption import Interruption
from leakhunt.hunt._options import Harness, Listener, Progress, SoakOptions
from leakhunt.hunt._questions import fill_with_source_lines, open_inquiry
from leakhunt.record._folder import OUTPUT_LOG, RunFolder, replace_file
from leakhunt.record._launch import Status
from leakhunt.record._recording import Event, Failure, Recording, Run
from leakhunt.record._units import format_duration, format_size

_POLL_SECONDS = 0.025
_SAVE_SECONDS = 3.0
# Saving a large recording must not take the target's core.
_SAVE_COST_RATIO = 25
# How long a target gets to finish its iteration once told to stop, and to exit once finished.
_GRACE_SECONDS = 5.0
_INSPECTION_SECONDS = 90.0
# The machine's own limit is the kernel's to enforce, messily; the soak stops short of it.
_DEFAULT_LIMIT_SHARE = 0.9
_DUMP_SIGNAL = signal.SIGRTMIN + 9
_OUTPUT_LINES_SHOWN = 25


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
        self._options = options
        self._harness = harness
        self._allocator = allocator
        self._interpreter = interpreter
        self._folder = folder
        self._interruption = interruption
        self._has_length = bool(options.iterations or options.duration_seconds)
        self._stopper = harness.new_stopper()
        self._scrubber = Scrubber(
            os.environ,
            {**options.environment, **allocator.environment},
            secrets_in_parameters(options.parameters),
        )
        self._activity = "setting up"
        self._is_measured = self._is_finished = False
        self._inquiry: Inquiry | None = None
        self._began = self._moved = time.monotonic()
        self._loop_began: float | None = None
        self._save_due = self._began + _SAVE_SECONDS
        self._kill_due = float("inf")
        self._position = (0, 0)

    def run(self, scenario_path: str | None, listener: Listener) -> Recording:
        self._listener = listener
        with Target(self._allocator, self._options.environment) as self._target:
            self._launch(scenario_path)
            while self._target.exit_code is None:
                self._target.follow(_POLL_SECONDS)
                self._take_messages()
                self._watch(listener)
            self._target.follow(_POLL_SECONDS)
            self._take_messages()
            self._explain_exit(self._target.exit_code)
            return self._save(is_last=True)

    def _launch(self, scenario_path: str | None) -> None:
        target, options, allocator = self._target, self._options, self._allocator
        notes = []
        # Debug hooks pad every object, and would be measured in its place.
        for name in ("PYTHONDEVMODE", "PYTHONMALLOC"):
            if target.environment.get(name, "") not in ("", "malloc", "pymalloc", "default"):
                notes.append(f"{name}={target.environment.pop(name)} was left out of the soak.")
        for name in self._harness.unset_variables:
            target.environment.pop(name, None)
        target.start(
            agent_command(self._interpreter, self._harness.agent_module, str(target.spool))
        )
        while target.probed.tables is None and target.exit_code is None and not self._is_stalled():
            target.follow(0.003)
        target.follow(0.001)
        verify_target(target, allocator)
        assert target.probed.tables is not None
        self._tables = target.probed.tables
        self._recorder = Recorder(target.probed, self._tables, self._interpreter.standard_library)
        self._recorder.stacks.scenario_file = scenario_path
        self._recorder.stacks.has_harness = bool(self._harness.modules)
        self._recording = Recording(
            allocator=allocator.name,
            pid=target.pid,
            allocator_library=os.path.realpath(target.probed.journal.servers["malloc"]),
            allocator_preload=allocator.preload,
            allocator_package=allocator.debian_package,
            allocator_settings=stored_settings(target.environment, allocator.variable_prefixes),
            python_version=self._interpreter.version_text,
            packages=self._interpreter.packages,
            warmup_iterations=options.warmup_iterations,
            memory_limit=options.memory_limit_bytes or memory_limit_bytes(),
            harness_modules=list(self._harness.modules),
            notes=notes,
        )
        orders = {
            "scenario": options.scenario,
            "path": scenario_path,
            "parameters": options.parameters,
            "iterations": options.iterations,
            "seconds": options.duration_seconds if self._has_length else self._harness.most_seconds,
            "threads": options.threads,
            "check_finite": options.check_finite,
            "preload": target.preload,
            "supervisor_pid": os.getpid(),
            "dump_signal": _DUMP_SIGNAL,
            "hidden_paths": self._harness.hidden_paths,
            "harness": self._harness.orders,
        }
        target.probed.send(ORDERS, orders)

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
                raise UsageError(self._scrubber.text(message["message"]))
            if subject == "loaded":
                self._recorder.stacks.scenario_file = message["file"]
            elif subject == "failed":
                self._recording.failure = Failure(**message)
                self._end("failed", f"the scenario raised {message['message'].partition(':')[0]}")
            elif subject == "measured":
                self._question(message)
            elif subject == "inspected" and self._inquiry:
                if problem := message.get("problem"):
                    self._note(f"Inspecting the target raised {problem}, so holders are not known.")
                traced = self._inquiry.file_answer(message)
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
        self._inquiry = open_inquiry(recorder, snapshot, recording.notes)
        # Only a soak that ended well is asked for the few iterations that tracemalloc needs.
        self._tables.request_stop(recording.status != "completed")
        self._target.probed.send(REQUEST, self._inquiry.request(self._options.tracemalloc))
        self._kill_due = time.monotonic() + _INSPECTION_SECONDS

    def _note_children(self) -> None:
        if _procfs.has_children(self._target.pid):
            self._note("The scenario started other processes. Their memory is not in this verdict.")

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._moved > self._options.stall_seconds

    def _watch(self, listener: Listener) -> None:
        now, tables = time.monotonic(), self._tables
        position = (tables.header("started"), tables.header("stage"))
        if position != self._position:
            self._position, self._moved = position, now
        if self._loop_began is None and position[0]:
            self._loop_began, self._activity = now, "soaking"
        memory = _procfs.memory_status(self._target.pid)
        rss_bytes = max(0, memory.get("VmRSS", 0) - tables.header("probe_bytes"))
        if not self._is_measured:
            self._recorder.highest_rss = max(self._recorder.highest_rss, memory.get("VmHWM", 0))
        self._recorder.gpu.follow()
        listener.on_progress(self._progress(now, rss_bytes))
        self._enforce_limits(now, rss_bytes)
        if self._is_measured or self._recording.status:
            return
        seconds = now - (self._loop_began or now)
        if not self._has_length and self._stopper.is_due(
            seconds, position[0], self._used_share(rss_bytes)
        ):
            run = judge(self._save())
            self._log(f"looked after {run.iterations:,} iterations: {run.verdict}")
            if reason := self._stopper.reason_to_stop(run, seconds):
                self._stop("completed", reason)
        elif now >= self._save_due:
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

    def _enforce_limits(self, now: float, rss_bytes: int) -> None:
        limit = self._recording.memory_limit
        share = 1 if self._options.memory_limit_bytes else _DEFAULT_LIMIT_SHARE
        if self._tables.header("journal_broken"):
            raise LeakhuntError(
                f"The probe could not write to {self._target.spool}. Free some space there."
            )
        if self._interruption.count:
            self._stop("interrupted", "it was interrupted")
        if limit and rss_bytes > share * limit and not self._is_measured:
            self._stop("over-limit", f"RSS reached the memory limit of {format_size(limit)}")
            if rss_bytes > 1.05 * share * limit:
                self._kill_due = now
        if self._is_stalled() and not self._inquiry:
            patience = format_duration(self._options.stall_seconds)
            self._end("stalled", f"nothing happened for {patience}")
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._target.pid, _DUMP_SIGNAL)  # faulthandler prints each thread's stack
            self._target.follow(0.3)
            self._kill_due = now
        if now >= self._kill_due or self._interruption.count > 1:
            if not self._is_measured:
                self._recorder.read_target()  # while /proc still knows it
            self._target.kill()

    def _progress(self, now: float, rss_bytes: int) -> Progress:
        options, iterations = self._options, self._position[0]
        seconds = now - (self._loop_began or now)
        shares = []
        if options.iterations:
            shares.append(iterations / options.iterations)
        if options.duration_seconds:
            shares.append(seconds / options.duration_seconds)
        if not self._has_length:
            shares.append(seconds / max(self._stopper.next_look_seconds, LEAST_SECONDS))
        share = min(1.0, max(shares))
        native_bytes, python_bytes = self._tables.heap_bytes()
        return Progress(
            allocator=self._allocator.name,
            activity=self._activity,
            iterations=min(iterations, options.iterations or iterations),
            done_share=share if self._has_length else None,
            seconds_left=seconds * (1 - share) / share if share and seconds else None,
            rss_bytes=rss_bytes,
            native_bytes=native_bytes,
            python_bytes=python_bytes,
        )

    def _explain_exit(self, exit_code: int) -> None:
        recording = self._recording
        self._log(f"exited with status {exit_code}")
        if self._is_finished:
            if exit_code and exit_code != -signal.SIGKILL:
                self._note(f"After the soak, the interpreter shut down with status {exit_code}.")
            return
        if self._inquiry:
            self._note("The target ended while it was being inspected, so holders are not known.")
            return
        if exit_code < 0:
            name = signal.strsignal(-exit_code) or f"signal {-exit_code}"
            hint = ", perhaps by the OOM killer" if exit_code == -signal.SIGKILL else ""
            self._end("crashed", f"the process was ended by a signal ({name}){hint}")
        else:
            self._end("crashed", f"the process exited by itself with status {exit_code}")
        if recording.failure is None and recording.status != "interrupted":
            lines = [
                line
                for line in self._target.output.content().decode(errors="replace").splitlines()
                if not any(path in line for path in self._harness.hidden_paths)
            ]
            begun = self._tables.header("started")
            recording.failure = Failure(
                message=recording.stop_reason,
                details="\n".join(lines[-_OUTPUT_LINES_SHOWN:]),
                iteration=begun - 1 if begun and not self._is_measured else None,
                stage=self._target.probed.journal.stages.get(self._tables.header("stage")),
            )

    def _save(self, is_last: bool = False) -> Recording:
        began = time.monotonic()
        if not self._is_measured:
            self._recorder.read_target()
            read_outputs(self._target.spool, self._recording, self._scrubber.text)
        fill = fill_with_source_lines if is_last else Recorder.fill
        snapshot = fill(self._recorder, self._recording)
        snapshot = self._scrubber.recording(snapshot)
        self._folder.save(snapshot)
        log = self._folder.process_folder(snapshot) / OUTPUT_LOG
        replace_file(log, self._scrubber.output(self._target.output.content()))
        self._listener.on_snapshot(Run(self._folder.manifest, [snapshot]))
        now = time.monotonic()
        self._save_due = now + max(_SAVE_SECONDS, _SAVE_COST_RATIO * (now - began))
        return snapshot
