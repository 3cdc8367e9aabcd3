"""`leakhunt attach`, on processes that these tests start, and its verdicts on scripted levels."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import jsonschema
import psutil
import pytest

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.model.units import MIB
from leakhunt._internal.options.soak import AttachOptions
from leakhunt._internal.report.formats import FORMATS, Request
from leakhunt._internal.report.json import render_schema
from leakhunt._internal.sources.outside import memray, smaps
from leakhunt._internal.sources.outside.access import tracing_refusal
from leakhunt._internal.sources.outside.watched import WatchedProcess
from leakhunt._internal.verdict.process import judge
from leakhunt._internal.workflows.outcome import open_run
from leakhunt._internal.workflows.run import attach

PATIENCE_SECONDS = 90
IDLE = "print(flush=True); input()"
# By the clock, so that a busy machine does not bend its lines.
COUNTS = """
    import mmap, os, threading, time

    is_child = not os.fork()
    if not is_child:
        print(flush=True)
    kept, began = [], time.monotonic()
    while time.monotonic() < began + 90:
        while len(kept) < 10 * (time.monotonic() - began):
            if is_child:
                kept.append(open(os.devnull))
            else:
                kept.append(mmap.mmap(-1, 8192))
                threading.Thread(target=time.sleep, args=[90], daemon=True).start()
        time.sleep(0.02)
"""
PHASES = """
    import time

    KEPT = []

    def grow(until):
        while time.monotonic() < until:
            KEPT.append(bytearray(b"x") * (4000 + sum(range(30_000)) % 2))

    def rest(until):
        while time.monotonic() < until:
            sum(range(30_000))

    print(flush=True)
    for _ in range(20):
        grow(time.monotonic() + 2)
        rest(time.monotonic() + 3)
