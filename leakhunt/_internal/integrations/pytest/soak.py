"""Runs one test in a soaked process, and reports it as if it had run here."""

import datetime
import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest

from ...agent.pytest_session import names_of
from ...errors import ExitStatus, LeakhuntError, UsageError
from ...judge.gate.budgets import Budgets
from ...judge.gate.gate import GateStopper, apply_gate
from ...judge.stopping import SweepStopper
from ...judge.thresholds import Stopping
from ...launch.signals import Interruption
from ...options.budgets import GATE_SETTINGS, budgets_for, read_gate_settings
from ...options.soak import SoakOptions
from ...report.screen import printed_text
from ...report.terminal import result_screen
from ...store.folder import OUTPUT_LOG, REPORT
from ...workflows.outcome import DEFAULT_RUNS_FOLDER, Outcome, write_reports
from ...workflows.soak import soak
from ...workloads.scenario import Harness

# These would start a tracer for the whole life of the soaked process.
UNCOVERED_ENVIRONMENT = ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG", "COV_CORE_SOURCE")
# Memory that these modules keep is the runner's or a mock's record of each call, and no leak.
_HARNESS_MODULES = ("_pytest.", "pluggy.", "pytest_", "unittest.", "hypothesis.")
_LENGTHS = {"iterations", "duration"}
_STRICT_XPASS = "[XPASS(strict)] "
_LONGEST_FOLDER_NAME = 120
_OUTPUT_LINES_SHOWN = 25


def read_marker(item: pytest.Item, out: Path) -> tuple[SoakOptions, Budgets]:
    """Read a test's `leakhunt` markers. Its own overrides its class's and its module's."""
    settings: dict[str, object] = {}
    for marker in reversed(list(item.iter_markers("leakhunt"))):
        if marker.args:
            raise UsageError("Name each argument of the marker, as in leakhunt(iterations=5000).")
        if _LENGTHS & marker.kwargs.keys():
            settings |= dict.fromkeys(_LENGTHS)
        settings |= marker.kwargs
    for key in settings.keys() & GATE_SETTINGS.keys():
        if "marker" in GATE_SETTINGS[key].not_in:
            raise UsageError(f"{key} cannot apply to a test. Write a scenario for `leakhunt gate`.")
    soak_fields, budget_fields = read_gate_settings(settings, item.config.rootpath)
    options = SoakOptions(scenario=item.nodeid, out=out, **soak_fields)
    return options, budgets_for(budget_fields, item.nodeid)


class CoverageRelay:
    """Measures coverage in the soaked process, and adds it to this process's."""

    def __init__(self, data_file: Path) -> None:
        self._data_file = data_file
        self._module: Any = sys.modules.get("coverage")
        self._running: Any = self._module and self._module.Coverage.current()

    def settings(self) -> dict[str, object] | None:
        """Return the arguments of `coverage.Coverage` that measure what this process measures."""
        if not self._running:
            return None
        return {
            "data_file": str(self._data_file),
            "data_suffix": True,
            "config_file": self._running.config.config_file or False,
            **{
                name: self._running.get_option(f"run:{name}")
                for name in ("branch", "source", "source_pkgs", "include", "omit")
            },
        }

    def merge(self) -> None:
        for path in self._data_file.parent.glob(f"{self._data_file.name}.*"):
            data = self._module.CoverageData(str(path))
            data.read()
            self._running.get_data().update(data)


