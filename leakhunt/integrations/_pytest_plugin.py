"""What pytest loads in every run. It imports nothing more until a test is to be soaked."""

from pathlib import Path

import pytest

# Registered by agent/_pytest_session.py, in the process that does the soaking.
_SOAKER = "leakhunt-soaker"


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


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    config = item.config
    is_wanted = item.get_closest_marker("leakhunt") or config.getoption("leakhunt")
    if (
        not is_wanted
        or not isinstance(item, pytest.Function)
        or config.pluginmanager.has_plugin(_SOAKER)
        or config.getoption("setuponly", False)
    ):
        return None
    from leakhunt.integrations._pytest_soak import run_soaked

    run_soaked(item, nextitem)
    return True
