"""Writes and reads a run folder, and saves elsewhere when the folder cannot be written.

It holds `run.json`, and a folder under `processes/` for each process and exec.
"""

import contextlib
import itertools
import os
import re
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import LeakhuntError, UsageError
from ..model.recording import FORMAT, Manifest, Recording, Run
from ..pacing import UsualPace
from ..user_files import MOST_GENERATED_BYTES
from .consistency import find_inconsistency, find_manifest_flaw
from .migrations import RecordingOfFormat1, upgrade_run

MANIFEST = "run.json"
RECORDING = "recording.json"
RESULT = "result.json"
REPORT = "report.html"
MEMRAY_CAPTURE = "memray.bin"
OUTPUT_LOG = "output.log"
MONITOR_PID = "monitor.pid"
MONITOR_LOG = "monitor.log"
INSPECTION_REQUEST = "inspect.request"
PROCESSES = "processes"
CELLS = "cells"  # in a plan's folder, where its run folders are

# A pid may come round again. Without a bound, a small manifest could be read for ever.
_MOST_MENTIONS = 100

_Stored = TypeVar("_Stored")

# Saving a large recording must not take the workload's cores.
_USUAL_COST_RATIO = 25
# A kill loses all since the last save, so past this pause saving may take a larger share.
_LONGEST_USUAL_PAUSE_SECONDS = 6.0
_LEAST_COST_RATIO = 5
_SETTLED_COST_RATIO = 200  # once such a pause is a small part of the run


class Versioned(msgspec.Struct):
    format: int


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, so that a reader or a crash never sees a part of it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # it may have vanished
        partial.unlink(missing_ok=True)  # it may be a link
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise LeakhuntError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another folder."
        ) from error


class RunFolder:
    """A run folder that is being written."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self._trees: dict[int, dict[str, Recording]] = {}
        self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
        own_names = MANIFEST, RESULT, REPORT, MEMRAY_CAPTURE, PROCESSES
        if taken := [name for name in own_names if (path / name).exists()]:
            held = "a run" if MANIFEST in taken else taken[0]
            raise UsageError(f"{path} already holds {held}. Choose another --out, or remove it.")
        try:
            (path / PROCESSES).mkdir(parents=True)
            (path / MANIFEST).write_bytes(self.manifest_file()[MANIFEST])
        except OSError as error:
            self.discard()
            raise UsageError(
                f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
            ) from error

    def manifest_file(self) -> dict[str, bytes]:
        return {MANIFEST: msgspec.json.format(msgspec.json.encode(self.manifest))}

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write files by their paths in the folder, in their order."""
        for name, content in files.items():
            replace_file(self.path / name, content)

    def remove(self, relative_folder: str) -> None:
        shutil.rmtree(self.path / relative_folder, ignore_errors=True)

    def save_tree(self, tree: int, recordings: list[Recording]) -> list[str]:
        """Replace all that was saved of one tree. Return each recording's folder."""
        before = set(self._trees.pop(tree, ()))
        taken = {name for each in self._trees.values() for name in each}
        named: dict[str, Recording] = {}
        for recording in recordings:
            recording.tree = tree
            # A pid may come round again, or be given out by two machines.
            stem = f"{recording.pid}-{recording.exec_number}"
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            free_name = next(each for each in names if each not in taken and each not in named)
            named[free_name] = recording
        self._trees[tree] = named
        self.manifest.processes = [name for each in self._trees.values() for name in each]
        files = {f"{PROCESSES}/{n}/{RECORDING}": msgspec.json.encode(it) for n, it in named.items()}
        self.write(files | self.manifest_file())
        for name in before - named.keys():
            self.remove(f"{PROCESSES}/{name}")
        return [f"{PROCESSES}/{name}" for name in named]

    @property
    def run(self) -> Run:
        """Return all that has been saved so far."""
        return Run(self.manifest, [it for each in self._trees.values() for it in each.values()])

    def discard(self) -> None:
        """Remove what this run wrote, and nothing that was there before."""
        shutil.rmtree(self.path / PROCESSES, ignore_errors=True)
        with contextlib.suppress(OSError):  # something else has been put there
            (self.path / MANIFEST).unlink(missing_ok=True)
            for folder in self._created:
                folder.rmdir()


