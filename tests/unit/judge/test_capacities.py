"""What is said of caches and tables when the inspection is old, or from an older recording."""

import numpy as np
import pytest
from scripted import Blocks, leak, record, ring

from leakhunt._internal.judge.caches import is_cached
from leakhunt._internal.judge.shapes.sites import SiteJudge
from leakhunt._internal.model.recording import CacheShare, Inspection, Keeper
from leakhunt._internal.verdict.process import judge, worth_inspecting

HOLDER = ["app.CACHE (collections.deque)"]
BLOCK_BYTES = 1000


def judged(iterations, blocks, **found):
    recording = record(iterations, blocks)
    recording.sites[0].inspection = Inspection(examined=100, **found)
    return judge(recording)


def in_cache(size, capacity):
    share = CacheShare(HOLDER, capacity / size, entry_blocks=100)
    return {"caches": [share], "live_bytes": size * BLOCK_BYTES}


@pytest.mark.parametrize(
    ("iterations", "reason"),
    [
        (1000, "is in a cache that is 10% full, about 9.54 MiB when full"),
        (6000, "is in a cache that is 60% full, about 9.54 MiB when full"),
        (10_200, "is in a cache that is full"),
        (30_000, "is in a cache that is full"),
    ],
)
def test_the_figures_follow_a_cache_that_goes_on_filling_after_its_inspection(iterations, reason):
    run = judged(iterations, ring(iterations, 10_000, size=BLOCK_BYTES), **in_cache(1000, 10_000))
    (growth,) = run.levelled
    assert (run.verdict, growth.reason, growth.holder) == ("bounded", reason, HOLDER)
    assert growth.amount == pytest.approx(min(iterations, 10_000) * BLOCK_BYTES, rel=0.01)
    assert growth.full_amount == pytest.approx(10_000 * BLOCK_BYTES, rel=0.01)


@pytest.mark.parametrize(("iterations", "rarest"), [(2000, 10.3), (30_000, 9500)])
def test_a_pass_claims_to_see_rare_leaks_only_once_its_cache_is_full(iterations, rarest):
    """Of 100 examined blocks 80 count, and 7.75 of those must be expected to be the leak's."""
    run = judged(iterations, ring(iterations, 10_000, size=BLOCK_BYTES), **in_cache(1000, 10_000))
    assert run.rarest_visible_every_iterations == pytest.approx(rarest, rel=0.35)


def test_growth_past_the_size_of_the_full_cache_is_a_leak():
    run = judged(15_000, leak(15_000, size=BLOCK_BYTES), **in_cache(1000, 10_000))
    assert run.verdict == "leak"


def test_a_full_cache_does_not_excuse_blocks_that_are_never_released():
    assert judged(5000, leak(5000, size=BLOCK_BYTES), **in_cache(5000, 5000)).verdict == "leak"


def test_an_older_recording_is_judged_by_its_room_factor():
    run = judged(5000, leak(5000, size=BLOCK_BYTES), holder=HOLDER, room_factor=100.0)
    (growth,) = run.levelled
    assert (run.verdict, growth.full_amount) == ("bounded", 500_000_000)


@pytest.mark.parametrize(("iterations", "verdict"), [(3000, "inconclusive"), (7000, "leak")])
def test_a_table_withholds_the_alarm_only_until_its_blocks_have_doubled(iterations, verdict):
    run = judged(iterations, leak(iterations), table_slots=16_384, live_bytes=3000 * 64)
    assert run.verdict == verdict


def test_a_table_that_loses_some_entries_and_does_not_slow_is_not_cleared():
    born = np.arange(6000)
    blocks = Blocks(born, np.where(born % 50, np.inf, born + 700))
    assert judged(6000, blocks, table_slots=16_384).verdict == "inconclusive"


@pytest.mark.parametrize("seed", range(5))
def test_stragglers_do_not_borrow_the_shape_of_a_thinly_sampled_cache(seed):
    """Each site has too few samples to stand alone, so the two could be judged as one."""
    born = np.sort(np.random.default_rng(seed).choice(10_000, 18, replace=False))
    recording = record(10_000, Blocks(born[np.arange(18) % 6 > 0]), Blocks(born[::6], size=200))
    share = CacheShare(HOLDER, 50.0, entry_blocks=15)
    recording.sites[0].inspection = Inspection(examined=15, caches=[share])
    assert judge(recording).findings == []


