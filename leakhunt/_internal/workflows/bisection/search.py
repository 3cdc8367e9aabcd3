"""The course of a bisect: both ends first, then the releases between them."""

from leakhunt._internal.errors import ExitStatus, UsageError
from leakhunt._internal.judge.advice import where
from leakhunt._internal.judge.bisection import Followed, choose_leak, conclude, next_release
from leakhunt._internal.model.bisection import Bisection, Side, Trial
from leakhunt._internal.model.units import format_amount, format_size
from leakhunt._internal.report.bisection import trial_text
from leakhunt._internal.workflows.bisection.releases import Release
from leakhunt._internal.workflows.bisection.trials import Bench, Measured
from leakhunt._internal.workflows.loading.uv import UvError
from leakhunt._internal.workflows.outcome import stored_error


class Search:
    """Fills in `result`."""

    def __init__(self, bench: Bench, releases: list[Release], result: Bisection) -> None:
        self._bench = bench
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
            reason = f"It has no file for Python {self._bench.base.version_text} on this machine."
            return Trial(version=version, outcome="uninstallable", reason=reason)
        return None

    def _record(self, trial: Trial) -> Trial:
        self._trials[trial.version] = trial
        text = trial_text(trial, self._result.max_peak)
        self._bench.listener.on_remark(f"{trial.version}: {trial.outcome}. {text}")
        return trial

    def _start(self, version: str) -> Measured | None:
        """None for a release that does not install, or that the scenario cannot be loaded in."""
        how = ", which must be built from source" if version in self._source_only else ""
        self._bench.listener.on_remark(f"Trying {self._result.package} {version}{how}.")
        try:
            installed = self._bench.install(version)
        except UvError as error:
            self._record(Trial(version=version, outcome="uninstallable", reason=str(error)))
            return None
        try:
            return self._bench.measure(installed, self._peak_iterations)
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
        while measured and (longer := self._bench.lengthen(measured, self._leak)):
            measured = longer
        return measured

    def _confirm_ends(self) -> bool:
        bench, result = self._bench, self._result
        if not (bad := self._try(result.bad)):
            return self._refuse("bad")
        if result.max_peak is None and bad.soaked.run.findings:
            self._leak = choose_leak(bad.soaked)
        if self._record(bench.judge(bad, self._leak)).outcome != "bad":
            return self._refuse("bad")
        if result.max_peak is not None and not (
            bench.options.iterations or bench.options.duration_seconds
        ):
            # Peaks compare only over the same work.
            is_whole = bad.soaked.run.status == "completed"
            self._peak_iterations = bad.soaked.run.iterations if is_whole else None
        if not (good := self._start(result.good)):
            return self._refuse("good")
        while self._leak:
            # A longer soak may show the good release to have the leak that was chosen, too.
            self._leak = choose_leak(bad.soaked, good.soaked)
            if not (longer := bench.lengthen(good, self._leak)):
                break
            good = longer
        self._trials[result.bad] = bench.judge(bad, self._leak)
        return self._record(bench.judge(good, self._leak)).outcome == "good" or self._refuse("good")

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
                self._record(self._bench.judge(measured, self._leak))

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
