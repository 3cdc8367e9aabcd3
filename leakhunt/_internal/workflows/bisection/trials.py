"""Installs, soaks and judges a bisect's releases, in a folder from which only it can resume."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from packaging.specifiers import SpecifierSet

from ...errors import UsageError, refusing_os_errors
from ...judge.bisection import Followed, Soaked, longer_length
from ...judge.identity import library_stem
from ...launch.interpreter import Interpreter
from ...launch.signals import Interruption
from ...model.bisection import Trial
from ...model.names import short_function
from ...model.recording import Frame
from ...options.requirements import Requirements
from ...options.soak import SoakOptions
from ...privacy.quotes import marked_as_quoting
from ...report.facts import failure_text
from ...session.listener import Listener
from ...store.folder import MANIFEST, REPORT, RESULT, check_plain, read_stored, replace_file
from ..loading.environments import Uv, provide_environment, resolve, versions_in
from ..outcome import Outcome, open_run
from ..soak import soak
from .releases import overridden

_MOST_LENGTHENINGS = 2
_STATE = "bisect.json"
_RELEASES = "releases"
# These are handed to uv as lines of requirements, where an option or a URL could run code.
_Word = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][\w.!+-]*\Z")]


class _State(msgspec.Struct):
    fingerprint: str
    packages: dict[str, dict[_Word, _Word]] = {}  # what each release was soaked with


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


@dataclass(frozen=True)
class Installed:
    version: str
    python: Path
    packages: dict[str, str]  # without the one that is bisected

    def defines(self, frame: Frame) -> bool:
        """Say whether this release still has the function of another release's frame."""
        name = re.escape(os.fsencode(short_function(frame).rpartition("::")[2].split(".")[-1]))
        (site_packages,) = self.python.parents[1].glob("lib/python*/site-packages")
        if frame.library:
            stem = library_stem(frame.library)
            files = [
                each for each in site_packages.rglob("*.so*") if library_stem(each.name) == stem
            ]
            # This matches the name in a table of symbols, plain or mangled.
            pattern = rb"\0%b[\0.]|\d%b[A-Z\d]" % (name, name)
        else:
            files = [site_packages / (frame.file or "").rpartition("/site-packages/")[2]]
            pattern = rb"\bdef %b\b" % name
        return any(each.is_file() and re.search(pattern, each.read_bytes()) for each in files)


@dataclass(frozen=True)
class Measured:
    installed: Installed
    soaked: Soaked
    folder: Path
    lengthenings: int = 0


@dataclass(kw_only=True)
class ReleaseTester:
    """Installs, soaks and judges one release at a time."""

    package: str
    extras: set[str]
    requirements: Requirements
    options: SoakOptions
    max_peak_bytes: float | None
    uv: Uv
    base: Interpreter
    folder: BisectFolder
    listener: Listener
    interruption: Interruption
    usual_versions: dict[str, str]  # preferred until a package has been installed
    # Each package then stays at the version that it was first given, where a release allows.
    _held: dict[str, str] = dataclasses.field(default_factory=dict)

    def install(self, version: str) -> Installed:
        """Build a release's environment, or raise UvError if it does not install."""
        extras = f"[{','.join(sorted(self.extras))}]" if self.extras else ""
        pins = resolve(
            self.uv,
            [f"{self.package}{extras}=={version}", *self.requirements.wanted],
            self.requirements.constraints,
            self.usual_versions | self._held | self.folder.packages_of(version),
        )
        packages = versions_in(pins)
        chosen = packages.pop(self.package, None)
        if not chosen or not SpecifierSet(f"=={version}").contains(chosen, prereleases=True):
            raise overridden(self.package, f"=={version}")
        is_compiled = self.max_peak_bytes is not None
        python = provide_environment(self.uv, self.base, pins, is_compiled=is_compiled)
        self.folder.set_packages(version, packages)
        self._held = packages | self._held
        return Installed(version, python, packages)

    def measure(self, installed: Installed, iterations: int | None = None) -> Measured:
        out = self.folder.run_folder(installed.version, iterations)
        options = dataclasses.replace(
            self.options, python=str(installed.python), out=out, trigger_search_seconds=0
        )
        if iterations:
            options = dataclasses.replace(options, iterations=iterations, duration_seconds=None)
        outcome = reopen_or_clear(out) or soak(options, self.listener)
        if self.interruption.count:
            raise KeyboardInterrupt
        soaked = Soaked(*outcome.lead, installed.defines)
        return Measured(installed, soaked, out)

    def _missing_length(self, soaked: Soaked, leak: Followed | None) -> int | None:
        """Return the length that a soak needs to clear its release, or None if it had that."""
        run = soaked.run
        if self.max_peak_bytes is not None or run.status != "completed":
            return None
        if leak:
            return None if leak.split(soaked)[0] else leak.clearing_length(soaked)
        is_open = not run.findings and (run.undecided or run.verdict == "inconclusive")
        return longer_length(run) if is_open else None

    def lengthen(self, measured: Measured, leak: Followed | None) -> Measured | None:
        """Soak again for longer, if that could decide. With no `leak`, any leak decides."""
        iterations = self._missing_length(measured.soaked, leak)
        if not iterations or measured.lengthenings == _MOST_LENGTHENINGS:
            return None
        if not self.options.has_length and measured.soaked.run.verdict == "inconclusive":
            return None  # it has already gone on to the cap
        self.listener.on_remark(
            f"{measured.installed.version}: too short to tell. Soaking {iterations:,} iterations."
        )
        longer = self.measure(measured.installed, iterations)
        return dataclasses.replace(longer, lengthenings=measured.lengthenings + 1)

    def judge(self, measured: Measured, leak: Followed | None) -> Trial:
        run = measured.soaked.run
        finding, others = leak.split(measured.soaked) if leak else (None, run.findings)
        trial = Trial(
            version=measured.installed.version,
            outcome="good",
            finding=finding,
            other_findings=others,
            iterations=run.iterations,
            peak_rss=run.peak_rss,
            packages=measured.installed.packages,
            run=str(measured.folder.relative_to(self.folder.path)),
        )
        # A release that ran out of memory or descriptors has shown its fault all the same.
        if finding or (self.max_peak_bytes is not None and run.peak_rss > self.max_peak_bytes):
            trial.outcome = "bad"
        elif run.status != "completed":
            trial.outcome, trial.reason = "failed", failure_text(run) or run.stop_reason
            if run.failure and run.status == "failed":
                trial.reason = marked_as_quoting(f"{trial.reason} {run.failure.message}")
        elif iterations := self._missing_length(measured.soaked, leak):
            trial.outcome = "inconclusive"
            trial.reason = (
                f"{run.iterations:,} iterations could not tell. Try --iterations {iterations}."
            )
        return trial
