"""Workloads that do what scripts do. None hangs, and a soak that did not happen never passes."""

import json
import subprocess
import sys
import textwrap

import pytest
from places import STAND_INS

import leakhunt

# Far beyond what any of these takes, so a hang fails as a stall.
PATIENCE = "60s"
IMPORTS = "import asyncio, multiprocessing, os, subprocess, sys, threading, time; "


@pytest.fixture
def gate(tmp_path, write_scenario):
    def run(source, name="scenario.py", **settings):
        path = write_scenario(source, name)
        path.write_text(IMPORTS + path.read_text())
        settings = {"iterations": 1500, "stall_timeout": PATIENCE} | settings
        return leakhunt.gate(path, out=tmp_path / "run", **settings)

    return run


def only_run(result):
    runs = json.loads((result.folder / "result.json").read_bytes())["runs"]
    (run,) = [each for each in runs if each["mode"] == "scenario"]
    return run


def assert_leak_at(result, line):
    run = only_run(result)
    assert (run["status"], result.exit_status) == ("completed", 1), run["failure"]
    assert run["findings"][0]["place"]["line"] == line


STEP = "def step(state, i): pass\n"
IN_A_TASK = """
    async def leave(): sys.exit(0)
    async def step(state, i): i == 900 and asyncio.ensure_future(leave())
"""


@pytest.mark.parametrize(
    ("source", "threads", "stage", "message"),
    [
        (f"{STEP}sys.exit()", 1, "setup", "SystemExit"),
        (f"{STEP}def setup(): sys.exit('no model')", 1, "setup", "SystemExit: no model"),
        ("def step(state, i): i == 900 and sys.exit(0)", 1, "step", "SystemExit: 0"),
        ("def step(state, i): i == 900 and sys.exit(4)", 3, "step", "SystemExit: 4"),
        (IN_A_TASK, 1, "step", "SystemExit: 0"),
        (IN_A_TASK, 2, "step", "SystemExit: 0"),
        (f"{STEP}def teardown(state): sys.exit(1)", 1, "teardown", "SystemExit: 1"),
    ],
    ids=["import", "setup", "step", "threads", "task", "task on threads", "teardown"],
)
def test_sys_exit_is_a_failure_with_its_place(gate, source, threads, stage, message):
    result = gate(source, threads=threads)
    run = only_run(result)
    assert (result.exit_status, run["status"]) == (3, "failed")
    assert (run["failure"]["stage"], run["failure"]["message"]) == (stage, message)


def test_a_scenario_that_becomes_another_program_does_not_pass(gate):
    result = gate("def step(state, i): i == 900 and os.execlp('true', 'true')")
    assert result.exit_status == 3
    assert "exited by itself with status 0" in only_run(result)["failure"]["message"]


def test_no_descriptor_and_no_working_directory_is_needed(gate):
    source = """
        def setup():
            assert sys.stdin.read() == ""
            thread = threading.Thread(target=sys.exit, args=[1])
            thread.start(), thread.join()
            os.mkdir(gone := __file__ + ".gone"), os.chdir(gone), os.rmdir(gone)
            return []
        def step(kept, i):
            os.closerange(0, 100)
            kept.append({"i": i})
    """
    result = gate(source)
    assert_leak_at(result, 10)
    assert only_run(result)["findings"][0]["holder"]


def test_a_daemon_that_keeps_the_pipe_and_prints_without_end(gate):
    source = """
        def setup():
            script = "while echo more; do :; done"
            subprocess.Popen(["sh", "-c", script], start_new_session=True)
            time.sleep(0.1)
        def step(state, i):
            faults.allocate(64, 0)
    """
    result = gate(source)
    assert_leak_at(result, 7)
    (log,) = result.folder.glob("processes/*/output.log")
    assert log.read_bytes().startswith(b"more\n")