class _SoakedTest:
    def __init__(self, item: pytest.Function, scratch: Path) -> None:
        self._item = item
        self._config = item.config
        self._scratch = scratch
        self._reports_file = scratch / "reports.json"
        self._coverage = CoverageRelay(scratch / "coverage")
        self._is_marked = item.get_closest_marker("leakhunt") is not None

    def _arguments(self) -> list[str]:
        plugins = self._config.pluginmanager
        arguments = ["--no-cov"] * plugins.has_plugin("pytest_cov")
        if plugins.has_plugin("cacheprovider"):
            arguments += ["-o", f"cache_dir={self._scratch / 'cache'}"]
        return [*arguments, *map(str, self._config.invocation_params.args)]

    def _harness(self, budgets: Budgets) -> Harness:
        worker_input = getattr(self._config, "workerinput", {})
        return Harness(
            agent_module="pytest_session",
            orders={
                "arguments": self._arguments(),
                "folder": str(self._config.invocation_params.dir),
                "import_path": list(map(str, sys.path)),
                "test_file": str(self._item.path),
                "names": names_of(self._item),
                "is_marked": self._is_marked,
                "worker_input": json.loads(json.dumps(worker_input, default=str)),
                "basetemp": str(self._scratch / "tmp"),
                "reports_file": str(self._reports_file),
                "coverage": self._coverage.settings(),
            },
            command=["pytest", self._item.nodeid, *["--leakhunt"] * (not self._is_marked)],
            modules=_HARNESS_MODULES,
            unset_variables=UNCOVERED_ENVIRONMENT,
            new_stopper=partial(GateStopper, budgets) if self._is_marked else SweepStopper,
            most_seconds=Stopping.MOST_SECONDS if self._is_marked else Stopping.SWEEP_MOST_SECONDS,
        )

    def _report(
        self, when: Literal["setup", "call", "teardown"], text: str = ""
    ) -> pytest.TestReport:
        item = self._item
        keywords: Any = dict.fromkeys(item.keywords, 1)
        outcome: Literal["failed", "passed"] = "failed" if text else "passed"
        return pytest.TestReport(item.nodeid, item.location, keywords, outcome, text or None, when)

    def _relayed_reports(self) -> Iterator[pytest.TestReport]:
        for data in json.loads(self._reports_file.read_bytes()):
            report = self._config.hook.pytest_report_from_serializable(
                config=self._config, data=data
            )
            report.nodeid, report.location = self._item.nodeid, self._item.location
            # JSON has made lists of the tuples that pytest insists on.
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            report.user_properties = list(map(tuple, report.user_properties))
            yield report

    def _keep(self, outcome: Outcome) -> Path:
        root = self._config.invocation_params.dir / (
            self._config.getoption("leakhunt_out") or DEFAULT_RUNS_FOLDER
        )
        root.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "_", self._item.name)[:_LONGEST_FOLDER_NAME].strip("_")
        folder = tempfile.mkdtemp(
            prefix=f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}-", dir=root
        )
        with Interruption() as interruption:
            write_reports(outcome)
            shutil.copytree(outcome.folder, folder, dirs_exist_ok=True)
        if interruption.count:
            raise KeyboardInterrupt
        return Path(folder, REPORT)

    def _explain(self, outcome: Outcome) -> str:
        """Describe the failure, starting with the line that pytest's short summary shows."""
        assert outcome.result.gate is not None
        checks = [each for each in outcome.result.gate.checks if each.outcome != "passed"]
        headline = min(checks, key=lambda each: each.outcome not in ("error", "failed")).message
        screen = printed_text(result_screen(outcome.result))
        return f"{headline}\n\n{screen}\nReport: {self._keep(outcome)}"

    def _leave_unjudged(self, report: pytest.TestReport, reason: str) -> None:
        """Report an unmarked test that cannot be judged as skipped, not as passed or failed."""
        path, line, _ = self._item.reportinfo()
        report.outcome = "skipped"
        report.longrepr = (str(path), (line or 0) + 1, f"leakhunt: {reason}")

    def _apply_verdict(self, report: pytest.TestReport, outcome: Outcome) -> None:
        assert outcome.result.gate is not None
        status = outcome.result.gate.exit_status
        raised = next((run.failure for run in outcome.result.runs if run.status == "failed"), None)
        is_strict_xpass = str(report.longrepr).startswith(_STRICT_XPASS)
        if status == ExitStatus.DONE or not (report.passed or is_strict_xpass):
            return
        if is_strict_xpass or hasattr(report, "wasxfail"):
            reason = str(report.longrepr).removeprefix(_STRICT_XPASS)
            report.wasxfail = getattr(report, "wasxfail", reason)
            report.outcome, report.longrepr = "skipped", outcome.lead[1].summary
        elif raised and not self._is_marked:
            self._leave_unjudged(report, f"it cannot be repeated: {raised.message}")
        elif status == ExitStatus.INCONCLUSIVE and not self._is_marked:
            self._leave_unjudged(report, outcome.lead[1].summary)
        else:
            report.outcome, report.longrepr = "failed", self._explain(outcome)
            if raised:
                report.longrepr = (
                    f"The test passed, and then raised when it was repeated: {raised.message}\n"
                    "Its fixtures are set up once, so its body must be safe to run again.\n\n"
                    + report.longrepr.partition("\n\n")[2]
                )

    def _explain_silence(self, outcome: Outcome) -> str:
        if any(each.failure for each in outcome.result.runs):
            return self._explain(outcome)
        log = max(outcome.folder.rglob(OUTPUT_LOG)).read_text(errors="replace").splitlines()
        return (
            "leakhunt's own run of pytest did not find this test. Its id must be the same in "
            "every run: give random parameters fixed ids.\n\n"
            + "\n".join(log[-_OUTPUT_LINES_SHOWN:])
        )

    def _soak(self) -> list[pytest.TestReport]:
        options, budgets = read_marker(self._item, self._scratch / "run")
        outcome = soak(options, harness=self._harness(budgets))
        outcome.result.gate = apply_gate(outcome.result, budgets)
        if outcome.result.gate.exit_status == ExitStatus.INTERRUPTED:
            raise KeyboardInterrupt
        self._coverage.merge()
        if not self._reports_file.exists():
            return self._failure(self._explain_silence(outcome))
        reports = list(self._relayed_reports())
        calls = [report for report in reports if report.when == "call"]
        if calls and not any(report.failed for report in calls[:-1]):
            self._apply_verdict(calls[-1], outcome)
        return reports

    def _failure(self, text: str) -> list[pytest.TestReport]:
        return [self._report("setup"), self._report("call", text), self._report("teardown")]

    def run(self) -> list[pytest.TestReport]:
        began = time.time()
        try:
            reports = self._soak()
        except (LeakhuntError, OSError) as error:
            reports = self._failure(f"leakhunt: {error}")
        except pytest.fail.Exception as error:  # from pytest-timeout
            reports = self._failure(f"leakhunt: {error}")
            if not self._is_marked:
                self._leave_unjudged(reports[1], f"its soak does not fit its timeout: {error}")
        reports[-2].duration = max(reports[-2].duration, time.time() - began)
        return reports


def run_soaked(item: pytest.Function, nextitem: pytest.Item | None) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    with tempfile.TemporaryDirectory(prefix="leakhunt-", ignore_cleanup_errors=True) as scratch:
        reports = _SoakedTest(item, Path(scratch)).run()
    # Fixtures that earlier tests set up here were kept for this one, and may now be due.
    teardown = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(nextitem), "teardown", KeyboardInterrupt
    )
    if teardown.excinfo:
        reports[-1] = pytest.TestReport.from_item_and_call(item, teardown)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
