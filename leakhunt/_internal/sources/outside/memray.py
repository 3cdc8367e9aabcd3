"""Has memray track a running process for a while: the one thing in `attach` that enters it."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ...errors import UsageError
from ...model.names import foreign_python_frame
from ...model.recording import Frame, Recording, Site, Survivors
from ...store.folder import replace_file
from .. import procfs
from .access import owner_of, status_of, tracing_refusal
from .watched import WatchedProcess

_POLL_SECONDS = 0.1
# The debugger waits for the process to allocate, which an idle one may never do.
_DEBUGGER_SECONDS = 30.0
# For the process to take the GIL and write out its capture.
_WRITING_SECONDS = 20.0
_MOST_STACKS = 2000
_FIRST_WITHOUT_DEBUGGER = (3, 14)


def _import_folders(process: WatchedProcess) -> Iterator[Path]:
    """Guess where its Python imports from, without running what may be another user's program."""
    here, environment = Path(f"/proc/{process.pid}/cwd"), process.environment
    yield from (here / each for each in environment.get("PYTHONPATH", "").split(":"))
    packages = (re.match(r".*/(site|dist)-packages", path) for path in process.mapped_files)
    yield from {Path(each[0]) for each in packages if each}
    program = process.command[0]
    program = shutil.which(program, path=environment.get("PATH")) or program
    environments = [(here / program).parent.parent, Path(environment.get("VIRTUAL_ENV", "/"))]
    if not (environments[0] / "pyvenv.cfg").exists():
        environments += [Path(environment.get("HOME", "/"), ".local"), Path("/usr/local")]
    for prefix in environments:
        for version in (process.recording.python_version, "3"):
            yield from prefix.glob(f"lib*/python{version}/*-packages")


def _needs_debugger(process: WatchedProcess) -> bool:
    version = tuple(map(int, process.recording.python_version.split(".")))
    return version < _FIRST_WITHOUT_DEBUGGER or version != sys.version_info[:2]


def _collects_interrupts(pid: int) -> bool:
    """Tell whether it could swallow the SIGINT with which an interrupted debugger halts it."""
    is_blocked = int(status_of(pid).get("SigBlk", "0"), 16) >> (signal.SIGINT - 1) & 1
    waits = (procfs.read_text(f"/proc/{each}/wchan") for each in procfs.thread_names(pid))
    return bool(is_blocked) or any("sigtimedwait" in each for each in waits)


def _shortcomings(process: WatchedProcess) -> Iterator[str]:
    if not process.recording.python_version:
        yield "It must be a Python process. If Python is one of its children, give that one's pid."
        return
    if importlib.util.find_spec("memray") is None:
        yield "leakhunt needs memray beside it: pip install 'leakhunt-profiler[attach]'."
    if not any(os.path.isdir(folder / "memray") for folder in _import_folders(process)):
        yield "The process must be able to import memray. Install it in that environment."
    if _needs_debugger(process) and not (shutil.which("gdb") or shutil.which("lldb")):
        yield "memray enters it with gdb or lldb. On Debian: apt-get install gdb."
    if _needs_debugger(process) and _collects_interrupts(process.pid):
        yield "It blocks SIGINT or waits for signals, so a debugger might not leave it safely."
    if refusal := tracing_refusal():
        yield f"Tracing is not allowed: {refusal}"
    status = status_of(process.pid)
    if status.get("TracerPid", "0") != "0" or status.get("State", "").startswith("T"):
        yield "It is stopped, or a debugger has it. Let it run free first."
    if any(
        os.path.realpath(f"/proc/{process.pid}/ns/{name}").rpartition("/")[2]
        != os.readlink(f"/proc/self/ns/{name}")
        for name in ("mnt", "net")
    ):
        yield (
            "It must share leakhunt's files and loopback. Run leakhunt in its container, or under "
            f"`nsenter --all --target {process.pid}`."
        )


def check_memray(process: WatchedProcess) -> None:
    if shortcomings := list(_shortcomings(process)):
        lines = "".join(f"\n  - {each}" for each in shortcomings)
        raise UsageError(f"--memray cannot track process {process.pid}:{lines}")


