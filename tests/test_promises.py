"""The project as it is installed, and what it promises to keep."""

import dataclasses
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
    "--memory-limit --stall-timeout --tracemalloc --memray --out --json --input --check-finite "
    "--jobs --scheduler --send --resume "
    "--metrics-port --param"
)
TRAFFIC_FLAGS = "--url --method --header --concurrency --ready-timeout"
SIDE_FLAGS = " ".join(
    f"--{side}{name}"
    for side in ("", "base-", "new-")
    for name in ("python", "allocator", "threads", "env", "param", "with")
)
PROMISED_FLAGS = {
    "soak": SOAK_FLAGS,
    "gate": f"{SOAK_FLAGS} {TRAFFIC_FLAGS} --max-leak --max-peak --junit --max-steady --max-fds "
    "--max-threads --max-p99 --suppressions --baseline --max-gpu",
    "run": f"{TRAFFIC_FLAGS} --allocator --iterations --duration --warmup --env --memory-limit "
    "--input --out --json --metrics-port",
    "attach": "--duration --memray --out --json",
    "compare": f"{SIDE_FLAGS} --margin --pairs --iterations --warmup --cores --one-at-a-time "
    "--stall-timeout --out --json",
    "bisect": "--package --good --bad --with -r --max-peak --python --allocator --out --json "
    "--iterations --duration --warmup --threads --env --input --memory-limit --stall-timeout "
    "--param",
    "demo": "--leak --iterations --out --json",
    "report": "--format --output --against --against-process --process --view --unit "
    "--timeline --schema",
    "scenarios": "",
    "init": "",
    "doctor": "--python",
    "allocators": "",
}
PROMISED_NAMES = "__version__ soak gate compare load mark dask_setup LeakhuntError UsageError"
PROMISED_FIELDS = {
    "Result": "verdict exit_status folder runs",
    "GateResult": "verdict exit_status folder runs passed checks",
    "Comparison": "verdict exit_status folder summary metrics",
    "Run": "allocator pid status verdict summary iterations peak_rss steady_rss findings",
    "Finding": "kind per_iteration interval per_hour stage place stack holder advice",
    "Frame": "function file line library",
    "Check": "allocator name outcome message allowed measured",
    "Metric": "name stage base new outcome interval",
}


def test_the_public_surface_is_deliberate():
    assert set(leakhunt.__all__) == {*PROMISED_NAMES.split(), *PROMISED_FIELDS}
    assert all(getattr(leakhunt, name) for name in leakhunt.__all__)
    for name, promised in PROMISED_FIELDS.items():
        fields = {each.name for each in dataclasses.fields(getattr(leakhunt, name))}
        assert {each for each in fields if each[0] != "_"} == set(promised.split())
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
