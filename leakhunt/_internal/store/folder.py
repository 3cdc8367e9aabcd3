"""The run folder: `run.json`, and a folder under `processes/` for each process and exec."""

import contextlib
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from leakhunt._internal.errors import LeakhuntError, UsageError
from leakhunt._internal.model.recording import FORMAT, Manifest, Recording, Run
from leakhunt._internal.store.consistency import find_inconsistency, find_manifest_flaw
from leakhunt._internal.user_files import MOST_GENERATED_BYTES

MANIFEST = "run.json"
RECORDING = "recording.json"
RESULT = "result.json"
REPORT = "report.html"
MEMRAY_CAPTURE = "memray.bin"
OUTPUT_LOG = "output.log"
PROCESSES = "processes"
CELLS = "cells"  # in a plan's folder, where its run folders are

# A pid may come round again. Without a bound, a small manifest could be read for ever.
_MOST_MENTIONS = 100

_Stored = TypeVar("_Stored")


class Versioned(msgspec.Struct):
    format: int


def replace_file(path: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old content or the new, never a part."""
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


def _folder_name(recording: Recording) -> str:
    return f"{recording.pid}-{recording.exec_number}"


def _recording_files(recordings: list[Recording]) -> dict[str, bytes]:
    return {
        f"{PROCESSES}/{_folder_name(each)}/{RECORDING}": msgspec.json.encode(each)
        for each in recordings
    }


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
            (path / MANIFEST).write_bytes(self.manifest_file()[MANIFEST])
        except OSError as error:
            self.discard()
            raise UsageError(
                f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
            ) from error

    def manifest_file(self) -> dict[str, bytes]:
        return {MANIFEST: msgspec.json.format(msgspec.json.encode(self.manifest))}

    def process_folder(self, recording: Recording) -> Path:
        return self.path / PROCESSES / _folder_name(recording)

    def write(self, files: Mapping[str, bytes]) -> None:
        """By their paths in the folder, and in their order."""
        for name, content in files.items():
            replace_file(self.path / name, content)

    def remove(self, relative_folder: str) -> None:
        shutil.rmtree(self.path / relative_folder, ignore_errors=True)

    def save(self, recording: Recording, output: bytes | None = None) -> None:
        name = _folder_name(recording)
        if name not in self.manifest.processes:
            self.manifest.processes.append(name)
        log = {} if output is None else {f"{PROCESSES}/{name}/{OUTPUT_LOG}": output}
        self.write(_recording_files([recording]) | self.manifest_file() | log)

    def save_all(self, recordings: list[Recording], keep: list[str]) -> None:
        """These take the place of all that were saved before, but for the folders named."""
        before = self.manifest.processes
        self.manifest.processes = keep + list(map(_folder_name, recordings))
        self.write(_recording_files(recordings) | self.manifest_file())
        for name in set(before) - set(self.manifest.processes):
            self.remove(f"{PROCESSES}/{name}")

    def discard(self) -> None:
        """Removes what this run wrote, and nothing that was there before."""
        shutil.rmtree(self.path / PROCESSES, ignore_errors=True)
        with contextlib.suppress(OSError):  # something else has been put there
            (self.path / MANIFEST).unlink(missing_ok=True)
            for folder in self._created:
                folder.rmdir()


def is_run_folder(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST)


def stored_file(folder: Path, relative_path: str) -> Path:
    """The folder may be someone else's: its links must not lead out of it, nor to a pipe."""
    path = folder / relative_path
    is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
    if not (is_inside and os.path.isfile(path)):
        raise UsageError(f"{path} is missing, or is not a file of the run. Copy the whole folder.")
    if path.stat().st_size > MOST_GENERATED_BYTES:
        raise damaged(path, f"it is larger than {MOST_GENERATED_BYTES >> 20} MiB")
    return path


def check_plain(folder: Path) -> None:
    """For one that is to be worked in again, where a link would have others' files replaced."""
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


def check_format(path: Path, stored_format: int) -> None:
    if stored_format > FORMAT:
        raise UsageError(
            f"{path} has format {stored_format}, and this leakhunt reads up to {FORMAT}. "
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
    recordings = []
    for name in manifest.processes:
        relative_path = f"{PROCESSES}/{name}/{RECORDING}"
        recordings.append(read_stored(folder, relative_path, Recording))
        if flaw := find_inconsistency(recordings[-1]):
            raise damaged(folder / relative_path, flaw)
    if flaw := find_manifest_flaw(manifest, recordings):
        raise damaged(folder / MANIFEST, flaw)
    return Run(manifest, recordings)
