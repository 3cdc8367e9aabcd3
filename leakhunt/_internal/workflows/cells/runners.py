"""Runs cells, which are independent soaks, in turn or side by side on this machine."""

import ctypes
import functools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from ...errors import LeakhuntError
from ...judge.gate.budgets import Budgets
from ...judge.gate.gate import GateStopper
from ...judge.stopping import Stopper
from ...launch.cores import confine_threads
from ...launch.interpreter import find_interpreter
from ...launch.signals import Interruption
from ...options.soak import RunOptions, SoakOptions
from ...paths import PACKAGE
from ...session.listener import Listener, Progress
from ...store.folder import CELLS
from ...workloads.scenario import Harness
from ..allocators import choose_allocators
from ..run import run
from ..soak import soak

Say = Callable[[str], None]
_LONGEST_FOLDER_NAME = 60  # at four bytes a letter, within a file system's 255
_PR_SET_PDEATHSIG = 1
_ABANDONED = signal.SIGHUP  # sent to a cell's process when its parent dies or gives it up
_PINNING_SECONDS = 1.0
_STOPPING_SECONDS = 15
# The added path lets a leakhunt that runs from a checkout import itself.
_START = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main()"
_POLL_SECONDS = 0.05


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", unicodedata.normalize("NFC", text)[-_LONGEST_FOLDER_NAME:])


def cell_folder(name: str, allocator: str) -> str:
    return f"{CELLS}/{folder_name(name)}/{folder_name(allocator)}"


@dataclass(frozen=True)
class PlannedCell:
    """One scenario or command under one allocator, which needs nothing from any other cell."""

    name: str
    folder: str  # relative to the plan's folder
    options: SoakOptions | RunOptions
    budgets: Budgets | None  # None if it is only soaked, and not gated
    sent: tuple[Path, ...] = ()  # files that it needs, beyond those that its source names

    @property
    def allocator(self) -> str:
        return self.options.allocators[0]

    @property
    def soak_options(self) -> SoakOptions:
        """Return a scenario's options. A command is never sent elsewhere, or fingerprinted."""
        assert isinstance(self.options, SoakOptions)
        return self.options

    @property
    def label(self) -> str:
        return f"{self.name} under {self.allocator}"


class CellEnding(NamedTuple):
    """How a cell ended. Unless there is an error, its run folder has been written."""

    cell: PlannedCell
    error: LeakhuntError | None = None
    is_contended: bool = False
    host: str = ""  # the Dask worker's


@dataclass(frozen=True)
class RunContext:
    """What a runner needs for one pass through the cells."""

    folder: Path
    listener: Listener
    interruption: Interruption
    announce: Callable[[PlannedCell], None]


def soak_cell(cell: PlannedCell, out: Path, listener: Listener) -> LeakhuntError | None:
    budgets, options = cell.budgets, replace(cell.options, out=out)
    new_stopper = functools.partial(GateStopper, budgets) if budgets else Stopper
    try:
        if isinstance(options, RunOptions):
            run(options.until_decided(new_stopper), listener)
        else:
            soak(options, listener, Harness(new_stopper=new_stopper))
    except LeakhuntError as error:
        return error
    except Exception:  # a bug that one cell meets must not stop the others
        return LeakhuntError(f"leakhunt itself failed:\n{traceback.format_exc()}")
    return None


class CellRunner:
    """Runs cells in turn, in this process. Its subclasses run them elsewhere."""

    runs_in_turn = True

    def __init__(self) -> None:
        self._pythons: set[str | None] = set()

    def allocators_for(self, options: SoakOptions, say: Say) -> list[str]:
        """Return the allocators' names. Raise if one of them or the interpreter is missing."""
        names = [each.name for each in choose_allocators(options.allocators, say)]
        if options.python not in self._pythons:
            find_interpreter(options.python)
            self._pythons.add(options.python)
        return names

    def check(self, cells: list[PlannedCell]) -> None:
        """Raise if any of the cells could not be run."""

    def run(self, cells: list[PlannedCell], context: RunContext) -> Iterator[CellEnding]:
        """Yield each cell's ending. After an interruption, start no more cells."""
        for cell in cells:
            if context.interruption.count:
                return
            context.announce(cell)
            yield CellEnding(cell, soak_cell(cell, context.folder / cell.folder, context.listener))


