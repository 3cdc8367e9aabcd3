"""Whatever is done to leakhunt itself, the evidence stays, and nothing else does."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mishaps import (
    ENDING,
    LEAKHUNT,
    PROGRAM,
    has_ended,
    names_the_leak,
    read_result,
    saved_iterations,
    started,
    wait_until,
)
from places import STORED

import leakhunt
from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.options.soak import RunOptions, SoakOptions
from leakhunt._internal.session.session import Session
from leakhunt._internal.store.folder import pause_between_saves
from leakhunt._internal.workflows import outcome, run, soak
from leakhunt._internal.workflows.gate.gate import gate

LONG = ("--duration", "5m", "--out", "out")
SLOWLY = {"PAUSE_SECONDS": 0.002}


@pytest.mark.parametrize(
    ("command", "numbers"),
    [
        (("soak", ENDING, *LONG), [signal.SIGINT]),
        (("gate", ENDING, *LONG), [signal.SIGHUP]),
        (("gate", "plan.toml", *LONG), [signal.SIGTERM]),
        (("gate", *LONG, *PROGRAM), [signal.SIGINT, signal.SIGTERM]),
        (("run", *LONG, *PROGRAM), [signal.SIGHUP]),
    ],
)
def test_a_signal_stops_reports_and_keeps(tmp_path, command, numbers):
    (tmp_path / "plan.toml").write_text(f'scenarios = ["{ENDING}"]')
    with started(tmp_path, *command, **SLOWLY) as process:
        wait_until(lambda: saved_iterations(tmp_path) > 300)
        for number in numbers:
            process.send_signal(number)
        shown = "".join(process.communicate(timeout=60))
    result = read_result(tmp_path / "out")
    assert (process.returncode, result["runs"][0]["status"]) == (130, "interrupted")
    assert names_the_leak(result)
    assert "libc.malloc(64)" in shown


@pytest.mark.parametrize(("command", "copies"), [("soak", 1), ("compare", 2)])
def test_two_signals_cut_a_setup_short(tmp_path, command, copies):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def setup(): os.mkdir(f'in-{os.getpid()}'); time.sleep(600)\n"
        "def step(state, i): pass"
    )
    with started(tmp_path, command, *["slow.py"] * copies, "--out", "out") as process:
        (sign,) = wait_until(lambda: list(tmp_path.glob("in-*")))
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "interrupted" in json.dumps(read_result(tmp_path / "out"))
    assert not psutil.pid_exists(int(sign.name[3:]))


def test_sigterm_before_a_soak_has_begun_exits_130(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\ntouch asked; exec sleep 60")
    python.chmod(0o755)
    with started(tmp_path, "soak", ENDING, "--python", python, "--out", "out") as process:
        wait_until((tmp_path / "asked").exists)
        process.terminate()
        assert (process.wait(60), (tmp_path / "out").exists()) == (130, False)


def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    (tmp_path / "hook.sh").write_text("kill -HUP $(cat pid); touch sent")
    arguments = ("soak", ENDING, "--iterations", 2000)
    before = ["nohup", "sh", "-c", 'echo $$ > pid; exec "$@"', "sh"]
    with started(tmp_path, *arguments, before=before) as process:
        assert (process.wait(60), (tmp_path / "sent").exists()) == (0, True)


def signalling_twice(function):
    def call(*arguments, **named):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        return function(*arguments, **named)

    return call


def test_signals_while_it_judges_and_writes_lose_nothing(tmp_path, monkeypatch):
    for name in ("judge_run", "render_html"):
        monkeypatch.setattr(outcome, name, signalling_twice(getattr(outcome, name)))
    gate(SoakOptions(scenario=str(ENDING), iterations=1000, out=tmp_path), Budgets())
    assert read_result(tmp_path)["gate"]["exit_status"] == 1
    assert "libc.malloc(64)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("is_command", [False, True])
def test_a_signal_between_two_allocators_is_no_pass(tmp_path, monkeypatch, is_command):
    supervise = Session.supervise
    monkeypatch.setattr(
        Session, "supervise", lambda *it: signalling_twice(list)([supervise(*it)])[0]
    )
    shared = {"allocators": ("system", "jemalloc"), "out": tmp_path}
    if is_command:
        run.run(RunOptions(command=("true",), **shared))
    else:
        soak.soak(SoakOptions(scenario=str(ENDING), iterations=100, **shared))
    assert leakhunt.load(tmp_path).exit_status == 130


# One stays in the session with no environment, and one leaves it. Neither heeds SIGTERM.
CHILDREN = "trap '' TERM; env -i sleep 300 & setsid sleep 301 &"


@pytest.mark.parametrize(
    ("command", "children"),
    [
        (("soak", ENDING, *LONG), CHILDREN),
        (("run", *LONG, *PROGRAM), CHILDREN.replace("env -i", "env -u LD_PRELOAD")),
    ],
)
def test_if_leakhunt_is_killed_its_folder_opens_and_nothing_is_left(tmp_path, command, children):
    (tmp_path / "hook.sh").write_text(children.replace("&", "& echo $! >> pids;"))
    with started(tmp_path, *command, ENDS_AT=100, **SLOWLY) as process:
        wait_until(lambda: saved_iterations(tmp_path) > 300)
        others = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        spool = Path(others[1].environ()["LEAKHUNT_WORKLOAD"])
        others += psutil.Process(process.pid).children(recursive=True)
        assert spool.is_dir()
        process.kill()
        wait_until(lambda: all(map(has_ended, others)))
    assert not spool.exists()
    result = leakhunt.load(tmp_path / "out").to_dict()
    assert (result["runs"][0]["status"], names_the_leak(result)) == ("interrupted", True)


def test_a_daemon_that_a_scenario_started_ends_with_the_soak(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hook.sh").write_text("setsid sleep 300 & echo $! > pid")
    leakhunt.soak(ENDING, iterations=2000)
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or has_ended(psutil.Process(pid))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 130), (signal.SIGKILL, -9)])
def test_a_watch_is_kept_and_its_process_left_alone(tmp_path, number, status):
    with subprocess.Popen(["sleep", "300"]) as watched:
        try:
            with started(tmp_path, "attach", watched.pid, *LONG) as process:
                wait_until(
                    lambda: "-0" in "".join(map(Path.read_text, tmp_path.glob("*/run.json")))
                )
                process.send_signal(number)
                assert process.wait(60) == status
            assert watched.poll() is None
        finally:
            watched.kill()
    assert leakhunt.load(tmp_path / "out").runs[0].status == "interrupted"


def test_a_recording_that_is_slow_to_save_is_still_saved_every_few_seconds():
    assert [pause_between_saves(3, cost) for cost in (0.01, 0.2, 1, 2)] == [3, 5, 6, 10]


def gate_into(tmp_path, *flags, **streams):
    command = [*LEAKHUNT, "gate", STORED / "plan-1/cells/clean/system", *flags]
    return subprocess.run(command, cwd=tmp_path, check=False, timeout=120, **streams)


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--json", "--max-peak", "1MB"], 1)])
def test_a_reader_that_has_gone_changes_neither_the_status_nor_the_files(tmp_path, flags, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = gate_into(tmp_path, *flags, "--junit", "leaks.xml", stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, (tmp_path / "leaks.xml").exists()) == (status, True)


def test_a_standard_output_that_is_closed_or_full(tmp_path):
    assert gate_into(tmp_path, "--json", preexec_fn=lambda: os.close(1)).returncode == 0
    with open("/dev/full", "wb") as full:
        done = gate_into(tmp_path, "--json", stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr) == (5, True)


@pytest.mark.parametrize("trap", ["trap '' INT HUP", "true"])
def test_a_command_inherits_the_signals_that_were_ignored(tmp_path, trap):
    def ignored(*wrapper):
        line = f'{trap}; exec "$@" grep SigIgn /proc/self/status'
        return subprocess.check_output(["sh", "-c", line, "sh", *wrapper], cwd=tmp_path)

    assert ignored(sys.executable, "-m", "leakhunt", "run", "--") == ignored()
