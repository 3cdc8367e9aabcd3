"""Installs and soaks one release at a time, and says on which side it falls."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.bisection import Followed, Soaked, longer_length
from leakhunt._internal.judge.identity import library_stem
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.model.bisection import Trial
from leakhunt._internal.model.names import short_function
from leakhunt._internal.model.recording import Frame
from leakhunt._internal.options.requirements import Requirements
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.privacy.quotes import marked_as_quoting
from leakhunt._internal.report.facts import failure_text
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.workflows.bisection.folder import BisectFolder, reopen_or_clear
from leakhunt._internal.workflows.loading.environments import (
    provide_environment,
    resolve,
    versions_in,
)
from leakhunt._internal.workflows.loading.uv import Uv
from leakhunt._internal.workflows.soak import soak

_MOST_LENGTHENINGS = 2


@dataclass(frozen=True)
class Installed:
    version: str
    python: Path
    packages: dict[str, str]  # without the one that is bisected

    def defines(self, frame: Frame) -> bool:
        """Whether the file that a frame of another release lies in has its function here."""
        name = re.escape(os.fsencode(short_function(frame).rpartition("::")[2].split(".")[-1]))
        (site_packages,) = self.python.parents[1].glob("lib/python*/site-packages")
        if frame.library:
            stem = library_stem(frame.library)
            files = [
                each for each in site_packages.rglob("*.so*") if library_stem(each.name) == stem
            ]
            # In a table of symbols, plain or mangled.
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
class Bench:
    """All that the releases of one bisect share."""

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
        """Raises UvError for a release that does not install."""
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
            raise UsageError(
                f"uv would not install {self.package} {version} as asked. Remove the override of "
                f"{self.package} from uv's settings, or run this outside the project that has it."
            )
        is_compiled = self.max_peak_bytes is not None
        python = provide_environment(self.uv, self.base, pins, is_compiled=is_compiled)
        self.folder.set_packages(version, packages)
        self._held = packages | self._held
        return Installed(version, python, packages)

    def measure(self, installed: Installed, iterations: int | None = None) -> Measured:
        out = self.folder.run_folder(installed.version, iterations)
        options = dataclasses.replace(self.options, python=str(installed.python), out=out)
        if iterations:
            options = dataclasses.replace(options, iterations=iterations, duration_seconds=None)
        outcome = reopen_or_clear(out) or soak(options, self.listener)
        if self.interruption.count:
            raise KeyboardInterrupt
        soaked = Soaked(outcome.run.recordings[0], outcome.result.runs[0], installed.defines)
        return Measured(installed, soaked, out)

    def _missing_length(self, soaked: Soaked, leak: Followed | None) -> int | None:
        """The length that a soak must have before it can clear its release, if it was shorter."""
        run = soaked.run
        if self.max_peak_bytes is not None or run.status != "completed":
            return None
        if leak:
            return None if leak.split(soaked)[0] else leak.clearing_length(soaked)
        is_open = not run.findings and (run.undecided or run.verdict == "inconclusive")
        return longer_length(run) if is_open else None

    def lengthen(self, measured: Measured, leak: Followed | None) -> Measured | None:
        """Soaks again if that is needed, and worth it. With no `leak`, any leak decides."""
        iterations = self._missing_length(measured.soaked, leak)
        if not iterations or measured.lengthenings == _MOST_LENGTHENINGS:
            return None
        has_length = self.options.iterations or self.options.duration_seconds
        if not has_length and measured.soaked.run.verdict == "inconclusive":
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
