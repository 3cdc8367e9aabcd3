"""Growth that is no leak, in real processes."""

import pytest

BOUNDED = {
    "LRU": "from functools import *\nstep = lru_cache(3000)(lambda s, i: bytes(500))",
    "ring": "def step(s, i): faults.keep_newest(1000, 5000, 1)",
    "cache that fills late": "C = {}\ndef step(s, i): i < 9000 and C.setdefault(i, bytes(200))",
    "late initialisation": "T = []\ndef step(s, i): i == 11_000 and T.append(bytearray(9_000_000))",
    "slow sawtooth": "def step(s, i): faults.keep_until_flush(500, i % 3700 == 0)",
}


@pytest.mark.parametrize("name", BOUNDED)
def test_what_levels_off_is_bounded(soak, name):
    run = soak(BOUNDED[name], iterations=12_000)
    assert (run.verdict, run.findings) == ("bounded", [])


def test_a_plateau_is_given_with_its_place_size_and_end(soak):
    (growth,) = soak(BOUNDED["ring"], iterations=12_000).levelled
    assert growth.place.line == 2
    assert growth.amount == pytest.approx(5e6, rel=0.15)
    assert growth.until_iteration == pytest.approx(5000, rel=0.2)  # a few hundred samples tell


def test_a_cache_that_is_still_filling_is_inconclusive_until_the_advised_length(soak):
    source = """
        import random
        SEEN, rng = {}, random.Random(1)
        def step(state, i):
            SEEN.setdefault(rng.randrange(6000), bytes(400))
        """
    run = soak(source)
    assert (run.verdict, run.undecided[0].place.line) == ("inconclusive", 5)
    assert soak(source, iterations=run.settle_iterations).verdict == "bounded"


def test_a_pool_that_is_being_refilled_is_no_leak(soak):
    run = soak(
        """
        import collections
        def setup():
            return collections.deque((bytes(300) for _ in range(30_000)), 30_000)
        def step(pool, i):
            pool.append(bytes(300))
        """
    )
    assert run.verdict == "clean"


def test_numpys_cache_of_small_buffers_is_no_leak(soak):
    source = "import numpy as np\ndef step(state, i):\n    np.ones(300 + i, np.uint8)"
    run = soak(source, iterations=600)
    assert (run.verdict, run.findings) == ("bounded", [])
    assert "fixed size" in run.summary


def test_fragmentation_is_told_from_a_leak(soak):
    run = soak("def step(state, i):\n    i == 500 and faults.scatter(2000, 80_000)")
    assert run.verdict == "fragmentation"
    assert run.fragmentation_bytes == pytest.approx(160e6, rel=0.1)
    assert "malloc_trim" in run.advice


def test_touching_a_buffer_bit_by_bit_is_neither_leak_nor_fragmentation(soak):
    run = soak(
        """
        import numpy as np
        def setup():
            return np.zeros((3000, 40_000), np.uint8)
        def step(ring, i):
            ring[i % 3000] = 1
        """,
        iterations=3000,
    )
    assert run.verdict == "clean"


def test_growth_inside_a_private_pool_is_never_called_clean(soak):
    run = soak(
        """
        import mmap
        def setup():
            return mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
        def step(pool, i):
            pool[i * 4096] = 1
            faults.churn(20_000, 1)
        """
    )
    assert run.verdict == "inconclusive"
    assert "own mappings" in run.summary


def test_warmup_leaves_early_growth_unjudged(soak):
    source = "def step(state, i):\n    i < 3000 and faults.allocate(900, 0)"
    assert soak(source).verdict == "bounded"
    assert soak(source, warmup_iterations=3100).verdict == "clean"


def test_clean_states_a_leak_that_it_really_would_have_seen(soak):
    source = "def step(state, i):\n    faults.churn(300, 1)\n    faults.allocate(16, {})"
    run = soak(source.format(1))
    assert run.verdict == "clean"
    bound = run.smallest_visible_per_iteration
    assert bound < 1
    assert soak(source.format(f"i % {int(16 / bound / 2)}")).verdict not in ("clean", "bounded")


@pytest.mark.parametrize(
    ("holder", "verdict"),
    [
        ("functools.lru_cache(100_000)(make)", "bounded"),
        ("lambda i, kept=collections.deque(maxlen=100_000): kept.append(make(i))", "bounded"),
        ("functools.lru_cache(100_000_000)(make)", "bounded"),
        ("functools.lru_cache(None)(make)", "leak"),
    ],
)
def test_a_cache_that_is_still_filling_is_bounded_if_it_has_a_capacity(soak, holder, verdict):
    run = soak(f"""
        import collections, functools
        def make(i):
            return str(i) * 20
        keep = {holder}
        def step(state, i):
            keep(i)
    """)
    assert run.verdict == verdict
