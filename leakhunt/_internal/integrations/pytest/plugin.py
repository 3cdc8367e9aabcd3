"""What pytest loads in every run. It imports nothing more until a test is to be soaked.

Every version of pytest loads this file, so it uses only what old ones have too.
"""

from __future__ import annotations

import re
from pathlib import Path

import pluggy
import pytest

# Registered by agent/pytest_session.py, in the process that does the soaking.
_SOAKER = "leakhunt-soaker"
# A soak uses the classes that pytest 7 made public, and pluggy's new style of hook wrapper.
_LEAST_VERSIONS = {pytest: (7, 0), pluggy: (1, 2)}


def _version_problem() -> str | None:
    needs = [
        f"{module.__name__} {major}.{minor} or newer (this is {module.__version__})"
        for module, (major, minor) in _LEAST_VERSIONS.items()
        # A build from a checkout may have no number for a version, and is taken to be new.
        if (found := re.match(r"(\d+)\.(\d+)", module.__version__))
        and (int(found[1]), int(found[2])) < (major, minor)
    ]
    if not needs:
        return None
    return f"leakhunt needs {' and '.join(needs)} to soak a test. Run: pip install -U pytest pluggy"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("leakhunt", "leak hunting")
    group.addoption(
        "--leakhunt", action="store_true", help="Soak every selected test, marked or not."
    )
    group.addoption(
        "--leakhunt-out",
        type=Path,
        metavar="DIR",
        help="Where to keep the reports of soaks that did not pass. Default: leakhunt-runs/.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "leakhunt(iterations=None, max_leak=None, allocator='system', ...): run the test's body "
        "many times in a process of its own, and fail it if it leaks.",
    )
    if config.getoption("leakhunt") and (problem := _version_problem()):
        raise pytest.UsageError(problem)


def _is_to_be_soaked(item: pytest.Item) -> bool:
    config = item.config
    return (
        bool(item.get_closest_marker("leakhunt") or config.getoption("leakhunt"))
        and isinstance(item, pytest.Function)
        and not config.pluginmanager.has_plugin(_SOAKER)
        and not config.getoption("setuponly", False)
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fail a marked test that cannot be soaked, since it would otherwise pass unexamined."""
    if _is_to_be_soaked(item) and (problem := _version_problem()):
        pytest.fail(problem, pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if not _is_to_be_soaked(item) or _version_problem():
        return None
    from .soak import run_soaked

    assert isinstance(item, pytest.Function)
    run_soaked(item, nextitem)
    return True
