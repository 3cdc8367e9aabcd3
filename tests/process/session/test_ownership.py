"""leakhunt follows and ends every process that it started, and leaves every other alone."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mishaps import CONTAINER, ENDING, has_ended, read_result, started, wait_until

import leakhunt
from leakhunt._internal.launch import sweeper
from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.workflows.run import run

# Once the workload has begun, it starts a child, a large orphan, and an orphan that soon ends.
SIDECAR = f"""
timeout 90 sh -c 'until [ -e begun ]; do sleep 0.05; done' || exit
sleep 201 & echo $! > strangers
({sys.executable} -c 'import time; kept = b"x" * (150 << 20); open("large", "w"); time.sleep(202)' &
 echo $! >> strangers)
(sleep 0.1 & echo $! > brief)
until [ -e large ]; do sleep 0.05; done
echo $$ >> strangers; touch ready; wait
"""
WITH_SIDECAR = ("sh", "-c", 'sh sidecar.sh >/dev/null 2>&1 & exec "$@"', "sh")
# It has no parent, session, environment or probe to be known by.
DAEMON = "(env -i setsid sleep 203 >/dev/null 2>&1 & echo $! > daemon)"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sidecar.sh").write_text(SIDECAR)


def processes_in(name):
    wait_until(lambda: Path(name).exists() and Path(name).read_text())
    return [psutil.Process(int(pid)) for pid in Path(name).read_text().split()]


@pytest.fixture
def strangers():
    """Gives a function that waits for the sidecar's processes. They end with the test."""
    found = []

    def wait():
        wait_until(Path("ready").exists)
        found.extend(processes_in("strangers"))
        return found

    yield wait
    for process in found:
        if not has_ended(process):
            process.kill()


def test_a_sidecars_processes_are_not_judged_counted_or_ended(strangers):
    script = f"{DAEMON}; touch begun; sleep 204"
    arguments = ("run", "--out", "out", "--memory-limit", "60MiB", "--", "sh", "-c", script)
    with started(".", *arguments, before=WITH_SIDECAR) as process:
        others, (daemon,) = strangers(), processes_in("daemon")
        # A process without the probe is judged once it has been seen for two seconds.
        wait_until(lambda: list(Path("out/processes").glob(f"{daemon.pid}-*")))
        process.terminate()
        assert process.wait(60) == 130
    result = read_result("out")
    assert has_ended(daemon)
    assert not any(map(has_ended, others))
    assert not {each.pid for each in others} & {each["pid"] for each in result["runs"]}
    assert result["commands"][0]["peak_pss"] < 60 << 20


@pytest.mark.parametrize(
    "arguments",
    [("soak", ENDING), ("compare", ENDING, ENDING), ("gate", "plan.toml", "--jobs", "2")],
    ids=lambda each: each[0],
)
def test_the_end_of_a_scenario_spares_a_sidecar(strangers, arguments):
    Path("plan.toml").write_text(f'iterations = 1000000000\nscenarios = ["{ENDING}"]')
    Path("hook.sh").write_text("setsid sleep 205 & echo $! >> ours; touch begun; sleep 206")
    with started(".", *arguments, before=WITH_SIDECAR, ENDS_AT=0) as process:
        others, ours = strangers(), processes_in("ours")
        process.send_signal(signal.SIGINT)
        process.terminate()
        assert process.wait(60) == 130
    assert all(map(has_ended, ours))
    assert not any(map(has_ended, others))


def test_if_leakhunt_is_killed_only_its_own_daemon_ends(strangers):
    script = f"{DAEMON}; touch begun; sleep 204"
    with started(".", "run", "--", "sh", "-c", script, before=WITH_SIDECAR) as process:
        others, ours = strangers(), processes_in("daemon")
        family = psutil.Process(process.pid).children(recursive=True)
        ours += [each for each in family if each not in others]
        process.kill()
        wait_until(lambda: all(map(has_ended, ours)))
    assert not any(map(has_ended, others))