def is_run_folder(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST)


def stored_file(folder: Path, relative_path: str) -> Path:
    """Return the path of a stored file, refusing pipes and links that lead out of the folder."""
    path = folder / relative_path
    is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
    if not (is_inside and os.path.isfile(path)):
        raise UsageError(f"{path} is missing, or is not a file of the run. Copy the whole folder.")
    if path.stat().st_size > MOST_GENERATED_BYTES:
        raise damaged(path, f"it is larger than {MOST_GENERATED_BYTES >> 20} MiB")
    return path


def check_plain(folder: Path) -> None:
    """Refuse a folder with links before work resumes in it, since writes would follow them."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            found = path.lstat()
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
                raise UsageError(
                    f"{path} is a link or a special file, which leakhunt never writes. "
                    "Remove it, or choose another --out."
                )


def damaged(path: Path, flaw: object) -> UsageError:
    return UsageError(f"{path} is damaged ({flaw}). Copy it again.")


def read_stored(folder: Path, relative_path: str, stored_type: type[_Stored]) -> _Stored:
    path = stored_file(folder, relative_path)
    try:
        return msgspec.json.decode(path.read_bytes(), type=stored_type)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, error) from error


def check_format(path: Path, stored_format: int, newest: int = FORMAT) -> None:
    if stored_format > newest:
        raise UsageError(
            f"{path} has format {stored_format}, and this leakhunt reads up to {newest}. "
            "Upgrade leakhunt to open it."
        )


def _read_manifest(folder: Path) -> Manifest:
    if not is_run_folder(folder):
        problem = f"has no {MANIFEST}" if os.path.exists(folder) else "does not exist"
        remedy = "Give the folder that `leakhunt soak` wrote."
        if os.path.exists(folder / REPORT):
            remedy = f"If compare or bisect wrote it, open its {REPORT}, or give a run inside it."
        raise UsageError(f"{folder} {problem}. {remedy}")
    check_format(folder / MANIFEST, read_stored(folder, MANIFEST, Versioned).format)
    manifest = read_stored(folder, MANIFEST, Manifest)
    if not manifest.processes:
        raise UsageError(f"{folder} holds no recording: the run ended as it began. Soak again.")
    for name, count in Counter(manifest.processes).items():
        if count > _MOST_MENTIONS or not re.fullmatch(r"[\w-]+", name):
            raise damaged(folder / MANIFEST, f"{name!r} is not one process of its own")
    return manifest


def load_run(folder: Path) -> Run:
    if not os.path.isdir(folder) and os.path.lexists(folder) and is_run_folder(folder.parent):
        folder = folder.parent
    manifest = _read_manifest(folder)
    paths = [f"{PROCESSES}/{name}/{RECORDING}" for name in manifest.processes]
    stored_type = RecordingOfFormat1 if manifest.format == 1 else Recording
    run = upgrade_run(Run(manifest, [read_stored(folder, each, stored_type) for each in paths]))
    for relative_path, recording in zip(paths, run.recordings, strict=True):
        if flaw := find_inconsistency(recording):
            raise damaged(folder / relative_path, flaw)
    if flaw := find_manifest_flaw(manifest, run.recordings):
        raise damaged(folder / MANIFEST, flaw)
    return run


def pause_between_saves(least_seconds: float, cost_seconds: float) -> float:
    usual = min(_LONGEST_USUAL_PAUSE_SECONDS, _USUAL_COST_RATIO * cost_seconds)
    return max(least_seconds, usual, _LEAST_COST_RATIO * cost_seconds)


class SavePace(UsualPace):
    def __init__(self, least_seconds: float = 3.0, is_due: bool = False) -> None:
        super().__init__(least_seconds, _LEAST_COST_RATIO, _SETTLED_COST_RATIO)
        self._due = 0.0 if is_due else time.monotonic() + least_seconds

    def _usual_rest_seconds(self, usual_seconds: float) -> float:
        young_seconds = pause_between_saves(self._least_seconds, usual_seconds)
        return max(young_seconds, super()._usual_rest_seconds(usual_seconds))


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    # The manifest goes last, so that it never names what is not yet there.
    for name in sorted(files, key=lambda name: name == MANIFEST):
        replace_file(folder / name, files[name])


def _rescue(files: Mapping[str, bytes]) -> Path | None:
    for parent in (None, "/dev/shm"):
        with contextlib.suppress(OSError):
            fallback = Path(tempfile.mkdtemp(prefix="leakhunt-rescued-", dir=parent))
            try:
                _write_all(fallback, files)
                return fallback
            except LeakhuntError:
                shutil.rmtree(fallback, ignore_errors=True)
    return None


def _whereabouts(fallback: Path | None) -> str:
    if fallback is None:
        return "No temporary folder has room for what was measured, either."
    return f"What was measured is kept in {fallback}."


def save_or_rescue(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files. If they had to go elsewhere, raise an error that says where."""
    try:
        _write_all(folder, files)
    except LeakhuntError as error:
        raise LeakhuntError(f"{error} {_whereabouts(_rescue(files))}") from error


