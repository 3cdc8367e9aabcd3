"""The public Python functions."""

import json
import subprocess
import sys

import pytest

import leakhunt

LEAKY = "def step(state, i):\n    faults.allocate(100, 0)  # <b>"


def test_soak_then_load_and_gate(write_scenario, tmp_path):
    result = leakhunt.soak(write_scenario(LEAKY), iterations=2000, out=tmp_path / "run")
    (finding,) = result.findings
    assert (result.verdict, result.exit_status, finding.place.line) == ("leak", 0, 3)
    assert finding.per_iteration == pytest.approx(100, rel=0.05)
    assert result.to_dict() == json.loads((result.folder / "result.json").read_text())
    assert "scenario.py:3" in str(result)
    assert "# &lt;b&gt;" in result._repr_html_()
    for path in (result.folder, result.folder / "result.json"):
        assert leakhunt.load(path).runs == result.runs
    failed = leakhunt.gate(result.folder)
    assert (bool(failed), failed.exit_status, failed.checks[0].outcome) == (False, 1, "failed")
    assert leakhunt.gate(result.folder, max_leak="1KiB", max_peak=2**31)


def test_a_plan_and_a_workload_that_fails(write_scenario, tmp_path):
    write_scenario("def step(state, i):\n    1 / 0")
    (tmp_path / "plan.toml").write_text('[[scenarios]]\nscenario = "scenario.py"')
    result = leakhunt.gate(tmp_path / "plan.toml", iterations=100, out=tmp_path / "out")
    assert (result.passed, result.exit_status, result.runs[0].status) == (False, 3, "failed")
    assert leakhunt.load(tmp_path / "out").runs == result.runs


def test_compare(write_scenario, tmp_path):
    scenario = write_scenario("""
        import os
        def step(state, i):
            sum(range(int(os.environ["WORK"])))
    """)
    result = leakhunt.compare(
        scenario,
        env={"WORK": 2000},
        new_settings={"env": {"WORK": 8000}},
        iterations=600,
        out=tmp_path / "out",
    )
    assert (result.verdict, result.exit_status) == ("regression", 1)
    assert next(each.outcome for each in result.metrics if each.stage == "step") == "worse"
    assert "<table" in result._repr_html_()
    assert result.summary[:30] in str(result)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: leakhunt.soak("app.py", iteratons=5), "Did you mean iterations"),
        (lambda: leakhunt.gate("app.py", max_leak="5G"), "max_leak: .* ambiguous"),
        (lambda: leakhunt.soak(print), "fresh process"),
        (lambda: leakhunt.compare("app.py", margin=0.05), "like 5%"),
        (lambda: leakhunt.soak("app.py", out=5), "Give a path"),
        (lambda: leakhunt.compare("app.py", new_settings="jemalloc"), "as a dict"),
        (lambda: leakhunt.load("nowhere"), "does not exist"),
    ],
)
def test_wrong_input(call, words):
    with pytest.raises(leakhunt.UsageError, match=words):
        call()


def test_a_callers_mistakes_show_in_its_type_checker(tmp_path):
    (tmp_path / "use.py").write_text(
        "import leakhunt\n"
        "rate: float | None = leakhunt.gate('a.py', max_leak='1B').findings[0].per_iteration\n"
        "leakhunt.soak('a.py', max_leak='1B')\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "use.py"],
        capture_output=True,
        text=True,
        check=False,
    )
    errors = [line for line in checked.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 1
    assert 'use.py:3: error: Unexpected keyword argument "max_leak"' in errors[0]
