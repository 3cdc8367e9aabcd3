"""Series that have no stacks: their format 1, their checks, and what any declared kind gets."""

import json
import shutil
from typing import get_args

import pytest
from places import STORED
from scripted import leak, record

import leakhunt
from leakhunt._internal.judge.tree.overlay import overlay
from leakhunt._internal.model.domains import DOMAINS, Domain, Kind
from leakhunt._internal.model.series import MEMORY, Series
from leakhunt._internal.model.units import MIB
from leakhunt._internal.sources.thinning import thin
from leakhunt._internal.store.consistency import find_inconsistency
from leakhunt._internal.verdict.process import judge

LENGTH = 2000


def rising(rate=1000, **facts):
    at = list(range(0, LENGTH, 10))
    levels, floors = ({MEMORY: [rate * each for each in at]} for _ in range(2))
    return Series("iterations", at, levels, floors, **facts)


@pytest.fixture
def declare(monkeypatch):
    return lambda **how: monkeypatch.setitem(DOMAINS, "pool", Domain("pool", "the pool", **how))


def test_every_kind_is_declared():
    assert get_args(Kind) == tuple(DOMAINS)


@pytest.mark.parametrize("length", [0, 300])
def test_the_gpus_readings_of_format_1_open_whole(tmp_path, length):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    (path,) = folder.rglob("recording.json")
    readings = [[at, 2 * at * MIB, 2 * at * MIB, 0.5] for at in range(1, length)]
    gpu = {"readings": readings, "peak": 700 * MIB, "devices": ["GPU 0"], "unknown": "Gaps."}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"gpu": gpu}))
    (run,) = leakhunt.load(folder).to_dict()["runs"]
    assert run["gpu"] == {
        "memory": 598 * MIB if length else None,
        "peak": 700 * MIB,
        "utilisation": 0.5 if length else None,
        "devices": ["GPU 0"],
        "unknown": "Gaps.",
    }
    rates = [each["per_iteration"] for each in run["findings"] if each["kind"] == "gpu"]
    assert rates == [pytest.approx(2 * MIB, rel=0.01)] * bool(length)


@pytest.mark.parametrize(
    "series",
    [
        {"undeclared": rising()},
        {"mmap": rising()},
        {"gpu": Series("seconds")},
        {"gpu": Series("iterations", [2, 1])},
        {"gpu": rising(shares={"utilisation": [0.5]})},
    ],
)
def test_a_series_that_cannot_have_been_measured_is_refused(series):
    assert find_inconsistency(record(LENGTH, series={"gpu": rising()})) is None
    assert find_inconsistency(record(LENGTH, series=series))


def test_readings_at_one_iteration_become_one_with_the_lowest_floor():
    series = Series("iterations", [1, 5, 5], {MEMORY: [None, 3, 9]}, {MEMORY: [None, 3, 9]})
    thin(series, 400)
    assert series.columns() == [[1, 5], [None, 9], [None, 3]]


def test_a_new_kind_is_averaged_over_workers_and_says_why_it_has_gaps(declare):
    declare()
    lives = [rising(900), rising(1000, unknown="It was locked."), rising(5000)]
    run = judge(overlay([record(LENGTH, series={"pool": each}) for each in lives]))
    assert [each.per_iteration for each in run.findings] == [pytest.approx(1000, rel=0.05)]
    assert "A leak of the pool might not show. It was locked." in run.notes


def test_growth_below_a_kinds_own_threshold_is_noise(declare):
    declare(least_growth=4 * MIB)
    assert judge(record(LENGTH, series={"pool": rising()})).verdict == "clean"


def test_a_pool_shortens_the_time_to_the_limit_unless_its_bytes_are_already_counted(declare):
    recording = record(LENGTH, leak(LENGTH), series={"pool": rising()}, memory_limit=1000 * MIB)
    declare()
    apart = judge(recording)
    declare(lies_in=apart.findings[-1].kind)
    assert judge(recording).seconds_to_limit > 10 * apart.seconds_to_limit
