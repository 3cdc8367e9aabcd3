"""A bisect's folder, from which only the same command resumes."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from ...errors import UsageError, refusing_os_errors
from ...store.folder import MANIFEST, REPORT, RESULT, check_plain, read_stored, replace_file
from ...user_files import MOST_GENERATED_BYTES, read_bytes
from ..loading.djl import PROPERTIES
from ..loading.sources import SourceFile, scenario_code
from ..outcome import Outcome, open_run

_STATE = "bisect.json"
_RELEASES = "releases"
# These are handed to uv as lines of requirements, where an option or a URL could run code.
_Word = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][\w.!+-]*\Z")]


class _State(msgspec.Struct):
    fingerprint: str
    packages: dict[str, dict[_Word, _Word]] = {}  # what each release was soaked with


def scenario_digest(
    scenario: str,
    environment: Mapping[str, str],
    inputs: Sequence[Path] = (),
    more_roots: Sequence[Path] = (),
) -> str:
    """Hash the scenario or the DJL model, its requests, and the user's files that it may import."""
    roots, waiting = scenario_code(scenario, environment, more_roots)
    if inputs:
        waiting = [Path(scenario, PROPERTIES), Path(scenario), *inputs]
    digests: dict[str, str] = {}
    while waiting:
        path = Path(os.path.abspath(waiting.pop()))
        if path.is_dir():
            waiting += filter(Path.is_file, path.rglob("*.py"))
        elif str(path) not in digests:
            with contextlib.suppress(UsageError):  # the soak will say so, if it matters
                content = read_bytes(path, MOST_GENERATED_BYTES)
                digests[str(path)] = hashlib.sha256(content).hexdigest()
                waiting += SourceFile(path).modules(roots) if path.suffix == ".py" else ()
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


class BisectFolder:
    """Holds a bisect's state. Entering it takes a lock, which keeps a second bisect out."""

    def __init__(self, path: Path, fingerprint: str, say: Callable[[str], None]) -> None:
        self.path = path
        self._state = _State(fingerprint)
        self._say = say

    def __enter__(self) -> "BisectFolder":
        path = self.path
        taken = [name for name in (MANIFEST, RESULT, REPORT, _RELEASES) if (path / name).exists()]
        if taken and not (path / _STATE).exists():
            raise UsageError(f"{path} already holds {taken[0]}. Choose another --out.")
        if os.path.lexists(path / _STATE):
            check_plain(path)
        with refusing_os_errors(f"Cannot create the folder {path}", "Choose another --out."):
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise UsageError(
                f"Another bisect is running in {path}. Wait for it, or choose another --out."
            ) from None
        if (path / _STATE).exists():
            self._resume()
        self._save()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def _resume(self) -> None:
        try:
            stored = read_stored(self.path, _STATE, _State)
        except UsageError:
            reason = f"{self.path / _STATE} is damaged."
        else:
            if stored.fingerprint == self._state.fingerprint:
                self._state = stored
                self._say(f"Resuming from {self.path}.")
                return
            reason = "The scenario or the options have changed."
        if held := [name for name in (_RELEASES, RESULT, REPORT) if (self.path / name).exists()]:
            names = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(each for each in names if not each.exists())
            aside.mkdir()
            for name in held:
                (self.path / name).rename(aside / name)
            self._say(f"{reason} What was here is now in {aside}.")

    def _save(self) -> None:
        replace_file(self.path / _STATE, msgspec.json.format(msgspec.json.encode(self._state)))

    def packages_of(self, version: str) -> dict[str, str]:
        return self._state.packages.get(version, {})

    def set_packages(self, version: str, packages: dict[str, str]) -> None:
        """Record a release's packages, and discard its soaks that were made with others."""
        if self._state.packages.get(version) != packages:
            shutil.rmtree(self.path / _RELEASES / version, ignore_errors=True)
            self._state.packages[version] = packages
            self._save()

    def run_folder(self, version: str, iterations: int | None = None) -> Path:
        """Return a soak's folder. `iterations` is for a length that the user did not ask for."""
        return self.path / _RELEASES / version / (f"run-{iterations}" if iterations else "run")


def reopen_or_clear(run_folder: Path) -> Outcome | None:
    """Reopen a completed soak. Remove any other, since what ended it may not happen again."""
    # The result is written last, so a soak that was killed as it was inspected has none.
    if (run_folder / RESULT).exists() and (run_folder / REPORT).exists():
        with contextlib.suppress(UsageError):
            outcome = open_run(run_folder)
            if outcome.result.runs[0].status == "completed":
                return outcome
    shutil.rmtree(run_folder, ignore_errors=True)
    return None
