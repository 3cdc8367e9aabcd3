"""Which rule decides, and what the judge may know."""

import re

import numpy as np
import pytest
from places import ROOT
from scripted import Blocks, leak, record, replaced_buffer, ring, vocabulary

from leakhunt._internal.judge import rules
from leakhunt._internal.judge.runtime import Runtime
from leakhunt._internal.judge.shapes.trend import Shape
from leakhunt._internal.model.recording import Replies
from leakhunt._internal.model.result import Opinion
from leakhunt._internal.runtimes import registry
from leakhunt._internal.verdict.process import judge

N = 4000
SLACK = 200 << 20
DOUBLINGS = 2 ** np.arange(12)
FRAMEWORKS = (
    r"\b(py)?(torch|onnx|ortvalue|arrow|polars|java|jni|djl|dask|pytest|numpy|cuda|pandas)|jvm"
)


@pytest.mark.parametrize(
    ("recording", "verdict", "names"),
    [
        (record(N), "clean", ["no-growth"]),
        (record(20), "inconclusive", ["too-short"]),
        (record(N, leak(N)), "leak", ["leak"]),
        (record(N, ring(N, 2000)), "bounded", ["levelled"]),
        (record(N, slack=SLACK), "fragmentation", ["fragmentation", "no-growth"]),
        (record(N, slack=SLACK, is_unseen=True), "inconclusive", ["unseen-heap", "no-growth"]),
        (record(N, late_samples_dropped=3), "inconclusive", ["full-tables", "no-growth"]),
        (record(N, leak(N), late_samples_dropped=3), "leak", ["leak", "full-tables"]),
        (record(N, replies=Replies(N, N)), "inconclusive", ["only-errors", "no-growth"]),
    ],
)
def test_the_first_opinion_decides_and_the_others_are_kept(recording, verdict, names):
    run = judge(recording)
    assert [each.rule for each in run.opinions] == names
    assert run.verdict == run.opinions[0].conclusion == verdict
    assert run.summary == run.opinions[0].text


@pytest.mark.parametrize(
    ("blocks", "group", "rule", "conclusion"),
    [
        (leak(N), "findings", "age", "growing"),
        (replaced_buffer(DOUBLINGS, 1000 * DOUBLINGS), "findings", "steps", "growing"),
        (ring(N, 2000), "levelled", "quiet", "levelled"),
        (Blocks([1000, 3000], size=10**6), "undecided", "quiet", "unclear"),
        (vocabulary(N, 3000, np.random.default_rng(0)), "undecided", "fade", "slowing"),
    ],
)
def test_each_growth_names_its_shape_rule_and_figures(blocks, group, rule, conclusion):
    (growth,) = getattr(judge(record(N, blocks)), group)
    assert (growth.opinions[0].rule, growth.opinions[0].conclusion) == (rule, conclusion)
    assert growth.opinions[0].figures


def test_no_opinion_is_no_pass():
    assert rules.decide([]) == "inconclusive"


def test_a_listed_function_is_a_rule(monkeypatch):
    def doubt(evidence):
        return Opinion("doubt", "coverage", "inconclusive", "One input was never sent.")

    monkeypatch.setattr(rules, "RULES", (*rules.RULES, doubt))
    run = judge(record(N))
    assert (run.verdict, run.summary) == ("inconclusive", "One input was never sent.")
    assert run.smallest_visible_per_iteration is None


def test_a_listed_runtime_can_overrule_a_shape(monkeypatch):
    def review(recording, suspects, notes):
        return [each.at_most(Shape.UNCLEAR, "acme", "It may be a pool.") for each in suspects]

    monkeypatch.setattr(registry, "RUNTIMES", (Runtime(review=review),))
    (growth,) = judge(record(N, leak(N))).undecided
    assert [each.rule for each in growth.opinions] == ["acme", "age"]


def test_the_judge_names_no_framework():
    named = [
        f"{path.name}: {line}"
        for path in (ROOT / "leakhunt/_internal/judge").rglob("*.py")
        for line in path.read_text().splitlines()
        # It does its own arithmetic with numpy.
        if re.search(FRAMEWORKS, line, re.I) and not re.match(r"(import|from) numpy", line)
    ]
    assert named == []
