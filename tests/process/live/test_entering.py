"""`attach --probe`, on real processes that the tests start."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from live_services import (
    LEAKHUNT,
    LOOP,
    attach,
    compiled,
    first_run,
    has_watcher,
    leakhunt,
    line_of,
    started,
    wait_until,
)
from long_cases import each_allocator
from places import PROGRAMS

from leakhunt._internal.allocators.catalogue import find_allocator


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


def test_a_library_that_lld_linked_keeps_its_read_only_pages(tmp_path):
    """lld pads what the loader protects to a whole page, as it has in tokenizers."""

    def pages_of_libraries():
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return [each for each in lines if "site-packages" in each]

    program = "import onnxruntime, time, tokenizers; print('up', flush=True); time.sleep(200)"
    with started(sys.executable, "-c", program) as process:
        before = pages_of_libraries()
        assert attach(process, tmp_path / "run", 0.3).returncode == 0
        assert (process.poll(), pages_of_libraries()) == (None, before)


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


@contextlib.contextmanager
def holding_the_loader(folder, way):
    library = compiled(folder, "-DLIBRARY", "-shared", "-fPIC", name="live_loader.c")
    arguments = [library.rename(folder / "library.so")] * (way == "constructor")
    program = compiled(folder, "-rdynamic", name="live_loader.c")
    with started(program, *arguments, stdin=subprocess.PIPE, bufsize=1) as process:
        yield process


def assert_answers(process, line):
    process.stdin.write(line)
    assert select.select([process.stdout], [], [], 30)[0], "it has hung"
    assert process.stdout.readline() == "done\n"


@pytest.mark.parametrize("way", ["listing", "constructor"])
def test_a_service_goes_on_while_the_probe_waits_for_the_loader(tmp_path, way):
    with holding_the_loader(tmp_path, way) as process:
        command = [LEAKHUNT, "attach", str(process.pid), "--probe", "--duration=1s"]
        with subprocess.Popen([*command, "--out", tmp_path / "run"]) as attacher:
            wait_until((tmp_path / "run").exists)
            for _ in range(20):
                assert_answers(process, "request\n")
                time.sleep(0.1)
            assert_answers(process, "\n")
        assert attacher.returncode == 0
        wait_until(lambda: psutil.Process(process.pid).num_threads() == 1)


def test_ctrl_c_while_waiting_to_enter_is_an_interruption_and_not_a_refusal(tmp_path):
    with holding_the_loader(tmp_path, "constructor") as process:
        command = [LEAKHUNT, "attach", str(process.pid), "--probe", "--out", tmp_path / "run"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as attacher:
            wait_until((tmp_path / "run").exists)
            time.sleep(1)
            attacher.send_signal(signal.SIGINT)
            said = attacher.communicate(timeout=30)[1]
        assert attacher.returncode == 130
        assert "Error" not in said
        assert_answers(process, "request\n")
        assert "libleakhunt" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.long
@pytest.mark.parametrize("way", ["listing", "constructor"])
def test_a_service_that_keeps_the_loaders_lock_is_left_running(tmp_path, way):
    with holding_the_loader(tmp_path, way) as process:
        for each in range(2):
            done = attach(process, tmp_path / f"run{each}", 1)
            assert_refused_untouched(process, done, "was using the dynamic loader")
            assert_answers(process, "request\n")
        assert_answers(process, "\n")
        wait_until(lambda: psutil.Process(process.pid).num_threads() == 1)
        assert attach(process, tmp_path / "run", 1).returncode == 0


@pytest.mark.parametrize("way", ["handshakes", "unloads", "small-stacks"])
def test_a_threaded_program_is_entered_twice_and_goes_on(tmp_path, way):
    program = compiled(tmp_path, name="live_threads.c")
    with started(program, way, stdin=subprocess.PIPE, bufsize=1) as process:
        for each in range(2):
            done = attach(process, tmp_path / f"run{each}", 0.3)
            assert_answers(process, "request\n")
            assert done.returncode == 0, done.stderr


def test_a_process_whose_main_thread_has_ended_is_refused(tmp_path):
    program = compiled(tmp_path, name="live_threads.c")
    with started(program, "headless", stdin=subprocess.PIPE, bufsize=1) as process:
        done = attach(process, tmp_path / "run", 1)
        assert_answers(process, "request\n")
    assert "its main thread has ended" in " ".join(done.stderr.split())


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


def assert_refused_untouched(process, done, words):
    assert (done.returncode, process.poll()) == (2, None)
    assert words in " ".join(done.stderr.split())
    assert "libleakhunt" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("way", "words"), [("seccomp", "has a seccomp filter"), ("traced", "is already traced by")]
)
def test_a_guarded_process_is_refused_untouched(tmp_path, way, words):
    with started(compiled(tmp_path, name="live_native.c"), way) as process:
        assert_refused_untouched(process, attach(process, tmp_path / "run", 1), words)


def test_a_process_that_may_not_be_traced_is_refused_untouched(tmp_path):
    unprivileged = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.getuid() == 0)
    with started(compiled(tmp_path, name="live_native.c"), "undumpable") as process:
        command = [*unprivileged, LEAKHUNT, "attach", str(process.pid), "--probe"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
        assert (done.returncode, process.poll()) == (2, None)
    assert "ermission" in done.stderr


@each_allocator
def test_a_native_programs_leak_is_named_as_lost(tmp_path, allocator):
    variables = os.environ | {"LD_PRELOAD": str(find_allocator(allocator).library or "")}
    with started(compiled(tmp_path, "-g", name="live_native.c"), "leak", env=variables) as process:
        attach(process, tmp_path / "run", 4)
        assert process.poll() is None
    run = first_run(tmp_path / "run")
    (finding,) = run["findings"]
    assert (run["allocator"], finding["retention"]) == (allocator, "lost")
    assert "lose_a_copy" in [frame["function"] for frame in finding["stack"]]


def test_a_program_with_its_own_malloc_still_frees_what_strdup_gives_it(tmp_path):
    with started(compiled(tmp_path, "-DOWN_MALLOC", name="live_native.c"), "leak") as process:
        attach(process, tmp_path / "run", 1)
        assert process.poll() is None
    assert first_run(tmp_path / "run")["verdict"] not in ("clean", "bounded")


@pytest.mark.long
def test_a_service_in_namespaces_of_its_own_is_entered(tmp_path):
    apart = [
        "unshare",
        "--map-root-user",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    script = f'mount -t tmpfs none /dev/shm && exec "{sys.executable}" "{LOOP}" python'
    with started(*apart, "sh", "-c", script) as process:
        (service,) = psutil.Process(process.pid).children()
        printed = attach(service, tmp_path / "run", 8).stdout
        assert process.poll() is None
    assert f"live_loop.py:{line_of('# python leak')}" in printed
    assert "__main__.KEPT" in printed


@pytest.mark.long
def test_the_route_that_leaks_is_named_in_a_forked_worker(tmp_path, free_port):
    server = [
        sys.executable,
        "-m",
        "gunicorn",
        "--no-control-socket",
        "-b",
        f"127.0.0.1:{free_port}",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started(*server, "--chdir", PROGRAMS, "live_routes:app") as process:
        command = [LEAKHUNT, "attach", str(process.pid), "--probe", "--duration=10s"]
        with subprocess.Popen([*command, "--out", tmp_path / "run"]) as attacher:
            while attacher.poll() is None:
                for route in ("keeps", "forgets"):
                    assert opener.open(f"http://127.0.0.1:{free_port}/{route}").read() == b"done"
                time.sleep(0.01)
        process.terminate()
        assert process.wait() == 0
    printed = leakhunt("report", tmp_path / "run").stdout
    assert ("GET /keeps" in printed, "GET /forgets" in printed) == (True, False)
