"""Calls a test's body again and again, without pytest's own records of each call piling up."""

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest

_CAPTURING_FIXTURES = ("capsys", "capsysbinary", "capteesys", "capfd", "capfdbinary")

_Reset = Callable[[], object]


def _silence_output(fixtures: dict[str, Any], undo: contextlib.ExitStack) -> list[_Reset]:
    """The report shows what the first call printed, and nothing of the repeats."""
    if readers := [fixtures[name].readouterr for name in _CAPTURING_FIXTURES if name in fixtures]:
        for read in readers:
            read()
        return readers
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    nowhere = undo.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: SIM115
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
    log = (
        fixtures["recwarn"]
        if is_recorded
        else undo.enter_context(warnings.catch_warnings(record=True))
    )
    # Otherwise each distinct text is remembered, so as to be shown only once.
    warnings.simplefilter("always", append=not is_recorded)
    return [log.clear]


def _undo_patches(item: pytest.Function, undo: contextlib.ExitStack) -> list[_Reset]:
    """The body gets patchers of its own, so that what its fixtures patched stays patched."""
    fixtures: dict[str, Any] = item.funcargs
    resets: list[_Reset] = []
    if isinstance(fixtures.get("monkeypatch"), pytest.MonkeyPatch):
        fixtures["monkeypatch"] = undo.enter_context(pytest.MonkeyPatch.context())
        resets.append(fixtures["monkeypatch"].undo)
    if type(fixtures.get("mocker")).__name__ == "MockerFixture":
        resets.append(fixtures["mocker"].resetall)
        fixtures["mocker"] = type(fixtures["mocker"])(item.config)
        resets.append(fixtures["mocker"].stopall)
        undo.callback(fixtures["mocker"].stopall)
    if mock := sys.modules.get("unittest.mock"):
        mocks = [each for each in fixtures.values() if issubclass(type(each), mock.NonCallableMock)]
        resets += [each.reset_mock for each in mocks]
    return resets


def _forget_reports(item: pytest.Item, undo: contextlib.ExitStack) -> list[_Reset]:
    """Recorded properties, and the report of each subtest."""
    undo.callback(item.user_properties.__setitem__, slice(None), list(item.user_properties))
    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    return [item.user_properties.clear, *([terminal.stats.clear] if terminal else [])]


@contextlib.contextmanager
def repeated_body(item: pytest.Function) -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
    """Yields one call of the body, and the fixtures that may hold what it leaks."""
    with contextlib.ExitStack() as undo:
        resets = [
            *_silence_output(item.funcargs, undo),
            *_forget_logs(undo),
            *_forget_warnings(item.funcargs, undo),
            *_undo_patches(item, undo),
            *_forget_reports(item, undo),
        ]

        def call() -> None:
            for reset in resets:
                reset()
            item.runtest()
            if failures := getattr(item, "_excinfo", None):  # as unittest's are recorded
                error = failures[0].value
                failures.clear()
                raise error

        # Everything in the process can be reached through pytest's own objects.
        fixtures = {
            name: value
            for name, value in item.funcargs.items()
            if not type(value).__module__.startswith("_pytest.")
        }
        yield call, fixtures if item.instance is None else {**fixtures, "self": item.instance}
