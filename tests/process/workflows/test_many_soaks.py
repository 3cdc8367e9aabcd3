"""Cells side by side, resuming, the files that a cell rests on, and timings under contention."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace as replace_fields

from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.judge.gate.gate import apply_gate
from leakhunt._internal.model.recording import Run
from leakhunt._internal.verdict.run import judge_run


def test_a_plan_is_soaked_side_by_side_resumed_and_drawn_again(cli, write_scenario, tmp_path):
    cores = "import os\ndef setup(): print('cores', os.sched_getaffinity(0))\n"
    write_scenario(f"{cores}def step(state, i): pass", "a.py")
    write_scenario(f"{cores}def step(state, i): faults.allocate(64, 0)", "b.py")
    write_scenario("no_step = 1", "c.py")
    (tmp_path / "plan.toml").write_text('iterations = 600\nscenarios = ["a.py", "b.py", "c.py"]')
    first = cli("soak", "plan.toml", "--jobs", "2")
    assert first.returncode == 2
    for words in ("a +clean", "b +leak", "c.py has no `step`", "at the same time in 2 of 3 cells"):
        assert re.search(words, first.stdout)
    (folder,) = tmp_path.glob("leakhunt-runs/*")
    one, other = (
        set(re.findall(r"\d+", log.read_text())) for log in folder.glob("cells/*/*/*/*/output.log")
    )
    assert one.isdisjoint(other)

    write_scenario("def step(state, i): pass", "b.py")
    shutil.copy(tmp_path / "b.py", tmp_path / "c.py")
    second = cli("soak", "plan.toml", "--resume", "--json")
    assert re.findall(r"(\w) under system: clean, from the earlier run", second.stderr) == ["a"]
    result = json.loads(second.stdout)
    assert (second.returncode, result["verdict"], result["gate"]) == (0, "clean", None)
    assert [run["contended"] for run in result["runs"]] == [True, False, False]

    assert cli("report", folder, "--output", "pages/grid.html").returncode == 0
    links = re.findall(r'href="(.*?report.html)"', (tmp_path / "pages/grid.html").read_text())
    pages = [(tmp_path / "pages" / link).read_text() for link in links]
    assert ["while other soaks ran" in page for page in pages] == [True, False, False]


def test_no_budget_and_no_choice_rests_on_contended_timings(soak_outcome):
    run = soak_outcome("def step(state, i): pass", iterations=600).run
    (alone,) = run.recordings
    crowded = replace_fields(alone, is_contended=True)

    def status(recording, allowed):
        result = judge_run(Run(run.manifest, [recording]))
        return apply_gate(result, Budgets(p99_seconds={"step": allowed})).exit_status

    assert [status(alone, 1e-12), status(crowded, 1e-12), status(crowded, 60)] == [1, 4, 0]
    raised = {
        name: [each + 2**30 for each in getattr(alone.history, name)]
        for name in ("rss", "rss_anonymous")
    }
    history = replace_fields(alone.history, **raised)
    fat = replace_fields(alone, history=history)
    for lean, words in (
        (alone, "times the throughput"),
        (crowded, "Other soaks ran meanwhile, so speeds were not compared"),
        (replace_fields(alone, host="far"), "on several machines"),
    ):
        recordings = [fat, replace_fields(lean, allocator="jemalloc")]
        choice = judge_run(Run(run.manifest, recordings)).allocators
        assert choice.winner == "jemalloc"
        assert words in choice.summary


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--send", "absent"), "absent does not exist"),
        (("--scheduler", " "), "--scheduler is empty"),
    ],
)
def test_wrong_options(cli, arguments, words):
    done = cli("soak", "s.py", *arguments)
    assert done.returncode == 2
    assert words in done.stderr


def test_a_cell_that_could_not_start_keeps_its_exit_status(cli, write_scenario, fault_library):
    scenario = write_scenario("def step(state, i): ...")
    allocators = ("--allocator", "system", "--allocator", fault_library)
    done = cli("gate", scenario, *allocators, "--iterations", 500, "--resume", "--out", "out")
    assert done.returncode == 2
    assert "did not take over" in done.stdout
