"""A line with thousands of sites, as when it runs a compiler, is judged like any other."""

import msgspec
import numpy as np
import pytest
from scripted import Blocks, leak, record

from leakhunt._internal.verdict.process import judge

ITERATIONS = 3000


def on_one_line(*blocks):
    recording = record(ITERATIONS, *blocks)
    line = recording.frames[0]
    callees = [
        msgspec.structs.replace(line, function=f"f{at}", library="lib.so", line=None, own=False)
        for at in range(len(blocks))
    ]
    sites = [msgspec.structs.replace(it, stack=[0, 1 + it.id]) for it in recording.sites]
    return msgspec.structs.replace(recording, frames=[line, *callees], sites=sites)


def temporaries(count):
    return [
        Blocks(np.arange(at % 7, ITERATIONS, 7), np.arange(at % 7, ITERATIONS, 7) + 1, 4000)
        for at in range(count)
    ]


def test_a_leak_that_is_spread_over_all_of_them_has_its_whole_rate():
    births = np.random.default_rng(0).integers(ITERATIONS, size=(900, 3))
    (finding,) = judge(on_one_line(*map(Blocks, np.sort(births)))).findings
    assert finding.per_iteration == pytest.approx(900 * 3 * 64 / ITERATIONS, rel=0.15)


@pytest.mark.parametrize("stacks", [300, 400, 512, 600, 1000])
@pytest.mark.parametrize("every", [3, 5])
def test_a_leak_that_moves_from_each_to_the_next_has_its_whole_rate(stacks, every):
    births = np.arange(0, ITERATIONS, every)
    sites = [Blocks(births[at::stacks]) for at in range(min(stacks, len(births)))]
    (finding,) = judge(on_one_line(*sites)).findings
    assert finding.per_iteration == pytest.approx(64 / every, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fade_share", [0.1, 0.3, 0.5])
def test_a_cache_that_fills_them_ever_more_slowly_is_no_leak(fade_share, seed):
    births = np.random.default_rng(seed).exponential(fade_share * ITERATIONS, size=1200).astype(int)
    assert not judge(on_one_line(*(Blocks([at]) for at in births if at < ITERATIONS))).findings


def test_a_leak_over_many_of_them_is_found_after_a_cache_has_filled_others():
    filled = [Blocks([at]) for at in range(200, 800)]
    leaking = [Blocks([at]) for at in range(0, ITERATIONS, 10)]
    (finding,) = judge(on_one_line(*filled, *leaking)).findings
    assert finding.per_iteration == pytest.approx(64 / 10, rel=0.1)


def test_a_small_leak_is_not_lost_among_larger_temporaries():
    (finding,) = judge(on_one_line(*temporaries(600), leak(ITERATIONS, every=50, size=16))).findings
    assert (finding.sites, finding.per_iteration) == ([600], pytest.approx(16 / 50, rel=0.1))


def test_temporaries_and_what_start_up_left_are_no_leak():
    started = [Blocks([at % 200]) for at in range(600)]
    assert judge(on_one_line(*temporaries(300), *started)).verdict in ("clean", "bounded")


def test_a_rare_leak_is_not_lost_among_caches_that_have_filled():
    filled = [Blocks(np.arange(300 + at % 20, 1100, 20), size=1000) for at in range(320)]
    (finding,) = judge(on_one_line(*filled, leak(ITERATIONS, every=100, size=1000))).findings
    assert finding.sites == [320]
