"""However a workload ends, the status says how, and the leak is still named."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
from mishaps import ENDING, PROGRAM, WORKER, names_the_leak, read_result, with_own_mounts

from leakhunt._internal.launch.output import last_words
from leakhunt._internal.options.soak import RunOptions, SoakOptions
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.sources.procfs import memory_status
from leakhunt._internal.workflows.run import run
from leakhunt._internal.workflows.soak import soak

MIB = 1 << 20
# Counters of a cgroup of 400 MiB, under either version. They are plain files, and enforce nothing.
CGROUP = f"""
mount -t tmpfs stand-in /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
echo 1 | tee memory.current > memory/memory.usage_in_bytes
echo {400 * MIB} | tee memory.max > memory/memory.limit_in_bytes
echo oom_kill 4 | tee memory.events > memory/memory.oom_control
cd "$OLDPWD"
"""
OOM_KILL = "cd /sys/fs/cgroup; echo oom_kill 5 | tee memory.events > memory/memory.oom_control"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def soak_until(ending, **options):
    environment = {"ENDING": ending}
    soak(
        SoakOptions(
            scenario=str(ENDING),
            iterations=5000,
            environment=environment,
            out=Path("out"),
            **options,
        )
    )
    return read_result("out")


def run_until(ending, command, environment=(), **options):
    run(
        RunOptions(
            command=tuple(map(str, command[1:])),
            environment={"ENDING": ending, **dict(environment)},
            logs_output=True,
            out=Path("out"),
            **options,
        )
    )
    return read_result("out")


@pytest.mark.parametrize(
    ("ending", "status", "reason", "details"),
    [
        ("kill", "crashed", "(Killed)", ""),
        ("segfault", "crashed", "Segmentation fault", "in end"),
        ("abort", "crashed", "Aborted", "in end"),
        ("_exit", "crashed", "status 7", ""),
        ("exit", "failed", "SystemExit", "sys.exit(0)"),
        ("sleep", "stalled", "for 3 s", "in end"),
        ("hold-gil", "stalled", "for 3 s", "in end"),
    ],
)
def test_a_scenario(ending, status, reason, details):
    result = soak_until(ending, stall_seconds=3 if status == "stalled" else 60)
    (only,) = result["runs"]
    assert (only["status"], only["failure"]["iteration"]) == (status, 1500)
    assert reason in only["stop_reason"]
    assert details in only["failure"]["details"]
    assert names_the_leak(result)


@pytest.mark.parametrize(
    ("ending", "environment", "status", "reason", "details"),
    [
        ("kill", {}, "crashed", "(Killed)", ""),
        ("segfault", {}, "crashed", "Segmentation fault", "add --env PYTHONFAULTHANDLER=1"),
        ("abort", {"PYTHONFAULTHANDLER": "1"}, "crashed", "Aborted", "in end"),
        ("_exit", {}, "failed", "status 7", ""),
        ("hold-gil", {}, "stalled", "marked no iteration", "end ("),
    ],
)
def test_a_command(ending, environment, status, reason, details):
    result = run_until(ending, PROGRAM, environment, stall_seconds=3)
    (only,) = result["runs"]
    assert (only["status"], result["commands"][0]["status"]) == (status, status)
    assert reason in only["stop_reason"]
    assert details in only["failure"]["details"]
    assert names_the_leak(result)


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [
        ("segfault", "crashed", "Segmentation fault"),
        # Masters kill their workers, and forked workers leave by _exit, in the best of health.
        ("kill", "completed", "(Killed)"),
        ("_exit", "completed", "by itself"),
    ],
)
def test_a_worker_whose_master_exits_well(ending, status, reason):
    result = run_until(ending, WORKER)
    (command,), worker = result["commands"], result["runs"][-1]
    assert (command["exit_status"], command["status"], worker["status"]) == (0, status, status)
    assert reason in worker["stop_reason"]
    assert all(each["status"] == "completed" for each in result["runs"][:-1])
    assert names_the_leak(result)


def test_a_brief_helper_that_crashes_is_only_a_note():
    crash = f"{sys.executable} -c 'import os, time; time.sleep(0.4); os.abort()'"
    script = f"{crash}; {sys.executable} {ENDING} root"
    environment = {"ITERATIONS": "300", "PAUSE_SECONDS": "0.01"}
    (command,) = run_until("none", ("--", "sh", "-c", script), environment)["commands"]
    assert command["status"] == "completed"
    assert command["notes"][0].endswith(" -c was ended by a signal (Aborted).")


@pytest.mark.parametrize("requests", [10**6, 402])
def test_a_server_that_stops_answering(tmp_path, free_port, requests):
    """Even if its length comes before the stall timeout does."""
    (tmp_path / "in.jsonl").write_text('"fine"\n' * 400 + '"hang"\n' * 400)
    server = ("--", sys.executable, ENDING.with_name("prefork_server.py"), free_port, 80, 10**9)
    url = f"http://127.0.0.1:{free_port}/predict"
    traffic = {"urls": (url,), "inputs": (tmp_path / "in.jsonl",), "concurrency": 2}
    result = run_until("none", server, stall_seconds=4, iterations=requests, **traffic)
    first = result["runs"][0]
    assert (first["status"], result["verdict"]) == ("stalled", "leak")
    assert "gave no reply" in first["stop_reason"]
    assert "do_POST (" in first["failure"]["details"]


def test_a_plan_tells_each_cells_ending_and_exits_3(cli, tmp_path):
    cells = "".join(
        f'[[scenarios]]\nname = "{each}"\nscenario = "{ENDING}"\nenv = {{ ENDING = "{each}" }}\n'
        for each in ("abort", "none")
    )
    (tmp_path / "plan.toml").write_text(f"iterations = 2000\n{cells}")
    done = cli("gate", "plan.toml", "--json")
    runs = json.loads(done.stdout)["runs"]
    assert done.returncode == 3
    assert [(each["status"], each["verdict"]) for each in runs] == [
        ("crashed", "leak"),
        ("completed", "leak"),
    ]


@pytest.mark.parametrize("command", [("soak", ENDING), ("gate", "--duration", "1m", *WORKER)])
def test_the_oom_killer_is_named_where_the_cgroup_has_counted_it(tmp_path, command):
    (tmp_path / "hook.sh").write_text(OOM_KILL)
    done = with_own_mounts(tmp_path, CGROUP, command[0], "--json", *command[1:], ENDING="kill")
    result = json.loads(done.stdout)
    assert (done.returncode, result["runs"][-1]["status"]) == (3, "crashed")
    assert result["runs"][-1]["stop_reason"].endswith("ended by the OOM killer")
    assert names_the_leak(result)


@pytest.mark.parametrize("command", [("soak", ENDING), ("run", "--duration", "1m", *PROGRAM)])
def test_the_default_limit_leaves_room_for_leakhunt_in_a_small_cgroup(tmp_path, command):
    done = with_own_mounts(tmp_path, CGROUP, command[0], "--json", *command[1:], ENDING="flood")
    result = json.loads(done.stdout)
    (only,) = result["runs"]
    assert (done.returncode, only["status"], only["memory_limit"]) == (3, "over-limit", 400 * MIB)
    limit_mib = int(only["stop_reason"].split(" of ")[1].split()[0])
    assert 200 <= limit_mib < 320
    assert names_the_leak(result)


@pytest.mark.parametrize("start", [soak_until, lambda *it, **more: run_until(*it, PROGRAM, **more)])
def test_a_flood_is_stopped_while_the_supervisor_is_busy(start, monkeypatch):
    """Here the supervisor does nothing else from when the flood begins until it has been ended."""
    # With the probe in it, sleep would wait at its exit for the supervisor that is waiting for it.
    pause = "env -u LD_PRELOAD sleep 0.5"
    Path("hook.sh").write_text(f"echo $PPID > pid.partial; mv pid.partial pid; {pause}")
    peaks = []

    def dawdle(*_):
        if os.path.exists("pid") and not peaks:
            pid, peaks[:] = int(Path("pid").read_text()), [0]
            while (held := memory_status(pid).get("VmRSS", 0)) and held < 1500 * MIB:
                peaks.append(held)
                time.sleep(0.01)
            peaks.append(held)

    monkeypatch.setattr(Listener, "on_progress", dawdle)
    result = start("flood", memory_limit_bytes=100 * MIB)
    assert 0 < max(peaks) < 1000 * MIB
    assert result["runs"][0]["status"] == "over-limit"
    assert "limit of 100 MiB" in result["runs"][0]["stop_reason"]
    assert names_the_leak(result)


def test_a_deep_stack_keeps_its_innermost_frame():
    frames = [f'  File "app.py", line {line} in f' for line in range(60)]
    output = "\n".join(["chatter", "Current thread 0x1 (most recent call first):", *frames])
    assert last_words(output.encode(), []).splitlines()[1:] == frames


def test_a_tree_that_swings_under_its_limit_is_left_alone(tmp_path):
    """Its processes share most of their memory, so their RSS adds up to far more."""
    source = """if True:
        import os, time
        shared = b"x" * (60 << 20)
        for _ in range(4):
            os.fork() or (time.sleep(2.5), os._exit(0))
        for _ in range(20):
            brief = b"x" * (150 << 20)
            time.sleep(0.02)
            del brief
            time.sleep(0.02)
    """
    result = run_until("none", ("--", sys.executable, "-c", source), memory_limit_bytes=300 * MIB)
    assert result["commands"][0]["status"] == "completed"


def test_only_the_process_that_took_the_memory_is_killed():
    source = """if True:
        import mmap, os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: (print("wound down", flush=True), os._exit(0)))
        if not (os.fork() and os.fork()):
            time.sleep(60)
        time.sleep(0.5)
        kept = mmap.mmap(-1, 250 << 20, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        time.sleep(60)
    """
    result = run_until("none", ("--", sys.executable, "-c", source), memory_limit_bytes=100 * MIB)
    assert result["commands"][0]["status"] == "over-limit"
    assert Path("out/output-system.log").read_text().count("wound down") >= 2


def test_the_pages_of_files_do_not_count_against_the_default_limit(tmp_path):
    """The kernel may take such pages back at any time, so each step touches them all again.

    RSS counts a page once for each mapping, so a small file does, and it is quickly read back.
    """
    Path("weights").write_bytes(bytes(5 * MIB))
    Path("mapped.py").write_text(
        "import mmap, time\n"
        "def setup():\n"
        "    with open('weights') as file:\n"
        "        return [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(70)]\n"
        "def step(mappings, i): [each[:: mmap.PAGESIZE] for each in mappings], time.sleep(0.002)"
    )
    done = with_own_mounts(tmp_path, CGROUP, "soak", "--json", "mapped.py", "--iterations", "300")
    (only,) = json.loads(done.stdout)["runs"]
    assert only["status"] == "completed"
    assert only["peak_rss"] > 350 * MIB
