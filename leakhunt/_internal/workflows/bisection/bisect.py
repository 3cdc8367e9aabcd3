"""Finds the release of a package that brought a leak or a peak, or that fixed it."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

import leakhunt

from ...errors import ExitStatus, UsageError
from ...judge.advice import where
from ...judge.bisection import Followed, choose_leak, conclude, next_release
from ...launch.interpreter import Interpreter, find_interpreter
from ...launch.signals import Interruption
from ...model.axis import axis_of
from ...model.bisection import Bisection, Side, Trial
from ...model.names import printable
from ...model.result import RESULT_FORMAT
from ...model.units import format_size
from ...options import settings
from ...options.requirements import REQUIREMENTS, Requirements, read_requirements
from ...options.settings import option
from ...options.soak import SoakOptions, check_length
from ...report.bisection import render_bisection_html, trial_text
from ...report.json import render_json
from ...session.listener import Listener
from ...store.folder import REPORT, RESULT, save_or_rescue
from ...user_files import MOST_GENERATED_BYTES, read_bytes
from ..allocators import choose_allocators
from ..fingerprints import HashedOptions
from ..loading.djl import PROPERTIES
from ..loading.environments import Uv, UvError, without_credentials
from ..loading.scenario_python import Needs, held_versions, read_needs, suitable_base
from ..loading.scenarios import Located
from ..loading.sources import SourceFile, scenario_code
from ..outcome import DEFAULT_RUNS_FOLDER, stored_error
from ..soak import check_scenario
from .releases import Release, list_releases
from .trials import BisectFolder, Measured, ReleaseTester


@dataclass(frozen=True, kw_only=True)
class BisectOptions:
    soak: SoakOptions  # its `python` is what environments are made from, and `out` the bisect's
    package: str = option(settings.text("NAME"), "As pip names it.", default=MISSING)
    good: str = option(settings.text("VERSION"), "A release without the fault.", default=MISSING)
    bad: str = option(settings.text("VERSION"), "A release with it.", default=MISSING)
    requirements: tuple[str, ...] = option(
        REQUIREMENTS, "Install this too, such as numpy==2.3.2. May be repeated.", flags=("--with",)
    )
    requirement_files: tuple[Path, ...] = option(
        settings.many(settings.path("FILE")),
        "Install what this file lists, except the package that is bisected. May be repeated.",
        flags=("-r", "--requirements"),
    )
    max_peak_bytes: float | None = option(
        settings.SIZE,
        "Find the release that takes peak RSS over this size, instead of one that leaks.",
        key="max_peak",
    )


@dataclass(frozen=True)
class BisectOutcome:
    folder: Path
    result: Bisection


class _ImmediateInterruption(Interruption):
    """Between soaks there is nothing to save, so a signal stops the work at once."""

    def _note(self, *_: object) -> None:
        raise KeyboardInterrupt


def _parse_version(flag: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(f"{flag}: {text!r} is not a version. Write it like 4.21.1.") from None


def _parse_package(text: str) -> Requirement:
    try:
        package = Requirement(text)
    except InvalidRequirement:
        package = None
    if not package or package.specifier or package.url or package.marker:
        raise UsageError(
            f"--package: {without_credentials(text)!r} is not a package's name. Give it alone, "
            "like protobuf, and the versions with --good and --bad."
        )
    return package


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


def _fingerprint(
    options: BisectOptions,
    scenario: Located | None,
    others: Requirements,
    base: Interpreter,
    uv: Uv,
) -> str:
    """Hash all that a release's outcome depends on, except credentials, which may be renewed."""
    projects = [re.sub(r"^(-e|--editable)[=\s]*|\[.*", "", line) for line in others.wanted]
    roots = [Path(each, part) for each in filter(os.path.isdir, projects) for part in ("", "src")]
    source = (scenario and scenario.path) or options.soak.scenario
    facts = (
        leakhunt.__version__,
        scenario_digest(source, options.soak.environment, options.soak.inputs, roots),
        HashedOptions(dataclasses.replace(options.soak, out=None), source),
        (options.package, options.good, options.bad, options.max_peak_bytes),
        (os.path.realpath(base.executable), base.version),
        without_credentials(repr((others, uv.sources))),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _default_folder(scenario: str, package: str, fingerprint: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", Path(scenario).name.removesuffix(".py"))
    return DEFAULT_RUNS_FOLDER / f"{name}-bisect-{package}-{fingerprint[:8]}"


def _declared_needs(scenario: Located | None, listener: Listener) -> Needs:
    try:
        return read_needs(scenario.path if scenario else None) or Needs()
    except UsageError as error:
        listener.on_remark(f"{error} It is left out.")
        return Needs()


class Search:
    """Tries both ends, then releases between them, and records what it finds in `result`."""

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

    def _wrong_end(self) -> Side | None:
        """Try both ends, and return the first that is not as the user said."""
        tester, result = self._tester, self._result
        if not (bad := self._try(result.bad)):
            return "bad"
        if result.max_peak is None and bad.soaked.run.findings:
            self._leak = choose_leak(bad.soaked)
        if self._record(tester.judge(bad, self._leak)).outcome != "bad":
            return "bad"
        if result.max_peak is not None and not tester.options.has_length:
            # Peaks are comparable only over the same number of iterations.
            is_whole = bad.soaked.run.status == "completed"
            self._peak_iterations = bad.soaked.run.iterations if is_whole else None
        if not (good := self._start(result.good)):
            return "good"
        while self._leak:
            # A longer soak may show the good release to have the leak that was chosen, too.
            self._leak = choose_leak(bad.soaked, good.soaked)
            if not (longer := tester.lengthen(good, self._leak)):
                break
            good = longer
        self._trials[result.bad] = tester.judge(bad, self._leak)
        return None if self._record(tester.judge(good, self._leak)).outcome == "good" else "good"

    def _search(self) -> None:
        result = self._result
        if side := self._wrong_end():
            trial = self._trials[result.good if side == "good" else result.bad]
            result.exit_status, problem = _problem_with_end(trial, result.max_peak)
            result.summary = f"--{side} is {trial.version}, but {problem}"
            return
        self._are_ends_confirmed = True
        while version := next_release(self._versions, self._trials, self._source_only):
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
        rate = axis_of(finding).rate(finding.kind, finding.per_iteration) + where(finding)
        return ExitStatus.USAGE, f"it has the same leak: {rate}. Choose one further from --bad."
    return ExitStatus.USAGE, (
        f"nothing leaked in {trial.iterations:,} iterations. Check that --good and --bad are not "
        "swapped, soak for longer, or pin the other packages as you have them, with -r."
    )


def _bisect(options: BisectOptions, listener: Listener, abort: Interruption) -> BisectOutcome:
    asked = _parse_package(options.package)
    package = canonicalize_name(asked.name)
    good, bad = _parse_version("--good", options.good), _parse_version("--bad", options.bad)
    if good == bad:
        raise UsageError(f"--good and --bad are both {good}. Give two releases.")
    check_length(options.soak)
    scenario = check_scenario(options.soak)
    if len(choose_allocators(options.soak.allocators, listener.on_remark)) > 1:
        raise UsageError("A bisect soaks under one allocator. Give --allocator one name.")
    needs = _declared_needs(scenario, listener)
    others = needs.under(read_requirements(options.requirements, options.requirement_files))
    extras = asked.extras | others.take_out(package)
    base = find_interpreter(options.soak.python)
    base = base if options.soak.python else suitable_base(base, needs)
    uv = Uv(base.executable, others.options)
    releases, notes = list_releases(uv, package, base.version, min(good, bad), max(good, bad))
    oldest, newest = str(releases[0].version), str(releases[-1].version)
    good_end = releases[0 if good < bad else -1]
    if good_end.yank_reason is not None:
        reason = f" ({good_end.yank_reason})" if good_end.yank_reason else ""
        notes.append(f"{good_end.version} is yanked{reason}. Find out why before you pin it.")
    result = Bisection(
        format=RESULT_FORMAT,
        status="unconfirmed",
        exit_status=ExitStatus.DONE,
        scenario=printable(options.soak.scenario),
        package=package,
        good=oldest if good < bad else newest,
        bad=newest if good < bad else oldest,
        seeks="regression" if good < bad else "fix",
        max_peak=options.max_peak_bytes,
        notes=notes,
    )
    named = dataclasses.replace(options, package=f"{package}{sorted(extras)}")
    fingerprint = _fingerprint(named, scenario, others, base, uv)
    path = options.soak.out or _default_folder(options.soak.scenario, package, fingerprint)
    # The user saw the fault with the versions in their --python, so those are preferred.
    usual_versions = held_versions(base) if options.soak.python else {}
    with BisectFolder(path, fingerprint, listener.on_remark) as folder:
        tester = ReleaseTester(
            package=package,
            extras=extras,
            requirements=others,
            options=options.soak,
            max_peak_bytes=options.max_peak_bytes,
            uv=uv,
            base=base,
            folder=folder,
            listener=listener,
            interruption=abort,
            usual_versions=usual_versions,
        )
        Search(tester, releases, result).run()
        with Interruption():
            reports = {RESULT: render_json(result), REPORT: render_bisection_html(result)}
            save_or_rescue(path, {name: text.encode() for name, text in reports.items()})
    return BisectOutcome(path, result)


def bisect(options: BisectOptions, listener: Listener | None = None) -> BisectOutcome:
    """Run a bisect. Wrong input raises, but a --good or --bad that proves wrong is an outcome."""
    with _ImmediateInterruption() as abort:
        return _bisect(options, listener or Listener(), abort)
