"""leakhunt's own work takes a smaller share of a core as a run ages."""

from types import SimpleNamespace

import pytest

from leakhunt._internal import pacing


@pytest.mark.parametrize(("age_seconds", "rest_seconds"), [(0, 5), (100, 10), (10_000, 40)])
def test_rests_lengthen_with_age_up_to_the_settled_ratio(monkeypatch, age_seconds, rest_seconds):
    clock = SimpleNamespace(now=0.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(pacing, "time", fake)
    pace = pacing.Pace(0.25, 50, 400)
    clock.now = age_seconds
    with pace.working():
        clock.cpu += 0.1
    clock.now += rest_seconds - 0.01
    assert not pace.is_due
    clock.now += 0.02
    assert pace.is_due


def test_one_slow_turn_does_not_put_the_next_off(monkeypatch):
    clock = SimpleNamespace(now=0.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(pacing, "time", fake)
    pace, due = pacing.UsualPace(0.05, 10), []
    for cost_seconds in (0.001, 0.3, 0.3):
        with pace.working():
            clock.cpu += cost_seconds
        clock.now += 0.1
        due.append(pace.is_due)
    assert due == [True, True, False]
