"""Real native leaks, each with a clean twin that differs only in releasing."""

import pytest

# The statement, with RELEASE to fill in; its kind; its rate; a function in its stack.
LEAKS = {
    "few bytes": ("faults.churn(40, 1); faults.allocate(8, RELEASE)", "native", 8, "allocate"),
    "new": ("faults.allocate_with_new(200, RELEASE)", "native", 200, "Decoder::open"),
    "aligned new": ("faults.allocate_aligned(96, RELEASE)", "native", 96, "allocate_aligned"),
    "rare": (
        "faults.churn(40, 1); i % 300 or faults.allocate(60, RELEASE)",
        "native",
        0.2,
        "allocate",
    ),
    "rare error path": ("faults.allocate(48, RELEASE or i % 100)", "native", 0.48, "allocate"),
    "mixed sizes": ("faults.allocate(1 + i * 7919 % 3999, RELEASE)", "native", 2000, "allocate"),
    "late onset": ("i > 8000 and faults.allocate(300, RELEASE)", "native", 300, "allocate"),
    "doubling": ("faults.append_to_log(100, RELEASE)", "native", 100, "append_to_log"),
    "untouched": (
        "i % 10 or faults.allocate_untouched(200_000, RELEASE)",
        "native",
        20_000,
        "untouched",
    ),
    "many stacks": (
        "i % 20 or faults.allocate_recursively(40, RELEASE, i // 20, 9)",
        "native",
        2,
        "recursively",
    ),
    "behind a cache": (
        "faults.keep_newest(64, 3000, 1); faults.allocate(64, RELEASE or i % 20)",
        "native",
        3.2,
        "allocate",
    ),
    "behind a sawtooth": (
        "faults.keep_until_flush(64, i % 900 == 0); i % 20 or faults.allocate(64, RELEASE)",
        "native",
        3.2,
        "allocate",
    ),
    "inside a cache": (
        "faults.keep_newest(64, 1000, RELEASE or i % 25)",
        "native",
        2.56,
        "keep_newest",
    ),
    "mapping": ("i % 16 or faults.map_pages(8192, RELEASE)", "mmap", 512, "map_pages"),
    "descriptor": ("i % 40 or faults.open_descriptor(RELEASE)", "fd", 0.025, "open_descriptor"),
    "unjoined thread": (
        "i % 200 or faults.run_brief_thread(RELEASE)",
        "thread",
        0.005,
        "run_brief_thread",
    ),
}


def scenario(statement, release):
    return f"def step(state, i):\n    {statement.replace('RELEASE', str(release))}"


@pytest.mark.parametrize("name", LEAKS)
def test_the_leak_is_named_and_its_twin_is_cleared(soak, name):
    statement, kind, rate, function = LEAKS[name]
    (finding,) = soak(scenario(statement, 0), iterations=12_000).findings
    assert (finding.kind, finding.stage, finding.place.line) == (kind, "step", 3)
    assert finding.per_iteration == pytest.approx(rate, rel=0.25)
    assert any(function in frame.function for frame in finding.stack)
    assert soak(scenario(statement, 1), iterations=12_000).verdict in ("clean", "bounded")


def test_the_rate_is_the_bytes_asked_for_under_every_allocator(soak, allocator):
    (finding,) = soak(scenario("faults.allocate_with_new(130, 0)", 0), allocator=allocator).findings
    assert finding.per_iteration == pytest.approx(130, rel=0.08)
    assert finding.retention == "lost"


def test_a_library_thread_is_named(soak):
    (finding,) = soak(scenario("faults.allocate_on_worker(80, 0)", 0), iterations=3000).findings
    assert finding.place is None
    assert finding.threads == ["fault-worker"]
    assert finding.stack[-1].library == "libfaults.so"
    assert soak(scenario("faults.allocate_on_worker(80, 1)", 1), iterations=3000).verdict == "clean"


def test_reachable_memory_is_held_not_lost(soak):
    (finding,) = soak(scenario("faults.register_name(i, 0)", 0)).findings
    assert (finding.kind, finding.retention) == ("native", "held")
    assert finding.per_iteration == pytest.approx(72 + 81, rel=0.1)


def test_a_pointer_to_the_end_of_a_block_holds_it(soak):
    (finding,) = soak(
        """
        import sqlite3
        def setup():
            return sqlite3.connect(":memory:").execute("create table rows (text)")
        def step(table, i):
            table.execute("insert into rows values (?)", ["x" * 300])
        """
    ).findings
    assert (finding.kind, finding.retention) == ("native", "held")


def test_the_library_that_holds_a_buffer_is_named(soak):
    (finding,) = soak(scenario("faults.append_to_log(500, 0)", 0)).findings
    assert "a global variable of libfaults.so" in finding.pointers_from


def test_several_leaks_are_ranked_and_each_counted_once(soak):
    run = soak(
        """
        KEPT = []
        def preprocess(state, i):
            faults.allocate(50, 0)
        def infer(state, x):
            KEPT.append(bytes(2000))
        def postprocess(state, y):
            faults.allocate_with_new(400, 0)
        """
    )
    assert [(each.kind, each.stage) for each in run.findings] == [
        ("python", "infer"),
        ("native", "postprocess"),
        ("native", "preprocess"),
    ]
    assert [each.per_iteration for each in run.findings] == pytest.approx([2041, 400, 50], rel=0.1)
    assert [each.stage for each in run.latency] == ["preprocess", "infer", "postprocess"]


def test_descriptors_and_mappings_name_their_targets(soak, tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(4096))
    run = soak(
        f"""
        import os, socket
        libc = ctypes.CDLL(None)
        SOCKETS = []
        def setup():
            return os.open({str(tmp_path / "weights.bin")!r}, os.O_RDONLY)
        def step(weights, i):
            if i % 50 == 0:
                SOCKETS.append(socket.socket(socket.AF_UNIX))
            if i % 10 == 0:
                libc.mmap(None, 4096, 1, 2, weights, ctypes.c_long(0))
        """
    )
    assert [(each.kind, each.targets) for each in run.findings] == [
        ("fd", ["Unix socket"]),
        ("mmap", [str(tmp_path / "weights.bin")]),
    ]
    assert run.findings[0].holder == ["scenario.SOCKETS (list)"]


def test_running_out_of_descriptors_is_no_plateau(soak):
    run = soak(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
        def step(state, i):
            i % 10 or faults.open_descriptor(0)
        """
    )
    assert [(each.kind, round(each.per_iteration, 2)) for each in run.findings] == [("fd", 0.1)]


def test_a_leaked_thread_is_one_finding_with_its_name_and_line(soak):
    (finding,) = soak(
        """
        import json, threading
        def step(state, i):
            json.dumps({"a": [i, (i, 1.5)]})
            if i % 50 == 0:
                threading.Thread(None, threading.Event().wait, f"poll-{i}", daemon=True).start()
        """
    ).findings
    assert (finding.kind, finding.threads, finding.place.line) == ("thread", ["poll-*"], 6)
    assert finding.per_iteration == pytest.approx(0.02)
