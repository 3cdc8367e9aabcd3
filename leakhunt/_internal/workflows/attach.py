"""An attachment: a process that is already running, watched from outside into a run folder."""

import contextlib
import shlex
import tempfile
import time
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.watched import rss_of
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.model.launch import Launch, TreeReading
from leakhunt._internal.model.recording import Recording, Run
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.options.attach import AttachOptions
from leakhunt._internal.options.repeating import repeating_attach
from leakhunt._internal.privacy.stored import Privacy
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.session.tree_memory import add_tree_reading
from leakhunt._internal.sources.cgroup import memory_limit_bytes, read_cgroup
from leakhunt._internal.sources.outside.access import find_process, reading_refusal
from leakhunt._internal.sources.outside.memray import capture_with_memray, check_memray
from leakhunt._internal.sources.outside.watched import WatchedProcess
from leakhunt._internal.store.folder import MEMRAY_CAPTURE
from leakhunt._internal.store.saving import LastingFolder, SavePace
from leakhunt._internal.workflows.outcome import Outcome, conclude_run, fresh_folder, new_manifest
from leakhunt._internal.workloads.attached import WatchedTree

_POLL_SECONDS = 0.05
_TREE_READING_SECONDS = 0.5
_SAVE_SECONDS = 2.0
_REMARK_SECONDS = 30.0


class _Attachment:
    def __init__(
        self, options: AttachOptions, root: WatchedProcess, scratch: Path, listener: Listener
    ) -> None:
        self._options = options
        self._listener = listener
        manifest = new_manifest(
            shlex.join(root.recording.command), repeating_attach(options, root.pid)
        )
        self._launch = Launch(allocator=root.recording.allocator, pid=root.pid)
        manifest.launches.append(self._launch)
        path = options.out or fresh_folder(root.recording.name)
        self.folder = LastingFolder(path, manifest, listener.on_remark)
        self.tree = WatchedTree(root, self._launch, scratch)
        self._memory_limit = memory_limit_bytes(root.pid)
        self._began = time.monotonic()
        self._reading_due = 0.0
        self._pace = SavePace(_SAVE_SECONDS)
        self._remark_due = _REMARK_SECONDS

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _read_tree(self) -> None:
        self._reading_due = self._seconds + _TREE_READING_SECONDS
        read = [each for each in self.tree.living if each.watch.totals.seconds]
        sizes = [(int(rss_of(each.watch.totals)[-1]), each.recording.pss) for each in read]
        rss, pss = sum(rss for rss, _ in sizes), sum(pss or rss for rss, pss in sizes)
        cgroup = read_cgroup(pid=self.tree.root.pid)
        if read:
            reading = TreeReading(round(self._seconds, 3), len(read), pss, rss, cgroup)
            add_tree_reading(self._launch, reading)
        if self._seconds >= self._remark_due:
            self._remark_due += _REMARK_SECONDS
            left = format_duration(max(1, round(self._options.duration_seconds - self._seconds)))
            self._listener.on_remark(f"{left} left; PSS {format_size(pss)}, RSS {format_size(rss)}")

    def save(self) -> list[Recording]:
        with self._pace.saving():
            recordings = self.tree.recordings()
            for each in recordings:
                each.allocator, each.memory_limit = self._launch.allocator, self._memory_limit
            self.folder.save_all(recordings, keep=[])
        return recordings

    def watch(self, interruption: Interruption) -> None:
        while True:
            self.tree.follow()
            if interruption.count or self.tree.ending:
                break
            if self._seconds >= self._reading_due:
                self._read_tree()
            if self._seconds >= self._options.duration_seconds:
                break
            if self._pace.is_due or not self.folder.manifest.processes:
                self.tree.store_samples()
                self.save()
            time.sleep(_POLL_SECONDS)
        self.tree.stop_sampling()
        self.tree.store_samples()

    def track_with_memray(self, interruption: Interruption) -> None:
        """After the watch, since memray's own memory and threads would show in it."""
        root = self.tree.root
        complaint: str | None = "the watch ended early."
        if not (interruption.count or self.tree.ending):
            self.save()
            try:
                check_memray(root)  # it may be another program by now
                complaint = capture_with_memray(
                    root,
                    self.folder.path / MEMRAY_CAPTURE,
                    self._options.memray_seconds,
                    lambda: bool(interruption.count),
                )
            except UsageError as error:
                complaint = " ".join(str(error).split())
        if complaint:
            root.recording.notes.append(f"memray gave no stacks: {root.scrubber.text(complaint)}")

    def conclude(self, is_interrupted: bool) -> None:
        launch = self._launch
        launch.status = "interrupted" if is_interrupted else "completed"
        launch.stop_reason = self.tree.ending or "it reached its length"
        if is_interrupted:
            launch.stop_reason = "it was interrupted"
        for process in (self.tree.root, *self.tree.living):
            process.recording.status = launch.status
            process.recording.stop_reason = launch.stop_reason


def _open(pid: int, keeps_private: bool) -> WatchedProcess:
    try:
        return WatchedProcess(pid, Privacy(keeps_private, {}))
    except PermissionError as error:
        raise UsageError(reading_refusal(pid)) from error
    except OSError as error:
        raise UsageError(f"Process {pid} has just ended. Give one that is running.") from error


def _announce(options: AttachOptions, root: WatchedProcess, listener: Listener) -> None:
    if root.pid != options.pid:
        listener.on_remark(f"{options.pid} is a thread of process {root.pid}.")
    listener.on_remark(
        f"Watching process {root.pid} and its children for "
        f"{format_duration(options.duration_seconds)}. Ctrl-C ends the watch sooner, with a "
        "report, and leaves the process running."
    )
    if options.memray:
        listener.on_remark(
            f"Then memray will track it for {options.memray_seconds} s. That pauses it briefly, "
            "loads memray into it for good, and slows it while it is tracked."
        )


def attach(options: AttachOptions, listener: Listener | None = None) -> Outcome:
    """Wrong input and refused permission raise before anything is written."""
    listener = listener or Listener()
    root = _open(find_process(options.pid), options.keeps_private)
    with contextlib.ExitStack() as stack:
        try:
            if options.memray:
                check_memray(root)
            interruption = stack.enter_context(Interruption())
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="leakhunt-")))
            attachment = _Attachment(options, root, scratch, listener)
        except UsageError:
            root.close()
            raise
        with contextlib.closing(attachment.tree):
            _announce(options, root, listener)
            attachment.watch(interruption)
            if options.memray:
                attachment.track_with_memray(interruption)
            attachment.conclude(bool(interruption.count))
            run = Run(attachment.folder.manifest, attachment.save())
        return conclude_run(attachment.folder, run, listener)
