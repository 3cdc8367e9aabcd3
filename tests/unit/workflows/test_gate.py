"""The gate: budgets, suppressions and baselines."""

import numpy as np
import pytest
from scripted import leak, look_at, record, ring, vocabulary

from leakhunt._internal.judge.gate.budgets import parse_rules
from leakhunt._internal.judge.gate.gate import Budgets, GateStopper, apply_gate
from leakhunt._internal.model.recording import Frame, Histogram, Manifest, Run
from leakhunt._internal.options.budgets import BUDGETS, budgets_for
from leakhunt._internal.options.settings import read_settings
from leakhunt._internal.report.json import render_json
from leakhunt._internal.verdict.process import judge
from leakhunt._internal.verdict.run import judge_run

N = 12_000
FADING = vocabulary(N, N, np.random.default_rng(0), size=500)


@pytest.mark.parametrize(
    ("recording", "budgets", "status"),
    [
        (record(N), Budgets(), 0),
        (record(N, ring(N, 3000)), Budgets(), 0),
        (record(N, slack=10**9), Budgets(), 0),
        (record(N, leak(N)), Budgets(), 1),
        (record(N, leak(N)), Budgets(leak_bytes_per_iteration=63), 1),
        (record(N, leak(N)), Budgets(leak_bytes_per_iteration=64), 0),
        (record(N, leak(N), leak(N)), Budgets(leak_bytes_per_iteration=100), 1),
        (record(N, leak(N, period=20)), Budgets(leak_bytes_per_iteration=64), 4),
        (record(N, FADING), Budgets(), 4),
        (record(N, FADING, slack=10**9), Budgets(), 4),
        (record(N, FADING), Budgets(leak_bytes_per_iteration=1000), 0),
        (record(20), Budgets(), 4),
        (record(100), Budgets(leak_bytes_per_iteration=0.1), 4),
        (record(N, status="crashed"), Budgets(), 3),
        (record(N, leak(N), status="interrupted"), Budgets(), 130),
    ],
)
def test_statuses(recording, budgets, status):
    result = judge_run(Run(Manifest(1, "", "app.py", ""), [recording]))
    gate = apply_gate(result, budgets)
    assert (gate.exit_status, gate.passed) == (status, status == 0)


def read_budgets(**settings):
    return budgets_for(read_settings(settings, BUDGETS), "")


def gate_of(recording, **settings):
    result = judge_run(Run(Manifest(1, "", "app.py", ""), [recording]))
    return apply_gate(result, read_budgets(**settings))


def outcomes(gate):
    return [(check.name, check.outcome) for check in gate.checks]


@pytest.mark.parametrize(
    ("recording", "budget", "status", "words"),
    [
        # A scripted run makes 1,000 iterations a second, so 64 B each is 230.4 MB an hour.
        (record(N, leak(N)), "231MB/h", 0, "Leaks 220 MiB an hour at app.py:1; 220 MiB allowed"),
        (record(N, leak(N)), "63kB/s", 1, "Leaks 220 MiB an hour at app.py:1; 216 MiB allowed"),
        (record(N, leak(N)), "63 B/iteration", 1, "64 B an iteration at app.py:1; 63 B allowed"),
        (record(N), "1MB/h", 0, "No leak"),
        (record(N), "5kB/h", 4, "shows only that any is under 14.8 KiB an hour. Soak for 37 s"),
    ],
)
def test_rates(recording, budget, status, words):
    gate = gate_of(recording, max_leak=budget)
    assert gate.exit_status == status
    assert words in gate.checks[0].message


@pytest.mark.parametrize(
    ("timed", "stage", "budget", "status"),
    [
        ({"latency_thin": {"step": Histogram([10**6, 10**8], [995, 5])}}, "step", "2ms", 0),
        ({"latency_thin": {"step": Histogram([10**6, 10**8], [980, 20])}}, "step", "2ms", 1),
        ({"latency_thin": {"step": Histogram([10**6], [60])}}, "step", "2ms", 4),
        ({"latency_dense": {"step": Histogram([10**7], [1000])}}, "step", "2ms", 1),
        ({"latency_dense": {"step": Histogram([10**7], [1000])}}, "step", "9ms", 4),
        ({"latency_thin": {"step": Histogram([10**6], [1000])}}, "infer", "1h", 2),
    ],
)
def test_p99(timed, stage, budget, status):
    assert gate_of(record(N, **timed), max_p99={stage: budget}).exit_status == status


