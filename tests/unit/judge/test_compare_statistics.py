"""A comparison's judgements, on scripted numbers."""

import numpy as np
import pytest

from leakhunt._internal.judge.comparison import (
    Rules,
    amount_text,
    compare_figures,
    compare_leaks,
    conclude,
    doubt_short_memory,
    is_settled,
    log_ratio,
    t_quantile,
)
from leakhunt._internal.model.comparison import Figures, Side
from leakhunt._internal.model.result import Finding, Growth, Latency, RunResult
from leakhunt._internal.model.units import MIB
from leakhunt._internal.workflows.comparison.scenarios import LOOKS

PIPELINE = {"preprocess": 2e-3, "infer": 6e-3, "postprocess": 2e-3}


def figures(stages, rss=200 * MIB):
    latency = [
        Latency(
            stage=stage,
            count=100,
            mean_seconds=seconds,
            p50_seconds=seconds,
            p99_seconds=seconds,
            traced_densely=False,
        )
        for stage, seconds in stages.items()
    ]
    rate = 1 / sum(stages.values())
    return Figures(
        iterations=100, iterations_per_second=rate, latency=latency, steady_rss=rss, peak_rss=rss
    )


def pairs(generator, count, base=PIPELINE, new=PIPELINE, noise=0.015, new_rss=200 * MIB):
    """The machine's speed differs by tens of percent between pairs, and not within one."""
    sides = [], []
    for speed in generator.lognormal(0, 0.25, count):
        for side, stages, rss in zip(sides, (base, new), (200 * MIB, new_rss), strict=True):
            taken = {
                name: speed * each * generator.lognormal(0, noise) for name, each in stages.items()
            }
            side.append(figures(taken, int(rss * generator.lognormal(0, 0.002))))
    return sides


def verdict_of(metrics):
    side = Side(source="scenario.py", allocator="system", python_version="3.11")
    return conclude(side, side, metrics, None, [])


def look_until_settled(base, new):
    for count in LOOKS:
        metrics = compare_figures(
            base[:count], new[:count], Rules(is_paired=True, looks=len(LOOKS))
        )
        if is_settled(metrics):
            break
    return metrics


def verdicts(trials, **script):
    generator = np.random.default_rng(0)
    return [
        verdict_of(look_until_settled(*pairs(generator, LOOKS[-1], **script))).verdict
        for _ in range(trials)
    ]


def by_title(metrics):
    return {each.stage or each.name: each for each in metrics}


@pytest.mark.parametrize(
    ("error_rate", "degrees", "tabulated"),
    [
        (0.05, 1, 12.706),
        (0.05, 10, 2.228),
        (0.01, 2, 9.925),
        (0.001, 5, 6.869),
        (0.002, 120, 3.160),
    ],
)
def test_students_t(error_rate, degrees, tabulated):
    assert t_quantile(error_rate, degrees) == pytest.approx(tabulated, abs=2e-3)


def test_welchs_interval_holds_the_truth_though_the_spreads_differ():
    generator, held = np.random.default_rng(0), 0
    for _ in range(1000):
        base, new = generator.lognormal(0, 0.02, 8), generator.lognormal(0.1, 0.1, 4)
        low, high = log_ratio(base, new, is_paired=False).interval(0.05)
        held += low < 0.1 < high
    assert 930 < held < 970


@pytest.mark.parametrize("noise", [0.015, 0.05, 0.3])
def test_false_alarms_are_rare_however_noisy_the_machine(noise):
    assert verdicts(300, noise=noise).count("regression") <= 300 / 40


def test_all_intervals_of_all_looks_hold_together():
    generator, missed = np.random.default_rng(1), 0
    for _ in range(300):
        base, new = pairs(generator, LOOKS[-1])
        rules = Rules(is_paired=True, looks=len(LOOKS))
        looks = [compare_figures(base[:count], new[:count], rules) for count in LOOKS]
        missed += any(each.interval[0] > 0 or each.interval[1] < 0 for at in looks for each in at)
    assert 0 < missed <= 0.06 * 300


def test_the_same_passes_and_a_tenth_slower_is_found():
    assert verdicts(100).count("passed") >= 97
    assert verdicts(100, new=PIPELINE | {"infer": 6.6e-3}).count("regression") >= 97


def test_a_sure_change_inside_the_margin_is_the_same():
    assert set(verdicts(20, new=PIPELINE | {"infer": 6.2e-3}, noise=0.002)) == {"passed"}


def test_a_gain_in_speed_at_a_cost_in_memory():
    script = {"new": PIPELINE | {"infer": 3e-3}, "new_rss": 260 * MIB, "noise": 0.002}
    metrics = look_until_settled(*pairs(np.random.default_rng(0), 16, **script))
    outcomes = ["same", "better", "same", "better", "worse", "worse"]
    assert [each.outcome for each in metrics] == outcomes
    infer = by_title(metrics)["infer"]
    assert (infer.base_share, infer.new_share) == pytest.approx((6 / 10, 3 / 7), abs=0.01)
    assert verdict_of(metrics).exit_status == 1


