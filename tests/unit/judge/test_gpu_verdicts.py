"""The shapes that GPU memory takes, scripted, as the driver would show them."""

import numpy as np
import pytest
from scripted import leak, look_at, record

from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.judge.gate.gate import apply_gate
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.judge.tree.overlay import overlay
from leakhunt._internal.model.result import Result
from leakhunt._internal.model.series import MEMORY, Series
from leakhunt._internal.model.units import MIB
from leakhunt._internal.verdict.process import judge

LENGTH = 10_000
AT = np.arange(LENGTH)
SEEDS = range(20)


def at_each_largest_request(generator):
    sizes = generator.lognormal(0, 0.5, LENGTH)
    is_largest = np.diff(np.maximum.accumulate(sizes), prepend=0) > 0
    return np.cumsum(is_largest * sizes * 50 * MIB)


def doubling(needed_bytes):
    return 2 ** np.ceil(np.log2(needed_bytes + MIB))


HEALTHY = {
    "level": lambda _: 0 * AT,
    "borrowed by each request": lambda chance: chance.uniform(0, 200 * MIB, LENGTH),
    "caching allocator": at_each_largest_request,
    "fragmenting cache": lambda chance: np.cumsum(chance.random(LENGTH) < 6 / (AT + 10)) * 20 * MIB,
    "cache that fills": lambda chance: np.minimum(AT, chance.uniform(1000, 8000)) * 20_000,
    "cache that fades": lambda chance: (1 - np.exp(-AT / chance.uniform(500, 5000))) * 400 * MIB,
    "emptied now and then": lambda chance: AT % chance.integers(200, 4500) * 100_000,
    "one step": lambda chance: (chance.uniform(0, LENGTH) < AT) * 500 * MIB,
    "arena that stops": lambda chance: doubling(np.minimum(AT, chance.uniform(500, 2500)) * 1e5),
}
# With each one's rate.
LEAKING = {
    "fast": (lambda _: AT * 100_000, 100_000),
    "ten steps of the driver's": (lambda _: AT * 2000, 2000),
    "in an arena": (lambda chance: doubling((AT + chance.uniform(0, 50)) * 1e5), 100_000),
    "under borrowing": (lambda chance: AT * 20_000 + chance.integers(2, size=LENGTH) * 2e8, 20_000),
    "late": (lambda _: np.maximum(0, AT - 6000) * 100_000, 100_000),
}


def recorded(shape, seed=0, readings=400, host=(), unknown=None):
    generator = np.random.default_rng(seed)
    memory = (500 + 2 * np.ceil(shape(generator) / (2 * MIB)).astype(int)) * MIB
    at = np.unique((np.cumsum(generator.uniform(0.7, 1.3, readings)) / readings * LENGTH).round())
    at = at[at < LENGTH].astype(int)
    levels = {MEMORY: memory[at].tolist()}
    series = Series(
        "iterations", at.tolist(), levels, levels, peak=max(levels[MEMORY]), unknown=unknown
    )
    return record(LENGTH, *host, series={"gpu": series}, memory_limit=1000 * MIB)


def gated(run, **budgets):
    result = Result(format=1, verdict=run.verdict, scenario="app.py", runs=[run])
    gate = apply_gate(result, Budgets(**budgets))
    return {check.name: check.outcome for check in gate.checks}


@pytest.mark.parametrize("readings", [12, 60, 400])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_growth_is_no_leak(name, readings):
    verdicts = [judge(recorded(HEALTHY[name], seed, readings)).verdict for seed in SEEDS]
    assert "leak" not in verdicts
    # These three really do go on growing, ever more seldom.
    if readings == 400 and name not in (
        "fragmenting cache",
        "cache that fades",
        "caching allocator",
    ):
        assert verdicts.count("inconclusive") <= 3


@pytest.mark.parametrize("name", LEAKING)
def test_a_leak_is_found_with_its_rate(name):
    shape, rate = LEAKING[name]
    for seed in SEEDS:
        run = judge(recorded(shape, seed))
        (finding,) = run.findings
        assert (finding.kind, run.verdict) == ("gpu", "leak")
        assert finding.per_iteration == pytest.approx(rate, rel=0.25)
        assert run.seconds_to_limit is None  # the limit is the host's


@pytest.mark.parametrize(("rate", "readings"), [(800, 400), (100_000, 12)])
def test_too_few_steps_or_readings_clear_nothing(rate, readings):
    run = judge(recorded(lambda _: AT * rate, readings=readings))
    assert (run.verdict, run.undecided[0].kind) == ("inconclusive", "gpu")
    assert gated(run)["leak"] == "inconclusive"


def test_a_cache_that_filled_is_listed_as_bounded():
    run = judge(recorded(lambda _: np.minimum(AT, 4000) * 100_000))
    assert run.verdict == "bounded"
    assert run.levelled[0].until_iteration == pytest.approx(4000, rel=0.1)


def test_only_a_host_leak_that_began_with_it_is_pointed_to():
    late, _ = LEAKING["late"]
    together = judge(recorded(late, host=[leak(LENGTH), leak(LENGTH, start=6000)]))
    assert "app.py:2 grows in step" in together.findings[0].advice
    apart = judge(recorded(late, host=[leak(LENGTH)]))
    assert "ordinary memory grows in step" in apart.findings[0].advice


def test_gaps_in_the_readings_never_pass_a_budget():
    run = judge(recorded(HEALTHY["level"], unknown="The device was lost."))
    assert gated(run) == {"leak": "passed", "gpu": "warning"}
    assert gated(run, peak_gpu_bytes=600 * MIB)["gpu"] == "inconclusive"
    assert gated(run, peak_gpu_bytes=400 * MIB)["gpu"] == "failed"


@pytest.mark.parametrize("readings", [15, 100])
def test_recycled_workers_add_up_to_a_leak_but_their_caches_do_not(readings):
    def verdict(shape):
        return judge(overlay([recorded(shape, seed, readings) for seed in SEEDS])).verdict

    assert verdict(LEAKING["fast"][0]) == "leak"
    assert [name for name, shape in HEALTHY.items() if verdict(shape) == "leak"] == []


def test_a_gpu_leak_needs_two_looks_of_its_own():
    run, stopper = judge(recorded(LEAKING["fast"][0])), Stopper()
    counters_only = record(LENGTH, leak(LENGTH))
    counters_only.sites = []
    assert not look_at(stopper, judge(counters_only))
    assert not look_at(stopper, run, 14)
    assert look_at(stopper, run, 20)
