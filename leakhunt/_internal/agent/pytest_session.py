"""Runs pytest on one test, and soaks its body between its first call and its teardown.

pytest's own records of each call are cleared, so that they do not pile up and look like a leak.
pytest is the target's own package. The reports go back to the pytest that the user started.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import json
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import Any

import pytest

from .channel import DUMP_SIGNAL
from .scenario import Scenario
from .session import Session, open_session
from .unpatched import real

_CAPTURING_FIXTURES = ("capsys", "capsysbinary", "capteesys", "capfd", "capfdbinary")

_Reset = Callable[[], object]

# Settings that would start workers, wait for a person, or overwrite the outer run's files.
_OVERRIDDEN_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "log_cli_level")),
    **dict.fromkeys(("usepdb", "trace", "pyargs", "lf", "stepwise", "cacheclear"), False),
    **dict.fromkeys(("numprocesses", "timeout", "reruns"), 0),
    **dict.fromkeys(("distload", "looponfail", "json_report", "memray"), False),
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}


def _silence_output(fixtures: dict[str, Any], undo: contextlib.ExitStack) -> list[_Reset]:
    """Discard the repeats' output, so that the report shows only what the first call printed."""
    if readers := [fixtures[name].readouterr for name in _CAPTURING_FIXTURES if name in fixtures]:
        return readers
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    nowhere = undo.enter_context(real.open(os.devnull, "w", encoding="utf-8", errors="replace"))
    for descriptor in (1, 2):
        saved = os.dup(descriptor)
        undo.callback(os.close, saved)
        undo.callback(os.dup2, saved, descriptor)
        os.dup2(nowhere.fileno(), descriptor)
    undo.enter_context(contextlib.redirect_stdout(nowhere))
    undo.enter_context(contextlib.redirect_stderr(nowhere))
    return []


def _forget_logs(undo: contextlib.ExitStack) -> list[_Reset]:
    resets = []
    for handler in logging.getLogger().handlers:
        if type(handler).__module__ == "_pytest.logging" and hasattr(handler, "clear"):
            undo.callback(setattr, handler, "stream", handler.stream)  # type: ignore[attr-defined]
            resets.append(handler.clear)
    return resets


def _forget_warnings(fixtures: dict[str, Any], undo: contextlib.ExitStack) -> list[_Reset]:
    # pytest keeps these exceptions, with their frames, to warn of them afterwards.
    patch = undo.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(sys, "unraisablehook", lambda _: None)
    patch.setattr(threading, "excepthook", lambda _: None)
    is_recorded = "recwarn" in fixtures
    if is_recorded:
        log = fixtures["recwarn"]
    else:
        log = undo.enter_context(warnings.catch_warnings(record=True))
    # Otherwise each distinct text is remembered, so as to be shown only once.
    warnings.simplefilter("always", append=not is_recorded)
    return [log.clear]


@contextlib.contextmanager
def _own_patchers(item: pytest.Function) -> Iterator[list[_Reset]]:
    """Give the body patchers of its own, so that undoing them spares its fixtures' patches."""
    fixtures: dict[str, Any] = item.funcargs
    undos: list[_Reset] = []
    if isinstance(fixtures.get("monkeypatch"), pytest.MonkeyPatch):
        fixtures["monkeypatch"] = pytest.MonkeyPatch()
        undos.append(fixtures["monkeypatch"].undo)
    if type(theirs := fixtures.get("mocker")).__name__ == "MockerFixture":
        fixtures["mocker"] = type(theirs)(item.config)  # type: ignore[call-arg]
        undos += [fixtures["mocker"].stopall, theirs.resetall]  # type: ignore[union-attr]
    try:
        yield undos
    finally:
        for undo in undos:
            undo()


def _reset_mocks(fixtures: dict[str, Any]) -> list[_Reset]:
    mock = sys.modules.get("unittest.mock")
    return [
        each.reset_mock
        for each in fixtures.values()
        if mock and issubclass(type(each), mock.NonCallableMock)
    ]


def _forget_event_loop(instance: object) -> list[_Reset]:
    """Let an IsolatedAsyncioTestCase run again. It keeps its closed runner, and refuses another."""
    if not hasattr(instance, "_asyncioRunner"):
        return []
    return [lambda: setattr(instance, "_asyncioRunner", None)]


def _run_finalizers(item: pytest.Item, undo: contextlib.ExitStack) -> list[_Reset]:
    """Have the finalizers that a repeat adds through `request` run after that repeat."""
    finalizers = contextlib.ExitStack()
    undo.enter_context(pytest.MonkeyPatch.context()).setattr(
        item, "addfinalizer", finalizers.callback
    )
    return [finalizers.close]


