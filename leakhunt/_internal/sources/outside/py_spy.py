"""Reads Python stacks with py-spy, which under `--nonblocking` never pauses the process."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from ...model.names import foreign_python_frame
from ...model.recording import Frame, Running
from .access import tracing_refusal
from .watched import WatchedProcess

_SAMPLES_PER_SECOND = 50
_MOST_STACKS = 400
_INNERMOST_FRAMES = 40
_MOST_FAILURES = 3
_FRAME = re.compile(r"(.*?) \((.*):(\d+)\)")
_DUMP_SECONDS = 10
_MOST_DUMP_LINES = 60
_INSTALL = "install py-spy: pip install 'leakhunt-profiler[attach]'."


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def dump_python_stacks(pid: int) -> str:
    """Return a process's stacks, even if its GIL is held, or else why they cannot be read."""
    if not (program := find_py_spy()):
        return f"To see where it was, {_INSTALL}"
    try:
        done = subprocess.run(
            [program, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DUMP_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        complaint = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        return f"py-spy could not read its stack: {complaint}"
    # What comes before the threads is the command line, which may hold secrets.
    threads = done.stdout.partition("\n\nThread ")[2]
    return "\n".join(f"Thread {threads}".splitlines()[:_MOST_DUMP_LINES])


class Spy:
    """Samples a process a second at a time, and notes whether its memory grew in that second."""

    def __init__(self, process: WatchedProcess, scratch: Path) -> None:
        self._process = process
        self._output = scratch / f"py-spy-{process.pid}.txt"
        self._program = find_py_spy() if process.recording.python_version else None
        self._sampler: subprocess.Popen[bytes] | None = None
        self._stacks: dict[tuple[Frame, ...], Running] = {}
        self._highest_bytes = 0
        self._failures = 0
        self.turns = 0
        if process.recording.python_version and not self._program:
            process.recording.notes.append(f"To see what it was running while it grew, {_INSTALL}")

    @property
    def is_sampling(self) -> bool:
        return self._sampler is not None

    def begin(self) -> None:
        self.turns += 1
        if self._program is None:
            return
        # Memory has grown only when it passes its highest: a sawtooth's rise is given back.
        self._highest_bytes = max(self._highest_bytes, self._process.private_bytes())
        command = [self._program, "record", "--nonblocking", "--pid", str(self._process.pid)]
        command += ["--duration", "1", "--rate", str(_SAMPLES_PER_SECOND), "--full-filenames"]
        self._sampler = subprocess.Popen(
            [*command, "--format", "raw", "--output", self._output],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def collect(self) -> None:
        """Count the samples, if the second of sampling is over."""
        if self._sampler is None or self._sampler.poll() is None:
            return
        sampler, self._sampler = self._sampler, None
        complaint = sampler.communicate()[1].decode(errors="replace").strip()
        if sampler.returncode or not self._output.exists():
            self._note_failure(complaint.partition("\n")[0])
            return
        self._failures = 0
        has_grown = self._process.private_bytes() > self._highest_bytes
        self._process.watch.growing_seconds += has_grown
        self._process.watch.level_seconds += not has_grown
        for line in self._output.read_text(errors="replace").splitlines():
            self._count(line, has_grown)
        self._output.unlink()
        by_count = sorted(
            self._stacks.items(), key=lambda each: -each[1].while_growing - each[1].while_level
        )
        self._stacks = dict(by_count[:_MOST_STACKS])

    def _note_failure(self, complaint: str) -> None:
        self._failures += 1
        refusal = tracing_refusal()
        if refusal or self._failures == _MOST_FAILURES:
            self._program = None
            reason = refusal or self._process.scrubber.text(complaint)
            self._process.recording.notes.append(f"py-spy could not sample it: {reason}")

    def _count(self, line: str, has_grown: bool) -> None:
        folded, _, count = self._process.scrubber.code(line).rpartition(" ")
        matches = filter(None, map(_FRAME.fullmatch, folded.split(";")[-_INNERMOST_FRAMES:]))
        stack = tuple(foreign_python_frame(each[1], each[2], int(each[3])) for each in matches)
        if stack and count.isdigit():
            running = self._stacks.setdefault(stack, Running([]))
            running.while_growing += int(count) * has_grown
            running.while_level += int(count) * (not has_grown)

    def store(self) -> None:
        """Put the stacks in the recording, in place of its frames."""
        frames: dict[Frame, int] = {}
        for stack, running in self._stacks.items():
            running.stack = [frames.setdefault(frame, len(frames)) for frame in stack]
        self._process.watch.running = list(self._stacks.values())
        self._process.recording.frames = list(frames)

    def stop(self) -> None:
        if self._sampler:
            self._sampler.kill()
            self._sampler.communicate()
            self._sampler = None
