"""Installs, soaks and judges the releases of a bisect: both ends first, then those between."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ...errors import ExitStatus, UsageError
from ...judge.advice import where
from ...judge.bisection import Followed, Soaked, choose_leak, conclude, longer_length, next_release
from ...judge.identity import library_stem
from ...launch.interpreter import Interpreter
from ...launch.signals import Interruption
from ...model.bisection import Bisection, Side, Trial
from ...model.names import short_function
from ...model.recording import Frame
from ...model.units import format_amount, format_size
from ...options.requirements import Requirements
from ...options.soak import SoakOptions
from ...privacy.quotes import marked_as_quoting
from ...report.bisection import trial_text
from ...report.facts import failure_text
from ...session.listener import Listener
from ..loading.environments import Uv, UvError, provide_environment, resolve, versions_in
from ..outcome import stored_error
from ..soak import soak
from .folder import BisectFolder, reopen_or_clear
from .releases import Release

_MOST_LENGTHENINGS = 2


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


class Search:
    """Chooses the releases to try, and records the trials and the conclusion in `result`."""

    def __init__(self, tester: ReleaseTester, releases: list[Release], result: Bisection) -> None:
        self._tester = tester
        self._result = result
        self._versions = [str(each.version) for each in releases]
        self._source_only = {str(each.version) for each in releases if not each.has_wheel}
        self._trials = {
            trial.version: trial for each in releases[1:-1] if (trial := self._ruled_out(each))
        }
        self._leak: Followed | None = None
        self._peak_iterations: int | None = None
        self._are_ends_confirmed = False

    def _ruled_out(self, release: Release) -> Trial | None:
        version = str(release.version)
        if release.yank_reason is not None:
            return Trial(version=version, outcome="yanked", reason=release.yank_reason)
        if release.version.is_prerelease:
            return Trial(version=version, outcome="pre-release")
        if not release.is_compatible:
            reason = f"It has no file for Python {self._tester.base.version_text} on this machine."
            return Trial(version=version, outcome="uninstallable", reason=reason)
        return None

    def _record(self, trial: Trial) -> Trial:
        self._trials[trial.version] = trial
        text = trial_text(trial, self._result.max_peak)
        self._tester.listener.on_remark(f"{trial.version}: {trial.outcome}. {text}")
        return trial

    def _start(self, version: str) -> Measured | None:
        """Soak a release once. Return None if it does not install or cannot load the scenario."""
        how = ", which must be built from source" if version in self._source_only else ""
        self._tester.listener.on_remark(f"Trying {self._result.package} {version}{how}.")
        try:
            installed = self._tester.install(version)
        except UvError as error:
            self._record(Trial(version=version, outcome="uninstallable", reason=str(error)))
            return None
        try:
            return self._tester.measure(installed, self._peak_iterations)
        except UsageError as error:
            if not self._are_ends_confirmed:
                # A soak's advice to install a package is no use in an environment that we make.
                is_missing = "pip install" in str(error)
                hint = "\nIn a bisect, add it with --with or -r." if is_missing else ""
                raise UsageError(f"{error}{hint}") from None
            self._record(Trial(version=version, outcome="failed", reason=stored_error(error)))
            return None

    def _try(self, version: str) -> Measured | None:
        measured = self._start(version)
        while measured and (longer := self._tester.lengthen(measured, self._leak)):
            measured = longer
        return measured

    def _confirm_ends(self) -> bool:
        tester, result = self._tester, self._result
        if not (bad := self._try(result.bad)):
            return self._refuse("bad")
        if result.max_peak is None and bad.soaked.run.findings:
            self._leak = choose_leak(bad.soaked)
        if self._record(tester.judge(bad, self._leak)).outcome != "bad":
            return self._refuse("bad")
        if result.max_peak is not None and not tester.options.has_length:
            # Peaks are comparable only over the same number of iterations.
            is_whole = bad.soaked.run.status == "completed"
            self._peak_iterations = bad.soaked.run.iterations if is_whole else None
        if not (good := self._start(result.good)):
            return self._refuse("good")
        while self._leak:
            # A longer soak may show the good release to have the leak that was chosen, too.
            self._leak = choose_leak(bad.soaked, good.soaked)
            if not (longer := tester.lengthen(good, self._leak)):
                break
            good = longer
        self._trials[result.bad] = tester.judge(bad, self._leak)
        return self._record(tester.judge(good, self._leak)).outcome == "good" or self._refuse(
            "good"
        )

    def _refuse(self, side: Side) -> bool:
        result = self._result
        trial = self._trials[result.good if side == "good" else result.bad]
        result.exit_status, problem = _problem_with_end(trial, result.max_peak)
        result.summary = f"--{side} is {trial.version}, but {problem}"
        return False

    def _search(self) -> None:
        self._are_ends_confirmed = self._confirm_ends()
        while self._are_ends_confirmed and (
            version := next_release(self._versions, self._trials, self._source_only)
        ):
            if measured := self._try(version):
                self._record(self._tester.judge(measured, self._leak))

    def run(self) -> None:
        result, is_interrupted = self._result, False
        try:
            self._search()
        except KeyboardInterrupt:
            is_interrupted = True
        result.trials = [self._trials[each] for each in self._versions if each in self._trials]
        if self._are_ends_confirmed:
            conclude(result, self._versions)
        if is_interrupted:
            result.status, result.exit_status = "interrupted", ExitStatus.INTERRUPTED
            result.summary = f"{result.summary} Run the same command again to go on.".strip()


def _problem_with_end(trial: Trial, max_peak: float | None) -> tuple[ExitStatus, str]:
    if trial.outcome == "uninstallable":
        return ExitStatus.USAGE, "it does not install. Choose another release, --python or pins."
    if trial.outcome == "failed":
        is_missing = "ModuleNotFoundError" in trial.reason
        remedy = "Add what it imports with --with or -r." if is_missing else "See its report."
        return ExitStatus.WORKLOAD_FAILED, f"the scenario fails with it. {remedy}"
    if trial.outcome == "inconclusive":
        return ExitStatus.INCONCLUSIVE, trial.reason
    if max_peak is not None:
        side = "over" if trial.outcome == "bad" else "within"
        peak = f"{format_size(trial.peak_rss or 0)}, is {side} {format_size(max_peak)}"
        return ExitStatus.USAGE, f"its peak, {peak}. Choose another release or budget."
    if finding := trial.finding:
        rate = f"{format_amount(finding.kind, finding.per_iteration)} an iteration{where(finding)}"
        return ExitStatus.USAGE, f"it has the same leak: {rate}. Choose one further from --bad."
    return ExitStatus.USAGE, (
        f"nothing leaked in {trial.iterations:,} iterations. Check that --good and --bad are not "
        "swapped, soak for longer, or pin the other packages as you have them, with -r."
    )