def _forget_reports(item: pytest.Item, undo: contextlib.ExitStack) -> list[_Reset]:
    """Have recorded properties and subtests' reports cleared after each repeat."""
    undo.callback(item.user_properties.__setitem__, slice(None), list(item.user_properties))
    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    return [item.user_properties.clear, *([terminal.stats.clear] if terminal else [])]


@contextlib.contextmanager
def _repeated_body(
    item: pytest.Function, patch_undos: list[_Reset]
) -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
    """Yield a function that calls the body once, and the fixtures that may hold what it leaks."""
    with contextlib.ExitStack() as undo:
        for undo_patches in patch_undos:
            undo_patches()
        resets = [
            *_run_finalizers(item, undo),
            *patch_undos,
            *_silence_output(item.funcargs, undo),
            *_forget_logs(undo),
            *_forget_warnings(item.funcargs, undo),
            *_reset_mocks(item.funcargs),
            *_forget_reports(item, undo),
            *_forget_event_loop(item.instance),
        ]

        def reset_all() -> None:
            for reset in resets:
                reset()

        def call() -> None:
            try:
                item.runtest()
            finally:
                reset_all()
            if failures := getattr(item, "_excinfo", None):  # as unittest's are recorded
                error = failures[0].value
                failures.clear()
                raise error

        reset_all()
        # Everything in the process can be reached through pytest's own objects.
        fixtures = {
            name: value
            for name, value in item.funcargs.items()
            if not type(value).__module__.startswith("_pytest.")
        }
        yield call, fixtures if item.instance is None else {**fixtures, "self": item.instance}


def names_of(item: pytest.Item) -> list[str]:
    """Return a test's id within its file. The file's part depends on how pytest was started."""
    return [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]


class _Soaker:
    __name__ = "leakhunt-soaker"  # leakhunt's plugin is loaded here too, and this disables it

    def __init__(self, session: Session, orders: dict[str, Any]) -> None:
        self._session = session
        self._orders = orders
        self._item: pytest.Item | None = None
        self._reports: list[pytest.TestReport] = []
        self._coverage: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in _OVERRIDDEN_OPTIONS.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        config.option.basetemp = self._orders["basetemp"]  # pytest empties it as it starts
        config.args = [self._orders["test_file"]]
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if names_of(item) == self._orders["names"]:
            self._item = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self._item is None:
            return True
        config = session.config
        if worker_input := self._orders["worker_input"]:
            config.workerinput = worker_input  # type: ignore[attr-defined]  # for xdist's fixtures
        self._start_coverage()
        try:
            config.hook.pytest_runtest_protocol(item=self._item, nextitem=None)
        finally:
            self._stop_coverage()
        serialise = config.hook.pytest_report_to_serializable
        reports = [serialise(config=config, report=report) for report in self._reports]
        with open(self._orders["reports_file"], "w", encoding="ascii") as file:
            json.dump(reports, file, default=repr)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._session.is_soaking:
            self._reports.append(report)

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Run an async test that no plugin has taken."""
        if not inspect.iscoroutinefunction(pyfuncitem.obj) or not self._orders["is_marked"]:
            return None
        self._loop = self._loop or asyncio.new_event_loop()
        names = pyfuncitem._fixtureinfo.argnames
        self._loop.run_until_complete(
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
        )
        return True

    # Innermost, so that it has run once as usual, and its output and logs are still captured.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        with _own_patchers(item) as patch_undos:
            yield
            # unittest's outcomes are not raised, but left on the item for its report.
            has_failed = any(each.failed for each in self._reports)
            if not (has_failed or getattr(item, "_excinfo", None)):
                self._soak(item, patch_undos)

    def _soak(self, item: pytest.Function, patch_undos: list[Callable[[], object]]) -> None:
        self._stop_coverage()
        code = getattr(inspect.unwrap(item.function), "__code__", None)
        with _repeated_body(item, patch_undos) as (body, fixtures):
            scenario = Scenario(item.module, item.name, SimpleNamespace(step=lambda *_: body()))
            self._session.announce(code.co_filename if code else str(item.path))
            self._session.soak(scenario, fixtures, state_name="fixtures")

    def _start_coverage(self) -> None:
        """Measure coverage of setup and the first call. Its tracer must not be part of the soak."""
        if settings := self._orders["coverage"]:
            import coverage

            self._coverage = coverage.Coverage(**settings)
            self._coverage.start()

    def _stop_coverage(self) -> None:
        if self._coverage:
            self._coverage.stop()
            self._coverage.save()
            self._coverage = None


def main(mailbox: str) -> None:
    with open_session(mailbox) as (session, orders):
        # pytest is about to point descriptor 2 at a file of its own.
        faulthandler.register(DUMP_SIGNAL, os.dup(2), chain=False)
        test = orders.harness
        os.chdir(test["folder"])
        sys.path[:] = test["import_path"]
        pytest.main(test["arguments"], plugins=[_Soaker(session, test)])