@pytest.mark.parametrize(
    ("looks", "settings", "stops"),
    [
        ([record(N)], {}, [True]),
        ([record(N), record(2 * N)], {"max_leak": "0.003B"}, [False, True]),
        ([record(N, leak(N))] * 2, {}, [False, True]),
        ([record(N, leak(N), FADING)] * 2 + [record(N, leak(N))], {"max_leak": 70}, [0, 0, 1]),
        ([record(N, leak(N))] + [record(N, leak(N), leak(N))] * 2, {"max_leak": 70}, [0, 0, 1]),
    ],
)
def test_with_no_length_it_soaks_until_the_gate_has_an_answer(looks, settings, stops):
    stopper = GateStopper(read_budgets(**settings))
    assert [bool(look_at(stopper, judge(each))) for each in looks] == stops


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("Decoder", True),
        ("decoder", False),
        ("^audio::Decoder::open$", True),
        ("^Decoder", False),
        ("audio*open(unsigned long)", True),
        ("open*audio", False),
        ("libaudio.so", True),
        ("libaudio.so$", False),
        ("lib.udio", False),
        ("src/decode.cc", True),
        ("^handle$", True),
        ("codecs2/*.py", True),
        ("codecs2", True),
        ("^app.py", True),
        ("onnxruntime", False),
        ("onnxruntime-demo/", True),
    ],
)
def test_what_a_rule_matches(pattern, matches):
    stack = [
        Frame("handle", "/ci/onnxruntime-demo/app.py", 3, own=True),
        Frame("load", "/ci/onnxruntime-demo/.venv/lib/site-packages/codecs2/io.py", 9),
        Frame("audio::Decoder::open(unsigned long)", "/b/src/decode.cc", 7, "libaudio.so.2"),
    ]
    (rule,) = parse_rules(f"# why\n\n  leak:{pattern}  # when\n", "known.supp")
    assert (rule.line, rule.matches(stack)) == (3, matches)


@pytest.mark.parametrize(
    ("beside", "status"),
    [([], 0), ([leak(N, size=16)], 1), ([FADING], 4), ([leak(N, start=11_500)], 4)],
)
def test_a_suppressed_leak_hides_nothing_else(tmp_path, beside, status):
    recording = record(N, leak(N, size=200), *beside)
    recording.frames[0] = Frame("upstream", "app.py", 1, own=True)
    (tmp_path / "known.supp").write_text("leak:upstream\nleak:mended\n")
    gate = gate_of(recording, suppressions=tmp_path / "known.supp")
    assert gate.exit_status == status
    assert outcomes(gate)[1:] == [("suppressed", "warning"), ("unused-suppression", "warning")]
    assert "leak:mended" in gate.checks[2].message


def test_growth_out_of_the_probes_sight_is_not_hidden_by_a_leak():
    recording = record(N, leak(N))
    history = recording.history
    for series in (history.rss, history.rss_anonymous):
        series[:] = [rss + 10_000 * at for rss, at in zip(series, history.iteration, strict=True)]
    assert gate_of(recording, max_leak="100B").exit_status == 4


@pytest.mark.parametrize(
    ("now", "settings", "status", "checks"),
    [
        ([leak(N)], {}, 0, [("leak", "passed"), ("known", "warning")]),
        ([leak(N, size=66)], {}, 0, [("leak", "passed"), ("known", "warning")]),
        ([leak(N, period=20)], {}, 0, [("leak", "passed"), ("known", "warning")]),
        ([leak(N, size=96)], {}, 1, [("leak", "failed")]),
        ([leak(N, size=96)], {"max_leak": 40}, 0, [("leak", "passed")]),
        ([leak(N), leak(N, size=16)], {}, 1, [("leak", "failed"), ("known", "warning")]),
        ([leak(N), FADING], {}, 4, [("leak", "inconclusive"), ("known", "warning")]),
        ([], {}, 0, [("leak", "passed"), ("fixed", "passed")]),
    ],
)
def test_against_a_baseline(tmp_path, now, settings, status, checks):
    before = judge_run(Run(Manifest(1, "", "app.py", ""), [record(N, leak(N), allocator="other")]))
    (tmp_path / "before.json").write_text(render_json(before))
    gate = gate_of(record(N, *now), baseline=tmp_path / "before.json", **settings)
    assert (gate.exit_status, outcomes(gate)) == (status, checks)
