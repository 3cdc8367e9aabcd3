"""Runs on a Dask worker, where it stores the files that it is sent and soaks cells among them.

Each cell gets a copy of its files under a root of its own, at the paths that they have for the
user. Relative paths then hold as they are, and taking the root out of a result gives the user's.
"""

import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from ...allocators.catalogue import find_allocator, profiles
from ...errors import LeakhuntError, UsageError
from ...launch.interpreter import find_interpreter
from ...model.units import MIB
from ...store.folder import MANIFEST, MEMRAY_CAPTURE, PROCESSES
from ...workflows.cells.runners import CellProcess, PlannedCell

MOST_CAPTURE_BYTES = 256 * MIB

_POLL_SECONDS = 0.05
# Dask's nanny sets these, for the worker's sake.
_NANNY_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED")
# However many threads the worker has, a cell has all of its cores.
_ONE_CELL_AT_A_TIME = threading.Lock()


class Need(NamedTuple):
    kind: Literal["leakhunt", "allocator", "python", "path"]
    name: str


@dataclass(frozen=True)
class CellJob:
    cell: PlannedCell
    working_folder: Path
    named: list[Path]  # what the user's paths name, of all that was sent
    files: dict[Path, tuple[str, int]]  # each with its digest and mode
    staying: list[Path]  # too large to send, and so expected here
    tunings: bytes  # the user's own


@dataclass(frozen=True)
class Reply:
    """A worker's answer. With neither files nor an error, the cell has to be sent again."""

    worker: str
    host: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # of its run folder
    error: LeakhuntError | None = None


def _store_of(worker: Any, run_name: str) -> Path:
    """Return the folder for received files. Dask clears it, even after a worker was killed."""
    return Path(os.path.realpath(worker.local_directory), run_name)


def find_missing(_worker: Any, kind: str, name: str) -> str | None:
    try:
        if kind == "allocator":
            find_allocator(name)
        elif kind == "python":
            find_interpreter(name)
        elif kind == "path" and not os.path.exists(name):
            return f"{name} is not there, and is too large to send."
    except UsageError as error:
        return str(error)
    return None


def store(worker: Any, run_name: str, pieces: list[tuple[str, int, bytes]]) -> None:
    """Store pieces of files. Each has its file's digest, an offset, and the bytes that go there."""
    folder = _store_of(worker, run_name)
    folder.mkdir(mode=0o700, exist_ok=True)
    for digest, offset, content in pieces:
        with open(folder / digest, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(content)


def clear(worker: Any, run_name: str) -> None:
    shutil.rmtree(_store_of(worker, run_name), ignore_errors=True)


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)


def _lay_out(job: CellJob, stored: Path, root: Path) -> None:
    def is_linked(path: Path) -> bool:
        """Say whether the path leads into the user's own storage, where nothing may be written."""
        return any(path.is_relative_to(each) for each in links)

    links: list[Path] = []
    for path in sorted(job.staying):
        if not is_linked(path) and not job.working_folder.is_relative_to(path):
            _under(root, path).parent.mkdir(parents=True, exist_ok=True)
            _under(root, path).symlink_to(path)
            links.append(path)
    _under(root, job.working_folder).mkdir(parents=True, exist_ok=True)
    for path, (digest, mode) in job.files.items():
        if not is_linked(path):
            _under(root, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(stored / digest, _under(root, path))
            _under(root, path).chmod(mode)
    for path in job.named:
        if not is_linked(path) and path not in job.files:
            _under(root, path).mkdir(parents=True, exist_ok=True)


def _moved_cell(job: CellJob, root: Path) -> PlannedCell:
    def moved(text: str) -> str:
        path = Path(os.path.normpath(text))
        return f"{root}{text}" if any(map(path.is_relative_to, job.named)) else text

    def each_moved(text: str, separator: str) -> str:
        is_whole = Path(text) in job.named
        return moved(text) if is_whole else separator.join(map(moved, text.split(separator)))

    options = job.cell.soak_options
    parameters = options.parameters
    options = replace(
        options,
        scenario=moved(options.scenario),
        inputs=tuple(Path(moved(str(each))) for each in options.inputs),
        allocators=tuple(map(moved, options.allocators)),
        parameters=parameters and {key: each_moved(each, ",") for key, each in parameters.items()},
        environment={key: each_moved(each, ":") for key, each in options.environment.items()},
    )
    return replace(job.cell, options=options)


def _environment(tunings: Path) -> dict[str, str]:
    """Return the worker's environment, less the settings of its own allocator and thread pools."""
    prefixes = tuple(prefix for profile in profiles().values() for prefix in profile.variables)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) and name not in (*_NANNY_VARIABLES, "LD_PRELOAD")
    }
    return inherited | {"LEAKHUNT_TUNINGS": str(tunings)}


def _run_folder(out: Path, root: Path) -> dict[str, bytes]:
    """Read a run folder, with `root` taken out of its paths. The client draws the reports anew."""
    files = {}
    for path in (out / MANIFEST, *out.glob(f"{PROCESSES}/*/[!.]*")):
        is_json = path.suffix == ".json"
        spelt = msgspec.json.encode(str(root))[1:-1] if is_json else os.fsencode(root)
        files[str(path.relative_to(out))] = path.read_bytes().replace(spelt, b"")
    capture = out / MEMRAY_CAPTURE
    if capture.is_file() and capture.stat().st_size <= MOST_CAPTURE_BYTES:
        files[MEMRAY_CAPTURE] = capture.read_bytes()
    return files


def _soak(job: CellJob, worker: Any, stored: Path, is_wanted: Callable[[], bool]) -> Reply:
    reply = Reply(worker.address, socket.gethostname())
    with tempfile.TemporaryDirectory(dir=stored.parent, ignore_cleanup_errors=True) as scratch:
        root, out, tunings = (Path(scratch, name) for name in ("root", "out", "tunings.toml"))
        _lay_out(job, stored, root)
        tunings.write_bytes(job.tunings)
        process = CellProcess(
            _moved_cell(job, root),
            out,
            sorted(os.sched_getaffinity(0)),
            _under(root, job.working_folder),
            _environment(tunings),
        )
        while not process.has_ended and is_wanted():
            time.sleep(_POLL_SECONDS)
        error = process.finish()
        if not is_wanted():
            return reply
        if error:
            return replace(reply, error=type(error)(str(error).replace(str(root), "")))
        return replace(reply, files=_run_folder(out, root))


def run_job(run_name: str, pickled: bytes) -> bytes:
    from distributed import get_worker

    worker, job = get_worker(), pickle.loads(pickled)
    task, stored = worker.state.tasks[worker.get_current_task()], _store_of(worker, run_name)

    def is_wanted() -> bool:
        """Say whether to go on. Dask cannot stop a task's thread, so the task has to ask."""
        return task.state != "cancelled" and worker.status.name not in ("closing", "closed")

    # A worker may have been replaced by another at the same address.
    has_files = all((stored / digest).exists() for digest, _ in job.files.values())
    while has_files and is_wanted():
        if _ONE_CELL_AT_A_TIME.acquire(timeout=_POLL_SECONDS):
            try:
                return pickle.dumps(_soak(job, worker, stored, is_wanted))
            finally:
                _ONE_CELL_AT_A_TIME.release()
    return pickle.dumps(Reply(worker.address))