def test_as_pid_1_it_reaps_the_orphans_of_others_and_leaves_them_alone():
    """The orphans are a sidecar's, and those of a visitor such as `docker exec` brings."""
    arguments = ("run", "--out", "out", "--memory-limit", "60MiB", "--")
    script = "touch begun; sleep 204"
    with started(".", *arguments, "sh", "-c", script, before=[*CONTAINER, *WITH_SIDECAR]) as outer:
        wait_until(Path("ready").exists)
        (first,) = psutil.Process(outer.pid).children()
        enter = ["nsenter", "-t", str(first.pid), "--pid"]
        enter += ["--user", "--preserve-credentials"] * bool(os.geteuid())
        subprocess.run([*enter, "sh", "-c", "sleep 208 & sleep 0.1 &"], check=True)

        def children():
            return [" ".join(each.cmdline()) for each in first.children()]

        def are_brief_ones_reaped():
            try:
                return not {"", "sleep 0.1"} & set(children())
            except psutil.NoSuchProcess:
                return False

        wait_until(are_brief_ones_reaped)
        assert {"sleep 208", "sh sidecar.sh"} < set(children())
        first.terminate()
        assert outer.wait(60) == 130
    result = read_result("out")
    (command,) = result["commands"]
    assert (command["status"], command["peak_pss"] < 60 << 20) == ("interrupted", True)
    assert "208" not in json.dumps([each["command"] for each in result["runs"]])


@pytest.mark.parametrize("is_command", [False, True])
def test_a_callers_children_keep_their_lives_and_their_statuses(monkeypatch, is_command):
    children = []

    def start_children(*_):
        if not children:
            children.extend(map(subprocess.Popen, [["sleep", "209"], ["sh", "-c", "exit 7"]]))
            os.waitid(os.P_PID, children[1].pid, os.WEXITED | os.WNOWAIT)

    monkeypatch.setattr(Listener, "on_progress", start_children)
    try:
        if is_command:
            run(RunOptions(command=("sleep", "204"), duration_seconds=0.5, out=Path("out")))
        else:
            leakhunt.soak(ENDING, iterations=500)
        assert [each.poll() for each in children] == [None, 7]
    finally:
        for child in children:
            with child:
                child.kill()


def test_the_sweeper_spares_a_process_that_has_taken_over_a_pid():
    with subprocess.Popen(["sleep", "210"]) as process:
        ticks = sweeper.start_ticks(process.pid)
        sweeper.signal_leftover(sweeper.Leftover(process.pid, ticks - 1, False), signal.SIGKILL)
        sweeper.signal_leftover(sweeper.Leftover(process.pid, ticks, False), signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


def test_if_the_keeper_is_killed_the_command_is_still_ended(cli):
    done = cli("run", "--out", "out", "--", "sh", "-c", "sleep 0.5; kill -9 $PPID; exec sleep 211")
    assert (done.returncode, "has ended early" in done.stderr) == (5, True)
    pid = read_result("out")["runs"][0]["pid"]
    assert not psutil.pid_exists(pid) or has_ended(psutil.Process(pid))


def test_a_command_inherits_what_it_would_alone_and_nothing_of_the_keepers():
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    source = """if True:
        import os, signal
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(os.getpgrp(), [n for n in range(200) if os.path.exists(f"/proc/self/fd/{n}")])
        print({"LEAKHUNT_KEEPER", "OPENBLAS_NUM_THREADS"} & set(os.environ))
    """
    with open(os.devnull) as extra:
        alone, wrapped = (
            subprocess.check_output(
                [*wrapper, sys.executable, "-c", source],
                pass_fds=[extra.fileno()],
                preexec_fn=prepare,
            )
            for wrapper in ([], [sys.executable, "-m", "leakhunt", "run", "--"])
        )
    assert wrapped == alone
