"""The monitor's verdicts over days of a scripted service. `make bench` plays sixty."""

import numpy as np
import pytest
from msgspec.structs import replace
from scripted_service import DAY, HOUR, innocent_lines, leak, monitor

from leakhunt._internal.model.units import MIB
from leakhunt._internal.session.usual_levels import UsualLevels
from leakhunt._internal.session.verdicts import judged

LEAKING_LINE = "app.py:5"


def life_with_leak(rate, began, ended, looks, seed):
    generator = np.random.default_rng(seed)
    lines = [*innocent_lines(looks[-1] / DAY, generator), leak(rate, began, ended)]
    return monitor(lines, list(looks), generator)


def test_daily_cycles_garbage_and_reloads_raise_no_alarm_and_the_history_stays_bounded():
    generator = np.random.default_rng(0)
    life = monitor(
        innocent_lines(5, generator), list(np.arange(HOUR, 5 * DAY, 4.3 * HOUR)), generator
    )
    assert life.leaks == []
    assert life.checkpoints <= 240


def test_a_mebibyte_a_minute_on_day_thirty_is_named_in_three_minutes_and_closed():
    began = 30.3 * DAY
    looks = began + np.array([45, 90, 135, 180, 600, 900, 1200])
    (named,) = life_with_leak(MIB / 60, began, began + 600, looks, 1).leaks
    assert LEAKING_LINE in named.text
    assert named.opened_at - began <= 180
    assert named.closed_at is not None


@pytest.mark.parametrize("seed", [1, 2])
def test_a_mebibyte_an_hour_is_named_within_a_day_and_not_again_after_its_end(seed):
    began = 30.5 * DAY
    looks = began + HOUR * np.array([6, 12, 18, 24, 24.5, 25, 25.5, 26, 26.5, 27, 30])
    (named,) = life_with_leak(MIB / HOUR, began, began + DAY, looks, seed).leaks
    assert LEAKING_LINE in named.text
    assert named.opened_at - began <= DAY
    assert named.closed_at - began <= DAY + HOUR / 2


@pytest.mark.parametrize(("mebibytes_a_minute", "verdict"), [(1, "inconclusive"), (10, "leak")])
def test_a_new_worker_may_fill_a_cache_as_far_as_an_earlier_one_did(mebibytes_a_minute, verdict):
    def worker(pid, rate, filling_seconds, age_seconds):
        lines = [leak(rate, 0, filling_seconds)]
        (recording,) = monitor(lines, [age_seconds], np.random.default_rng(pid)).kept
        return replace(recording, pid=pid)

    young, usual = worker(2, mebibytes_a_minute * MIB / 60, 150, 150), UsualLevels()
    assert judged(young).run.verdict == "leak"
    usual.learn([judged(worker(1, MIB / 60, 200, 1200))])
    assert judged(usual.added_to(young)).run.verdict == verdict
