"""Whichever allocator CPython uses for its objects, a leak of them does not pass."""

import pytest
from get_pythons import VERSIONS, link_for

LEAKY = """
import time
KEPT = []
for number in range(1500):
    KEPT.append(f"{number:0100}")
    time.sleep(0.002)
"""


@pytest.fixture
def gate_leak(run_json, tmp_path):
    def gate(version, allocator, *python_flags):
        (tmp_path / "leaky.py").write_text(LEAKY)
        command = [link_for(version), *python_flags, "leaky.py"]
        status, result = run_json(
            "--env", f"PYTHONMALLOC={allocator}", "--", *command, command="gate"
        )
        return status, result["runs"][0]

    return gate


@pytest.mark.parametrize(
    ("version", "allocator"), [("3.13", "mimalloc"), (VERSIONS[-1], "mimalloc_debug")]
)
def test_objects_that_cannot_be_counted_make_a_gate_inconclusive(gate_leak, version, allocator):
    status, run = gate_leak(version, allocator)
    assert (status, run["verdict"]) == (4, "inconclusive")
    assert "PYTHONMALLOC unset" in run["advice"]
    assert any("PYTHONMALLOC=mimalloc" in note for note in run["notes"])


@pytest.mark.parametrize(
    ("allocator", "python_flags"), [("malloc", []), ("pymalloc", []), ("mimalloc", ["-E"])]
)
def test_the_allocator_in_use_decides_and_not_the_variable(gate_leak, allocator, python_flags):
    status, run = gate_leak("3.13", allocator, *python_flags)
    assert (status, run["findings"][0]["place"]["line"]) == (1, 5)
