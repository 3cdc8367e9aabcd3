"""Finds the release of a package that brought a leak or a peak, or that fixed it."""

import dataclasses
import hashlib
import os
import re
from dataclasses import MISSING, dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

import leakhunt

from ...errors import ExitStatus, UsageError
from ...launch.interpreter import Interpreter, find_interpreter
from ...launch.signals import Interruption
from ...model.bisection import Bisection
from ...model.names import printable
from ...model.result import RESULT_FORMAT
from ...options import settings
from ...options.requirements import REQUIREMENTS, Requirements, read_requirements
from ...options.settings import option
from ...options.soak import SoakOptions, check_length
from ...report.bisection import render_bisection_html
from ...report.json import render_json
from ...session.listener import Listener
from ...store.folder import REPORT, RESULT, save_or_rescue
from ..allocators import choose_allocators
from ..fingerprints import HashedOptions
from ..loading.environments import Uv, without_credentials
from ..loading.scenario_python import Needs, held_versions, read_needs, suitable_base
from ..loading.scenarios import Located
from ..outcome import DEFAULT_RUNS_FOLDER
from ..soak import check_scenario
from .folder import BisectFolder, scenario_digest
from .releases import list_releases
from .search import ReleaseTester, Search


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
        "Install what this file lists, but for the package itself. May be repeated.",
        flags=("-r", "--requirements"),
    )
    max_peak_bytes: float | None = option(
        settings.SIZE, "Bisect this budget of RSS, and not a leak.", key="max_peak"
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
    listing = list_releases(uv, package, base.version, min(good, bad), max(good, bad))
    oldest, newest = (str(listing.releases[end].version) for end in (0, -1))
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
        notes=[listing.caveat] if listing.caveat else [],
    )
    named = dataclasses.replace(options, package=f"{package}{sorted(extras)}")
    fingerprint = _fingerprint(named, scenario, others, base, uv)
    path = options.soak.out or _default_folder(options.soak.scenario, package, fingerprint)
    # The user saw the fault with the versions in their --python, so those are preferred.
    held = held_versions(base)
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
            usual_versions=held if options.soak.python else {},
        )
        Search(tester, listing.releases, result).run()
        with Interruption():
            reports = {RESULT: render_json(result), REPORT: render_bisection_html(result)}
            save_or_rescue(path, {name: text.encode() for name, text in reports.items()})
    return BisectOutcome(path, result)


def bisect(options: BisectOptions, listener: Listener | None = None) -> BisectOutcome:
    """Run a bisect. Wrong input raises, but a --good or --bad that proves wrong is an outcome."""
    with _ImmediateInterruption() as abort:
        return _bisect(options, listener or Listener(), abort)
