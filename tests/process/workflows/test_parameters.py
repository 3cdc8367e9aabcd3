"""A scenario's parameters, and scenarios that are found by name."""

import json
from pathlib import Path

import pytest

import leakhunt
from leakhunt._internal.agent.parameters import ParameterError, convert_parameters
from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.gate.plan import read_plan
from leakhunt._internal.workflows.loading.scenarios import locate_scenario

DEFAULTS = {"count": 1, "share": 0.5, "is_on": True, "text": None, "sizes": (1, 2), "table": {}}
SCENARIO = """
    import sys
    PARAMS = {
        "leak_bytes": 0,  # lost in each step
        "api_key": None,  # never stored
        "mode": "fast",  # or careful
    }
    def setup():
        print(PARAMS)
        if PARAMS["leak_bytes"] < 0:
            sys.exit("That is too few.")
    def step(state, i):
        if PARAMS["leak_bytes"]:
            faults.allocate(PARAMS["leak_bytes"], 0)
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_value_takes_the_type_of_its_default():
    given = {"count": "3", "share": "1", "is-on": "Off", "text": "7", "sizes": "4, 5"}
    found = convert_parameters("it", DEFAULTS, given)
    assert repr(list(found.values())) == "[3, 1.0, False, '7', (4, 5)]"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuont", r"Did you mean count\?"),
        ("count", "a whole number"),
        ("is_on", "true or false"),
        ("sizes", "commas between them"),
        ("table", "cannot be set"),
    ],
)
def test_a_wrong_parameter_is_named(name, message):
    with pytest.raises(ParameterError, match=message):
        convert_parameters("it", DEFAULTS, {name: "1.5"})


def test_parameters_reach_the_scenario_and_its_command_but_secrets_do_not(write_scenario, cli):
    given = ("--param", "leak_bytes=64", "--param", "api_key=hunter22", "--param", "mode=careful")
    done = cli("soak", write_scenario(SCENARIO), *given, "--iterations=1000", "--out=run", "--json")
    assert json.loads(done.stdout)["runs"][0]["findings"][0]["per_iteration"] == pytest.approx(
        64, rel=0.1
    )
    stored = b"".join(each.read_bytes() for each in Path("run").rglob("*") if each.is_file())
    assert b"mode=careful" in stored
    assert b"hunter22" not in stored


def test_only_a_scenario_that_was_given_parameters_refuses_them(write_scenario):
    with pytest.raises(UsageError, match=r"^That is too few\.$"):
        leakhunt.soak(write_scenario(SCENARIO), param={"leak_bytes": -1}, out="run")
    assert not Path("run").exists()
    assert leakhunt.soak(write_scenario(SCENARIO.replace(": 0,", ": -1,"))).exit_status == 3


def test_defaults_that_are_computed_are_checked_in_the_target(write_scenario):
    with pytest.raises(UsageError, match="Did you mean mode"):
        leakhunt.soak(write_scenario(SCENARIO.replace(": 0,", ": int(),")), param={"mod": "x"})


def test_a_plan_adds_parameters_up_and_finds_paths_beside_itself(write_scenario):
    Path("ci").mkdir()
    Path("ci/key.txt").touch()
    write_scenario(SCENARIO, "ci/it.py")
    plan = Path("ci/plan.toml")
    plan.write_text(
        'param = {mode = "slow", leak_bytes = 1}\n'
        '[[scenarios]]\nscenario = "it.py"\nparam = {api_key = "key.txt"}'
    )
    (cell,) = read_plan(plan, {"parameters": {"leak_bytes": "2"}}, {}, print).cells
    assert cell.options.parameters == {"mode": "slow", "leak_bytes": "2", "api_key": "ci/key.txt"}
    with pytest.raises(UsageError, match=r"plan\.toml:2: it: .*Did you mean mode"):
        read_plan(plan, {"parameters": {"made": "2"}}, {}, print)


def test_a_module_of_the_users_wins_over_a_ready_made_scenario():
    def found(name, **environment):
        return locate_scenario(name, None, None, environment).is_ready_made

    Path("onnx_model").mkdir()
    assert found("onnx_model")
    Path("onnx_model").rename("lib")
    Path("lib/onnx_model.py").touch()
    assert not found("onnx_model", PYTHONPATH="lib")
    Path("onnx_model.py").touch()
    assert not found("onnx_model")
    assert found("onnx-model")


def test_scenarios_are_listed_and_described(cli):
    assert "Does an ONNX model leak" in cli("scenarios").stdout
    shown = cli("scenarios", "onnx-model").stdout
    assert "how many sets of inputs" in shown
    assert Path(shown.rpartition("File: ")[2].strip()).is_file()
