import itertools
import json
import os
import subprocess
import sys
import textwrap

import pytest
from fault_library import build_faults
from hypothesis import settings
from ports import unused_port

from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.soak import soak as run_soak

pytest_plugins = ["browser", "isolation"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every scenario written by a test starts with this line, so its own text begins on line 2.
PROLOGUE = "import ctypes; faults = ctypes.CDLL({library!r})\n"


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    return build_faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(params=["system", "jemalloc", "mimalloc", "tcmalloc"])
def allocator(request):
    return request.param


@pytest.fixture
def write_scenario(tmp_path, fault_library):
    def write(source, name="scenario.py"):
        path = tmp_path / name
        path.write_text(
            PROLOGUE.format(library=str(fault_library)) + textwrap.dedent(source).lstrip()
        )
        return path

    return write


@pytest.fixture
def soak_outcome(tmp_path, write_scenario):
    """Soaks a scenario's source in a real process."""
    numbers = itertools.count()

    def run(source, iterations=6000, allocator="system", **options):
        defaults = {"allocators": (allocator,), "stall_seconds": 60}
        return run_soak(
            SoakOptions(
                scenario=str(write_scenario(source)),
                iterations=iterations,
                out=tmp_path / f"run-{next(numbers)}",
                **defaults | options,
            )
        )

    return run


@pytest.fixture
def soak(soak_outcome):
    """The one run's result, of a soak that must complete."""

    def run(*arguments, **options):
        (result,) = soak_outcome(*arguments, **options).result.runs
        assert result.status == "completed", result.failure
        return result

    return run


@pytest.fixture
def cli(tmp_path):
    """Runs the command as a user would, in the test's own folder."""

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "leakhunt", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    return run


@pytest.fixture
def free_port():
    return unused_port()


@pytest.fixture
def run_json(cli):
    """The exit status and the result of `leakhunt run`, whose folder is `out`."""

    def run(*arguments, command="run"):
        done = cli(command, "--json", "--out", "out", *arguments)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return run
