"""`leakhunt compare` on real processes, with effects too large for noise to hide."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from places import ROOT

from leakhunt._internal.options.compare import CompareOptions, Settings
from leakhunt._internal.report.comparison import render_comparison_fragment
from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.cgroup import memory_limit_bytes
from leakhunt._internal.workflows.comparison.compare import compare
from leakhunt._internal.workflows.comparison.timing import Timer, Trial

IDLE = "def step(state, i): pass"
# Each process leaves a file that says how it was run.
WITNESS = """
    import json, os, threading, time
    seen, began = [], time.monotonic()
    def teardown(state):
        maps = open("/proc/self/maps").read()
        threads = [int(each) for each in os.listdir("/proc/self/task")]
        with open(f"{os.environ['WITNESSES']}/{os.getpid()}", "w") as file:
            json.dump({
                "probe": "leakhunt-probe" in maps,
                "jemalloc": "jemalloc" in maps,
                "cores": sorted(set().union(*map(os.sched_getaffinity, threads))),
                "pool": os.environ["OPENBLAS_NUM_THREADS"],
                "seen": seen,
                "life": [began, time.monotonic()],
            }, file)
"""


@pytest.fixture
def witnesses(tmp_path, monkeypatch):
    """Reads those of the timed pairs, in order. The two trials come before them."""
    folder = tmp_path / "witnesses"
    folder.mkdir()
    monkeypatch.setenv("WITNESSES", str(folder))

    def read():
        everyone = [json.loads(path.read_text()) for path in folder.iterdir()]
        return sorted((each for each in everyone if not each["probe"]), key=lambda e: e["life"])[2:]

    return read


def outcomes(result):
    return {each["stage"] or each["name"]: each["outcome"] for each in result["metrics"]}


def is_gone(pid):
    deadline = time.monotonic() + 20  # a kill is not instant
    while procfs.memory_status(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not procfs.memory_status(pid)


def test_a_slower_larger_leakier_side_under_another_allocator(
    cli, write_scenario, witnesses, tmp_path
):
    scenario = write_scenario(
        WITNESS
        + """
    IS_NEW = "PASSWORD" in os.environ
    def setup():
        print(os.environ.get("PASSWORD"))
        return b"x" * (80 << 20) * IS_NEW
    def preprocess(state, i):
        if len(seen) < 150:
            seen.append(i)
    async def infer(state, x):
        sum(range(40_000 if IS_NEW else 1000))
    def postprocess(state, y):
        faults.allocate(4096, not IS_NEW)
    """
    )
    settings = ("--new-env", "PASSWORD=hunter2!", "--new-allocator", "jemalloc")
    lengths = ("--pairs", 5, "--iterations", 150)
    done = cli("compare", scenario, *settings, *lengths, "--out", "out", "--json")
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    found = outcomes(result)
    for name in ("infer", "throughput", "steady_rss", "peak_rss", "leak"):
        assert found[name] == "worse"
    assert result["metrics"][-1]["new"] == pytest.approx(4096, rel=0.2)
    assert [len(result[side]["processes"]) for side in ("base", "new")] == [5, 5]

    timed = witnesses()
    assert sorted(each["jemalloc"] for each in timed) == [False] * 5 + [True] * 5
    for each in timed:
        assert (each["cores"], each["pool"]) == (result["timing"]["cores"], "1")
        assert each["seen"] == list(range(150))

    assert json.loads((tmp_path / "out/result.json").read_text()) == result
    assert "infer is slower" in (tmp_path / "out/report.html").read_text()
    stored = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]
    assert "already holds" in cli("compare", scenario, scenario, "--out", "out").stderr


def test_warm_up_is_left_out_and_other_stages_are_compared_as_a_whole(cli, write_scenario):
    base = write_scenario("def step(state, i): sum(range(40_000))", "base.py")
    new = write_scenario(
        """
        import time
        def preprocess(state, i): i < 5 and time.sleep(0.04)
        def infer(state, x): sum(range(500))
        def postprocess(state, y): pass
        """
    )
    done = cli("compare", base, new, "--pairs", 5, "--iterations", 60)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "throughput is faster" in done.stdout
    assert (done.stdout.count("only in BASE"), done.stdout.count("only in NEW")) == (1, 3)


def test_a_pool_that_pins_itself_is_confined_and_rests_between_turns(
    write_scenario, witnesses, tmp_path
):
    scenario = write_scenario(
        WITNESS
        + """
    import hashlib
    def spin():
        os.sched_setaffinity(0, range(os.cpu_count()))
        pinned.set()
        while True:
            hashlib.sha256(block)  # without the GIL
    def setup():
        global block, pinned
        block, pinned = bytes(1 << 20), threading.Event()
        threading.Thread(target=spin, daemon=True).start()
        pinned.wait()
        open(f"{os.path.dirname(__file__)}/{os.getpid()}.pid", "w").close()
    def step(state, i):
        time.sleep(0.002)
        if i == 19:
            for name in os.listdir(os.path.dirname(__file__)):
                if name.endswith(".pid") and name != f"{os.getpid()}.pid":
                    seen.extend(states_of(f"/proc/{name[:-4]}/stat"))
    def states_of(path):
        for _ in range(1000):  # on a busy machine, a stop takes a moment
            states = open(path).read().split()[2:3] if os.path.exists(path) else []
            if states in ([], ["T"]):
                break
            time.sleep(0.01)
        return states
    """
    )
    options = CompareOptions(
        base=str(scenario), new=str(scenario), pairs=3, iterations=20, cores=1, out=tmp_path / "out"
    )
    result = compare(options)
    assert [each["cores"] for each in witnesses()] == [result.timing.cores] * 6
    assert [each["seen"] for each in witnesses()] == [["T"]] * 6


def test_threads_share_the_iterations_and_one_at_a_time_means_alone(
    write_scenario, witnesses, tmp_path
):
    scenario = write_scenario(
        WITNESS + "\n    def step(state, i): i < 40 and (seen.append(i), time.sleep(0.002))"
    )
    options = CompareOptions(
        base=str(scenario),
        new_settings=Settings(threads=4),
        pairs=3,
        iterations=40,
        one_at_a_time=True,
        out=tmp_path / "out",
    )
    result = compare(options)
    timed = witnesses()
    assert [sorted(each["seen"]) for each in timed] == [list(range(40))] * 6
    moments = [moment for each in timed for moment in each["life"]]
    assert moments == sorted(moments)
    assert result.new.processes[0].latency[0].count == result.timing.timed_iterations
    assert not result.timing.waits_left_out


@pytest.mark.parametrize(
    ("fault", "status", "cause", "detail"),
    [
        ("1 / 0", "failed", "NEW failed in step, at iteration 7: ZeroDivisionError", "1 / 0"),
        ("ctypes.string_at(0)", "crashed", "Segmentation fault", "in step"),
        ("os._exit(0)", "crashed", "exited by itself with status 0", ""),
        ("time.sleep(600)", "stalled", "nothing happened for 3 s", "in step"),
    ],
)
def test_a_side_that_fails_is_named_and_leaves_no_process(
    cli, write_scenario, tmp_path, fault, status, cause, detail
):
    new = write_scenario(
        f"""
        import os, subprocess, time
        def setup():
            child = subprocess.Popen(["sleep", "600"])
            open("pids", "w").write(f"{{os.getpid()}} {{child.pid}}")
        def step(state, i):
            if i == 7: {fault}
        """
    )
    patience = "3s" if status == "stalled" else "1m"
    base = write_scenario(IDLE, "base.py")
    done = cli("compare", base, new, "--iterations", 20, "--stall-timeout", patience, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["new"]["status"]) == (3, status)
    assert cause in result["summary"]
    assert detail in result["new"]["failure"]["details"]
    assert all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_sides_that_need_the_same_lock_are_told_the_remedy(cli, write_scenario):
    scenario = write_scenario(
        f"""
        import fcntl
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        {IDLE}
        """
    )
    done = cli("compare", scenario, scenario, "--iterations", 20)
    assert done.returncode == 3
    assert "BlockingIOError" in done.stdout
    assert "--one-at-a-time" in done.stdout


def test_sides_too_large_for_the_memory_together_run_alone(tmp_path):
    timer = Timer(CompareOptions(base="a", new="b"), [], tmp_path, lambda: False)
    for share, together in ((0.1, True), (0.6, False)):
        trial = Trial(
            setup_seconds=1,
            iteration_seconds=0.005,
            warmup_iterations=70,
            busy_threads=1,
            peak_rss_bytes=int(share * memory_limit_bytes()),
            has_children=False,
        )
        timing = timer.plan([trial, trial], [0])
        assert (timing.together, timing.warmup_iterations) == (together, 70)


WAITS = """
import hashlib, os, subprocess, sys, threading, time
from leakhunt._internal.agent.timing import CoreWaits
def work(rounds):
    for _ in range(rounds):
        hashlib.sha256(bytes(1 << 20))  # without the GIL
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
rival = subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"])
threading.Thread(target=work, args=(10**9,), daemon=True).start()
waits = CoreWaits()
began, cpu_began = time.perf_counter(), time.process_time()
waits.start()
work(100)
waited = waits.stop() / 1e9
cpu = time.process_time() - cpu_began
print(waited, time.perf_counter() - began - waited, cpu)
rival.kill()
"""


def test_waiting_for_another_program_is_left_out_and_for_an_own_thread_is_not():
    done = subprocess.run([sys.executable, "-c", WAITS], capture_output=True, check=True)
    waited_seconds, counted_seconds, cpu_seconds = map(float, done.stdout.split())
    assert waited_seconds > 0
    assert counted_seconds > 0.9 * cpu_seconds


def test_an_interruption_keeps_the_pairs_that_were_timed(write_scenario, witnesses, tmp_path):
    scenario = write_scenario(f"{WITNESS}\n    {IDLE}")
    arguments = ["compare", scenario, scenario, "--pairs", "1000", "--iterations", "50", "--json"]
    command = [sys.executable, "-m", "leakhunt", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        while len(os.listdir(tmp_path / "witnesses")) < 7 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 130
    assert len(result["base"]["processes"]) == len(result["new"]["processes"]) >= 2
    assert (tmp_path / result["folder"] / "report.html").exists()


def test_saved_runs(cli, write_scenario, tmp_path):
    for name, length, leak in (("base", 200, 0), ("new", 40_000, 4096)):
        source = f"def step(state, i): sum(range({length})), {leak} and faults.allocate({leak}, 0)"
        scenario = write_scenario(source, f"{name}.py")
        assert not cli("soak", scenario, "--iterations", 200, "--out", name).returncode
    done = cli("compare", "base", "new/result.json", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 1
    assert (outcomes(result)["step"], outcomes(result)["leak"]) == ("noisy", "worse")
    assert "under the probe" in result["notes"][0]
    assert not (tmp_path / "leakhunt-runs").exists()
    done = cli("compare", "base", "base", "--out", "out")
    assert done.returncode == 4
    assert "--repeat 5" in (tmp_path / "out/report.html").read_text()


def copy_stored_run(folder, repeats=3, **machine):
    shutil.copytree(ROOT / "tests/stored/format-1", folder)
    manifest = json.loads((folder / "run.json").read_text())
    manifest["processes"] *= repeats
    manifest["machine"] |= machine
    (folder / "run.json").write_text(json.dumps(manifest))
    return str(folder)


@pytest.mark.long
def test_a_filling_cache_on_both_sides_does_not_hide_a_new_leak(write_scenario, tmp_path):
    source = """
        import time
        CACHE = {}
        def step(state, i):
            CACHE[i %% 3000] = bytes(10_000)
            time.sleep(0.0005)
            %s
    """
    base = write_scenario(source % "", "base.py")
    new = write_scenario(source % "faults.allocate(1000, 0)", "new.py")
    options = CompareOptions(
        base=str(base), new=str(new), pairs=3, margin=0.5, out=tmp_path / "out"
    )
    (leak,) = (each for each in compare(options).metrics if each.name == "leak")
    assert (leak.outcome, leak.base, leak.new) == ("worse", 0, pytest.approx(1000, rel=0.1))


def test_repeats_of_saved_runs_are_judged_unless_the_machines_differ(tmp_path):
    base = copy_stored_run(tmp_path / "<script>")
    same = compare(CompareOptions(base=base, new=base))
    assert {each.outcome for each in same.metrics} == {"same"}
    fragment = render_comparison_fragment(same)
    assert "&lt;script&gt;" in fragment
    assert "<script" not in fragment
    assert "<html" not in fragment
    new = copy_stored_run(tmp_path / "new", processor="another")
    metrics = {each.name: each for each in compare(CompareOptions(base=base, new=new)).metrics}
    assert "different machines" in metrics["throughput"].remedy
    assert (metrics["throughput"].outcome, metrics["peak_rss"].outcome) == ("noisy", "same")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("good.py", "nothing to compare"),
        ("good.py missing.py", "does not exist"),
        ("good.py empty.py --iterations 5", "has no `step`"),
        ("good.py .", "is a folder"),
        ("good.py run", "two runs, or two scenarios"),
        ("good.py good.py --margin 5", "like 5%"),
        ("good.py good.py --pairs 2", "3 to 1000"),
        ("good.py good.py --cores 9999", "how many cores are available"),
        ("good.py --new-allocator {library}", "did not take over"),
        ("run run --threads 2", "only read"),
        ("run --new-allocator tcmalloc", "has no soak under tcmalloc"),
    ],
)
def test_wrong_input_is_explained_and_leaves_nothing(
    cli, write_scenario, fault_library, tmp_path, arguments, complaint
):
    write_scenario(IDLE, "good.py")
    write_scenario("", "empty.py")
    copy_stored_run(tmp_path / "run")
    done = cli("compare", *arguments.format(library=fault_library).split())
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert not (tmp_path / "leakhunt-runs").exists()
