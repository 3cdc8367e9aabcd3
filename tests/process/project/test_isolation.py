"""The suite's own safeguards work under nohup, in a background job and with no terminal."""

import os
import signal
import subprocess
import sys

import psutil
from mishaps import has_ended
from places import ROOT

SUITE = """
import subprocess
from pathlib import Path
import pytest
from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run

def test_children_have_default_signals():
    status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
    fields = dict(line.split(":", 1) for line in status.splitlines())
    standard_signals = (1 << 31) - 1
    assert int(fields["SigIgn"], 16) & standard_signals == int(fields["SigBlk"], 16) == 0

@pytest.mark.timeout(2)
def test_hung_child():
    script = "(setsid sleep 300 & echo $! >> pids); env -i sleep 300 & echo $! >> pids; wait"
    with subprocess.Popen(["sh", "-c", script]) as process:
        process.communicate()

@pytest.mark.timeout(2)
def test_hung_run():
    run(RunOptions(command=("sh", "-c", "trap '' ALRM; echo $$ >> pids; sleep 300")))
"""


def test_signals_are_reset_and_a_test_that_hangs_leaves_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "pids").touch()
    pytest = [sys.executable, "-m", "pytest", "-p", "isolation", "-p", "timeout", "-rA"]
    done = subprocess.run(
        ["nohup", "sh", "-c", '"$@" & wait', "sh", *pytest],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(ROOT / "tests/support"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]),
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert "PASSED test_it.py::test_children_have_default_signals" in done.stdout, done.stdout
    for name in ("test_hung_child", "test_hung_run"):
        assert f"FAILED test_it.py::{name} - Failed: Timeout" in done.stdout
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) >= 2
    assert all(not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)) for pid in pids)