class LastingFolder(RunFolder):
    """A run folder whose saving never raises, so that a full disk ends no soak or service.

    While the folder cannot be written, a temporary one stands in. If it vanishes, it is made again.
    """

    def __init__(self, path: Path, manifest: Manifest, say: Callable[[str], None]) -> None:
        super().__init__(path, manifest)
        self.trouble: str | None = None  # why the last save is not in the folder, and where it is
        self._say = say
        self._files: dict[str, bytes] = {}
        self._fallback: Path | None = None
        self._unwanted: list[str] = []
        self._error = ""

    def write(self, files: Mapping[str, bytes]) -> None:
        # The recordings of processes that have ended are the same in every save.
        files = {name: each for name, each in files.items() if each != self._files.get(name)}
        self._files |= files
        has_vanished = not (self.trouble or os.path.exists(self.path / MANIFEST))
        if has_vanished or self.trouble:
            files = self._files = self._files | self.manifest_file()
        try:
            _write_all(self.path, files)
        except LeakhuntError as error:
            self._use_fallback(error)
            return
        if has_vanished:
            self._say(f"{self.path} had vanished, and has been written again.")
        elif self.trouble:
            self._say(f"{self.path} can be written again, and holds all that was measured.")
        self._drop_fallback()
        for folder in self._unwanted:
            if not any(name.startswith(f"{folder}/") for name in self._files):
                super().remove(folder)
        self._unwanted.clear()

    def remove(self, relative_folder: str) -> None:
        if self.trouble:  # the manifest that is there still names it
            self._unwanted.append(relative_folder)
        else:
            super().remove(relative_folder)
        for name in [each for each in self._files if each.startswith(f"{relative_folder}/")]:
            del self._files[name]

    def _drop_fallback(self) -> None:
        if self._fallback:
            shutil.rmtree(self._fallback, ignore_errors=True)
        self._fallback = self.trouble = None

    def _use_fallback(self, error: LeakhuntError) -> None:
        self._files |= self.manifest_file()
        self._error = self._error if self.trouble else str(error)
        if self._fallback:
            with contextlib.suppress(LeakhuntError):
                _write_all(self._fallback, self._files)
                return
        # One that has filled up still holds an earlier save, so only a better one replaces it.
        if fallback := _rescue(self._files):
            self._drop_fallback()
            self._fallback = fallback
        trouble = f"{self._error} {_whereabouts(fallback)}"
        if trouble != self.trouble:
            self._say(trouble)
        self.trouble = trouble
