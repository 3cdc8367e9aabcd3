"""A collection that takes long is forced only where garbage could be taken for a leak."""

import sys

import pytest

LARGE_HEAP = """
import ctypes, gc, time
gc.set_threshold(10**9)
with open('heap.py', 'w') as file:  # an import is start-up, in which nothing is collected
    file.write('heap = [[] for _ in range(1_000_000)]')
import heap
class Node:
    __slots__ = 'me', 'next'
kept = None
mark = ctypes.PyDLL(None).leakhunt_mark
mark(None)
first = gc.get_stats()[2]["collections"]
for i in range({iterations}):
    mark(None)
    time.sleep(0.001)
    {step}
print(gc.get_stats()[2]["collections"] - first, flush=True)
"""


def run_with_large_heap(run_json, tmp_path, step, iterations=3000):
    (tmp_path / "app.py").write_text(LARGE_HEAP.format(step=step, iterations=iterations))
    _, result = run_json("--", sys.executable, "app.py")
    return result["runs"][0], int((tmp_path / "out/output-system.log").read_text())


def test_a_steady_program_is_not_collected(run_json, tmp_path):
    run, collections = run_with_large_heap(run_json, tmp_path, "[bytes(2000)] * 9")
    assert (run["verdict"] in ("clean", "bounded"), collections) == (True, 0)
    assert run["pauses"]["count"] > 10  # the checkpoints


def test_garbage_that_piles_up_is_collected_and_the_pause_is_reported(run_json, tmp_path, cli):
    step = "cycle = [bytes(4000)]; cycle.append(cycle)"
    run, collections = run_with_large_heap(run_json, tmp_path, step)
    assert (run["findings"], collections > 0) == ([], True)
    assert 0 < run["pauses"]["longest_seconds"] < run["pauses"]["seconds"]
    assert "garbage collections took" in cli("report", "out", "--format", "markdown").stdout


@pytest.mark.long
def test_a_little_garbage_does_not_hide_a_leak_on_its_line(run_json, tmp_path):
    step = "node = Node(); node.me = node; node.next = kept; kept = kept if i % 4 else node"
    run, _ = run_with_large_heap(run_json, tmp_path, step, iterations=9000)
    assert run["verdict"] == "leak"