@dataclass(frozen=True)
class Scheduling:
    """How cells are run. Nothing here changes a soak's result."""

    runner: CellRunner = field(default_factory=CellRunner)
    resumes: bool = False
    sent: tuple[Path, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.runner.runs_in_turn and not self.resumes


class CellProcess:
    """Supervises a cell in a child process, which stops when the thread that made it ends."""

    def __init__(
        self,
        cell: PlannedCell,
        out: Path,
        cores: list[int],
        working_folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        # These are files, since a pipe would have to be served while the cell runs.
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as orders:
            pickle.dump((os.getpid(), cell, out, cores), orders)
            orders.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, PACKAGE.parent],
                stdin=orders,
                stdout=self._answer,
                cwd=working_folder,
                env=environment,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        """Act as Ctrl-C does: one call keeps what was measured, and a second does not wait."""
        self._process.terminate()

    def finish(self) -> LeakhuntError | None:
        """Stop the process if it still runs. Return an error if it left no run folder."""
        self._process.send_signal(_ABANDONED)
        with self._answer:
            if status := self._process.wait():
                how = signal.strsignal(-status) if status < 0 else f"status {status}"
                return LeakhuntError(f"The process that supervised it ended early ({how}).")
            self._answer.seek(0)
            error: LeakhuntError | None = pickle.load(self._answer)
            return error


class _CorePinner(Listener):
    """Keeps the workload's threads on the cell's cores, as new ones appear."""

    def __init__(self, label: str, cores: list[int]) -> None:
        self._label, self._cores = label, cores
        self._due = 0.0

    def on_progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PINNING_SECONDS
            for child in psutil.Process().children():
                confine_threads(child.pid, self._cores)

    def on_remark(self, text: str) -> None:
        print(f"{self._label}: {text}", file=sys.stderr)


def _stop_at_once(*_: object) -> None:
    """Stop as a double Ctrl-C does, since SIGKILL would leave the scenario's children running."""
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(_STOPPING_SECONDS)  # it may be building an environment, and not listening
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)


def main() -> None:
    with open(os.dup(1), "wb") as answer, Interruption():
        os.dup2(2, 1)
        parent_pid, cell, out, cores = pickle.load(sys.stdin.buffer)
        signal.signal(_ABANDONED, _stop_at_once)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_ABANDONED))
        if os.getppid() == parent_pid:
            confine_threads(os.getpid(), cores)
            pickle.dump(soak_cell(cell, out, _CorePinner(cell.label, cores)), answer)


def share_out(cores: list[int], jobs: int) -> list[list[int]]:
    """Split the cores equally, since a thread pool's size and memory follow their number."""
    each = len(cores) // jobs
    return [cores[at * each : (at + 1) * each] for at in range(jobs)]


class ParallelRunner(CellRunner):
    """Runs cells side by side, each in a process and on cores of its own."""

    runs_in_turn = False

    def __init__(self, jobs: int) -> None:
        super().__init__()
        self._jobs = jobs

    def run(self, cells: list[PlannedCell], context: RunContext) -> Iterator[CellEnding]:
        if len(cells) < 2:
            yield from super().run(cells, context)
            return
        free = share_out(sorted(os.sched_getaffinity(0)), min(self._jobs, len(cells)))
        waiting = deque(cells)
        running: dict[CellProcess, tuple[PlannedCell, list[int]]] = {}
        forwarded = 0
        try:
            while running or (waiting and not context.interruption.count):
                while free and waiting and not context.interruption.count:
                    cell, cores = waiting.popleft(), free.pop()
                    context.announce(cell)
                    running[CellProcess(cell, context.folder / cell.folder, cores)] = cell, cores
                if forwarded < context.interruption.count:
                    forwarded += 1
                    for process in running:
                        process.interrupt()
                time.sleep(_POLL_SECONDS)
                for process in [each for each in running if each.has_ended]:
                    cell, cores = running.pop(process)
                    free.append(cores)
                    error = process.finish()
                    if not (error and forwarded):  # else the interruption came as it started
                        yield CellEnding(cell, error, is_contended=True)
        finally:
            for process in running:
                process.finish()


def local_runner(jobs: int, say: Say) -> CellRunner:
    if jobs > (cores := len(os.sched_getaffinity(0))):
        say(f"--jobs is {jobs}, but each needs a core, so cells run {cores} at a time.")
    return ParallelRunner(min(jobs, cores)) if min(jobs, cores) > 1 else CellRunner()
