"""A size, a duration, a count or a rate means the same in a flag, a plan, a marker and a call."""

import datetime
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import leakhunt
from leakhunt._internal import api
from leakhunt._internal.cli import soak as soak_commands
from leakhunt._internal.cli.main import command_line
from leakhunt._internal.errors import UsageError
from leakhunt._internal.integrations.pytest.soak import read_marker
from leakhunt._internal.model.units import parse_duration, parse_size
from leakhunt._internal.options.budgets import budgets_for
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.cells.runners import Scheduling
from leakhunt._internal.workflows.gate.plan import read_plan

GB, GIB, MIB = 10**9, 2**30, 2**20
# For each key, the field that it sets and the value of each spelling.
SPELLINGS = {
    ("max_peak", "peak_rss_bytes"): {
        "2GB": 2 * GB,
        "2 gb": 2 * GB,
        "2e9": 2 * GB,
        "2,000,000,000 bytes": 2 * GB,
        "2GiB": 2 * GIB,
        " 2\xa0gib ": 2 * GIB,
        "2Gi": 2 * GIB,
        "2_048MiB": 2 * GIB,
        "64B": 64,
        "1.5kB": 1500,
        ".5KiB": 512,
    },
    ("memory_limit", "memory_limit_bytes"): {"2GB": 2 * GB, "2GiB": 2 * GIB},
    ("duration", "duration_seconds"): {
        **dict.fromkeys(["1.5h", "1h30m", "1H 30MIN", "90 minutes", "5_400s", "1:30:00"], 5400),
        "250ms": 0.25,
        "250000\u00b5s": 0.25,
        "250000\u03bcs": 0.25,
        "2d": 172_800,
    },
    ("iterations", "iterations"): {
        **dict.fromkeys(["10000", "10_000", "10,000", "10 000", "10k", "10 K", "1e4"], 10_000),
        "1.005k": 1005,
        "1.5M": 1_500_000,
        "1E+06": 1_000_000,
    },
    ("max_leak", "leak_bytes_per_iteration"): {
        **dict.fromkeys(["64", "64B", "64B/it", "64 B / request", "64 B an iteration"], 64),
        "0.5": 0.5,
        "1e-05": 1e-5,
        "0": 0,
    },
    ("max_leak", "leak_bytes_per_hour"): {
        **dict.fromkeys(["6MiB/h", "6 MiB per hour", "1MiB/10min", "144MiB/day"], 6 * MIB),
        "6MB/h": 6e6,
    },
}
DOUBTFUL = {
    "max_peak": ["-1B", "1,5GB", "1,024MB", "2G", "512m", "nan", "3 parsecs"],
    "memory_limit": ["512"],
    "duration": ["0s", "5", "1h30", "1:30", "-1m", "1y", "1,5h"],
    "iterations": ["10.000", "1,5", "0,500", "-3", "many", "10m", "1.0005k", "1e99"],
    "max_leak": ["64B/", "64B/week", "64B/0s"],
}


class ReadError(Exception):
    """Stops a gate where it would begin, with what it was about to be given."""


def stop(_target, soak_fields, budget_fields, *_):
    raise ReadError(SoakOptions(scenario="a.py", **soak_fields), budgets_for(budget_fields, ""))


def stopped(call):
    try:
        call()
    except ReadError as read:
        return read.args
    raise AssertionError("it was not stopped")


def as_flag(key, value):
    arguments = ["gate", "a.py", f"--{key.replace('_', '-')}={value}"]
    return stopped(lambda: command_line(arguments, standalone_mode=False))


def in_a_call(key, value):
    return stopped(lambda: leakhunt.gate("a.py", **{key: value}))


def in_a_plan(key, value, scheduling=Scheduling()):  # noqa: B008 (it asks Python once)
    Path("plan.toml").write_text(f'scenarios = ["a.py"]\n{key} = {json.dumps(value)}')
    (cell,) = read_plan(Path("plan.toml"), {}, {}, print, scheduling).cells
    return cell.options, cell.budgets


def in_a_marker(key, value):
    marker = pytest.Mark("leakhunt", (), {key: value}, _ispytest=True)
    config = SimpleNamespace(rootpath=Path())
    return read_marker(
        SimpleNamespace(iter_markers=lambda _: [marker], config=config, nodeid="a"), Path()
    )


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    monkeypatch.setattr(api, "soak_or_gate", stop)
    monkeypatch.setattr(soak_commands, "soak_or_gate", stop)


def field_of(read, key, field):
    options, budgets = read
    return getattr(budgets if key.startswith("max_") else options, field)


@pytest.mark.parametrize("way", [as_flag, in_a_plan, in_a_marker, in_a_call])
def test_usual_spellings(way):
    for (key, field), values in SPELLINGS.items():
        read = {text: field_of(way(key, text), key, field) for text in values}
        assert read == pytest.approx(values, rel=1e-12)


@pytest.mark.parametrize("way", [as_flag, in_a_plan, in_a_marker, in_a_call])
def test_doubtful_spellings_are_refused_with_the_setting_and_the_value(way):
    for key, texts in DOUBTFUL.items():
        for text in texts:
            with pytest.raises(
                UsageError, match=f"{key.replace('_', '.')}: {re.escape(repr(text))}"
            ):
                way(key, text)


@pytest.mark.parametrize("way", [in_a_marker, in_a_call])
@pytest.mark.parametrize(
    ("key", "field", "given", "value"),
    [
        ("iterations", "iterations", 1e4, 10_000),
        ("iterations", "iterations", np.int64(5), 5),
        ("duration", "duration_seconds", datetime.timedelta(hours=1.5), 5400),
        ("max_leak", "leak_bytes_per_iteration", 0.00001, 1e-5),
        ("max_peak", "peak_rss_bytes", 2 * GIB, 2 * GIB),
    ],
)
def test_pythons_own_values(way, key, field, given, value):
    assert field_of(way(key, given), key, field) == value


def test_an_amount_too_large_to_count_means_no_limit():
    assert parse_size("1e99GB") == parse_size("1e20B") > 10**18
    assert 10**8 < parse_duration("1e30s") < 2**63 / 1e9
