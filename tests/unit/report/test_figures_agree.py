"""The terminal, the page, the bug report and the JSON give figures that agree with each other."""

import html
import json
import re

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scripted import Blocks, leak, record, ring, sawtooth

from leakhunt._internal.model.axis import Axis
from leakhunt._internal.model.domains import DESCRIPTOR_CLASS
from leakhunt._internal.model.recording import Histogram, Manifest, Peak, Run
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.report.html import render_html
from leakhunt._internal.report.json import render_json
from leakhunt._internal.report.markdown import render_markdown
from leakhunt._internal.report.processes import processes_of
from leakhunt._internal.report.screen import printed_text
from leakhunt._internal.report.terminal import result_screen
from leakhunt._internal.verdict.run import judge_run

ITERATIONS = 8000
SIZES = st.integers(16, 40_000)
PERIODS = st.sampled_from([1, 7, 40])
SITES = st.one_of(
    st.builds(leak, st.just(ITERATIONS), st.integers(1, 30), size=SIZES, period=PERIODS),
    st.builds(ring, st.just(ITERATIONS), st.integers(10, 2000), size=SIZES, period=PERIODS),
    st.builds(sawtooth, st.just(ITERATIONS), st.integers(20, 400), size=SIZES, period=PERIODS),
)


def add_descriptor_leak(recording, every):
    """Turns the last site, whose blocks have a size of 1, into one that opens descriptors."""
    site, history = recording.sites[-1], recording.history
    site.kind, site.survivors.size_class = "fd", [DESCRIPTOR_CLASS] * len(site.survivors.amount)
    opened = [-(-at // every) for at in history.iteration]
    for column in (history.class_blocks, history.class_bytes):
        (size_class,) = column
        column[size_class] = (np.array(column[size_class]) - opened).tolist()
        column[DESCRIPTOR_CLASS] = opened


@st.composite
def recordings(draw, allocator):
    sites = draw(st.lists(SITES, min_size=1, max_size=3))
    every = draw(st.none() | st.sampled_from([1, 3, 200]))
    sites += [Blocks(np.arange(0, ITERATIONS, every), size=1)] if every else []
    slack, seed = draw(st.sampled_from([0, 10**7, 10**8])), draw(st.integers(0, 99))
    recording = record(ITERATIONS, *sites, seed=seed, slack=slack, allocator=allocator)
    recording.tree = int(allocator != "system")
    if every:
        add_descriptor_leak(recording, every)
    history = recording.history
    # A block that is never touched is live, and not resident.
    touched = draw(st.sampled_from([1, 0.6]))
    history.rss_anonymous = [int(touched * each) for each in history.rss_anonymous]
    history.rss = [each + 10**7 for each in history.rss_anonymous]
    recording.peak = Peak(max(history.rss), history.iteration[-1], "step")
    for site in (each for each in recording.sites if each.kind == "native"):
        site.live_at_peak = max(site.levels.live, default=0)
    slow_ns = draw(st.integers(10**5, 10**10))
    recording.latency_thin = {"step": Histogram([10**5, slow_ns], [ITERATIONS - 3, 3])}
    return recording


def words_of(text):
    return " ".join(text.replace("\\", "").split())


def rate_words(finding):
    if finding["kind"] != "fd":
        return format_size(finding["per_iteration"])
    gap = round(1 / finding["per_iteration"])
    return "1 descriptor an iteration" if gap == 1 else f"one descriptor every {gap} iterations"


@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(recordings("system"), st.none() | recordings("jemalloc"))
def test_every_report_of_a_run_gives_the_same_figures(first, second):
    run = Run(Manifest(1, "", "app.py", ""), [first, *filter(None, [second])])
    result = judge_run(run)
    published, page = json.loads(render_json(result)), render_html(run, result)
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    lead = published["runs"][data["first"]]
    processes = processes_of(run, result)
    reports = [
        printed_text(result_screen(result)),
        render_markdown(run.manifest, result, processes, processes[data["first"]]),
        # The page also holds the bug report, which must not stand in for it.
        html.unescape(re.sub(r"(?s)<(script|style|pre)\b.*?</\1>|<[^>]*>", " ", page)),
    ]
    figures = [lead["summary"], format_size(lead["rss"]), format_size(lead["peak_rss"])]
    figures += [format_duration(lead["latency"][0]["p99_seconds"])]
    figures += [rate_words(each) for each in lead["findings"][:3]]
    for row in published["allocators"]["rows"] if second else ():
        figures.append(format_size(row["steady_anonymous"]["median"]))
    for text in map(words_of, reports):
        assert [each for each in figures if each.lower() not in text.lower()] == []
        assert not re.search(r"\b0\.\d+ descriptors", text)
    for each, drawn in zip(published["runs"], data["processes"], strict=True):
        check_one_process(each, drawn)


def check_one_process(run, drawn):
    timeline, rows = drawn["timeline"], drawn["rows"]
    assert sum(run["memory"].values()) == pytest.approx(run["rss"], abs=len(run["memory"]))
    for part, size_bytes in run["memory"].items():
        assert timeline["parts"][part][-1] == pytest.approx(size_bytes, abs=1)
    assert max(run["rss"], run["steady_rss"], *timeline["rss"]) <= run["peak_rss"]
    held_bytes = sum(holder["amount"] for holder in run["peak"]["holders"])
    assert held_bytes <= max(timeline["parts"]["native_heap"]) + 1
    for stage in run["latency"]:
        assert stage["p50_seconds"] <= stage["p99_seconds"] <= stage["max_seconds"]
        assert stage["mean_seconds"] <= stage["max_seconds"] * (1 + 1e-9)
    per_hour = run["iterations"] / run["seconds"] * 3600
    for finding in run["findings"]:
        low, high = finding["interval"]
        assert low <= finding["per_iteration"] <= high
        assert finding["per_hour"] == pytest.approx(finding["per_iteration"] * per_hour)
    for kind in {finding["kind"] for finding in run["findings"]}:
        found = sum(each["per_iteration"] for each in run["findings"] if each["kind"] == kind)
        rates = zip(rows["kind"], rows["rate"], strict=True)
        assert sum(rate for each, rate in rates if each == kind) == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize(
    ("is_clock", "kind", "per_iteration", "words"),
    [
        (False, "fd", 0.005, "one descriptor every 200 iterations"),
        (False, "thread", 0.4, "one thread every 2.5 iterations"),
        (False, "fd", 0.99, "0.99 descriptors an iteration"),
        (False, "native", 0.5, "0.5 B an iteration"),
        (True, "fd", 1 / (4 * 360_000), "one descriptor every 4 h"),
    ],
)
def test_a_rare_count_is_said_as_one_every_so_often(is_clock, kind, per_iteration, words):
    assert Axis(is_clock).rate(kind, per_iteration) == words