@pytest.mark.parametrize("name", ["scenario.py", "time.py", "scenario.v2.py"])
def test_pools_of_processes(gate, name):
    """Whatever its file is called, a spawned worker must be able to import the scenario."""
    source = """
        def square(number): return number * number
        def setup():
            return [multiprocessing.get_context(way).Pool(1) for way in ("fork", "spawn")]
        def step(pools, i):
            assert i % 100 or all(pool.apply_async(square, [i]).get(50) == i * i for pool in pools)
            faults.allocate(640, 0)
    """
    result = gate(source, name)
    assert_leak_at(result, 7)
    assert [each.verdict for each in result.runs[1:] if each.verdict == "leak"] == []


@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_may_exit_or_return(gate, threads):
    source = """
        def fork(ending, status):
            if not (child := os.fork()):
                return ending()
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
        def setup():
            fork(lambda: sys.exit(7), 7)
            fork(lambda: None, 0)
        def step(state, i):
            faults.allocate(64, 0)
            if i in (10, 20):
                fork(*[(lambda: sys.exit(7), 7), (lambda: None, 0)][i == 20])
        def teardown(state):
            fork(lambda: None, 0)
    """
    assert_leak_at(gate(source, threads=threads), 10)


def test_a_djl_handler_still_gets_its_requests_after_closing_descriptors(tmp_path):
    source = """
        import os
        from djl_python import Output
        def handle(inputs):
            if not inputs.is_empty():
                assert inputs.get_as_json() == [1]
                os.closerange(3, 100)
                os.open(__file__, os.O_RDONLY)
                return Output().add("done")
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(source))
    (request := tmp_path / "request.json").write_text("[1]")
    stand_in = {"PYTHONPATH": STAND_INS}
    result = leakhunt.soak(tmp_path, input=request, env=stand_in, iterations=50, out=tmp_path / "o")
    assert (result.exit_status, only_run(result)["replies"]["errors"]) == (0, 0)


def test_a_comparison_of_unruly_scenarios(tmp_path):
    source = """
        import os, sys
        def step(state, i):
            os.chdir("/")
            if i < 50:
                print("x" * 100_000, sys.stdin.read(), flush=True)
            else:
                os.closerange(0, 100)
    """
    (tmp_path / "base.py").write_text(textwrap.dedent(source))
    (tmp_path / "new.py").write_text("def step(state, i): i == 90 and exit(0)")
    sides = (tmp_path / "base.py", tmp_path / "new.py")
    result = leakhunt.compare(*sides, iterations=400, stall_timeout=PATIENCE, out=tmp_path / "out")
    assert result.exit_status == 3
    assert result.summary.startswith("NEW failed")


def test_an_unruly_command(tmp_path, write_scenario):
    source = """
        import multiprocessing, os, subprocess, sys
        import leakhunt
        if __name__ == "__main__":
            assert sys.stdin.read() == "a request"
            for way in ("fork", "spawn"):
                with multiprocessing.get_context(way).Pool(1) as pool:
                    assert pool.apply(abs, [-1]) == 1
            print("x" * 5_000_000, flush=True)
            subprocess.Popen(["sleep", "300"], start_new_session=True)
            os.chdir("/")
            while True:
                leakhunt.mark()
                os.closerange(0, 100)
                faults.allocate(64, 0)
    """
    options = ["--json", "--iterations", "3000", "--out", tmp_path / "out"]
    command = [sys.executable, "-m", "leakhunt", "gate", *options, "--", sys.executable]
    done = subprocess.run(
        [*command, write_scenario(source)],
        input=b"a request",
        capture_output=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 1, done.stderr
    leaks = [each for run in json.loads(done.stdout)["runs"] for each in run["findings"]]
    assert leaks[0]["place"]["line"] == 15
    assert (tmp_path / "out/output-system.log").stat().st_size < 2.2e6


@pytest.mark.parametrize(("code", "status"), [("0", 4), ("'no model'", 3)])
def test_a_command_that_exits_at_once_does_not_pass(tmp_path, code, status):
    """Nor does leakhunt need streams of its own, which a service manager may have closed."""
    command = [sys.executable, "-m", "leakhunt", "gate", "--", sys.executable, "-c"]
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    done = subprocess.run(
        [*closing, *command, f"raise SystemExit({code})"], cwd=tmp_path, timeout=200, check=False
    )
    assert done.returncode == status
