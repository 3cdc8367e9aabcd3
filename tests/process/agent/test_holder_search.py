"""The search for holders: what it costs, that it harms nothing, and what it stores of keys."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from bench_holders import measure
from get_pythons import VERSIONS, link_for
from long_cases import each_python
from places import PROGRAMS

from leakhunt._internal.judge.identity import _is_same_holder
from leakhunt._internal.model.launch import CgroupReading
from leakhunt._internal.model.units import MIB
from leakhunt._internal.session import limits

SEARCHES = PROGRAMS / "holder_searches.py"


def search(version, name):
    """Run one of the searches that need only the agent, in an interpreter of its own."""
    done = subprocess.run(
        [link_for(version) if version else sys.executable, SEARCHES, name],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_no_shape_of_heap_costs_memory_for_each_object():
    """A list of these 200,000 objects alone would take 1.5 MiB, and a dict of them 10 MiB."""
    for shape, found in search(None, "shapes").items():
        assert found["holder"] == ["kept in shapes() (list)"], shape
        assert found["added_bytes"] < 4 * MIB, shape


@pytest.mark.parametrize("version", VERSIONS)
def test_containers_are_searched_while_other_threads_change_and_free_them(version):
    holders = search(version, "disturbed")
    assert holders == {
        "list": ["__main__.LIST (list)"],
        "dict": ["__main__.DICT (dict)"],
        "set": ["__main__.SET (set)"],
        "deque": ["__main__.DEQUE (collections.deque)"],
    }


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_a_forked_worker_finds_its_own_objects_inside_shared_containers(version):
    found = search(version, "forked")
    assert [holder[0].partition(" ")[0] for holder in found["holders"]] == [
        f"__main__.{name}" for name in ("LIST", "DICT", "SET", "DEQUE", "TUPLE")
    ]
    assert found["shared_bytes"] > 60 * MIB
    assert found["copied_bytes"] < 12 * MIB


@each_python
def test_the_garbage_of_other_threads_does_not_pile_up_during_a_search(version):
    found = search(version, "littered")
    assert found["holder"] == ["kept in littered() (list)"]
    assert found["most_alive"] < found["made"] / 2
    assert found["is_enabled"]


def test_the_shortest_chain_wins_in_a_container_that_is_too_large_to_queue():
    assert search(None, "shortest") == ["__main__.LIST (list)"]


@pytest.mark.parametrize("version", VERSIONS)
def test_only_keys_and_names_that_are_constants_of_the_code_are_stored(version):
    found = search(version, "keys")
    assert {name: masked for name, (masked, _) in found.items()} == {
        "a literal": "['open sessions'] (list)",
        "a literal at the top of the module": "['pending'] (list)",
        "a literal number": "[8080] (list)",
        "data": "[<str>] (list)",
        "data that equals a literal": "[<str>] (list)",
        "a number from data": "[<int>] (list)",
        "a small number": "[<int>] (list)",
        "a tuple": "[<tuple>] (list)",
        "an attribute": ".entries (list)",
        "an attribute of a library": ".queue (collections.deque)",
        "an attribute from data": ".<str> (list)",
        "a global from data": "__main__.<str> (list)",
    }
    assert found["data"][1] == "['ann@example.com'] (list)"
    assert found["a number from data"][1] == "[5550100] (list)"
    assert found["an attribute from data"][1] == ".user_nna (list)"


def test_a_global_is_named_in_code_that_was_given_on_the_command_line(run_json):
    code = """if True:
        import ctypes, time
        mark, KEPT = ctypes.PyDLL(None).leakhunt_mark, []
        for _ in range(2000):
            mark(None)
            KEPT.append(bytes(300))
            time.sleep(0.0003)
    """
    (run,) = run_json("--", sys.executable, "-c", code, "argument")[1]["runs"]
    assert run["findings"][0]["holder"] == ["__main__.KEPT (list)"]


def test_a_private_key_is_nowhere_in_the_run_folder(soak_outcome):
    outcome = soak_outcome("""
        HISTORY = {"@".join(["ann", "example.com"]): []}
        def step(state, i):
            for visits in HISTORY.values():
                visits.append(bytes(300))
    """)
    (finding,) = outcome.result.runs[0].findings
    assert finding.holder == ["scenario.HISTORY (dict)", "[<str>] (list)"]
    files = [path for path in outcome.folder.rglob("*") if path.is_file()]
    assert "result.json" in {path.name for path in files}
    assert not [path for path in files if b"ann@example.com" in path.read_bytes()]


def test_a_soak_that_keeps_private_values_has_its_keys(soak):
    source = """
        HISTORY = {"@".join(["ann", "example.com"]): []}
        def step(state, i):
            for visits in HISTORY.values():
                visits.append(bytes(300))
    """
    (finding,) = soak(source, keeps_private=True).findings
    assert finding.holder[1] == "['ann@example.com'] (list)"


@pytest.mark.parametrize(
    ("stored", "is_same"),
    [
        ("['ann@example.com'] (list)", True),
        ("[...] (list)", True),
        ("[<str>] (list)", True),
        ("['ann@example.com'] (set)", False),
        (".entries (list)", False),
    ],
)
def test_a_baseline_with_whole_keys_matches_a_run_with_their_types(stored, is_same):
    root = "app.HISTORY (dict)"
    assert _is_same_holder([root, stored], [root, "[<str>] (list)"]) is is_same
    assert _is_same_holder([root, "[<str>] (list)"], [root, stored]) is is_same


def test_the_cost_in_forked_workers_is_bounded_and_recorded(tmp_path):
    found = measure(tmp_path, "wide-tree", 600_000, workers=2)
    workers = [run for run in found.result["runs"] if run["findings"]]
    assert workers
    for run in workers:
        assert run["findings"][0]["holder"] == ["kept in leak() (list)"]
        assert 0 < run["holder_search"]["added_bytes"] < 20 * MIB
        assert run["holder_search"]["stopped_by"] is None
    assert found.added_bytes < 32 * MIB  # a copy of the heap would be 45 MiB for each


LEAK = """
    BALLAST = b"x" * (100 << 20)
    KEPT = []
    def step(state, i):
        KEPT.append(bytes(300))
