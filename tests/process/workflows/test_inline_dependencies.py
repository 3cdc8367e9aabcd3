"""The environments of scenarios that declare what they need."""

import sys
from pathlib import Path

import pytest
from get_pythons import link_for
from package_index import isolate_settings, write_wheel

import leakhunt
from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.requirements import Requirements
from leakhunt._internal.workflows.loading.scenario_python import interpreter_for, read_needs
from leakhunt._internal.workflows.loading.scenarios import Located

BODY = """
import lib, other
PARAMS = {"side": ""}
def setup():
    print("has", lib.VERSION, other.VERSION, PARAMS["side"])
def step(state, i): ...
"""


@pytest.fixture(autouse=True)
def _index(tmp_path, monkeypatch):
    isolate_settings(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    # uv asks every Python on the path for its version.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3.13").symlink_to(link_for("3.13"))
    (tmp_path / "bin/python3.12").symlink_to(link_for("3.12"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    for name in ("lib", "other"):
        for version in (1, 2):
            write_wheel(tmp_path / "wheels", name, version, f"VERSION = {version}")


def declare(*lines, is_ready_made=False):
    block = "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))
    Path("it.py").write_text(block + BODY)
    return Located("it.py", None, is_ready_made)


def test_an_environment_is_built_once_and_then_found_without_uv(monkeypatch):
    scenario, said = declare('dependencies = ["lib<2", "other"]'), []
    with pytest.raises(UsageError, match="no parameter sid"):
        leakhunt.soak("it.py", param={"sid": 1})
    assert not Path("cache").exists()
    assert leakhunt.soak("it.py", iterations=100, out="run").exit_status == 0
    assert next(Path("run").rglob("*.log")).read_text().startswith("has 1 2")
    monkeypatch.setenv("UV_CONFIG_FILE", "missing, so that uv can do nothing")
    assert interpreter_for(scenario, None, said.append).packages == {"lib": "1", "other": "2"}
    assert said[0].startswith("Using the environment with lib<2, other")
    assert interpreter_for(scenario, sys.executable, print).executable == sys.executable


def test_an_interpreter_that_has_it_all_is_used_as_it_is():
    scenario = declare("""dependencies = ["Click>=8", "absent; os_name == 'nt'"]""")
    assert interpreter_for(scenario, None, pytest.fail).executable == sys.executable


def test_requires_python_chooses_another_interpreter():
    minor = 13 if sys.version_info.minor == 12 else 12
    scenario = declare(f'requires-python = "== 3.{minor}.*"', 'dependencies = ["lib"]')
    found = interpreter_for(scenario, None, print)
    assert (found.version[1], found.packages) == (minor, {"lib": "2"})


@pytest.mark.parametrize(
    "line",
    [
        'dependencies = ["lib==9"]',
        'dependencies = "lib"',
        'requires-python = "<3"',
        'tool.uv.sources.lib = {git = "elsewhere"}',
    ],
)
def test_a_block_that_cannot_be_met_stops_only_a_ready_made_scenario(line):
    said = []
    assert interpreter_for(declare(line), None, said.append).executable == sys.executable
    assert "instead" in said[-1]
    with pytest.raises(UsageError, match="add --python"):
        interpreter_for(declare(line, is_ready_made=True), None, print)


def test_what_is_given_replaces_a_pin_and_keeps_its_extras():
    declare('dependencies = ["Lib[fast]==1", "other<2"]', 'tool.uv.index = [{url = "./own"}]')
    found = read_needs("it.py").under(Requirements(["lib==2"]))
    assert found == Requirements(
        ["other<2", "lib[fast]", "lib==2"], [], ["--extra-index-url ./own"]
    )


def test_compare_takes_a_version_and_parameters_for_each_side(cli):
    declare('dependencies = ["lib==1", "other<2"]')
    sides = ("--new-with", "lib==2", "--param", "side=old", "--new-param", "side=new")
    done = cli("compare", "it.py", *sides, "--pairs=3", "--iterations=200", "--out=out")
    assert "side=new" in done.stdout, done.stderr
    assert Path("out/base.log").read_text() == "has 1 1 old\n"
    assert Path("out/new.log").read_text() == "has 2 1 new\n"
    assert next(Path("out/soaks/new").rglob("*.log")).read_text() == "has 2 1 new\n"


def test_bisect_holds_the_other_dependencies_still(cli):
    declare('dependencies = ["lib==1", "other<2"]')
    ends = ("--package=lib", "--good=1", "--bad=2", "--max-peak=1MiB")
    done = cli("bisect", "it.py", *ends, "--param=side=it", "--iterations=100", "--out=out")
    logs = {each.read_text() for each in Path("out").rglob("*.log")}
    assert "has 2 1 it\n" in logs, done.stderr
