"""What counts as the same leak in two releases of a library."""

import subprocess

import pytest

from leakhunt._internal.judge.bisection import Soaked, choose_leak
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.bisection.trials import Installed
from leakhunt._internal.workflows.soak import soak

SCENARIO = """import ctypes, os
library = ctypes.CDLL(os.environ["LIBRARY"])
def step(state, i):
    library.process()
"""
# The bytes that each function of a build loses in a call.
BUILDS = {
    "bad": {"parse": 64, "fetch": 0},
    "renamed": {"read_input": 64, "fetch": 0},
    "neighbour": {"parse": 0, "fetch": 64},
    "rewritten": {"read_input": 400},
    "both": {"parse": 64, "fetch": 256},
}


def soak_release(root, name, **environment):
    outcome = soak(
        SoakOptions(
            scenario=str(root / "scenario.py"),
            iterations=4000,
            environment=environment,
            out=root / name / "run",
        )
    )
    defines = Installed(name, root / name / "bin/python", {}).defines
    return Soaked(outcome.run.recordings[0], outcome.result.runs[0], defines)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")
    (root / "scenario.py").write_text(SCENARIO)
    soaked = {}
    for name, functions in BUILDS.items():
        library = root / name / "lib/python3/site-packages/libthing.so"
        library.parent.mkdir(parents=True)
        source = "#include <stdlib.h>\nvoid *volatile last;\n" + "".join(
            f"static void {it}(void) {{ if ({size}) last = malloc({size}); }}\n"
            for it, size in functions.items()
        )
        source += f"void process(void) {{ {' '.join(f'{it}();' for it in functions)} }}"
        compiler = ["cc", "-O0", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(compiler, input=source, text=True, check=True)
        soaked[name] = soak_release(root, name, LIBRARY=str(library))
    return soaked


def test_a_renamed_function_has_the_same_leak(builds):
    same, others = choose_leak(builds["bad"]).split(builds["renamed"])
    assert (same.stack[-1].function, others) == ("read_input", [])


@pytest.mark.parametrize("build", ["neighbour", "rewritten"])
def test_another_functions_leak_under_the_same_line_is_another(builds, build):
    assert choose_leak(builds["bad"]).split(builds[build]) == (None, builds[build].run.findings)


def test_a_leak_is_seen_behind_a_larger_one_on_its_line(builds):
    same, (other,) = choose_leak(builds["bad"]).split(builds["both"])
    assert (same.stack[-1].function, other.stack[-1].function) == ("parse", "fetch")
    assert same.per_iteration == pytest.approx(64, rel=0.3)


def test_the_leak_to_follow_is_one_that_the_good_release_lacks(builds):
    leak = choose_leak(builds["both"], builds["neighbour"])
    assert leak.strand.finding.stack[-1].function == "parse"


@pytest.mark.parametrize("kept", ["bytes(100 + i % 2)", "{'i': i, 'text': str(i)}"])
def test_objects_that_another_function_keeps_are_another_leak(tmp_path, kept):
    (tmp_path / "scenario.py").write_text("import lib\ndef step(state, i):\n    lib.process(i)")
    leak = f"KEPT.append({kept})"
    soaked = {}
    for name, first, body, other_body in (
        ("bad", "parse", leak, "pass"),
        ("renamed", "read_input", leak, "pass"),
        ("neighbour", "parse", "pass", leak),
    ):
        folder = tmp_path / name / "lib/python3/site-packages"
        folder.mkdir(parents=True)
        (folder / "lib.py").write_text(
            f"KEPT = []\ndef {first}(i): {body}\ndef fetch(i): {other_body}\n"
            f"def process(i): {first}(i); fetch(i)"
        )
        soaked[name] = soak_release(tmp_path, name, PYTHONPATH=str(folder))
    followed = choose_leak(soaked["bad"])
    assert followed.split(soaked["renamed"])[0].kind == "python"
    assert followed.split(soaked["neighbour"])[0] is None