"""


def test_with_no_room_under_the_limit_the_search_stands_down_and_says_why(soak):
    size_bytes = soak(LEAK).peak_rss
    run = soak(LEAK, memory_limit_bytes=size_bytes + 6 * MIB)
    (finding,) = run.findings
    assert (finding.place.line, finding.holder, finding.retention) == (5, [], None)
    assert any("Raise --memory-limit" in note for note in run.notes)
    run = soak(LEAK, memory_limit_bytes=size_bytes + 20 * MIB)
    assert (run.findings[0].holder, run.notes) == (["scenario.KEPT (list)"], [])


def test_extra_iterations_under_tracemalloc_stop_short_of_the_limit(soak, tmp_path):
    """Its 300 extra iterations would leak 150 MiB more."""
    run = soak(
        f"""
        KEPT = []
        def step(state, i):
            KEPT.append(b"x" * (512 << 10))
        def teardown(state):
            open({str(tmp_path / "status")!r}, "w").write(open("/proc/self/status").read())
        """,
        iterations=100,
        tracemalloc=True,
        memory_limit_bytes=120 * MIB,
    )
    assert run.tracemalloc[0].per_iteration == pytest.approx(512 << 10, rel=0.05)
    highest_kib = int((tmp_path / "status").read_text().partition("VmHWM:")[2].split()[0])
    probe_bytes = 20 * MIB
    assert run.peak_rss + 10 * MIB < highest_kib * 1024 - probe_bytes < 120 * MIB


def test_workers_that_search_at_once_share_one_limit(run_json, tmp_path):
    (tmp_path / "pool.py").write_text(
        textwrap.dedent("""
        import ctypes, os, time
        mark = ctypes.PyDLL(None).leakhunt_mark
        KEPT = []
        if all(os.fork() for _ in range(3)):
            time.sleep(60)
        for _ in range(2000):
            mark(None)
            KEPT.append(bytes(300))
            time.sleep(0.0005)
        time.sleep(60)
        """)
    )
    command = ("--iterations", 6000, "--", sys.executable, "pool.py")
    limit_bytes = run_json(*command)[1]["commands"][0]["peak_pss"] + 19 * MIB
    shutil.rmtree(tmp_path / "out")
    _, result = run_json("--memory-limit", f"{limit_bytes}B", *command)
    assert result["commands"][0]["status"] == "completed"
    leaking = [run for run in result["runs"] if run["findings"]]
    outcomes = sorted(
        (run["findings"][0]["holder"], run["holder_search"]["stopped_by"]) for run in leaking
    )
    assert outcomes == [([], "room"), ([], "room"), (["__main__.KEPT (list)"], None)]


def test_a_cgroup_leaves_half_of_what_is_free_in_it(monkeypatch):
    cgroup = CgroupReading(
        charge=990 * MIB, limit=1000 * MIB, page_cache=50 * MIB, shared_memory=0, oom_kills=0
    )
    monkeypatch.setattr(limits, "read_cgroup", lambda pid: cgroup)
    room_bytes = limits.find_room_bytes(1, 900 * MIB + 1, lambda with_files: 100 * MIB)
    assert room_bytes == 30 * MIB - limits.MARGIN_BYTES