@pytest.mark.parametrize("infer_seconds", [50e-6, 6e-3])
def test_a_tiny_stage_that_triples_is_neither_an_alarm_nor_a_doubt(infer_seconds):
    base = {"preprocess": 0.4e-6, "infer": infer_seconds, "postprocess": 0.1e-6}
    assert set(verdicts(20, base=base, new=base | {"preprocess": 1.2e-6}, noise=0.005)) == {
        "passed"
    }


def test_a_small_stage_counts_once_it_is_felt():
    base = {"preprocess": 20e-6, "infer": 6e-3}
    assert set(verdicts(5, base=base, new=base | {"preprocess": 200e-6})) == {"regression"}


def test_stages_of_one_side_are_listed_and_throughput_decides():
    sides = pairs(np.random.default_rng(0), 16, new={"step": 15e-3})
    metrics = by_title(look_until_settled(*sides))
    assert (metrics["infer"].outcome, metrics["infer"].new) == ("unmatched", None)
    assert (metrics["step"].outcome, metrics["step"].base) == ("unmatched", None)
    assert metrics["throughput"].outcome == "worse"


def test_noise_is_inconclusive_and_its_remedy_works():
    base, new = pairs(np.random.default_rng(0), 100, noise=0.04)
    metrics = compare_figures(base[:6], new[:6], Rules(is_paired=True))
    infer = by_title(metrics)["infer"]
    assert (infer.outcome, verdict_of(metrics).exit_status) == ("noisy", 4)
    count = int(infer.remedy.removeprefix("Use --pairs ").rstrip("."))
    again = by_title(compare_figures(base[:count], new[:count], Rules(is_paired=True)))
    assert again["infer"].outcome == "same"


def test_noise_that_cannot_hide_a_regression_passes():
    new = [figures(PIPELINE | {"infer": seconds}) for seconds in (5.6e-3, 5.9e-3) * 3]
    metrics = compare_figures([figures(PIPELINE)] * 6, new, Rules(is_paired=True))
    assert by_title(metrics)["infer"].outcome == "noisy"
    assert verdict_of(metrics).exit_status == 0


def test_two_processes_a_side_give_no_confidence():
    slow = {name: 3 * seconds for name, seconds in PIPELINE.items()}
    metrics = compare_figures([figures(PIPELINE)] * 2, [figures(slow)] * 2, Rules(is_paired=False))
    assert {(each.outcome, each.interval) for each in metrics} == {("noisy", None)}
    assert "--repeat 5" in metrics[0].remedy


def soaked(leak=0.0, kind="native", undecided=0.0, visible=1.0, rss=200 * MIB):
    common = {"kind": kind, "stage": None, "stack": []}
    interval = (0.97 * leak, 1.03 * leak)
    finding = Finding(per_iteration=leak, interval=interval, per_hour=0, **common)
    growth = Growth(amount=1, until_iteration=1, per_iteration=undecided, **common)
    return RunResult(
        allocator="system",
        pid=1,
        status="completed",
        iterations=1280,
        verdict="leak" if leak else "clean",
        peak_rss=rss,
        steady_rss=rss,
        findings=[finding] if leak else [],
        undecided=[growth] if undecided else [],
        smallest_visible_per_iteration=visible,
    )


@pytest.mark.parametrize(
    ("base", "new", "outcomes"),
    [
        (soaked(), soaked(), {"leak": "same"}),
        (soaked(), soaked(0.5), {"leak": "worse"}),
        (soaked(64), soaked(), {"leak": "better"}),
        (soaked(64), soaked(66), {"leak": "same"}),
        (soaked(64), soaked(128), {"leak": "worse"}),
        (soaked(), soaked(undecided=40), {"leak": "noisy"}),
        (soaked(undecided=100), soaked(64), {"leak": "noisy"}),
        (soaked(), soaked(visible=None), {"leak": "noisy"}),
        (soaked(), soaked(0.1, "fd"), {"leak": "same", "fd_leak": "worse"}),
    ],
)
def test_leak_rates(base, new, outcomes):
    metrics = compare_leaks([base], [new])
    assert {each.name: each.outcome for each in metrics} == outcomes
    assert all(("--iterations" in each.remedy) == (each.outcome == "noisy") for each in metrics)


def test_a_rare_descriptor_is_given_as_one_in_so_many_iterations():
    metric = compare_leaks([soaked()], [soaked(0.005, "fd")])[1]
    assert amount_text(metric, metric.new) == "1 in 200 iterations"
    assert amount_text(metric, 2) == "2 descriptors"


def test_memory_that_parts_only_in_the_longer_soaks_is_not_called_the_same():
    metrics = look_until_settled(*pairs(np.random.default_rng(0), 16, noise=0.002))
    doubt_short_memory(metrics, soaked(), soaked(rss=210 * MIB))
    assert verdict_of(metrics).verdict == "passed"
    doubt_short_memory(metrics, soaked(), soaked(rss=900 * MIB))
    assert verdict_of(metrics).verdict == "inconclusive"
    assert "--iterations 1280" in by_title(metrics)["steady_rss"].remedy