def test_stale_pointers_from_a_cache_take_nothing_off_the_rate_of_lost_blocks():
    share = CacheShare(HOLDER, 6.0, entry_blocks=22)
    found = {"caches": [share], "pointed_at": 23, "uncached": 60, "live_bytes": 3000 * BLOCK_BYTES}
    (finding,) = judged(3000, leak(3000, size=BLOCK_BYTES), **found).findings
    assert finding.per_iteration == pytest.approx(BLOCK_BYTES, rel=0.02)


@pytest.mark.parametrize(
    ("holder", "size", "verdict"),
    [(HOLDER, 7000, "bounded"), (["app.OTHER (list)"], 7000, "leak"), (HOLDER, 10_000, "leak")],
)
def test_blocks_too_deep_to_trace_to_an_entry_count_if_the_cache_keeps_them(holder, size, verdict):
    """The last cache is full, so what still grows in it is a leak whoever keeps it."""
    recording = record(size, leak(size, size=BLOCK_BYTES))
    share, site = CacheShare(HOLDER, 10_000 / size, entry_blocks=70), recording.sites[0]
    site.inspection = Inspection(examined=100, caches=[share], live_bytes=size * BLOCK_BYTES)
    site.keeper = Keeper(share=1.0, holder=holder)
    assert judge(recording).verdict == verdict


@pytest.mark.parametrize(
    ("container", "entry_blocks", "verdict"),
    [("._Cache__data (dict)", 62, "bounded"), (".history (list)", 38, "leak")],
)
def test_a_cache_object_keeps_deep_blocks_only_through_the_container_of_its_entries(
    container, entry_blocks, verdict
):
    recording = record(3000, leak(3000, size=BLOCK_BYTES))
    share, site = CacheShare(HOLDER, 3.0, entry_blocks=entry_blocks), recording.sites[0]
    site.inspection = Inspection(examined=100, caches=[share], live_bytes=3000 * BLOCK_BYTES)
    site.keeper = Keeper(share=1.0, holder=[*HOLDER, container])
    assert judge(recording).verdict == verdict


def scattered_entries(other_births):
    """Free lists spread a cache's entries over many lines, and one more line holds other blocks."""
    born = np.sort(np.random.default_rng(0).choice(10_000, 120, replace=False))
    entries = [Blocks(born[at::10]) for at in range(10)]
    recording = record(10_000, Blocks(np.array(other_births)), *entries)
    other, *sites = recording.sites
    count = len(other_births)
    other.inspection = Inspection(
        examined=count, reachable=count, owners=count, holder=["app.OTHER (list)"], uncached=count
    )
    for site in sites:
        share = CacheShare(HOLDER, 50.0, entry_blocks=12)
        site.inspection = Inspection(examined=12, caches=[share])
    return recording, other, sites


def test_what_holds_the_blocks_of_start_up_says_nothing_of_a_group_that_grew():
    recording, other, sites = scattered_entries([0] * 40)
    assert is_cached(SiteJudge(recording, None).suspect([other, *sites], 0))


def test_later_blocks_that_are_held_elsewhere_keep_a_group_from_being_cleared():
    recording, other, sites = scattered_entries(range(0, 10_000, 1000))
    assert not is_cached(SiteJudge(recording, None).suspect([other, *sites], 0))


def test_slight_growth_beside_a_leak_is_inspected_in_case_that_is_a_cache():
    slight = Blocks(np.array([3000, 3400, 4500, 7000, 7100, 8800, 9000, 9500, 9900]))
    recording = record(10_000, leak(10_000), slight)
    for site in recording.sites:
        site.stack = recording.sites[0].stack
    assert judge(recording).undecided == []
    inspected = [site.id for each in worth_inspecting(recording) for site in each.sites]
    assert inspected == [site.id for site in recording.sites]
