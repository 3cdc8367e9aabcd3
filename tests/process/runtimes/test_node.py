"""A real node: V8's heap is never cleared or blamed, and leaks outside it are still named."""

import re
import shutil
import subprocess

import pytest
from places import PROGRAMS

SOURCES = PROGRAMS / "node"


@pytest.fixture
def gate_server(run_json, free_port):
    assert shutil.which("node"), "These tests need node. Run: make test-tools"

    def gate(*faults, options=()):
        url = f"http://127.0.0.1:{free_port}/"
        command = ["node", SOURCES / "server.js", free_port, *faults]
        status, result = run_json(*options, "--url", url, "--", *command, command="gate")
        (run,) = result["runs"]
        return status, run

    return gate


def test_kept_objects_and_buffers_are_inconclusive_without_waiting_for_the_cap(gate_server):
    status, run = gate_server("objects", "buffers")
    assert (status, run["verdict"]) == (4, "inconclusive")
    assert run["summary"].startswith("V8's heap cannot be read")
    assert "--heapsnapshot-signal" in run["advice"]
    assert run["findings"] == run["undecided"] == []
    assert run["seconds"] < 120
    grown = re.findall(r"V8's ([a-z ]+) grew by [\d.]+ [MG]iB", " ".join(run["notes"]))
    assert grown == ["mappings", "blocks from malloc"]


def test_descriptors_and_an_addons_blocks_are_the_only_findings(gate_server, tmp_path):
    addon = tmp_path / "tokenizer.node"
    subprocess.run(["cc", "-shared", "-fPIC", SOURCES / "tokenizer.c", "-o", addon], check=True)
    status, run = gate_server("objects", "files", addon, options=("--iterations", 2500))
    descriptors, blocks = sorted(run["findings"], key=lambda each: each["kind"])
    assert (status, descriptors["kind"], blocks["kind"]) == (1, "fd", "native")
    assert descriptors["targets"] == ["/dev/zero"]
    assert blocks["stack"][-1]["function"] == "tokenize"
    assert blocks["per_iteration"] == pytest.approx(300, rel=0.15)