def _order(process: WatchedProcess, *arguments: str) -> str | None:
    """Run a command of memray's on the process, and return its complaint, if any.

    A debugger that is ended by SIGTERM or SIGKILL leaves its breakpoints behind, and the first one
    kills the process. So it has a session of its own, and is only ever interrupted.
    """
    debugger = "gdb" if shutil.which("gdb") else "lldb"
    method = debugger if _needs_debugger(process) else "auto"
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "memray", *arguments, "--method", method, str(process.pid)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as memray:
        said, is_late = None, False
        while said is None:
            try:
                said = memray.communicate(timeout=_DEBUGGER_SECONDS)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                is_late = True
                with contextlib.suppress(psutil.Error):
                    parent = psutil.Process(memray.pid)
                    for each in parent.children() or [parent]:
                        each.send_signal(signal.SIGINT)
    if is_late and memray.returncode:
        return f"the process did not answer in {_DEBUGGER_SECONDS:g} s. It may be idle."
    return " ".join(said.split())[-300:] if memray.returncode else None


def _is_tracked(process: WatchedProcess, capture: Path) -> bool:
    return process.is_there and str(capture) in procfs.descriptor_targets(process.thread).values()


def _track(
    process: WatchedProcess, capture: Path, seconds: int, is_interrupted: Callable[[], bool]
) -> str | None:
    # With a duration, the process stops by itself even if leakhunt is killed. Python's small
    # objects are not traced, which would slow a busy service many times over.
    flags = ["--aggregate", "--no-compress", f"--duration={seconds}"]
    # memray's native unwinding can deadlock under another allocator.
    flags += ["--native"] * (not process.recording.allocator_library)
    complaint = None
    try:
        complaint = _order(process, "attach", *flags, f"--output={capture}")
        began = time.monotonic()
        while _is_tracked(process, capture) and not is_interrupted():
            if time.monotonic() > began + seconds + _WRITING_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
        process.watch.memray_seconds = max(1, min(seconds, round(time.monotonic() - began)))
    finally:
        # The timer may have come first, and then there is nothing left to detach.
        refusal = _order(process, "detach") if _is_tracked(process, capture) else None
        if refusal and _is_tracked(process, capture):
            complaint = f"{refusal} It stops tracking by itself {seconds} s after it began."
    return complaint


def _file_stacks(capture: Path, recording: Recording) -> str:
    """Add the capture's stacks to the recording, and return the command line that it holds."""
    import memray

    is_native = not recording.allocator_library
    frames = {frame: at for at, frame in enumerate(recording.frames)}
    with memray.FileReader(capture) as reader:
        command_line: str = reader.metadata.command_line
        kept = sorted(reader.get_leaked_allocation_records(), key=lambda each: -each.size)
        for number, each in enumerate(kept[:_MOST_STACKS]):
            calls = each.hybrid_stack_trace() if is_native else each.stack_trace()
            stack = [
                foreign_python_frame(function, file, line)
                if not is_native or file.endswith(".py") or (line and file.startswith("<"))
                else Frame(function, library=os.path.basename(file))
                for function, file, line in reversed(calls)
            ]
            # Outside the first Python frame there is only the interpreter's start.
            del stack[: next((at for at, frame in enumerate(stack) if not frame.library), 0)]
            blocks = max(1, each.n_allocations)
            recording.sites.append(
                Site(
                    id=number,
                    kind="mmap" if each.allocator == memray.AllocatorType.MMAP else "native",
                    stage=None,
                    stack=[frames.setdefault(frame, len(frames)) for frame in stack],
                    survivors=Survivors([-1], [round(each.size / blocks)], [blocks], [0]),
                )
            )
    recording.frames = list(frames)
    return command_line


def capture_with_memray(
    process: WatchedProcess, kept_as: Path, seconds: int, is_interrupted: Callable[[], bool]
) -> str | None:
    """Add what was allocated and not freed to the recording. Return a complaint, if any."""
    with tempfile.TemporaryDirectory(prefix="leakhunt-memray-") as scratch:
        if os.geteuid() == 0:
            os.chown(scratch, owner_of(process.pid), -1)
        capture = Path(scratch).resolve() / kept_as.name
        if complaint := _track(process, capture, seconds, is_interrupted):
            return complaint
        try:
            with open(os.open(capture, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                content = file.read()
            line = _file_stacks(capture, process.recording)
        except (OSError, RuntimeError) as error:
            return f"its capture cannot be read ({error}). Use one version of it on both sides."
    if line and not process.privacy.keeps_private:
        # In the capture's header the line is ended by a null, so it may change in length.
        stored = " ".join(process.recording.command)
        content = content.replace(os.fsencode(f"{line}\0"), os.fsencode(f"{stored}\0"), 1)
    replace_file(kept_as, content)
    return None
