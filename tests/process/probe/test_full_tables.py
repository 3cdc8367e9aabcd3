"""Real processes that fill each of the probe's tables."""

import html
import mmap
import re

import pytest

from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.judge.shapes.series import class_total, exact_total
from leakhunt._internal.model.domains import NATIVE_CLASSES

EVERY_STACK = {"_LEAKHUNT_STACK_EVERY": "1"}
# Untouched pages, from two lines in turn: the kernel joins them, and the probe keeps them apart.
MAP_PAIRS = """
    import mmap
    from ctypes import c_int, c_long, c_size_t, c_void_p
    map_page = ctypes.CDLL(None).mmap
    map_page.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    page = None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
    def map_pairs(count):
        for _ in range(count):
            map_page(*page)
            map_page(*page)
"""


def growth(series):
    return series[-1] - series[0]


def native_blocks(history):
    return class_total(history, history.class_blocks, NATIVE_CLASSES)


def said_everywhere(outcome, cli, pattern):
    """The number in a note that the result, the terminal and the page all have."""
    texts = [(outcome.folder / name).read_text() for name in ("result.json", "report.html")]
    texts = [*map(html.unescape, texts), cli("report", outcome.folder).stdout]
    (number,) = {re.search(pattern, " ".join(text.split()))[1] for text in texts}
    return int(number.replace(",", ""))


def assert_not_cleared(outcome):
    (run,) = outcome.result.runs
    assert (run.status, run.verdict) == ("completed", "inconclusive")
    assert apply_gate(outcome.result, Budgets(leak_bytes_per_iteration=1 << 20)).exit_status == 4


def test_mappings_beyond_the_table_lose_their_stacks_and_no_bytes(soak_outcome, cli):
    outcome = soak_outcome(MAP_PAIRS + "    def step(state, i): i == 5 and map_pairs(35_000)")
    (recording,) = outcome.run.recordings
    assert growth(exact_total(recording.history, "mmap")) == 70_000 * mmap.PAGESIZE
    dropped = said_everywhere(outcome, cli, r"([\d,]+) samples were dropped")
    assert dropped == recording.samples_dropped == pytest.approx(70_000 - 65_536, abs=200)
    assert_not_cleared(outcome)
    assert "tables were full" in outcome.result.runs[0].summary


def test_with_no_room_for_samples_the_counters_still_find_a_leak(soak_outcome, cli):
    step = """
    def setup(): map_pairs(32_000)
    def step(state, i):
        if i < 200:
            for path in range(500): faults.allocate_recursively(40, 0, i % 2 * 500 + path, 10)
        else:
            faults.allocate(3000, 0)
            i == 250 and map_pairs(100)
    """
    outcome = soak_outcome(MAP_PAIRS + step, iterations=600, environment=EVERY_STACK)
    (recording,), (run,) = outcome.run.recordings, outcome.result.runs
    assert said_everywhere(outcome, cli, r"([\d,]+) samples were dropped") > 1000
    assert growth(native_blocks(recording.history)) == pytest.approx(100_400, abs=10)
    assert growth(exact_total(recording.history, "mmap")) == 200 * mmap.PAGESIZE
    assert run.findings[0].per_iteration == pytest.approx(3000, rel=0.02)


def test_stacks_that_keep_nothing_take_no_room(soak_outcome):
    """Three times as many as the table has room for, and then a leak on a stack of its own."""
    source = """
        def step(state, i):
            if i < 300:
                for path in range(500): faults.allocate_recursively(40, 1, 500 * i + path, 18)
            else:
                faults.allocate_recursively(3000, 0, 0, 20)
    """
    outcome = soak_outcome(source, iterations=900, environment=EVERY_STACK)
    (recording,), (run,) = outcome.run.recordings, outcome.result.runs
    assert recording.samples_taken > 150_000
    assert (recording.stacks_dropped, recording.probe_bytes < 8 << 20) == (0, True)
    (finding,) = run.findings
    assert (finding.per_iteration, finding.place.line) == (pytest.approx(3000, rel=0.02), 6)
    assert sum("allocate_recursively" in each.function for each in finding.stack) >= 20


@pytest.mark.long
def test_a_line_that_keeps_blocks_from_ever_new_stacks_is_named(soak_outcome):
    source = """
        def step(state, i):
            for path in range(200): faults.allocate_recursively(100, 0, 200 * i + path, 18)
    """
    outcome = soak_outcome(source, iterations=500, environment=EVERY_STACK)
    (recording,), (run,) = outcome.run.recordings, outcome.result.runs
    assert (recording.stacks_dropped, recording.samples_dropped) == (0, 0)
    (finding,) = run.findings
    assert (finding.per_iteration, finding.place.line) == (pytest.approx(20_000, rel=0.15), 3)


@pytest.mark.long
def test_stacks_beyond_the_table_are_counted(soak_outcome, cli):
    """Descriptors' sites are never given back, and these differ in their Python lines."""
    source = """
        many_lines = compile("faults.open_descriptor(1)\\n" * 50_000, "generated", "exec")
        def step(state, i): i == 20 and exec(many_lines)
    """
    outcome = soak_outcome(source)
    assert said_everywhere(outcome, cli, r"([\d,]+) samples lost theirs") > 1000


def test_tables_that_grow_are_left_out_of_the_memory_that_is_reported(soak_outcome):
    source = MAP_PAIRS + "    def step(state, i): i >= 100 and map_pairs(100)"
    (recording,) = soak_outcome(source, iterations=400).run.recordings
    assert recording.probe_bytes > 9 << 20
    rss = recording.history.rss
    assert abs(rss[-1] - rss[len(rss) // 4]) < 512 << 10


def test_threads_beyond_the_slots_are_counted_exactly(soak_outcome):
    source = """
        import threading
        def work(together):
            together.wait()
            for _ in range(10): faults.allocate(5000, 0)
            faults.churn(500, 1)
            together.wait()
        def step(state, i):
            if i != 5: return
            together = threading.Barrier(300)
            threads = [threading.Thread(target=work, args=[together]) for _ in range(300)]
            for each in threads: each.start()
            for each in threads: each.join()
    """
    (recording,) = soak_outcome(source, iterations=200).run.recordings
    assert 3000 in map(growth, recording.history.class_blocks.values())
    assert recording.samples_dropped == 0


def test_steady_leaks_that_crowd_the_table_are_still_sampled_to_the_end(soak_outcome):
    lines = "".join(f"    faults.allocate({16 + number}, 0)\n" for number in range(24))
    outcome = soak_outcome(f"def step(state, i):\n{lines}", 20_000, environment=EVERY_STACK)
    recording, run = outcome.lead
    assert sum(len(site.survivors.weight) for site in recording.sites) > 65_536
    assert (len(run.findings), run.levelled, run.undecided) == (24, [], [])
    rate = sum(each.per_iteration for each in run.findings)
    assert rate == pytest.approx(sum(range(16, 40)), rel=0.05)
