"""Real old releases of pytest and pluggy, with leakhunt installed beside them."""

import os
import subprocess
import sys

import pytest

SUITE = """
import ctypes, pytest

def test_plain():
    pass

@pytest.mark.leakhunt(iterations=600)
def test_marked(caplog, monkeypatch):
    ctypes.CDLL(None).malloc(64)
"""


def runner_with(folder, *requirements):
    """Install them in front of the current ones, and return a function that runs that pytest."""
    packages = folder / "packages"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", packages]
    subprocess.run([*install, *requirements], check=True)
    (folder / "test_it.py").write_text(SUITE)
    # Our other plugins need a new pytest, so only leakhunt's entry point is loaded. An old pytest
    # cannot rewrite assertions on a new Python.
    environment = {"PYTHONPATH": str(packages), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "leakhunt", "--assert=plain"]

    def run(*arguments):
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout

    return run


@pytest.mark.parametrize(
    ("requirements", "needed"),
    [
        (("pytest==6.2.5", "pluggy==0.13.1"), "pytest 7.0 or newer (this is 6.2.5) and pluggy 1.2"),
        (("pytest==7.4.4", "pluggy==1.0.0"), "pluggy 1.2 or newer (this is 1.0.0)"),
    ],
    ids=["pytest-6.2", "pluggy-1.0"],
)
def test_an_old_one_runs_as_before_and_is_told_what_a_soak_needs(tmp_path, requirements, needed):
    run = runner_with(tmp_path, *requirements)
    status, output = run("-k", "plain")
    assert (status, "1 passed" in output) == (0, True), output
    status, output = run()
    assert (status, "1 passed, 1 error" in output) == (1, True), output
    assert f"leakhunt needs {needed}" in output
    status, output = run("--leakhunt", "-k", "plain")
    assert (status, f"leakhunt needs {needed}" in output) == (4, True), output


def test_the_oldest_that_are_supported_find_a_leak(tmp_path):
    status, output = runner_with(tmp_path, "pytest==7.0.0", "pluggy==1.2.0")()
    assert (status, "1 failed, 1 passed" in output) == (1, True), output
    assert "pytest-7.0.0, pluggy-1.2.0" in output
    assert "B an iteration at test_it.py:9" in output
