"""`attach --probe` and `monitor`, on real processes that the tests start."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from places import PROGRAMS

LEAKHUNT = str(Path(sys.executable).with_name("leakhunt"))
LOOP = PROGRAMS / "live_loop.py"


@contextlib.contextmanager
def started(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "up\n"
            yield process
        finally:
            process.kill()


def leakhunt(*arguments):
    command = [LEAKHUNT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def attach(process, out, seconds):
    return leakhunt("attach", process.pid, "--probe", f"--duration={seconds}s", "--out", out)


def first_run(folder):
    return json.loads(leakhunt("report", folder, "--format=json").stdout)["runs"][0]


def has_watcher(process):
    names = []
    for each in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(each.read_text())
    return "leakhunt\n" in names


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def line_of(remark):
    lines = LOOP.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(remark))


def compiled(folder, *flags):
    source = PROGRAMS / "live_registers.c"
    subprocess.run(["cc", "-O2", "-pthread", *flags, source, "-o", folder / "program"], check=True)
    return folder / "program"


def test_old_blocks_that_are_freed_do_not_hide_a_leak(tmp_path):
    with started(sys.executable, LOOP, "native", "drain") as process:
        printed = attach(process, tmp_path / "run", 12).stdout
        assert process.poll() is None
        assert not has_watcher(process)
    assert first_run(tmp_path / "run")["verdict"] == "leak"
    assert f"live_loop.py:{line_of('# native leak')}" in printed


@pytest.mark.parametrize("work", ["turnover", pytest.param("children", marks=pytest.mark.long)])
def test_replaced_entries_and_filling_free_lists_are_no_leak(tmp_path, work):
    with started(sys.executable, LOOP, work) as process:
        attach(process, tmp_path / "run", 12)
    assert first_run(tmp_path / "run")["verdict"] != "leak"


@pytest.mark.parametrize(
    ("arguments", "verdict", "text"),
    [
        pytest.param([], "inconclusive", "GC.run", marks=pytest.mark.long),
        (["collect"], "leak", "LiveLeak.java:11"),
    ],
)
def test_a_leak_of_java_objects_never_passes(tmp_path, arguments, verdict, text):
    subprocess.run(["javac", "-d", tmp_path, PROGRAMS / "jvm" / "LiveLeak.java"], check=True)
    heap = ["-Xms256m", "-Xmx256m", "-XX:+AlwaysPreTouch"]
    with started("java", *heap, "-cp", tmp_path, "LiveLeak", *arguments) as process:
        printed = attach(process, tmp_path / "run", 12).stdout
        assert process.poll() is None
    assert first_run(tmp_path / "run")["verdict"] == verdict
    assert text in printed


def test_registers_and_system_calls_outlast_each_attach(tmp_path):
    with started(compiled(tmp_path)) as process:
        for each in range(3):
            done = attach(process, tmp_path / f"run{each}", 0.3)
            assert done.returncode == 0, done.stderr
            assert process.poll() is None


def test_the_probe_lets_go_when_leakhunt_is_killed(tmp_path):
    with started(sys.executable, LOOP) as process:
        command = [LEAKHUNT, "attach", str(process.pid), "--probe", "--out", tmp_path / "run"]
        with subprocess.Popen(command) as attacher:
            try:
                wait_until(lambda: has_watcher(process))
            finally:
                attacher.kill()
        wait_until(lambda: not has_watcher(process))
        assert attach(process, tmp_path / "again", 0.3).returncode == 0
        assert process.poll() is None


def test_a_static_program_is_refused(tmp_path):
    with started(compiled(tmp_path, "-static")) as process:
        done = attach(process, tmp_path / "run", 1)
        assert (done.returncode, process.poll()) == (2, None)
    assert "statically linked" in done.stderr


def test_a_stopped_process_is_refused_untouched(tmp_path):
    with started(sys.executable, LOOP) as process:
        process.send_signal(signal.SIGSTOP)
        done = attach(process, tmp_path / "run", 1)
        assert "libleakhunt" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert done.returncode == 2
    assert f"kill -CONT {process.pid}" in " ".join(done.stderr.split())


def test_a_monitored_command_keeps_its_pid_and_exit_status(tmp_path):
    command = [LEAKHUNT, "monitor", "--out", tmp_path / "run", "--", "sh", "-c", "echo $$; exit 7"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert (process.stdout.read(), process.wait()) == (f"{process.pid}\n", 7)


def test_a_service_outlives_its_judge_and_another_takes_over(tmp_path):
    out = tmp_path / "run"
    with started(LEAKHUNT, "monitor", "--out", out, "--", sys.executable, LOOP) as process:
        judge = int((out / "monitor.pid").read_text())
        os.kill(judge, signal.SIGKILL)
        time.sleep(2)
        command = [LEAKHUNT, "monitor", "--out", out, "--pid", str(process.pid)]
        with subprocess.Popen(command) as successor:
            wait_until((out / "earlier").exists)
            wait_until(lambda: "still running" in leakhunt("report", out).stdout)
            process.terminate()
            assert process.wait() == -signal.SIGTERM
            assert successor.wait(60) == 0


@pytest.mark.long
def test_a_monitor_names_a_leak_and_its_holder_and_keeps_both_after_a_kill(tmp_path):
    out, line = tmp_path / "run", f"live_loop.py:{line_of('# python leak')}"
    with started(LEAKHUNT, "monitor", "--out", out, "--", sys.executable, LOOP, "python"):
        log = out / "monitor.log"
        wait_until(lambda: log.exists() and line in log.read_text(), 180)
        printed = leakhunt("inspect", out).stdout
        assert "__main__.KEPT" in printed
        assert "more new stacks" not in printed
    wait_until(lambda: first_run(out)["status"] != "running")
    assert first_run(out)["verdict"] == "leak"
    assert line in leakhunt("report", out).stdout
