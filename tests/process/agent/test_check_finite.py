"""--check-finite: what it finds in a value, and what a soak makes of that."""

import json

import pytest

from leakhunt._internal.judge.gate.gate import Budgets, apply_gate

PIPELINE = """
    def preprocess(state, i):
        return i

    {kind} infer(state, x):
        return dict(logits=[1.0, float("nan") if x >= 700 else 2.0])

    def postprocess(state, y):
        return sum(y["logits"])
    """


@pytest.mark.parametrize(("kind", "threads"), [("async def", 1), ("def", 3)])
def test_the_first_iteration_and_stage_are_named(soak, kind, threads):
    run = soak(PIPELINE.format(kind=kind), 2000, check_finite=True, threads=threads)
    first = run.finiteness.first
    assert (first.iteration, first.stage, first.where) == (700, "infer", "result['logits'][1]")
    assert (run.finiteness.checked, run.finiteness.not_finite) == (4000, 2600)
    assert (run.iterations, run.verdict) == (2000, "clean")
    assert [each.stage for each in run.latency] == ["preprocess", "infer", "postprocess"]


def test_it_fails_the_gate_and_is_in_every_report(tmp_path, write_scenario, cli):
    scenario = write_scenario(PIPELINE.format(kind="def"))
    soaked = cli("soak", scenario, "--check-finite", "--iterations", 1000, "--out", "run")
    assert soaked.returncode == 0
    markdown = cli("report", "run", "--format", "markdown").stdout
    page = (tmp_path / "run/report.html").read_text()
    for text in (soaked.stdout, markdown, page.partition("Bug report")[0]):
        assert "At iteration 700, in infer" in text
    gated = cli("gate", "run", "--json")
    checks = {each["name"]: each["outcome"] for each in json.loads(gated.stdout)["gate"]["checks"]}
    assert (gated.returncode, checks) == (1, {"leak": "passed", "finite": "failed"})


@pytest.mark.parametrize(("result", "exit_status"), [("0.5", 0), ("[i, 'text']", 4)])
def test_a_gate_passes_only_if_something_was_checked(soak_outcome, result, exit_status):
    outcome = soak_outcome(f"def step(state, i):\n    return {result}", 1000, check_finite=True)
    assert apply_gate(outcome.result, Budgets()).exit_status == exit_status


def test_the_check_is_outside_the_stage(soak_outcome):
    source = """
        class Costly:
            def numpy(self):
                faults.allocate(1 << 16, 0)
                return 1.0

        def step(state, i):
            return Costly()
        """
    (run,) = soak_outcome(source, 200, check_finite=True).result.runs
    assert [finding.stage for finding in run.findings] == [None]
    assert [(each.stage, each.count <= 200) for each in run.latency] == [("step", True)]


def test_a_bad_number_outlives_the_crash_that_it_causes(soak_outcome):
    source = PIPELINE.format(kind="def").replace(
        'sum(y["logits"])', 'y["logits"][1] == 2 or ctypes.CDLL(None)._exit(9)'
    )
    (run,) = soak_outcome(source, 1000, check_finite=True).result.runs
    assert (run.status, run.finiteness.first.iteration) == ("crashed", 700)


@pytest.mark.parametrize(("keeps_private", "key"), [(False, "<str>"), (True, "'ann@example.org'")])
def test_a_key_from_data_is_stored_only_if_the_user_asks(soak, keeps_private, key):
    source = """
        def step(state, i):
            return {"users": {"@".join(["ann", "example.org"]): [float("nan")]}}
    """
    run = soak(source, 100, check_finite=True, keeps_private=keeps_private)
    assert run.finiteness.first.where == f"result['users'][{key}][0]"
