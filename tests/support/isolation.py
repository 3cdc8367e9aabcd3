"""A pytest plugin that gives each test its own signals, a deadline, and for some a second try."""

import contextlib
import os
import signal
import uuid

import psutil
import pytest

# For tests marked `long`, and for the hazards when `make check-hazards` gives them more rounds.
LONG_SECONDS = 3600
# A real soak's verdict rests on random samples and on the machine's pace, and with a thousand of
# them one or another is usually unlucky. So a failure gets one more try, which the summary lists,
# unless it hung. Harm to a program, and a stored secret, must fail however seldom they happen.
_NEVER_REPEATED = ("tests/process/probe", "tests/process/privacy", "tests/process/store")
# Every process that a test starts inherits this, so it can be found once its parent has gone.
_TEST_MARK = "STARTED_BY_TEST"
# Python ignores these itself, and subprocess gives them back to each child.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def pytest_collection_modifyitems(config, items):
    for item in items:
        folder = item.nodeid.rpartition("/")[0]
        is_sampled = folder.startswith("tests/process") and not folder.startswith(_NEVER_REPEATED)
        if is_sampled and config.pluginmanager.hasplugin("rerunfailures"):
            item.add_marker(pytest.mark.flaky(rerun_except=["Timeout"]))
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
