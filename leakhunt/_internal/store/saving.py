"""Keeps the evidence: says when to save it, and finds it a place when its folder fails."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.model.recording import Manifest
from leakhunt._internal.pacing import Pace
from leakhunt._internal.store.folder import MANIFEST, RunFolder, replace_file

# Saving a large recording must not take the workload's cores.
_USUAL_COST_RATIO = 25
# A kill loses all since the last save, so past this pause saving may take a larger share.
_LONGEST_USUAL_PAUSE_SECONDS = 6.0
_LEAST_COST_RATIO = 5


def pause_between_saves(least_seconds: float, cost_seconds: float) -> float:
    usual = min(_LONGEST_USUAL_PAUSE_SECONDS, _USUAL_COST_RATIO * cost_seconds)
    return max(least_seconds, usual, _LEAST_COST_RATIO * cost_seconds)


class SavePace(Pace):
    def __init__(self, least_seconds: float = 3.0, is_due: bool = False) -> None:
        super().__init__(least_seconds, _USUAL_COST_RATIO)
        self._due = 0.0 if is_due else time.monotonic() + least_seconds
        self._last_cost_seconds = 0.0

    def _rest_seconds(self, cost_seconds: float) -> float:
        # One slow save, as of a library's symbols for the first time, says nothing of the next.
        usual_seconds = min(self._last_cost_seconds, cost_seconds)
        self._last_cost_seconds = cost_seconds
        return pause_between_saves(self._least_seconds, usual_seconds)


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    # The manifest goes last, so that it never names what is not yet there.
    for name in sorted(files, key=lambda name: name == MANIFEST):
        replace_file(folder / name, files[name])


def _rescue(files: Mapping[str, bytes]) -> Path | None:
    for parent in (None, "/dev/shm"):
        with contextlib.suppress(OSError):
            refuge = Path(tempfile.mkdtemp(prefix="leakhunt-rescued-", dir=parent))
            try:
                _write_all(refuge, files)
                return refuge
            except LeakhuntError:
                shutil.rmtree(refuge, ignore_errors=True)
    return None


def _whereabouts(refuge: Path | None) -> str:
    if refuge is None:
        return "No temporary folder has room for what was measured, either."
    return f"What was measured is kept in {refuge}."


def save_or_rescue(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files. If they had to go elsewhere, raise an error that says where."""
    try:
        _write_all(folder, files)
    except LeakhuntError as error:
        raise LeakhuntError(f"{error} {_whereabouts(_rescue(files))}") from error


class LastingFolder(RunFolder):
    """A full disk must end neither a night's soak nor a service, so saving never raises.

    While the folder cannot be written, a temporary one stands in. If it vanishes, it is made again.
    """

    def __init__(self, path: Path, manifest: Manifest, say: Callable[[str], None]) -> None:
        super().__init__(path, manifest)
        self.trouble: str | None = None  # why the last save is not in the folder, and where it is
        self._say = say
        self._files: dict[str, bytes] = {}
        self._refuge: Path | None = None
        self._unwanted: list[str] = []
        self._error = ""

    def write(self, files: Mapping[str, bytes]) -> None:
        # The recordings of processes that have ended are the same in every save.
        files = {name: each for name, each in files.items() if each != self._files.get(name)}
        self._files |= files
        has_vanished = not (self.trouble or os.path.exists(self.path / MANIFEST))
        try:
            if has_vanished or self.trouble:
                self._files |= self.manifest_file()
                _write_all(self.path, self._files)
            else:
                _write_all(self.path, files)
        except LeakhuntError as error:
            self._take_refuge(error)
            return
        if has_vanished:
            self._say(f"{self.path} had vanished, and has been written again.")
        elif self.trouble:
            self._say(f"{self.path} can be written again, and holds all that was measured.")
        self._leave_refuge()
        while self._unwanted:
            if not any(name.startswith(f"{self._unwanted[-1]}/") for name in self._files):
                super().remove(self._unwanted[-1])
            self._unwanted.pop()

    def remove(self, relative_folder: str) -> None:
        if self.trouble:  # the manifest that is there still names it
            self._unwanted.append(relative_folder)
        else:
            super().remove(relative_folder)
        for name in [each for each in self._files if each.startswith(f"{relative_folder}/")]:
            del self._files[name]

    def _leave_refuge(self) -> None:
        if self._refuge:
            shutil.rmtree(self._refuge, ignore_errors=True)
        self._refuge = self.trouble = None

    def _take_refuge(self, error: LeakhuntError) -> None:
        self._files |= self.manifest_file()
        self._error = self._error if self.trouble else str(error)
        if self._refuge:
            with contextlib.suppress(LeakhuntError):
                _write_all(self._refuge, self._files)
                return
        # One that has filled up still holds an earlier save, so only a better one replaces it.
        if refuge := _rescue(self._files):
            self._leave_refuge()
            self._refuge = refuge
        trouble = f"{self._error} {_whereabouts(refuge)}"
        if trouble != self.trouble:
            self._say(trouble)
        self.trouble = trouble
