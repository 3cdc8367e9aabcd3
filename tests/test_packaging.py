"""The project as it is installed, and what it promises to keep."""

import json
import subprocess
import sys
from pathlib import Path

import click

import leakhunt
from leakhunt.cli._main import command_line

ROOT = Path(__file__).parents[1]
SOAK_FLAGS = (
    "--allocator --iterations --duration --warmup --python --threads --repeat --env "
    "--memory-limit --stall-timeout --tracemalloc --memray --out --json"
)
PROMISED_FLAGS = {
    "soak": SOAK_FLAGS,
    "gate": f"{SOAK_FLAGS} --max-leak --max-peak --junit",
    "demo": "--leak --iterations --out --json",
    "report": "--format --output --against --against-process --process --view --unit "
    "--timeline --schema",
    "doctor": "--python",
    "allocators": "",
}


def test_the_public_surface_is_deliberate():
    assert leakhunt.__all__ == ["__version__"]
    assert [path for path in ROOT.glob("leakhunt/**/*.py") if path.name[0] != "_"] == []
    for name, command in command_line.commands.items():
        flags = {each.opts[0] for each in command.params if isinstance(each, click.Option)}
        assert flags == set(PROMISED_FLAGS[name].split())
        assert "Example" in command.epilog


def test_a_wheel_built_from_the_sdist_soaks_outside_the_checkout(tmp_path, write_scenario):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    uv, environment = (sys.executable, "-m", "uv"), tmp_path / "an env é"
    run(*uv, "build", "--python", sys.executable, "--out-dir", "dist", ROOT)
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--python", environment / "bin/python", *tmp_path.glob("dist/*.whl"))
    scenario = write_scenario("def step(state, i):\n    faults.allocate(64, 0)")
    options = ("--iterations", "1000", "--out", "run", "--json")
    result = json.loads(run(environment / "bin/leakhunt", "soak", scenario, *options))
    assert result["runs"][0]["findings"][0]["place"]["line"] == 3
    assert "faults.allocate(64, 0)" in (tmp_path / "run/report.html").read_text()
