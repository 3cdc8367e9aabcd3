"""Reads `@pytest.mark.leakhunt`. Its arguments are a plan's keys."""

from pathlib import Path

import pytest

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.options.settings import budgets_for, split_settings
from leakhunt._internal.options.soak import SoakOptions

# The test runs in pytest's interpreter, on the thread that set up its fixtures.
_UNFIT_KEYS = ("python", "threads", "memray", "input", "param", "check_finite")
_LENGTHS = {"iterations", "duration"}


def read_marker(item: pytest.Item, out: Path) -> tuple[SoakOptions, Budgets]:
    """A test's own marker adds to its class's and its module's, and overrides them."""
    settings: dict[str, object] = {}
    for marker in reversed(list(item.iter_markers("leakhunt"))):
        if marker.args:
            raise UsageError("Name each argument of the marker, as in leakhunt(iterations=5000).")
        replaced = _LENGTHS if _LENGTHS & marker.kwargs.keys() else set()
        settings = {key: settings[key] for key in settings.keys() - replaced} | dict(marker.kwargs)
    for key in settings.keys() & _UNFIT_KEYS:
        raise UsageError(f"{key} cannot apply to a test. Write a scenario for `leakhunt gate`.")
    soak_fields, budget_fields = split_settings(settings, item.config.rootpath)
    options = SoakOptions(scenario=item.nodeid, out=out, **soak_fields)
    return options, budgets_for(budget_fields, item.nodeid)
