"""Which of a tree's processes are judged, and for how long."""

import pytest
from scripted import leak, record

from leakhunt._internal.judge.tree.overlay import length_of, overlay
from leakhunt._internal.judge.tree.roster import choose_recordings
from leakhunt._internal.model.launch import Family, Launch
from leakhunt._internal.model.recording import CacheShare, Inspection
from leakhunt._internal.verdict.process import judge


def worker(pid, iterations, has_ended):
    facts = {"mode": "command", "role": "member", "counted_by": "own-requests", "family": 0}
    return record(iterations, pid=pid, has_ended=has_ended, **facts)


@pytest.mark.parametrize(("served", "workers"), [(5, 10), (22, 10), (29, 10), (30, 11)])
def test_a_worker_that_is_part_way_through_its_life_does_not_shorten_the_mean(served, workers):
    launch = Launch(allocator="system", pid=100, seconds=10.0)
    launch.families[0] = Family("worker", True, ended_count=10)
    ended = [worker(pid, 30, has_ended=True) for pid in range(10)]
    (mean,), _ = choose_recordings(launch, [*ended, worker(10, served, has_ended=False)])
    assert (length_of(mean), mean.workers) == (30, workers)


def test_a_cache_is_read_from_one_worker_whose_samples_show_little_of_it():
    lives = [record(200, leak(200, every, size=3000)) for every in (20, *[1] * 9)]
    share = CacheShare(["app.embed (functools._lru_cache_wrapper)"], 10.0, entry_blocks=10)
    lives[0].sites[0].inspection = Inspection(examined=10, caches=[share], live_bytes=30_000)
    (growth,) = judge(overlay(lives)).levelled
    assert growth.full_amount == pytest.approx(2000 * 3000, rel=0.15)
