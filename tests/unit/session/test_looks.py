"""When a run with no length is next judged."""

import pytest

from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.model.launch import Launch
from leakhunt._internal.session.listener import Progress
from leakhunt._internal.session.session import Looks


@pytest.mark.parametrize(
    ("mode", "seconds", "iterations", "wait_seconds"),
    [("scenario", 4, 1000, 5), ("scenario", 20, 100, 80), ("command", 4, 20, 5)],
)
def test_a_slow_scenario_waits_for_its_iterations(mode, seconds, iterations, wait_seconds):
    at = Progress(activity="soaking", seconds=seconds, pause_seconds=0, iterations=iterations)
    launch = Launch(allocator="system", pid=100, mode=mode)
    assert Looks(Stopper).seconds_to_next(launch, at) == wait_seconds
