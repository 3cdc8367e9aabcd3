"""Each switch of the probe's policy works by itself."""

import os
import signal
import sys

import pytest

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch.tree import Tree
from leakhunt._internal.sources.probe.layout import Counter

COUNTS_COLLECTIONS = """
import ctypes, gc, time
mark = ctypes.PyDLL(None).leakhunt_mark
for _ in range(1000):
    mark(None), time.sleep(0.001), str(time.time())
print(gc.get_stats()[2]["collections"])
"""


def run_under(command, is_abandoned=False, **switches):
    """Returns the exit code, the output, the root's tables and how many processes had any."""
    with Tree(find_allocator("system"), {}) as tree:
        tree.set_policy(**switches)
        tree.start(command)
        root = tree.await_probe()
        while is_abandoned and tree.spool._locks:
            os.close(tree.spool._locks.pop())  # which is all that the probe sees of a death
        tree.wait(60, until=lambda: tree.has_exited)
        return tree.exit_code, tree.output.content(), root.tables, len(list(tree.newcomers()))


@pytest.mark.parametrize("is_on", [False, True])
def test_children_are_followed_or_left_alone(is_on):
    *_, probed = run_under(["bash", "-c", "sleep 0.1; (:); :"], follows_children=is_on)
    assert (probed > 2) if is_on else (probed == 1)


@pytest.mark.parametrize(("collects", "counts_marks"), [(False, True), (True, False)])
def test_collections_and_marks_are_independent(collects, counts_marks):
    _, output, tables, _ = run_under(
        [sys.executable, "-c", COUNTS_COLLECTIONS],
        has_watcher=True,
        counter=Counter.CLOCK,
        forces_collections=collects,
        counts_marks=counts_marks,
    )
    assert bool(int(output)) == collects
    assert tables.header("counted_by") == (Counter.MARKS if counts_marks else Counter.CLOCK)


@pytest.mark.parametrize(("ends", "code"), [(False, 0), (True, -signal.SIGTERM)])
def test_without_its_supervisor_a_process_ends_or_goes_on(ends, code):
    switches = {"has_watcher": True, "counter": Counter.CLOCK, "ends_with_supervisor": ends}
    assert run_under(["sleep", "4"], is_abandoned=True, **switches)[0] == code
