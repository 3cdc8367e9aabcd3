"""A pytest plugin that gives each test its own signals, and cleans up after one that times out."""

import contextlib
import os
import signal
import uuid

import psutil
import pytest

# For tests marked `long`, and for the hazards when `make check-hazards` gives them more rounds.
LONG_SECONDS = 3600
# Every process that a test starts inherits this, so it can be found once its parent has gone.
_TEST_MARK = "STARTED_BY_TEST"
# Python ignores these itself, and subprocess gives them back to each child.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long") or "HAZARD_ROUNDS" in os.environ:
            item.add_marker(pytest.mark.timeout(LONG_SECONDS))


def _reset_signals():
    """Undo what nohup, a background job or an earlier test would hand down to children.

    A handler that does nothing keeps pytest itself immune, and an exec resets it to the default.
    """
    for number in signal.valid_signals() - _IGNORED_BY_PYTHON:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _kill_processes_marked(mark):
    """Kill them with their descendants, and look again in case one of them was forking."""
    killed = {psutil.Process()}
    while True:
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process not in killed and process.environ().get(_TEST_MARK) == mark:
                    found |= {process, *process.children(recursive=True)}
        if not found:
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= found


def _kill_processes_at_deadline():
    """Kill them before the failure is raised, since `with Popen` would wait for them for ever."""
    os.environ[_TEST_MARK] = mark = uuid.uuid4().hex
    fail_test = signal.getsignal(signal.SIGALRM)

    def on_deadline(*arguments):
        _kill_processes_marked(mark)
        fail_test(*arguments)

    # It is pytest-timeout's handler, which is set anew for each test, unless deadlines are off.
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.signal(signal.SIGALRM, on_deadline)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _reset_signals()
    _kill_processes_at_deadline()
