"""Plans: how they are read, and what gating one leaves."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from places import ROOT

from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.gate.plan import find_plan, read_plan

STORED = ROOT / "tests/stored/gate-1"  # as users have committed them: never regenerated


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "a.py").write_text("def step(state, i): pass")

    def write(text, name="plan.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_a_stored_plan_with_its_suppressions_and_baseline(cli, tmp_path):
    done = cli("gate", STORED / "plan.toml", "--out", "out", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0, result["gate"]
    assert result == json.loads((tmp_path / "out/result.json").read_text())
    folders = [cell["folder"] for cell in result["cells"]]
    assert folders == ["cells/service/system", "cells/service/jemalloc", "cells/timed/system"]
    links = re.findall(r'href="(cells.*?)"', (tmp_path / "out/report.html").read_text())
    assert links == [f"{folder}/report.html" for folder in folders]
    assert all("Suppressed by" in (tmp_path / "out" / link).read_text() for link in links)
    warnings = [each for each in result["gate"]["checks"] if each["outcome"] == "warning"]
    names = [each["name"] for each in warnings]
    assert names == [*["suppressed", "known"] * 3, "unused-suppression"]
    assert warnings[-1]["rule"] == "leak:libgone*.so"
    assert cli("gate", "out/cells/timed/system", "--baseline", "out").returncode == 0
    worse = cli("gate", STORED / "plan.toml", "--env", "OWN_BYTES=96", "--allocator", "system")
    assert worse.returncode == 1
    assert "Leaks 48 B an iteration more at service.py:13" in worse.stdout


def test_one_failing_scenario_does_not_sink_the_rest(cli, plan, tmp_path):
    (tmp_path / "raises.py").write_text("def step(state, i): 1 / (i - 5)")
    (tmp_path / "empty.py").write_text("")
    scenarios = 'scenarios = ["raises.py", "empty.py", "a.py"]'
    plan(f"[project]\nname = 'x'\n[tool.leakhunt]\niterations = 200\n{scenarios}", "pyproject.toml")
    done = cli("gate", "--junit", "leaks.xml", "--out", "out")
    assert (done.returncode, "1 of 3 passed" in done.stdout) == (2, True)
    cells = json.loads((tmp_path / "out/result.json").read_text())["cells"]
    assert [cell["exit_status"] for cell in cells] == [3, 2, 0]
    raises, empty, clean = ElementTree.parse(tmp_path / "leaks.xml").getroot()
    assert "ZeroDivisionError: division by zero" in raises.find(".//error").text
    assert "has no `step`" in empty.find(".//error").text
    assert (clean.get("name"), clean.get("errors")) == ("leakhunt a", "0")
    assert "already holds" in cli("gate", "--out", "out").stderr


def test_an_interrupted_plan_keeps_what_it_did_and_starts_no_more(plan, tmp_path):
    entries = [f'{{scenario = "a.py", name = "{name}", duration = "1m"}}' for name in "bc"]
    path = plan(f'scenarios = [{{scenario = "a.py", iterations = 200}}, {", ".join(entries)}]')
    command = [sys.executable, "-m", "leakhunt", "gate", path, "--json", "--out", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"[2/3]"))
        process.send_signal(signal.SIGTERM)
        cells = json.loads(process.communicate(timeout=50)[0])["cells"]
    assert process.returncode == 130
    assert (cells[0]["exit_status"], cells[2]["folder"]) == (0, None)


def test_flags_win_over_entries_and_entries_over_defaults(plan):
    path = plan("""
        iterations = "10k"
        max-leak = "1MiB/h"
        max_p99 = ["infer=1s"]
        env = {A = 1, B = 1}
        threads = 2
        [[scenarios]]
        scenario = "a.py"
        duration = "1m"
        max_leak = 64
        max_p99.step = "2s"
        env.B = "2"
        threads = 3
    """)
    (cell,) = read_plan(path, {"threads": 1, "environment": {"C": "3"}}, {}, print).cells
    options, budgets = cell.options, cell.budgets
    assert (options.iterations, options.duration_seconds, options.threads) == (None, 60, 1)
    assert options.scenario == str(path.with_name("a.py"))
    assert options.environment == {"A": "1", "B": "2", "C": "3"}
    assert (budgets.leak_bytes_per_iteration, budgets.leak_bytes_per_hour) == (64, None)
    assert budgets.p99_seconds == {"infer": 1, "step": 2}


ENTRY = '[[scenarios]]\nscenario = "a.py"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            f"# max_leek = 1\nmax_leek = 1\n{ENTRY}",
            ":2: max_leek is an unknown key. Did you mean max_leak?",
        ),
        (
            f"{ENTRY}{ENTRY}name = 'b'\niteratons = 5",
            ":6: iteratons is an unknown key. Did you mean iterations?",
        ),
        (
            'scenarios = [\n"a.py",\n{scenario = "a.py", nmae = "b"},\n]',
            ":3: nmae is an unknown key",
        ),
        (
            '[[scenario]]\nscenario = "a.py"',
            ":1: scenario is an unknown key. Did you mean scenarios?",
        ),
        (f"{ENTRY}max_peak = '2G'", ":3: max_peak: '2G' is ambiguous"),
        (f"{ENTRY}duration = 60", ":3: duration: '60' has no unit"),
        (f"{ENTRY}memray = 'yes'", ":3: memray: 'yes' is neither true nor false"),
        (f"{ENTRY}iterations = 5\nduration = '1m'", ":4: Give either"),
        (f"{ENTRY}threads = 0", ":3: threads: '0' is out of range"),
        (f"{ENTRY}allocator = 'jemaloc'", "Did you mean jemalloc?"),
        (f"{ENTRY}python = 'venv/bin/python'", "There is no interpreter"),
        (f"{ENTRY}out = 'x'", ":3: out is not part of a plan"),
        (f"{ENTRY}{ENTRY}", ":3: Two entries are named a"),
        (f"{ENTRY}[[scenarios]]\nname = 'b'", ":3: This entry has no scenario"),
        ('\nscenarios = ["a.py", "b.py"]', "b.py does not exist"),
        (f"allocator = 'a'\nallocators = 'b'\n{ENTRY}", ":2: allocators is the same as allocator"),
        (f"env.A = '''\nthreads = 1\n'''\nthreads = 'x'\n{ENTRY}", ":4: threads"),
        ("threads =\xa02", "(at line 1, column 10). Retype the no-break space"),
        pytest.param("a = " + "[" * 5000, "is not valid TOML", id="nested without end"),
        (f'python = "a\\u0000"\n{ENTRY}', ":1: python: 'a\\x00' holds a null character"),
        ("scenarios = [1]", ":1: scenario must be a text"),
        ("", "needs a list of scenarios"),
        ("format = 2\nnew_key = 1", "upgrade leakhunt"),
        ("[tool.ruff]", "has no [tool.leakhunt]"),
        ("scenarios = [", "is not valid TOML"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_line(plan, text, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        read_plan(plan(text), {}, {}, print)


def test_a_renamed_entry_finds_its_baseline_by_its_file(plan):
    text = f'baseline = "{STORED}/baseline.json"\n[[scenarios]]\nscenario = "%s"\nname = "renamed"'
    for scenario, is_known in ((STORED / "service.py", True), ("a.py", False)):
        (cell,) = read_plan(plan(text % scenario), {}, {}, print).cells
        assert bool(cell.budgets.baseline) == is_known


def test_the_plan_that_init_writes_is_found_first(plan, tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    for name in ("pyproject.toml", "leakhunt.toml"):
        plan("", name)
        assert str(find_plan()) == f"../{name}"


def test_two_libraries_never_share_a_cell(plan, tmp_path):
    for name in ("a b.so", "a:b.so"):
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match="would share cells/a/"):
        read_plan(plan(f'{ENTRY}allocators = ["a b.so", "a:b.so"]'), {}, {}, print)


def test_the_plans_of_this_project_and_its_manual_are_valid(plan, tmp_path, monkeypatch):
    assert len(read_plan(ROOT / "soak/pull-request.toml", {}, {}, print).cells) == 4
    assert len(read_plan(ROOT / "soak/nightly.toml", {}, {}, print).cells) == 26
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    for name in ("embed.py", "rerank.py", "known.supp"):
        (tmp_path / name).touch()
    (tmp_path / "traffic.jsonl").write_text('{"path": "/"}')
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert len(read_plan(plan(example), {}, {}, print).cells) == 5
