"""`leakhunt run` on programs that nothing drives."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
from get_pythons import link_for
from long_cases import each_allocator, each_python
from mishaps import CONTAINER, LEAKHUNT, wait_until
from places import ROOT

from leakhunt._internal.model.launch import CgroupReading
from leakhunt._internal.privacy.commands import process_name
from leakhunt._internal.sources.cgroup import read_cgroup

LEAKY_LOOP = """
    import time
    while True:
        faults.allocate(100, 0)
        time.sleep(0.002)
"""


@pytest.fixture(scope="module")
def ticking(tmp_path_factory):
    """Built to be linked dynamically, statically, and with a malloc of its own."""
    folder = tmp_path_factory.mktemp("ticking")
    for name, flags in (
        ("ticking", []),
        ("static", ["-static"]),
        ("own", [ROOT / "tests/programs/own_malloc.c"]),
    ):
        source = ROOT / "tests/programs/ticking.c"
        build = ["cc", "-g", "-Wall", "-Werror", "-pthread", *flags, source, "-o", folder / name]
        subprocess.run(build, check=True)
    return folder


@each_allocator
def test_each_process_of_a_tree_gets_its_own_verdict(run_json, ticking, allocator):
    script = f"{ticking}/ticking 0 & (exec {ticking}/ticking 72) & /bin/true; wait"
    status, result = run_json(
        "--allocator", allocator, "--duration", "3s", "--", "sh", "-c", script
    )
    verdicts = {run["command"][-1]: run["verdict"] for run in result["runs"]}
    assert (status, verdicts) == (0, {"[redacted]": "clean", "0": "clean", "72": "leak"})
    assert {run["status"] for run in result["runs"]} == {"completed"}
    (finding,) = (each for run in result["runs"] for each in run["findings"])
    assert (Path(finding["place"]["file"]).name, finding["place"]["line"]) == ("ticking.c", 12)
    assert finding["per_iteration"] is finding["interval"] is None
    assert 0 < finding["per_hour"] <= 72 * 3600 * 1000
    (command,) = result["commands"]
    assert 0 < command["steady_pss"] < command["rss"]
    jsonschema.validate(result, json.loads((ROOT / "docs/result.schema.json").read_text()))
    assert not any(psutil.pid_exists(run["pid"]) for run in result["runs"])


@each_python
def test_python_lines_and_holders_after_a_fork(run_json, write_scenario, version):
    program = write_scenario("""
        import os, sys
        mark = ctypes.PyDLL(None).leakhunt_mark
        if os.fork():
            sys.exit(os.wait()[1])
        KEPT = []
        import time; time.sleep(1)
        for _ in range(3000):
            mark(None)
            KEPT.append(bytes(167))
            cycle = [bytes(300)]; cycle.append(cycle)
            time.sleep(0.0001)
    """)
    status, result = run_json("--", link_for(version), program)
    assert status == 0
    master, worker = result["runs"]
    assert (master["verdict"], worker["iterations"]) == ("clean", 3000)
    (finding,) = worker["findings"]
    assert (finding["place"]["line"], finding["holder"]) == (10, ["__main__.KEPT (list)"])
    assert finding["per_iteration"] == pytest.approx(208, rel=0.1)


def test_a_child_forked_from_a_thread_ends_with_that_thread(run_json, write_scenario):
    program = write_scenario("""
        import os, threading, time
        def fork():
            if os.fork():
                os._exit(bool(os.wait()[1]))
            time.sleep(0.5)
        threading.Thread(target=fork).start()
    """)
    assert run_json("--", sys.executable, program)[1]["commands"][0]["exit_status"] == 0


def test_marks_name_stages_and_do_nothing_elsewhere(run_json, write_scenario):
    program = write_scenario("""
        import leakhunt, sys
        assert "numpy" not in sys.modules
        for _ in range(2000):
            leakhunt.mark()
            leakhunt.mark("décode")
            faults.allocate(48, 0)
            with leakhunt.mark("infer"):
                bytes(1000)
    """)
    subprocess.run([sys.executable, program], check=True)
    (run,) = run_json("--", sys.executable, program)[1]["runs"]
    (finding,) = run["findings"]
    assert (finding["stage"], finding["per_iteration"]) == ("décode", pytest.approx(48, rel=0.1))
    assert [each["stage"] for each in run["latency"]] == ["step", "infer", "décode"]


def test_a_program_behind_two_slow_launchers_is_followed(run_json, ticking):
    script = f"sleep 0.4; exec sh -c 'sleep 0.4; exec {ticking}/ticking 72'"
    (run,) = run_json("--duration", "4s", "--", "sh", "-c", script)[1]["runs"]
    assert (run["name"], run["verdict"]) == ("ticking", "leak")


def test_what_is_freed_only_at_the_end_was_still_a_leak(run_json, write_scenario):
    program = write_scenario("""
        import time
        def main():
            kept, end = [], time.monotonic() + 2.5
            while time.monotonic() < end:
                kept.append(bytes(500))
                time.sleep(0.001)
        main()
    """)
    (run,) = run_json("--", sys.executable, program)[1]["runs"]
    assert run["findings"][0]["place"]["line"] == 6


def test_garbage_that_only_the_last_collection_frees_is_no_leak(run_json, write_scenario):
    program = write_scenario("""
        import gc, leakhunt
        ballast = [[] for _ in range(1_000_000)]  # so that collections are dear, and so rare
        gc.set_threshold(10**9)
        for _ in range(20_000):
            leakhunt.mark()
            cycle = [bytes(300)]
            cycle.append(cycle)
            sum(range(2000))
    """)
    assert run_json("--", sys.executable, program)[1]["verdict"] in ("clean", "bounded")


def test_imports_and_garbage_are_no_leak(run_json, write_scenario):
    program = write_scenario("""
        import asyncio, collections, numpy, time, unittest, xml.dom.minidom
        recent = collections.deque(maxlen=200)
        while True:
            cycle = [bytes(300)]
            cycle.append(cycle)
            recent.append(cycle)
            time.sleep(0.0005)
    """)
    status, result = run_json("--duration", "8s", "--", sys.executable, program)
    assert status == 0
    assert result["verdict"] in ("clean", "bounded")


def test_streams_and_the_exit_status_are_the_commands(tmp_path):
    done = subprocess.run(
        [*LEAKHUNT, "run", "--out", "out", "--", "sh", "-c", "tr a-z A-Z; echo oh >&2; exit 7"],
        cwd=tmp_path,
        input="hello\n",
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (3, "HELLO\n")
    assert done.stderr.startswith("oh\n")
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["commands"][0]["exit_status"], result["runs"][0]["status"]) == (7, "failed")


def test_as_pid_1_it_reaps_passes_signals_on_and_reports_meanwhile(tmp_path, write_scenario, cli):
    program = write_scenario(
        """
    import os, signal, subprocess
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: print(number, flush=True) or number == 1 or exit(0))
    subprocess.run("sleep 0.1 &", shell=True)
    """.rstrip(" ")
        + LEAKY_LOOP
    )
    command = [*CONTAINER, *LEAKHUNT, "run", "--out", "out", "--", sys.executable, program]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
    ) as outer:
        try:
            wait_until(lambda: "LEAK" in cli("report", "out").stdout)
            (first,) = psutil.Process(outer.pid).children()
            # These are the sweeper, the keeper and the command. The orphan is gone.
            assert len(first.children(recursive=True)) == 3
            first.send_signal(signal.SIGHUP)
            assert outer.stdout.readline() == b"1\n"
            first.send_signal(signal.SIGTERM)
            assert outer.communicate(timeout=120)[0] == b"15\n"
        finally:
            outer.kill()
    assert outer.returncode == 130
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["verdict"], result["commands"][0]["exit_status"]) == ("leak", 0)


def test_calls_that_need_a_lone_thread_work(run_json):
    drop = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.geteuid() == 0)
    _, result = run_json("--", "sh", "-c", f"unshare --user true && {' '.join(drop)} true")
    assert result["commands"][0]["exit_status"] == 0


def test_a_parents_garbage_is_finalized_once(run_json, write_scenario, tmp_path):
    program = write_scenario("""
        import gc, os, time
        class Noisy:
            def __del__(self):
                print("finalized", flush=True)
        time.sleep(0.5)
        gc.set_threshold(10**9)
        cycle = [Noisy()]; cycle.append(cycle); del cycle
        if not os.fork():
            time.sleep(0.5)
            os._exit(0)
        os.wait()
    """)
    run_json("--", sys.executable, program)
    assert (tmp_path / "out/output-system.log").read_text() == "finalized\n"


def test_idle_processes_clear_nothing(run_json, cli, ticking, tmp_path):
    script = f"timeout 1 {ticking}/ticking --password=sesame 64; : --token 'open up'; sleep 3"
    status, result = run_json("--", "sh", "-c", script, command="gate")
    assert (status, result["verdict"]) == (1, "leak")
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert not re.search(b"sesame|open up", path.read_bytes())
    assert cli("gate", "--duration", "2s", "--", "sleep", "100").returncode == 4


def test_a_daemon_is_followed_after_its_launcher_has_gone(run_json, ticking):
    status, result = run_json(
        "--duration", "2s", "--", "setsid", "--fork", ticking / "ticking", "64"
    )
    assert (status, [run["verdict"] for run in result["runs"]]) == (0, ["leak"])
    assert not psutil.pid_exists(result["runs"][0]["pid"])


@pytest.mark.parametrize(("program", "words"), [("static", "static"), ("own", "linked into it")])
def test_a_heap_out_of_sight_is_never_clean(run_json, ticking, program, words):
    script = f"{ticking}/{program} 64; true"
    status, result = run_json("--duration", "4s", "--", "sh", "-c", script, command="gate")
    assert (status, result["verdict"]) == (4, "inconclusive")
    assert words in result["runs"][-1]["notes"][0]


def test_the_gate_on_a_command_goes_by_the_hour(run_json, cli, write_scenario):
    program = write_scenario(LEAKY_LOOP)
    status, result = run_json("--duration", "3s", "--", sys.executable, program, command="gate")
    (check,) = result["gate"]["checks"]
    assert status == 1
    assert "an hour at scenario.py:4" in check["message"]
    assert cli("gate", "out", "--max-leak", "1GiB/h").returncode == 0
    assert cli("gate", "out", "--baseline", "out/result.json").returncode == 0
    assert cli("gate", "out", "--max-leak", "1GiB/h", "--max-peak", "1MB").returncode == 1
    assert "gate NEW --baseline" in cli("compare", "out", "out").stderr
    # An iteration's budget cannot be checked, and must not be taken as met.
    assert cli("gate", "out", "--max-leak", "1GiB").returncode == 1


def test_a_memory_limit_ends_the_tree(run_json, write_scenario):
    program = write_scenario(
        LEAKY_LOOP.replace(
            "faults.allocate(100, 0)", "ctypes.k = [getattr(ctypes, 'k', 0), b'x' * 99_999]"
        )
    )
    status, result = run_json("--memory-limit", "100MiB", "--", sys.executable, program)
    assert (status, result["runs"][0]["status"]) == (3, "over-limit")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--", "no-such-program"], "not a program that can be run"),
        (["run", "--", "ls -l"], "sh -c"),
        (["run", "--concurrency", "2", "--", "true"], "needs --url"),
        (["run", "--url", "localhost:80", "--", "true"], "needs a scheme"),
        (["run", "--url", "http://127.0.0.1", "--header", "hunter2", "--", "true"], "--header"),
        (["gate", "--threads", "2", "--", "true"], "--threads is for a scenario"),
        (["gate", "app.py", "--url", "http://127.0.0.1"], "Add its command"),
    ],
)
def test_wrong_input_is_refused_before_anything_runs(cli, tmp_path, arguments, words):
    done = cli(*arguments)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert words in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/venv/bin/python3.12 -X dev /venv/bin/gunicorn app:app", "gunicorn"),
        ("python -m pyspark.daemon", "pyspark.daemon"),
        ("python -c pass", "python -c"),
        ("java -Xmx1g -cp lib/* com.example.Server", "com.example.Server"),
        ("/usr/sbin/nginx -c nginx.conf", "nginx"),
    ],
)
def test_names(command, name):
    assert process_name(command.split()) == name


def test_the_tightest_cgroup_is_read_with_its_parts(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.current": "10\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 400\nfile 500\nshmem 200\n",
        "sys/fs/cgroup/pod/memory.events": "oom 3\noom_kill 2\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup(tmp_path) == CgroupReading(900, 1000, 300, 200, 2)
    assert read_cgroup(tmp_path / "nowhere") is None
