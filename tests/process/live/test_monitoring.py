"""`monitor`, on real processes that the tests start."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from live_services import (
    LEAKHUNT,
    LOOP,
    first_run,
    has_watcher,
    leakhunt,
    line_of,
    started,
    wait_until,
)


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
        assert "no room for the stacks" not in printed
    wait_until(lambda: first_run(out)["status"] != "running")
    assert first_run(out)["verdict"] == "leak"
    assert line in leakhunt("report", out).stdout


def seconds_judged(out):
    done = leakhunt("report", out, "--format=json")
    return json.loads(done.stdout)["runs"][0]["seconds"] if done.stdout else 0


def test_a_running_process_is_entered_and_let_go(tmp_path):
    out = tmp_path / "run"
    with started(sys.executable, LOOP) as process:
        with subprocess.Popen(
            [LEAKHUNT, "monitor", "--out", out, "--pid", str(process.pid)]
        ) as judge:
            wait_until(lambda: seconds_judged(out))
            judge.terminate()
        wait_until(lambda: not has_watcher(process))
        assert process.poll() is None


def assert_is_working(process):
    service = psutil.Process(process.pid)
    before = service.memory_info().rss
    wait_until(lambda: service.memory_info().rss > before + (1 << 20))
    assert process.poll() is None


@pytest.mark.long
def test_a_service_goes_on_while_its_judge_hangs_and_is_judged_again_afterwards(tmp_path):
    out = tmp_path / "run"
    with started(
        LEAKHUNT, "monitor", "--out", out, "--", sys.executable, LOOP, "python"
    ) as process:
        wait_until(lambda: seconds_judged(out))
        judge = psutil.Process(int((out / "monitor.pid").read_text()))
        judge.suspend()
        try:
            time.sleep(30)  # longer than the probe's patience
            assert_is_working(process)
        finally:
            judge.resume()
        line = f"live_loop.py:{line_of('# python leak')}"
        wait_until(lambda: line in leakhunt("report", out).stdout, 120)


@pytest.mark.long
def test_a_service_goes_on_while_the_disk_is_full_and_is_judged_again_afterwards(tmp_path):
    script = (
        "mount -t tmpfs -o size=48m none /dev/shm && "
        f'exec "{LEAKHUNT}" monitor --out /dev/shm/run -- "{sys.executable}" "{LOOP}" python'
    )
    with started("unshare", "--map-root-user", "--mount", "sh", "-c", script) as process:
        disk = Path(f"/proc/{process.pid}/root/dev/shm")
        wait_until(lambda: seconds_judged(disk / "run"))
        with (disk / "filler").open("wb", 0) as filler:
            for _ in range(400):  # it takes whatever comes free meanwhile, too
                with contextlib.suppress(OSError):
                    filler.write(bytes(48 << 20))
                time.sleep(0.1)
        assert_is_working(process)
        (disk / "filler").unlink()
        log, line = disk / "run/monitor.log", f"live_loop.py:{line_of('# python leak')}"
        wait_until(lambda: log.exists() and line in log.read_text(), 240)


def test_a_service_that_becomes_a_daemon_is_followed(tmp_path):
    out = tmp_path / "run"
    with started(
        LEAKHUNT, "monitor", "--out", out, "--", sys.executable, LOOP, "daemon"
    ) as starter:
        daemon = psutil.Process(int(starter.stdout.readline()))
        try:
            assert starter.wait() == 0
            wait_until(lambda: f"worker {daemon.pid}" in leakhunt("report", out).stdout)
            assert "still running" in leakhunt("report", out).stdout
        finally:
            daemon.kill()


@pytest.mark.long
def test_workers_that_leak_until_they_are_recycled_are_named_together(tmp_path):
    out, line = tmp_path / "run", "live_loop.py:" + str(line_of("# worker's leak"))
    with started(LEAKHUNT, "monitor", "--out", out, "--", sys.executable, LOOP, "recycled"):
        log = out / "monitor.log"
        wait_until(lambda: log.exists() and line in log.read_text(), 180)
    wait_until(lambda: first_run(out)["status"] != "running")
    printed = " ".join(leakhunt("report", out).stdout.split())
    assert line in printed
    assert "until they were recycled" in printed
