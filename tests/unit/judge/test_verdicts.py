"""The verdict as a pure function, on scripted series."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Blocks, leak, look_at, record, replaced_buffer, ring, sawtooth, vocabulary

from leakhunt._internal.judge.shapes.by_age import judge_by_age
from leakhunt._internal.judge.shapes.trend import Shape
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.judge.thresholds import Stopping
from leakhunt._internal.model.recording import Inspection, Levels
from leakhunt._internal.verdict.process import judge

N = 12_000
lengths = st.integers(3000, 40_000)
periods = st.sampled_from([1, 1, 3, 10])
seeds = st.integers(0, 2**16)


def test_a_steady_leak_has_its_rate_its_hour_and_its_time_to_the_limit():
    run = judge(record(N, leak(N, size=100), memory_limit=100_000_000))
    (finding,) = run.findings
    assert (finding.per_iteration, finding.interval) == (100, (100, 100))
    assert finding.per_hour == pytest.approx(100 * 1000 * 3600)
    assert run.seconds_to_limit == pytest.approx((100_000_000 - run.rss) / 100_000)


@pytest.mark.parametrize(
    ("blocks", "verdict"),
    [
        (Blocks([]), "clean"),
        (Blocks(np.arange(300), size=5000), "clean"),
        (Blocks([9000], size=10**7), "bounded"),
        (Blocks([2000, 3100, 9700], size=10**6), "inconclusive"),
        (Blocks([1000, 2100, 3000], size=10**6), "bounded"),
        (Blocks(np.arange(10_500)), "bounded"),
        (Blocks(np.arange(11_600)), "inconclusive"),
        (leak(N, start=11_500), "inconclusive"),
        (leak(N, start=10_000), "leak"),
        (leak(N, every=2000), "leak"),
        (Blocks([500, 1400, 3900, 4400, 6100, 7000, 8800, 10_900, 11_700]), "inconclusive"),
        (Blocks([at + n for at in range(0, N, 1500) for n in range(60)]), "leak"),
        (Blocks([*range(3000)] * 5 + [*range(3000, N, 4)]), "leak"),
        (Blocks(np.sqrt(np.arange(0, N**2, N)).astype(int)), "leak"),
        (Blocks(np.arange(N), 2 * np.arange(N)), "leak"),
        (sawtooth(N, 7000, size=500), "bounded"),
    ],
    ids=[
        *(
            "nothing",
            "start-up",
            "one step",
            "three steps",
            "three early steps",
            "stopped late",
            "paused just now",
        ),
        *("began just now", "late onset", "clockwork", "few and irregular", "bursts"),
        *("after a fast start", "accelerating", "a queue", "the last tooth"),
    ],
)
def test_shapes(blocks, verdict):
    blocks.born.sort()
    assert judge(record(N, blocks)).verdict == verdict


def test_glimpses_of_one_brief_block_at_ever_greater_weights_are_no_staircase():
    recording = record(N, Blocks([N - 1], size=32))
    at, (site,) = recording.history.iteration, recording.sites
    seen = [int(np.searchsorted(at, N * share)) for share in (0.125, 0.25, 0.5, 1)]
    site.levels = Levels()
    for index, weight in zip(seen, (2, 4, 8, 16), strict=True):
        for offset, blocks in ((0, weight), (1, 0))[: len(at) - index]:
            site.levels.checkpoint.append(index + offset)
            site.levels.live.append(32 * blocks)
            site.levels.blocks.append(blocks)
            site.levels.floor.append(0)
            site.levels.high_iteration.append(at[index] - 1)
    site.survivors.weight, site.oldest_death_iterations = [16], 1
    assert judge(recording).verdict == "clean"


def test_a_doubling_buffer_leaks_at_the_rate_that_fills_it_until_it_is_overdue():
    steps = 2 ** np.arange(3, 14)
    (finding,) = judge(record(N, replaced_buffer(steps, 600 * steps))).findings
    assert finding.per_iteration == pytest.approx(300)
    assert judge(record(5 * N // 3, replaced_buffer(steps, 600 * steps))).verdict == "inconclusive"
    assert judge(record(2 * N, replaced_buffer(steps, 600 * steps))).verdict == "bounded"


@pytest.mark.parametrize("halvings", range(1, 17))
def test_a_long_leak_stays_steady_however_far_its_samples_are_thinned(halvings):
    weight = np.repeat(2 ** np.arange(halvings + 1), 2048)[:-700]
    born = np.cumsum(weight) - np.random.default_rng(halvings).integers(1, weight + 1)
    trend = judge_by_age(born.astype(float), weight, np.full(len(born), 500.0), 0, weight.sum())
    assert (trend.shape, trend.rate) == (Shape.GROWING, pytest.approx(500, rel=0.01))


@pytest.mark.parametrize(
    ("born", "verdict"),
    [(range(1300, N, 2600), "leak"), ([700, 2900, 4100, 7500, 8300, 11_200], "inconclusive")],
)
def test_a_few_huge_losses_are_not_called_bounded(born, verdict):
    assert judge(record(N, Blocks(list(born), size=20 << 20))).verdict == verdict


def test_a_cache_that_shifts_from_one_stack_to_another_is_no_leak():
    born = np.arange(N)
    is_second = np.random.default_rng(0).random(N) < born / N
    paths = [Blocks(born[each], born[each] + 3000) for each in (is_second, ~is_second)]
    recording = record(N, *paths, sawtooth(N, 2500))
    recording.frames[1] = recording.frames[0]
    assert judge(recording).findings == []


def test_a_pool_that_is_refilled_beside_a_sawtooth_or_a_step_is_no_leak():
    drained = Blocks(np.zeros(2 * N), np.arange(2 * N), period=2000)
    assert judge(record(N, leak(N), drained, sawtooth(N, 1100))).findings == []
    assert judge(record(N, leak(N), drained, Blocks([7000] * 5000))).findings == []


def test_recycled_blocks_leak_only_if_the_floor_of_their_class_rises():
    drained = Blocks(np.zeros(40), np.arange(40) * 300, period=1000)
    for others, leaks in (([drained], 0), ([], 1)):
        recording = record(N, leak(N, every=300), *others)
        counts = recording.history.class_blocks[4]
        counts[::2] = [count + 90 for count in counts[::2]]  # a free list, emptied now and then
        recording.sites[0].inspection = Inspection(examined=40, is_recycled=True)
        assert len(judge(recording).findings) == leaks


def test_a_full_cache_whose_entries_get_slightly_longer_is_no_leak():
    size = np.where(np.arange(N) > 9000, 102, 100)
    assert judge(record(N, ring(N, 5500, size=size))).verdict == "bounded"


def test_blocks_that_drift_into_the_next_class_are_no_leak():
    recording = record(N)
    history = recording.history
    for counts, each in ((history.class_blocks, 1), (history.class_bytes, 80)):
        counts[5] = [each * (at // 50) for at in history.iteration]
        counts[4] = [before - moved for before, moved in zip(counts[4], counts[5], strict=True)]
    assert judge(recording).verdict == "clean"


def test_a_heap_that_grows_with_no_samples_is_not_clean():
    steps = (1.125 ** np.arange(40, 80)).astype(int)
    recording = record(N, replaced_buffer(steps, 1000 * steps))
    recording.sites.clear()
    assert judge(recording).verdict == "inconclusive"


def test_a_leak_that_only_the_counters_saw_is_still_a_leak():
    recording = record(N, leak(N, every=50))
    recording.sites.clear()
    (finding,) = judge(recording).findings
    assert (finding.stack, finding.per_iteration) == ([], pytest.approx(64 / 50, rel=0.05))


def test_warmup_is_told_from_a_leak_that_runs_through_it():
    run = judge(record(N, leak(N, size=5000), Blocks(np.arange(100), size=2000)))
    assert 80 <= run.warmup_iterations <= 250


def test_fragmentation_shows_though_the_allocator_was_asked_only_at_the_ends():
    recording = record(N, slack=10**9)
    held = recording.history.allocator_held
    held[1:-1] = held[:1] * (len(held) - 2)
    assert judge(recording).fragmentation_bytes == 10**9


def test_precedence_of_verdicts():
    fading = vocabulary(N, N, np.random.default_rng(0), size=500)
    assert judge(record(N, leak(N), fading, slack=10**9)).verdict == "leak"
    assert judge(record(N, fading, slack=10**9)).verdict == "fragmentation"
    assert judge(record(N, fading, ring(N, 3000))).verdict == "inconclusive"


def test_a_very_short_run_is_inconclusive_and_says_how_long_to_soak():
    run = judge(record(20, leak(20)))
    assert (run.verdict, run.settle_iterations) == ("inconclusive", 1000)


@given(lengths, st.floats(0.001, 0.8), periods, seeds)
def test_no_ring_that_fills_is_a_leak(iterations, share, period, seed):
    blocks = ring(iterations, int(share * iterations), period=period)
    assert judge(record(iterations, blocks, seed=seed)).findings == []


@given(lengths, st.floats(0.001, 0.45), periods, seeds)
def test_no_sawtooth_is_a_leak(iterations, share, period, seed):
    blocks = sawtooth(iterations, int(share * iterations), period=period)
    assert judge(record(iterations, blocks, seed=seed)).findings == []


@given(lengths, st.floats(0.003, 1.0), periods, seeds)
def test_no_cache_of_random_keys_is_a_leak(iterations, share, period, seed):
    keys = int(share * iterations)
    blocks = vocabulary(iterations, keys, np.random.default_rng(seed), period=period)
    assert judge(record(iterations, blocks, seed=seed)).findings == []


@given(lengths, st.floats(0.001, 0.4), periods, seeds)
def test_no_cache_with_random_lifetimes_is_a_leak(iterations, share, period, seed):
    lives = np.random.default_rng(seed).exponential(share * iterations, iterations).round()
    blocks = Blocks(np.arange(iterations), np.arange(iterations) + lives, period=period)
    assert judge(record(iterations, blocks, seed=seed)).findings == []


@given(lengths, st.floats(0.3, 2.0), seeds)
def test_no_high_water_buffer_is_a_leak(iterations, spread, seed):
    high = np.maximum.accumulate(np.random.default_rng(seed).lognormal(9, spread, iterations))
    steps = np.flatnonzero(np.diff(high, prepend=0))
    assert judge(record(iterations, replaced_buffer(steps, high[steps].round()))).findings == []


@given(lengths, st.integers(1, 30), st.floats(0.01, 0.4), st.integers(8, 4096), seeds)
def test_a_leak_is_found_behind_a_cache_and_a_sawtooth(iterations, every, share, size, seed):
    span = int(share * iterations)
    sites = ring(iterations, span), sawtooth(iterations, span), leak(iterations, every, size=size)
    (finding,) = judge(record(iterations, *sites, seed=seed)).findings
    assert finding.place.line == 3
    assert finding.per_iteration == pytest.approx(size / every, rel=0.03)


@settings(max_examples=20)
@given(seeds)
def test_judging_is_repeatable_and_survives_storage(seed):
    recording = record(N, ring(N, 2000, period=3), leak(N, 7, period=3), seed=seed)
    stored = msgspec.json.encode(recording)
    result = msgspec.json.encode(judge(recording))
    assert msgspec.json.encode(recording) == stored
    assert msgspec.json.encode(judge(msgspec.json.decode(stored, type=type(recording)))) == result


def test_random_leaks_are_found_and_their_intervals_hold_the_truth():
    found = held = 0
    for seed in range(200):
        born = np.flatnonzero(np.random.default_rng(seed).random(N) < 0.05)
        for finding in judge(
            record(N, Blocks(born, period=1 + seed % 3), seed=seed + 999)
        ).findings:
            found += 1
            held += finding.interval[0] <= 0.05 * 64 <= finding.interval[1]
    assert found >= 196
    assert held >= 0.9 * found


class TestStopping:
    leaking = judge(record(N, leak(N)))
    clean = judge(record(N))
    undecided = judge(record(N, leak(N, start=11_500)))

    def test_no_look_comes_before_the_least_length(self):
        assert not Stopper().is_due(Stopping.LEAST_SECONDS - 1, 10**9)
        assert not Stopper().is_due(100, Stopping.LEAST_ITERATIONS - 1)
        assert Stopper().is_due(Stopping.LEAST_SECONDS, Stopping.LEAST_ITERATIONS)

    @pytest.mark.parametrize(
        ("looks", "stops"),
        [
            ("clean", [True]),
            ("leaking leaking", [False, True]),
            ("leaking undecided leaking clean", [False, False, False, True]),
        ],
    )
    def test_a_leak_must_show_twice_in_a_row(self, looks, stops):
        stopper = Stopper()
        reasons = [look_at(stopper, getattr(self, look)) for look in looks.split()]
        assert [reason is not None for reason in reasons] == stops

    def test_looking_again_and_again_raises_no_alarm_on_a_fading_cache(self):
        for seed in range(30):
            stopper, generator = Stopper(), np.random.default_rng(seed)
            born = vocabulary(60_000, int(generator.integers(50, 3000)), generator).born
            for length in (3000 * 1.4 ** np.arange(9)).astype(int):
                run = judge(record(length, Blocks(born, size=2000), seed=seed))
                if look_at(stopper, run):
                    break
            assert run.verdict in ("clean", "bounded")


@pytest.mark.parametrize(
    ("counted_by", "iterations", "verdict"),
    [("marks", 12_000, "leak"), ("clock", 12_000, "inconclusive"), ("clock", 70_000, "leak")],
)
def test_growth_scattered_over_many_lines_needs_repetition_or_a_minute(
    counted_by, iterations, verdict
):
    firsts = np.sort(np.random.default_rng(0).choice(iterations, 600, replace=False))
    sites = [Blocks(each, size=4000) for each in np.split(firsts, 200)]
    assert judge(record(iterations, *sites, counted_by=counted_by)).verdict == verdict


def test_by_the_clock_one_line_is_a_leak_unless_its_rate_may_be_none():
    assert judge(record(N, leak(N, every=100), counted_by="clock")).verdict == "leak"
    born = np.arange(0, N, 100)
    one_large = Blocks(born, size=np.where(born == 9000, 10**6, 64))
    assert judge(record(N, one_large, counted_by="clock")).verdict == "inconclusive"


def test_the_end_of_a_thinly_sampled_cache_is_not_put_off_by_chance():
    ends = [
        growth.until_iteration
        for seed in range(30)
        for growth in judge(record(N, ring(N, 5000, size=1000, period=12), seed=seed)).levelled
    ]
    assert len(ends) >= 28
    assert sum(end > 5750 for end in ends) <= 3
