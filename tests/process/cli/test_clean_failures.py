"""Tight limits, many descriptors and early signals give a documented status and no traceback."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mishaps import ENDING, LEAKHUNT, names_the_leak, started

import leakhunt
from leakhunt._internal.cli.output import ForgivingFile
from leakhunt._internal.sources.cgroup import read_cgroup

CONSOLE_SCRIPT = (str(Path(sys.executable).with_name("leakhunt")),)
# Acts when the named module is first imported. In a finalizer, Python swallows any exception.
ON_IMPORT = """
import os, signal, sys
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def act(event, arguments):
    if event == "import" and arguments[0] == {module!r} and "leakhunt" in sys.modules:
        {action}
sys.addaudithook(act)
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clean.py").write_text("def step(state, i):\n    pass\n")


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("many_descriptors")
def test_the_api_works_with_many_descriptors_open():
    Path("plan.toml").write_text(f'iterations = 2000\nscenarios = ["{ENDING}"]')
    assert leakhunt.soak(ENDING, iterations=2000).verdict == "leak"
    assert leakhunt.gate("plan.toml").exit_status == 1
    Path("failing.py").write_text("def step(state, i):\n    raise KeyError('timed')\n")
    assert leakhunt.compare("clean.py", "failing.py").exit_status == 3


def test_a_command_inherits_many_descriptors(many_descriptors):
    command = [*LEAKHUNT, "run", "--json", "--", sys.executable, ENDING, "root"]
    environment = os.environ | {"ITERATIONS": "2000"}
    output = subprocess.check_output(command, pass_fds=many_descriptors, env=environment)
    assert names_the_leak(json.loads(output))


@pytest.mark.usefixtures("many_descriptors")
def test_a_full_stream_with_a_high_number_is_waited_for():
    with subprocess.Popen(["wc", "-c"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        os.set_blocking(reader.stdin.fileno(), False)
        stream = ForgivingFile(reader.stdin.fileno(), "w", closefd=False)
        written = sum(stream.write(bytes(1 << 20)) for _ in range(200))
        assert int(reader.communicate()[0]) == written


def run_with_import_hook(module, action, *arguments, entry=LEAKHUNT):
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(ON_IMPORT.format(module=module, action=action))
    return subprocess.run(
        [*entry, *arguments],
        env=os.environ | {"PYTHONPATH": "hook"},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("entry", [CONSOLE_SCRIPT, LEAKHUNT], ids=["script", "module"])
@pytest.mark.parametrize(
    ("module", "action"),
    [
        ("leakhunt._internal.errors", "signal.raise_signal(signal.SIGTERM)"),
        ("numpy", "signal.raise_signal(signal.SIGINT)"),
        ("click", "Finalized()"),
        ("leakhunt._internal.cli.soak", "signal.raise_signal(signal.SIGHUP)"),
    ],
)
def test_a_signal_during_the_imports_exits_130_in_silence(entry, module, action):
    done = run_with_import_hook(module, action, "gate", "clean.py", entry=entry)
    assert (done.returncode, done.stderr) == (130, "")


def run_with_command_replaced(body):
    source = f"""{ON_IMPORT.format(module="", action="pass")}
import threading, time
from leakhunt._internal.cli import main as _main
from leakhunt.__main__ import main
def command_line(**_):
    {body}
_main.command_line = command_line
main()
"""
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("Finalized(); time.sleep(60)", 130, ""),
        ("try: signal.raise_signal(2)\n    finally: import gone", 130, ""),
        ("bytes(1 << 60)", 5, "ran out of memory"),
        ("threading.stack_size(1 << 60); threading.Thread().start()", 5, "not start a thread"),
        ("import gone", 5, "Reinstall leakhunt"),
    ],
    ids=["swallowed", "disguised", "memory", "thread", "import"],
)
def test_a_mishap_inside_a_command_is_explained(body, status, words):
    done = run_with_command_replaced(body)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_broken_installation_is_not_a_leak():
    done = run_with_import_hook("msgspec", "raise ImportError('no msgspec')", "gate", "clean.py")
    assert (done.returncode, "Traceback" in done.stderr) == (5, False)
    assert "no msgspec" in done.stderr
    assert "reinstall" in done.stderr


@pytest.mark.parametrize(
    "limit", [*(f"-v {kib}" for kib in (30_000, 100_000, 150_000, 200_000, 230_000)), "-d 50000"]
)
def test_under_a_tight_limit_it_passes_or_names_the_limit(limit):
    before = ("sh", "-c", f'ulimit {limit}; exec "$@"', "sh")
    with started(".", "gate", "clean.py", "--iterations", 2000, before=before) as process:
        _, errors = process.communicate(timeout=120)
    flag, kib = limit.split()
    assert "Traceback" not in errors
    # Where it begins to fit depends on the builds of Python and numpy.
    if process.returncode or int(kib) <= 100_000:
        assert (process.returncode, f"`ulimit {flag}` is {kib}" in errors) == (5, True), errors


@pytest.mark.parametrize("given", [{}, {"OPENBLAS_NUM_THREADS": "7"}])
def test_under_a_limit_with_room_it_works_and_hands_on_the_environment(monkeypatch, given):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    before = ("sh", "-c", 'ulimit -v 500000; exec "$@"', "sh")
    command = ("sh", "-c", "echo $OPENBLAS_NUM_THREADS")
    with started(".", "run", "--", *command, before=before, **given) as process:
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, output.split()) == (0, list(given.values())), errors


def test_with_sigchld_ignored_it_still_learns_how_the_scenario_ended(tmp_path):
    (tmp_path / "exits.py").write_text("import os\ndef step(state, i): os._exit(7)")
    done = subprocess.run(
        [*LEAKHUNT, "gate", tmp_path / "exits.py", "--iterations", "1"],
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "with status 7" in done.stdout) == (3, True)


@pytest.mark.parametrize(("is_ancestor_mounted", "charge"), [(False, 10), (True, 900)])
def test_the_limit_of_a_version_1_ancestor_applies(tmp_path, is_ancestor_mounted, charge):
    """On Fargate the limit is the task's, and only the container's own group is mounted."""
    unlimited = 9223372036854771712
    groups = {"task/app": (10, unlimited), "task": (900, 1000)}
    for name, (usage, limit) in (groups if is_ancestor_mounted else {"": (10, unlimited)}).items():
        folder = tmp_path / "sys/fs/cgroup/memory" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "memory.usage_in_bytes").write_text(f"{usage}\n")
        (folder / "memory.limit_in_bytes").write_text(f"{limit}\n")
        (folder / "memory.stat").write_text("hierarchical_memory_limit 1000\ntotal_cache 4\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("4:memory:/task/app\n0::/\n")
    reading = read_cgroup(tmp_path)
    assert (reading.limit, reading.charge, reading.page_cache) == (1000, charge, 4)
