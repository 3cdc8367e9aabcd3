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

from .unpatched import real

_CAPTURING_FIXTURES = ("capsys", "capsysbinary", "capteesys", "capfd", "capfdbinary")

_Reset = Callable[[], object]


def _silence_output(fixtures: dict[str, Any], undo: contextlib.ExitStack) -> list[_Reset]:
    """The report shows what the first call printed, and nothing of the repeats."""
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
    log = (
        fixtures["recwarn"]
        if is_recorded
        else undo.enter_context(warnings.catch_warnings(record=True))
    )
    # Otherwise each distinct text is remembered, so as to be shown only once.
    warnings.simplefilter("always", append=not is_recorded)
    return [log.clear]


@contextlib.contextmanager
def own_patchers(item: pytest.Function) -> Iterator[list[_Reset]]:
    """The body gets patchers of its own, so that what its fixtures patched stays patched."""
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


def _run_finalizers(item: pytest.Item, undo: contextlib.ExitStack) -> list[_Reset]:
    """Those that a repeat adds through `request`."""
    finalizers = contextlib.ExitStack()
    undo.enter_context(pytest.MonkeyPatch.context()).setattr(
        item, "addfinalizer", finalizers.callback
    )
    return [finalizers.close]


def _forget_reports(item: pytest.Item, undo: contextlib.ExitStack) -> list[_Reset]:
    """Recorded properties, and the report of each subtest."""
    undo.callback(item.user_properties.__setitem__, slice(None), list(item.user_properties))
    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    return [item.user_properties.clear, *([terminal.stats.clear] if terminal else [])]


@contextlib.contextmanager
def repeated_body(
    item: pytest.Function, patch_undos: list[_Reset]
) -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
    """Yields one call of the body, and the fixtures that may hold what it leaks."""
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
