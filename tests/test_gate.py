"""The gate's exit statuses."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scripted import leak, record, ring, vocabulary

from leakhunt.analysis._gate import Budgets, apply_gate
from leakhunt.analysis._verdict import judge_run
from leakhunt.record._recording import Manifest, Run

N = 12_000
FADING = vocabulary(N, N, np.random.default_rng(0), size=500)


@pytest.mark.parametrize(
    ("recording", "budgets", "status"),
    [
        (record(N), Budgets(), 0),
        (record(N, ring(N, 3000)), Budgets(), 0),
        (record(N, slack=10**9), Budgets(), 0),
        (record(N, leak(N)), Budgets(), 1),
        (record(N, leak(N)), Budgets(leak_bytes_per_iteration=63), 1),
        (record(N, leak(N)), Budgets(leak_bytes_per_iteration=64), 0),
        (record(N, leak(N), leak(N)), Budgets(leak_bytes_per_iteration=100), 1),
        (record(N, leak(N, period=20)), Budgets(leak_bytes_per_iteration=64), 4),
        (record(N, FADING), Budgets(), 4),
        (record(N, FADING, slack=10**9), Budgets(), 4),
        (record(N, FADING), Budgets(leak_bytes_per_iteration=1000), 0),
        (record(20), Budgets(), 4),
        (record(100), Budgets(leak_bytes_per_iteration=1), 4),
        (record(N, status="crashed"), Budgets(), 3),
        (record(N, leak(N), status="interrupted"), Budgets(), 130),
    ],
)
def test_statuses(recording, budgets, status):
    result = judge_run(Run(Manifest(1, "", "app.py", ""), [recording]))
    gate = apply_gate(result, budgets)
    assert (gate.exit_status, gate.passed) == (status, status == 0)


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
