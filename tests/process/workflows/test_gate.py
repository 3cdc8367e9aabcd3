"""The gate: budgets, suppressions and baselines."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest

from leakhunt._internal.cli.main import command_line
from leakhunt._internal.errors import UsageError


def test_a_scenario_and_then_its_saved_run(cli, write_scenario, tmp_path):
    scenario = write_scenario("def step(state, i):\n    faults.allocate(100, 0)")
    done = cli("gate", scenario, "--iterations", 2000, "--out", "run", "--junit", "ci/leaks.xml")
    assert done.returncode == 1
    assert "GATE FAILED" in done.stdout
    failure = ElementTree.parse(tmp_path / "ci/leaks.xml").find(".//failure")
    assert "scenario.py:3" in failure.get("message")
    assert cli("gate", "run", "--max-leak", "1KiB").returncode == 0
    done = cli("gate", "run", "--max-leak", "1KiB", "--max-peak", "1MB", "--json")
    assert done.returncode == 1
    checks = json.loads(done.stdout)["gate"]["checks"]
    assert [(check["name"], check["outcome"]) for check in checks] == [
        ("leak", "passed"),
        ("peak", "failed"),
    ]
    assert cli("gate", "run", "--iterations", 5).returncode == 2


def test_a_byte_budget_does_not_excuse_descriptors(cli, write_scenario):
    scenario = write_scenario("def step(state, i):\n    i % 20 or faults.open_descriptor(0)")
    assert cli("gate", scenario, "--iterations", 2000, "--max-leak", "1MiB").returncode == 1


def test_levels(cli, write_scenario):
    scenario = write_scenario("""
        import threading
        def setup():
            b"x" * (200 << 20)
            for _ in range(5):
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            return [open("/dev/null") for _ in range(20)]
        def step(state, i): pass
    """)
    budgets = ["--max-peak", "150MiB", "--max-steady", "150MiB", "--max-fds", 22]
    done = cli("gate", scenario, "--iterations", 500, *budgets, "--max-threads", 6, "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["gate"]["checks"]}
    assert (checks["peak"]["outcome"], checks["steady"]["outcome"]) == ("failed", "passed")
    assert checks["peak-fds"]["message"] == "Open descriptors reached 23; 22 allowed."
    assert checks["peak-threads"]["message"] == "Threads reached 6; 6 allowed."
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--max-leak", "64B/week", "--max-leak: '64B/week' is not a rate"),
        ("--max-p99", "20ms", "NAME=VALUE, as in infer=20ms"),
        ("--max-p99", "inference=20ms", "Did you mean infer?"),
        ("--suppressions", "absent.supp", "Cannot read absent.supp"),
        ("--suppressions", "scenario.py", "scenario.py:1: "),
        ("--baseline", "scenario.py", "is not a result of leakhunt"),
        ("--baseline", "absent", "does not exist"),
    ],
)
def test_a_wrong_budget_is_refused_before_the_soak(
    monkeypatch, write_scenario, tmp_path, flag, value, words
):
    monkeypatch.chdir(tmp_path)
    arguments = ["gate", str(write_scenario("def step(state, i): pass")), flag, value]
    with pytest.raises(UsageError, match=re.escape(words)):
        command_line(arguments, standalone_mode=False)
    assert not (tmp_path / "leakhunt-runs").exists()


@pytest.mark.long
def test_an_excused_function_does_not_cover_another_on_its_line(cli, write_scenario, tmp_path):
    source = """
        import os
        def step(state, i):
            faults.allocate(1000, 0), faults.allocate_with_new(16, "BOTH" not in os.environ)
    """
    cli("gate", write_scenario(source), "--iterations", 3000, "--out", "one")
    cli("gate", "scenario.py", "--iterations", 3000, "--out", "both", "--env", "BOTH=1")
    (tmp_path / "known.supp").write_text("leak:^allocate$")
    for excuse in (("--suppressions", "known.supp"), ("--baseline", "one/result.json")):
        assert cli("gate", "one", *excuse).returncode == 0
        done = cli("gate", "both", *excuse, "--json")
        counted, excused = json.loads(done.stdout)["gate"]["checks"]
        assert (done.returncode, counted["measured"]) == (1, pytest.approx(16, rel=0.1))
        assert "1,000 B an iteration" in excused["message"]


def test_a_baseline_outlives_a_rebuild_and_an_edit(cli, tmp_path):
    def soak(folder, flags, library, body):
        (tmp_path / folder).mkdir()
        path = tmp_path / folder / library
        source = b"""
            #include <stdlib.h>
            void *volatile last;
            static void grow(int bytes) { last = malloc(bytes); }
            extern "C" void decode(int bytes) { grow(bytes); last = 0; }
        """
        command = ["c++", *flags, "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=source, check=True)
        scenario = tmp_path / folder / "app.py"
        scenario.write_text(f"import ctypes\nlib = ctypes.CDLL({str(path)!r})\n{body}")
        cli("soak", scenario, "--iterations", 2000, "--out", f"{folder}/run")

    soak("old", ["-O0", "-g"], "libx-1.2.so", "def step(_, i):\n  n = 64\n  lib.decode(n)")
    soak(
        "new", ["-O2"], "libx-0badf00d.so", "\n\ndef step(_, i):\n  size = 64\n  lib.decode( size )"
    )
    done = cli("gate", "new/run", "--baseline", "old/run")
    assert (done.returncode, "Known: 64 B an iteration at app.py:7" in done.stdout) == (0, True)
