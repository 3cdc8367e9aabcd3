"""Every report of `leakhunt run`: several processes, marked stages, the clock, and no recording."""

import copy
import csv
import gzip
import io
import json
import re
import socket
import sys
import textwrap
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.model.axis import TICKS_PER_SECOND
from leakhunt._internal.model.launch import CgroupReading, TreeReading
from leakhunt._internal.model.recording import Failure, Recording
from leakhunt._internal.model.units import MIB, format_size
from leakhunt._internal.report.exports.ci import render_annotations, render_junit
from leakhunt._internal.report.facts import title_of
from leakhunt._internal.report.formats import FORMATS, OtherRun, Request
from leakhunt._internal.report.markdown import render_gate_summary
from leakhunt._internal.verdict.run import judge_run
from leakhunt._internal.workflows.outcome import open_run

STAGES = 20
MARKED = f"""
    import leakhunt

    KEPT = []
    for i in range(3000):
        leakhunt.mark()
        for number in reversed(range({STAGES})):
            with leakhunt.mark(str(number)):
                if number == 3:
                    KEPT.append(bytes(600))
                    sum(range(10_000))
"""
# The two workers take turns, so that each has half of the requests however busy the machine is.
SERVER = """
    import http.server, os, sys

    KEPT = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            KEPT.append(bytes(600))
            self.send_response(500 if len(KEPT) % 100 == 0 else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    turns = os.pipe(), os.pipe()
    for mine, other in (turns, reversed(turns)):
        if not os.fork():
            while os.read(mine[0], 1):
                server.handle_request()
                os.write(other[1], b".")
    os.write(turns[0][1], b".")
    os.wait()
"""
LOOP = """
    import time

    KEPT = []
    while True:
        KEPT.append(bytes(600))
        time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def ran(command, tmp_path_factory):
    def run(name, source, *options, arguments=()):
        folder = tmp_path_factory.mktemp("run")
        (folder / name).write_text(textwrap.dedent(source))
        program = sys.executable, folder / name, *arguments
        done = command("run", "--out", folder / "out", *options, "--", *program)
        assert done.returncode == 0, done.stderr.decode()
        return open_run(folder / "out").run

    return run


@pytest.fixture(scope="module")
def marked(ran):
    return ran("marked.py", MARKED)


@pytest.fixture(scope="module")
def served(ran):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = "--url", f"http://127.0.0.1:{port}/", "--iterations", 1600
    allocators = "--allocator", "system", "--allocator", "jemalloc"
    run = ran("server.py", SERVER, *options, *allocators, arguments=[port])
    # Whether there is a cgroup, and how many readings a short run has, depend on the machine.
    for launch in run.manifest.launches:
        launch.readings = [
            TreeReading(
                second,
                3,
                (20 + second) * MIB,
                (50 + second) * MIB,
                CgroupReading((100 + second) * MIB, 200 * MIB, 30 * MIB, 7 * MIB, 0),
            )
            for second in range(9)
        ]
    return run


@pytest.fixture(scope="module")
def timed(marked):
    """A leak that was counted by the clock, with a verdict that no busy machine can change."""
    run = copy.deepcopy(marked)
    (recording,) = run.recordings
    recording.counted_by = "clock"
    recording.history.seconds = [at / TICKS_PER_SECOND for at in recording.history.iteration]
    return run


def request_of(run, **choices):
    return Request(run, judge_run(run), **choices)


def render(run, format_name, **choices):
    return FORMATS[format_name].render(request_of(run, **choices))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def workers(run, allocator="system"):
    return [
        each for each in run.recordings if each.allocator == allocator and "worker" in each.name
    ]


def test_a_process_is_chosen_by_pid_name_and_allocator(served):
    first, second = workers(served, "jemalloc")
    label = f"server.py worker {second.pid}, jemalloc"
    for name in (str(second.pid), label, f"server.py worker {second.pid}"):
        assert request_of(served, process_name=name).process.label == label
    both = request_of(served, process_name="jemalloc,server.py worker").chosen_processes
    assert [each.result.pid for each in both] == [first.pid, second.pid]
    assert request_of(served, process_name="system").process.result.verdict == "leak"
    with pytest.raises(UsageError, match=re.escape(label)):
        render(served, "svg", process_name="nginx")


def test_a_worker_is_compared_with_a_worker(served):
    other = OtherRun("old", served, judge_run(served))
    for choices in ({"against": other}, {"against_process_name": "jemalloc"}):
        request = request_of(served, process_name="system", **choices)
        assert request.baseline.process.result.name == "server.py worker"
    assert request.baseline.process.result.allocator == "jemalloc"


def test_the_page_has_the_tree_and_its_rows_choose_a_process(open_page, served):
    page = open_page(render(served, "html", process_name="system"))
    tree = page.locator("[data-tree]:visible")
    for text in ("Processes under system", "1,600 sent", "500 Internal Server Error", "Exit"):
        expect(tree).to_contain_text(text)
    for chart, text in (
        (".tree-chart", "PSS, shared pages once 28 MiB"),
        (".tree-chart", "RSS, summed 58 MiB"),
        (".cgroup-chart", "cgroup charge 108 MiB"),
        (".cgroup-chart", "Page cache 30 MiB"),
        (".cgroup-chart", "Shared memory 7 MiB"),
        (".cgroup-chart", "All else 71 MiB"),
    ):
        expect(tree.locator(chart)).to_contain_text(text)
    first, second = (f"server.py worker {each.pid}" for each in workers(served))
    tree.get_by_role("button", name=second).click()
    expect(page.locator("h1:visible")).to_contain_text(second)
    expect(page.locator("#process :checked")).to_contain_text(f"{second}, system: leak")
    legend = page.locator("#memory-chart .legend")
    expect(legend).to_contain_text(f"RSS, {first}, system")
    expect(legend).to_contain_text(re.compile(r"RSS, server.py worker \d+, jemalloc"))
    expect(page.locator("#latency-chart")).to_be_hidden()
    expect(page.locator("#allocators")).to_contain_text("Steady PSS")
    page.select_option("#process", index=len(served.recordings) - 1)
    expect(tree).to_contain_text("Processes under jemalloc")


def test_the_exports_have_the_tree(served):
    worker = f"server.py worker {workers(served)[0].pid}"
    markdown = render(served, "markdown")
    assert f"| {worker} | leak |" in markdown
    assert "| 8 s | 3 | 28 MiB | 58 MiB | 108 MiB | 200 MiB | 30 MiB | 7 MiB |" in markdown
    comments = gzip.decompress(render(served, "pprof", process_name="system")).decode("latin-1")
    for text in (worker, "1,600 sent", "Exit"):
        assert text in markdown
        assert text in comments
    last = rows_of(render(served, "csv", timeline=True))[-1]
    assert (last["process"], last["pid"]) == ("all processes, jemalloc", "")
    assert (int(last["pss"]), int(last["cgroup_limit"])) == (28 * MIB, 200 * MIB)
    profiles = json.loads(render(served, "speedscope"))["profiles"]
    assert f"Growth in {worker}, system" in [each["name"] for each in profiles]


def test_a_gate_names_each_process_but_keeps_pids_out_of_the_names_of_tests(served, tmp_path):
    result = judge_run(served)
    result.gate = apply_gate(result, Budgets())
    worker = f"server.py worker {workers(served)[0].pid}"
    suite = ElementTree.fromstring(render_junit(result))[0]
    failure = suite.find("testcase[@name='leak [system, server.py worker]']/failure")
    assert failure.get("message").startswith(f"{worker}: ")
    assert "1,600 sent" in suite.findtext("system-out")
    assert float(suite.get("time")) < sum(run.seconds for run in result.runs)
    assert worker in render_annotations(result.gate, tmp_path)
    assert f"| {worker} | leak |" in render_gate_summary(result)


def test_the_failure_of_the_command_shows_beside_a_leak_in_its_worker(open_page, served):
    run = copy.deepcopy(served)
    root = replace(run.recordings[0], pid=1, name="server.py", sites=[], status="failed")
    root.stop_reason, root.failure = "the command exited with status 7", Failure("7", "last words")
    run.recordings.append(root)
    name = str(workers(run)[0].pid)
    assert "last words" in render(run, "markdown", process_name=name)
    page = open_page(render(run, "html", process_name=name))
    expect(page.locator(".failure:visible")).to_contain_text("exited with status 7")


def test_every_marked_stage_is_timed_and_the_slowest_are_drawn(open_page, marked):
    names = {str(number) for number in range(STAGES)}
    assert names <= {each.stage for each in judge_run(marked).runs[0].latency}
    columns = rows_of(render(marked, "csv", timeline=True))[0]
    assert {f"{name}_mean_seconds" for name in names} <= set(columns)
    page = open_page(render(marked, "html"))
    lines = page.locator("#latency-chart .legend li:has(i)")
    expect(lines).to_have_count(8)
    expect(lines.filter(has_text="Mean time in 3 ")).to_have_count(1)
    expect(lines.last).to_contain_text("14 other stages")


def test_the_page_shows_no_tick_as_an_iteration(open_page, timed):
    hourly = f"{format_size(judge_run(timed).runs[0].findings[0].per_hour)} an hour"
    page = open_page(render(timed, "html"))
    for selector in (".level", "#memory-chart", "#flame-details"):
        expect(page.locator(selector).first).to_contain_text(hourly)
    expect(page.locator("#latency-chart")).to_contain_text("Share of time in 3 ")
    for chart in (".level", "#memory-chart"):
        page.locator(chart).first.press("End")
        expect(page.locator(f"{chart} .legend li").last).to_have_text(re.compile(r"at [\d.]+ s"))
    page.fill("[name=from]", "10.5")
    page.fill("[name=to]", "20")
    page.get_by_role("button", name="Show").click()
    first, last = re.search(
        r"during seconds ([\d.]+) to ([\d.]+)", page.inner_text("#flame-caption")
    ).groups()
    assert 0 < float(first) <= 10.5 < 20 <= float(last) <= 30
    assert "iteration" not in page.inner_text("main").lower()


def test_a_real_run_by_the_clock_never_speaks_of_iterations(open_page, ran):
    run = ran("loop.py", LOOP, "--duration", "2s")
    assert run.recordings[0].counted_by == "clock"
    assert "iteration" not in open_page(render(run, "html")).inner_text("main").lower()


def test_the_exports_show_no_tick_as_an_iteration(timed):
    other = OtherRun("old", timed, judge_run(timed))
    for name in ("markdown", "svg", "speedscope"):
        assert "iteration" not in render(timed, name).lower()
    assert re.search(r"Growth in [\d.]+ s in marked.py", render(timed, "svg", against=other))
    stacks = rows_of(render(timed, "csv"))
    assert {row["growth_per_iteration"] for row in stacks} == {""}
    assert sum(float(row["growth_per_hour"]) for row in stacks) == pytest.approx(
        other.result.runs[0].findings[0].per_hour, rel=0.01
    )
    assert {row["iteration"] for row in rows_of(render(timed, "csv", timeline=True))} == {""}


def test_a_clock_and_iterations_are_compared_by_the_hour(open_page, timed, marked):
    other = OtherRun("old", marked, judge_run(marked))
    here, there = (judge_run(each).runs[0].findings[0].per_hour for each in (timed, marked))
    drawn = request_of(timed, against=other).samples().samples
    ratio = sum(each.base_amount for each in drawn) / sum(each.amount for each in drawn)
    assert ratio == pytest.approx(there / here, rel=0.01)
    page = open_page(render(timed, "html", against=other))
    expect(page.locator("#flame-caption")).to_contain_text(
        f"Growth an hour: {format_size(here)} here, against {format_size(there)}"
    )


@pytest.mark.parametrize("is_unseen", [False, True])
def test_an_empty_recording_is_drawn_in_every_format(open_page, marked, is_unseen):
    run = copy.deepcopy(marked)
    empty = Recording("system", 7, status="completed", counted_by="clock", name="true")
    run.recordings = [replace(empty, is_unseen=is_unseen, notes=["It is static."])]
    run.manifest.launches = [replace(run.manifest.launches[0], readings=[], peak_pss=0)]
    drawn = {name: render(run, name) for name in FORMATS}
    assert len(rows_of(render(run, "csv", timeline=True))) == 0
    page = open_page(drawn["html"])
    for text in (page.inner_text("main"), drawn["markdown"]):
        assert judge_run(run).runs[0].summary in text
        assert "It is static." in text
        assert "status 0" in text
        assert "0 B" not in text


@pytest.mark.parametrize(
    ("line", "title"),
    [
        ("/opt/venv/bin/python /srv/app.py --to a/b", "python app.py --to a/b"),
        ("curl http://127.0.0.1/a /", "curl http://127.0.0.1/a /"),
        ("java " + "-Dx " * 40, "java " + "-Dx " * 16 + "-D…"),
    ],
)
def test_the_title_suits_a_command_line(marked, line, title):
    assert title_of(replace(judge_run(marked), scenario=line)) == title
