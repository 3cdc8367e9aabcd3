"""The accuracy benchmark: its scenarios do what their truth says, and its grades follow it."""

import array
import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from accuracy_score import Tally, Truth, grade
from generated_parts import Leak
from generated_scenarios import SHAPES, generate

# At this pace the first look comes after 4,500 iterations.
STEP_SECONDS = 2e-3
UNPROBED_LOOP = """
import runpy, sys
step = runpy.run_path(sys.argv[1])["step"]
for i in range(int(sys.argv[2])):
    step(None, i)
"""


@pytest.fixture
def unpaced(fault_library, tmp_path):
    """The environment of a scenario that does not sleep."""
    folders = {"FAULT_LIBRARY": str(fault_library), "SHM_FOLDER": str(tmp_path)}
    return folders | {"ITERATION_SECONDS": "0"}


def first_with(shape):
    scenarios = (generate(seed, STEP_SECONDS) for seed in itertools.count())
    return next(each for each in scenarios if shape in each.shapes)


def test_600_seeds_have_every_shape_and_pace_and_half_of_them_leak():
    scenarios = [generate(seed) for seed in range(600)]
    for each in scenarios:
        compile(each.source, "scenario.py", "exec")
    assert {shape for each in scenarios for shape in each.shapes} == set(SHAPES)
    assert sum(each.leak is not None for each in scenarios) == 300
    seconds = [each.pace.iteration_seconds for each in scenarios]
    assert 50e-6 <= min(seconds) < 60e-6
    assert 0.18 < max(seconds) <= 0.2
    assert generate(7) == scenarios[7]


@pytest.mark.parametrize("shape", ["malloc", "rare-even", "rare-error", "stepping-pool"])
def test_a_leak_strikes_as_often_as_its_truth_says(shape, unpaced, tmp_path):
    scenario, script = first_with(shape), tmp_path / "scenario.py"
    script.write_text(scenario.source)
    length = 10 * scenario.pace.look
    command = [sys.executable, "-c", UNPROBED_LOOP, script, str(length)]
    subprocess.run(command, env=os.environ | unpaced, check=True, timeout=120)
    tally = Tally(*array.array("q", script.with_suffix(".tally").read_bytes()))
    expected = length / scenario.leak.every_iterations
    assert tally.iterations == length
    assert tally.strikes == pytest.approx(expected, abs=3 * math.sqrt(expected), rel=0.08)


@pytest.mark.parametrize("seed", range(1003, 1011, 2))
def test_generated_scenarios_without_a_leak_raise_no_alarm(soak, unpaced, seed):
    scenario = generate(seed, STEP_SECONDS)
    assert soak(scenario.source, 3 * scenario.pace.look, environment=unpaced).findings == []


def faults_of(leak, early_strikes=2, **run):
    truth = Truth(replace(generate(0), leak=leak, leak_lines=[7]), Tally(0, 0, 9, early_strikes))
    defaults = {"status": "completed", "summary": "", "seconds": 9.0, "iterations": 1000}
    return grade(truth, {"runs": [defaults | run], "gate": None}).faults


@pytest.mark.parametrize(
    ("early_strikes", "rarest", "smallest", "faults"),
    [
        (2, 300, 1, ["passed"]),
        (1, 300, 1, ["passed unseen"]),
        (1, 500, 11, ["passed unseen"]),
        (1, 500, 9, ["passed unseen", "broke its bound"]),
        (1, None, None, ["passed unseen", "broke its bound"]),
    ],
)
def test_a_pass_is_held_to_the_strikes_and_to_its_bound(early_strikes, rarest, smallest, faults):
    bounds = {"rarest_visible_every_iterations": rarest, "smallest_visible_per_iteration": smallest}
    assert faults_of(Leak("native", 4000, 400), early_strikes, verdict="clean", **bounds) == faults


def test_a_finding_is_held_to_the_kind_the_line_and_the_rate():
    right = {"kind": "native", "place": {"line": 7}, "kept_at": None, "interval": [9, 11]}
    wrong = {"kind": "mmap", "place": {"line": 8}, "kept_at": None, "interval": [11, 12]}
    leak = Leak("native", 4000, 400)
    assert faults_of(leak, verdict="leak", findings=[right]) == []
    assert faults_of(leak, verdict="leak", findings=[wrong, right]) == [
        "wrong kind",
        "wrong line",
        "extra finding",
    ]
    too_high = right | {"interval": [11, 12]}
    assert faults_of(leak, verdict="leak", findings=[too_high]) == ["outside interval"]
    assert faults_of(None, verdict="leak", findings=[right]) == ["false alarm"]
