"""Runs with no given length: when they stop, and when they go on after an inspection."""

import sys

import pytest

from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.judge.thresholds import Stopping
from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run as run_command

# A cache that looks like a leak until it is inspected, beside one late step that is not yet over.
CACHE_AND_STEP = """
    import collections, time
    RECENT, MODELS = collections.deque(maxlen=500_000), []
    began = None
    def step(state, i):
        global began
        began = began or time.monotonic()
        RECENT.append(bytes(1000 + i % 2))
        if time.monotonic() - began > 1.2 and not MODELS:
            MODELS.append(bytearray(b"x" * 200_000))
        time.sleep(0.001)
"""


@pytest.fixture(autouse=True)
def early_looks(monkeypatch):
    monkeypatch.setattr(Stopping, "LEAST_SECONDS", 1.5)


def assert_went_on_to_a_pass(recording, run):
    assert (run.verdict, run.stop_reason) == (
        "bounded",
        "it stopped when no live memory was growing any more",
    )
    step, cache = sorted(run.levelled, key=lambda each: each.full_amount is not None)
    assert run.iterations >= 4 * step.until_iteration
    assert cache.full_amount == pytest.approx(500_000 * 1045, rel=0.3)
    # Neither the search's memory nor its time is part of the measurement.
    assert run.peak_rss < run.rss + 2 * 2**20
    assert recording.history.iteration == sorted(set(recording.history.iteration))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_scenario_goes_on_after_an_inspection_that_leaves_doubt(soak_outcome, threads):
    outcome = soak_outcome(CACHE_AND_STEP, iterations=None, threads=threads)
    recording, run = outcome.lead
    assert [each.text for each in recording.journal].count("measured") > 1
    assert_went_on_to_a_pass(recording, run)


def test_a_command_goes_on_too(write_scenario, tmp_path):
    loop = """
    import itertools
    mark = ctypes.PyDLL(None).leakhunt_mark
    for i in itertools.count():
        mark(None)
        step(None, i)
    """
    command = (sys.executable, str(write_scenario(CACHE_AND_STEP + loop)))
    outcome = run_command(RunOptions(command=command, new_stopper=Stopper, out=tmp_path / "run"))
    assert_went_on_to_a_pass(*outcome.lead)


def test_all_threads_are_in_flight_for_nearly_all_of_the_time(soak_outcome):
    outcome = soak_outcome("import time\ndef step(state, i): time.sleep(0.1)", 1280, threads=64)
    recording, run = outcome.lead
    assert (run.verdict, recording.work.most_in_flight) == ("clean", 64)
    busy_seconds = recording.history.stage_seconds["step"][-1]
    assert busy_seconds / run.seconds > 0.8 * 64


def test_garbage_that_only_our_collections_keep_down_is_named(soak):
    source = """
        class Client:
            def __init__(self):
                self.context, self.owner = bytearray(200_000), {owner}
        def step(state, i):
            Client()
    """
    run = soak(source.format(owner="self"), 3000)
    assert run.verdict in ("clean", "bounded")
    assert "Garbage in reference cycles from scenario.py:4" in run.advice
    assert soak(source.format(owner="None"), 3000).suggestions == []
