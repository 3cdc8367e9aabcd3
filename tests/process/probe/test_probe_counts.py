"""The probe's counters against programs that know their own totals."""

import subprocess
import sys

import numpy as np
import pytest
from get_pythons import VERSIONS, link_for
from passive_probe import run_probed
from places import PROGRAMS

from leakhunt._internal.judge.shapes.series import class_total, exact_total
from leakhunt._internal.model.domains import NATIVE_CLASSES, PYTHON_SMALL_CLASSES
from leakhunt._internal.sources.probe.layout import STRUCTS
from leakhunt._internal.sources.probe.process import Tables


@pytest.fixture(scope="module")
def known_totals(tmp_path_factory):
    program = tmp_path_factory.mktemp("native") / "known_totals"
    source = PROGRAMS / "known_totals.cpp"
    flags = ["-std=c++17", "-O1", "-fno-builtin", "-Wall", "-Werror", "-pthread"]
    subprocess.run(["c++", *flags, source, "-o", program, "-ldl"], check=True)
    return program


def test_every_allocation_function_is_counted_exactly(known_totals, allocator):
    with run_probed([known_totals], allocator) as (target, root):
        assert target.exit_code == 0
        own = np.array([line.split() for line in target.output.content().splitlines()], int)
        history = root.journal.history.to_record({}, {})
    blocks = class_total(history, history.class_blocks, NATIVE_CLASSES)
    assert len(own) == 6
    # The C and C++ runtimes keep a few blocks of their own, all made by the first checkpoint.
    assert np.diff(blocks).tolist() == np.diff(own[:, 0]).tolist()
    assert np.diff(exact_total(history, "native")).tolist() == np.diff(own[:, 1]).tolist()
    assert 0 <= blocks[0] - own[0, 0] < 40
    assert exact_total(history, "mmap").tolist() == own[:, 2].tolist()


@pytest.mark.parametrize("version", VERSIONS)
def test_python_objects_are_counted_once(soak_outcome, version):
    """Small ones are in pools, large ones in Python's classes, and neither is anywhere else."""
    outcome = soak_outcome(
        """
        import sys
        KEPT = [None] * 40_000
        def step(state, i):
            KEPT[2 * i] = bytes(400 - sys.getsizeof(b""))
            KEPT[2 * i + 1] = bytes(1000)
        """,
        iterations=20_000,
        python=str(link_for(version)),
    )
    history = outcome.run.recordings[0].history

    def growth(series):
        return series[-1] - series[0]

    assert growth(history.class_blocks[PYTHON_SMALL_CLASSES[400 // 16 - 1]]) == pytest.approx(
        20_000, abs=3
    )
    assert growth(exact_total(history, "python")) == pytest.approx(20_000 * (400 + 1048), rel=0.005)
    assert abs(growth(exact_total(history, "native"))) < 20_000
    assert growth(exact_total(history, "mmap")) == 0


def test_the_parts_of_rss_add_up_and_explain_it(soak, allocator):
    run = soak(
        """
        def setup():
            faults.allocate(40_000_000, 0)
            faults.map_pages(20_000_000, 0)
            return b"x" * 30_000_000
        def step(state, i): pass
        """,
        allocator=allocator,
    )
    parts = run.memory
    assert parts.native_heap == pytest.approx(40e6, rel=0.08)
    assert parts.mappings == pytest.approx(20e6, rel=0.02)
    assert 30e6 < parts.python_heap < 45e6
    assert sum(getattr(parts, name) for name in parts.__struct_fields__) == run.rss
    assert parts.unexplained < 0.15 * run.rss


@pytest.mark.parametrize("name", ["system", "jemalloc", "tcmalloc"])
def test_an_allocator_says_what_it_holds_beyond_live_bytes(soak_outcome, name):
    source = "def step(state, i):\n    i == 100 and faults.scatter(1000, 50_000)"
    history = soak_outcome(source, iterations=200, allocator=name).run.recordings[0].history
    assert exact_total(history, "native")[-1] < 2e6
    assert history.allocator_held[-1] - history.allocator_held[0] > 15e6


def test_latency_can_be_read_while_the_target_writes_it(tmp_path):
    path = tmp_path / "1-0.tables"
    np.zeros(1, STRUCTS["shared"]).tofile(path)
    writer = (
        "import sys, numpy as np; from leakhunt._internal.sources.probe.layout import STRUCTS\n"
        "counts = np.memmap(sys.argv[1], STRUCTS['shared'])['latency'][0, 0, 2]\n"
        "print(flush=True)\n"
        "for turn in range(10**7): counts[1:] = turn % 2; counts[0] = 1"
    )
    with subprocess.Popen([sys.executable, "-c", writer, path], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            readings = [Tables(path).latency({2: "step"}, dense=False) for _ in range(1000)]
        finally:
            process.kill()
    assert all(
        len(each.count) == len(each.nanoseconds) for row in readings for each in row.values()
    )
