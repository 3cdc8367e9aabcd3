"""The run folder: `run.json`, and a folder under `processes/` for each process and exec."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec

from leakhunt._errors import LeakhuntError, UsageError
from leakhunt.record._consistency import find_inconsistency
from leakhunt.record._recording import FORMAT, Manifest, Recording, Run

MANIFEST = "run.json"
RECORDING = "recording.json"
RESULT = "result.json"
REPORT = "report.html"
MEMRAY_CAPTURE = "memray.bin"
OUTPUT_LOG = "output.log"
PROCESSES = "processes"
CELLS = "cells"  # in a plan's folder, where its run folders are

_Stored = TypeVar("_Stored")


class _Versioned(msgspec.Struct):
    format: int


def replace_file(path: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise LeakhuntError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another folder."
        ) from error


class RunFolder:
    """A run folder that is being written."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
        taken = [
            name
            for name in (MANIFEST, RESULT, REPORT, MEMRAY_CAPTURE, PROCESSES)
            if (path / name).exists()
        ]
        if taken:
            held = "a run" if MANIFEST in taken else taken[0]
            raise UsageError(f"{path} already holds {held}. Choose another --out, or remove it.")
        try:
            (path / PROCESSES).mkdir(parents=True)
        except OSError as error:
            raise UsageError(
                f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
            ) from error
        self._save_manifest()

    def _save_manifest(self) -> None:
        replace_file(self.path / MANIFEST, msgspec.json.format(msgspec.json.encode(self.manifest)))

    def process_folder(self, recording: Recording) -> Path:
        return self.path / PROCESSES / f"{recording.pid}-{recording.exec_number}"

    def save(self, recording: Recording) -> None:
        folder = self.process_folder(recording)
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise LeakhuntError(f"Cannot write {folder}: {error.strerror}.") from error
        replace_file(folder / RECORDING, msgspec.json.encode(recording))
        if folder.name not in self.manifest.processes:
            self.manifest.processes.append(folder.name)
            self._save_manifest()

    def save_all(self, recordings: list[Recording], keep: list[str]) -> None:
        """These take the place of all that were saved before, but for the folders named."""
        before = self.manifest.processes.copy()
        for recording in recordings:
            self.save(recording)
        self.manifest.processes = keep + [self.process_folder(each).name for each in recordings]
        self._save_manifest()
        for name in set(before) - set(self.manifest.processes):
            shutil.rmtree(self.path / PROCESSES / name, ignore_errors=True)

    def discard(self) -> None:
        """Removes what this run wrote, and nothing that was there before."""
        shutil.rmtree(self.path / PROCESSES, ignore_errors=True)
        (self.path / MANIFEST).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # something else has been put there
            for folder in self._created:
                folder.rmdir()


def is_run_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def _read(folder: Path, relative_path: str, stored_type: type[_Stored]) -> _Stored:
    path = folder / relative_path
    # The folder may be someone else's: its links and names must not lead out of it.
    if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()) or not path.is_file():
        raise UsageError(f"{path} is missing, or is not a file of the run. Copy the whole folder.")
    try:
        return msgspec.json.decode(path.read_bytes(), type=stored_type)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy the run folder again.") from error


def load_run(folder: Path) -> Run:
    if folder.is_file() and is_run_folder(folder.parent):
        folder = folder.parent
    if not is_run_folder(folder):
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {problem}. Give the folder that `leakhunt soak` wrote.")
    stored_format = _read(folder, MANIFEST, _Versioned).format
    if stored_format > FORMAT:
        raise UsageError(
            f"{folder} has format {stored_format}, and this leakhunt reads up to {FORMAT}. "
            "Upgrade leakhunt to open it."
        )
    manifest = _read(folder, MANIFEST, Manifest)
    if not manifest.processes:
        raise UsageError(f"{folder} holds no recording: the run ended as it began. Soak again.")
    recordings = []
    for name in manifest.processes:
        relative_path = f"{PROCESSES}/{name}/{RECORDING}"
        recordings.append(_read(folder, relative_path, Recording))
        if flaw := find_inconsistency(recordings[-1]):
            raise UsageError(
                f"{folder / relative_path} is damaged ({flaw}). Copy the run folder again."
            )
    return Run(manifest, recordings)