"""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@pytest.fixture
def start(tmp_path):
    """Starts a program, and returns once it has printed a line."""
    started = []

    def start_(source, *arguments):
        path = tmp_path / "service.py"
        path.write_text(textwrap.dedent(source))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, path, *arguments]
        started.append(subprocess.Popen(command, start_new_session=True, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start_
    for each in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(each.pid, signal.SIGKILL)
        each.communicate()


class Watcher:
    def __init__(self, folder, pid, *options):
        self.folder = folder
        self.process = subprocess.Popen(
            [sys.executable, "-m", "leakhunt", "attach", str(pid), "--out", folder, *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def until(self, condition):
        """The answer so far, once its runs meet the condition."""

        def answer():
            assert self.process.poll() is None, self.process.communicate()
            with contextlib.suppress(UsageError):
                outcome = open_run(self.folder)
                return condition(outcome.result.runs) and outcome

        return wait_for(answer)

    def end(self, number=None):
        if number:
            self.process.send_signal(number)
        return *self.process.communicate(timeout=PATIENCE_SECONDS), self.process.returncode


@pytest.fixture
def watch(tmp_path):
    watchers = []

    def watch_(pid, *options):
        watchers.append(Watcher(tmp_path / "out", pid, *options))
        return watchers[-1]

    yield watch_
    for each in watchers:
        each.process.kill()
        each.process.communicate()


def leaks(runs):
    return {each.kind: (run, each) for run in runs for each in run.findings}


def test_counts_that_rise_are_leaks_in_a_process_and_its_child(start, watch):
    target = start(COUNTS)
    watcher = watch(target.pid, "--json")
    outcome = watcher.until(lambda runs: leaks(runs).keys() == {"fd", "thread", "mmap"})
    found = leaks(outcome.result.runs)
    worker, descriptors = found["fd"]
    assert (worker.name, worker.parent_pid) == ("service.py worker", target.pid)
    assert descriptors.targets == [os.devnull]
    assert found["thread"][0].pid == target.pid
    for kind, each in (("fd", 1), ("thread", 1), ("mmap", 8192)):
        assert found[kind][1].per_hour == pytest.approx(36_000 * each, rel=0.3)
    request = Request(outcome.run, outcome.result)
    drawn = {name: each.render(request) for name, each in FORMATS.items()}
    assert f"| service.py worker {worker.pid} | leak" in drawn["markdown"]
    assert "failed" in {check.outcome for check in apply_gate(outcome.result, Budgets()).checks}

    printed, said, status = watcher.end(signal.SIGINT)
    result = json.loads(printed)
    assert (status, result["runs"][0]["status"]) == (130, "interrupted")
    assert "for 10 min. Ctrl-C" in said
    assert result == json.loads((watcher.folder / "result.json").read_text())
    jsonschema.validate(result, json.loads(render_schema()))
    for run in result["runs"]:
        assert run["iterations"] is None
        assert all(each["per_iteration"] is each["interval"] is None for each in run["findings"])
    assert (watcher.folder / "report.html").exists()
    assert target.poll() is None


def test_a_growing_heap_is_a_lead_with_the_line_that_ran(start, watch):
    def has_both_phases(runs):
        leads = [each for each in runs[0].watched.leads if each.source == "py-spy"]
        return leads and "while it did not" in leads[0].text

    watcher = watch(start(PHASES).pid)
    (run,) = watcher.until(has_both_phases).result.runs
    assert (run.verdict, run.findings) == ("inconclusive", [])
    assert run.watched.leads[0].source == "heap"
    assert next(each for each in run.watched.leads if each.stack).stack[-1].function == "grow"
    assert "leakhunt run" in run.advice
    assert "Lead" in watcher.end(signal.SIGTERM)[0]


def test_the_process_is_never_woken_and_its_secrets_are_not_stored(start, tmp_path):
    secrets = "--password", "hunter22", "--token=q7z", "postgres://me:swordfish@db/a"
    target = psutil.Process(start(IDLE, *secrets).pid)
    wait_for(lambda: target.status() == psutil.STATUS_SLEEPING)
    switches = target.num_ctx_switches()
    outcome = attach(AttachOptions(pid=target.pid, duration_seconds=3, out=tmp_path / "out"))
    assert target.num_ctx_switches() == switches
    (run,) = outcome.result.runs
    assert (run.status, run.verdict, run.watched.leads) == ("completed", "inconclusive", [])
    assert apply_gate(outcome.result, Budgets()).exit_status == 4
    for path in filter(Path.is_file, outcome.folder.rglob("*")):
        for secret in ("hunter22", "token=q7z", "swordfish"):
            assert secret not in path.read_text()


@pytest.mark.long
def test_it_follows_an_exec_and_ends_with_the_process(start, watch):
    target = start(IDLE + "; import os; os.execvp('cat', ['cat'])")
    watcher = watch(target.pid, "--json")
    watcher.until(lambda runs: runs[0].seconds > 3)
    target.stdin.write(b"\n")
    target.stdin.flush()
    watcher.until(lambda runs: runs[0].name == "cat")
    target.communicate()
    printed, _, status = watcher.end()
    endings = [(run["name"], run["stop_reason"]) for run in json.loads(printed)["runs"]]
    assert (status, endings) == (
        0,
        [("cat", "the process ended"), ("service.py", "the process ran another program")],
    )


def test_another_process_with_the_same_pid_is_not_taken_for_it(start):
    first, second = start(IDLE), start(IDLE)
    with contextlib.closing(WatchedProcess(first.pid)) as watched:
        first.communicate(b"\n")
        watched.pid = watched.thread = second.pid
        watched.read_what_is_due(1)
        assert not watched.is_there
        assert not watched.has_run_another_program
        assert not any(each.at for each in watched.series.values())


def test_a_threads_id_leads_to_its_process_even_after_the_first_thread_has_ended(start, cli):
    target = start("""
        import ctypes, threading
        threading.Thread(target=input).start()
        print(flush=True)
        ctypes.CDLL(None).pthread_exit(0)
    """)
    wait_for(lambda: psutil.Process(target.pid).status() == psutil.STATUS_ZOMBIE)
    (thread,) = set(os.listdir(f"/proc/{target.pid}/task")) - {str(target.pid)}
    done = cli("attach", thread, "--duration", "0.3s", "--json")
    assert f"{thread} is a thread of process {target.pid}" in done.stderr
    (run,) = json.loads(done.stdout)["runs"]
    assert (run["pid"], run["stop_reason"]) == (target.pid, "it reached its length")
    assert run["rss"] > MIB


def test_wrong_input_is_refused_before_anything_is_written(start, tmp_path):
    zombie = start("print(flush=True)")
    wait_for(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
    not_python = start("import os; os.execvp('sh', ['sh', '-c', 'echo; read line'])")
    deaf = start("import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); " + IDLE)
    for pid, words in (
        (deaf.pid, "blocks SIGINT"),
        (zombie.pid, "is a zombie"),
        (2**40, "no process"),
        (not_python.pid, "must be a Python process"),
    ):
        with pytest.raises(UsageError, match=words):
            attach(AttachOptions(pid=pid, memray=True, out=tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_refused_permission_is_explained(start, tmp_path):
    not_dumpable = start("import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); " + IDLE)
    as_in_a_container = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    done = subprocess.run(
        [*as_in_a_container, sys.executable, "-m", "leakhunt", "attach", str(not_dumpable.pid)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    assert done.returncode == 2
    assert "--cap-add SYS_PTRACE" in done.stderr
    (tmp_path / "scope").write_text("3\n")
    assert "ptrace_scope is 3" in tracing_refusal(tmp_path / "scope")


def test_memray_names_the_line_and_is_detached_on_ctrl_c(start, watch):
    source = """
        import time
        KEPT = []
        print(flush=True)
        for _ in range(20_000):
            KEPT.append(bytes(10_000))
            time.sleep(0.005)
    """
    target = psutil.Process(start(source, "--password", "hunter22").pid)

    def is_tracked():
        return any(each.path.endswith("memray.bin") for each in target.open_files())

    watcher = watch(target.pid, "--memray", "--duration", "4s", "--json")
    wait_for(lambda: is_tracked() or watcher.process.poll() is not None)
    before = target.memory_info().rss
    wait_for(lambda: target.memory_info().rss > before + MIB or watcher.process.poll() is not None)
    printed, said, status = watcher.end(signal.SIGINT)
    assert status in (0, 130), said  # on a busy machine, memray's own timer may come first
    assert not is_tracked()
    assert target.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
    (run,) = json.loads(printed)["runs"]
    kept = [each["text"] for each in run["watched"]["leads"] if each["source"] == "memray"]
    assert kept[0].startswith("service.py:6 in <module>"), run["notes"]
    assert run["verdict"] == "inconclusive"
    assert b"--password [redacted]" in (watcher.folder / "memray.bin").read_bytes()


def test_an_idle_process_is_let_go_with_no_breakpoint_left_in_it(start, tmp_path, monkeypatch):
    monkeypatch.setattr(memray, "_DEBUGGER_SECONDS", 4)
    target = start(IDLE + "; print(len(bytes(10_000)))")
    options = AttachOptions(pid=target.pid, duration_seconds=0.1, memray=True, out=tmp_path / "out")
    assert "It may be idle" in attach(options).result.runs[0].notes[-1]
    assert (target.communicate(b"\n")[0], target.returncode) == (b"10000\n", 0)


def test_a_map_that_takes_too_long_is_left_for_the_kernels_totals(start, monkeypatch):
    monkeypatch.setattr(smaps, "MOST_READING_SECONDS", 0)
    with contextlib.closing(WatchedProcess(start(IDLE).pid)) as watched:
        watched.read_what_is_due(1)
    run = judge(watched.recording)
    assert "only the kernel's totals" in run.notes[0]
    assert run.watched.resident["anonymous"] > MIB
