"""A Python holder is blamed for the native memory that it alone keeps, and for no other."""

import subprocess

import pytest
from long_cases import each_allocator
from places import PROGRAMS

TREE_BYTES = 10 * (4000 + 32)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    library = tmp_path_factory.mktemp("trees") / "libtrees.so"
    source = PROGRAMS / "native_trees.cpp"
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return (
        f"trees = ctypes.CDLL({str(library)!r}); KEPT = []\n"
        "class Tree(ctypes.c_void_p): pass\n"
        "trees.plant_tree.restype = Tree; ONE = trees.plant_tree(0)\n"
        "def step(state, i):\n    "
    )


@each_allocator
def test_memory_that_lies_many_pointers_away_is_the_holders(soak, trees, allocator):
    run = soak(trees + "KEPT.append(trees.plant_tree(0))", 1000, allocator)
    (finding,) = run.findings
    assert (finding.kind, finding.holder) == ("python", ["scenario.KEPT (list)"])
    assert finding.per_iteration == pytest.approx(TREE_BYTES, rel=0.1)
    assert finding.native_share > 0.98
    assert "of native memory that they keep" in run.summary


@each_allocator
def test_memory_that_a_registry_owns_too_is_a_finding_of_its_own(soak, trees, allocator):
    native, python = soak(trees + "KEPT.append(trees.plant_tree(1))", 1000, allocator).findings
    assert (native.kind, native.holder, native.retention) == ("native", [], "held")
    assert native.per_iteration == pytest.approx(TREE_BYTES, rel=0.1)
    assert python.holder == ["scenario.KEPT (list)"]
    assert python.per_iteration < 500


def test_one_object_that_grows_inside_is_named(soak, trees):
    (finding,) = soak(trees + "trees.grow_tree(ONE)", 3000).findings
    assert (finding.kind, finding.holder) == ("native", ["scenario.ONE (scenario.Tree)"])
    assert finding.advice.startswith("It grows inside scenario.ONE.")


def test_a_second_holder_on_the_same_line_is_named_too(soak, trees):
    step = "KEPT.append(trees.plant_tree(0)); OTHERS.append(bytes(9000))\nOTHERS = []"
    advice = soak(trees + step, 1000).advice
    assert "kept by scenario.KEPT" in advice
    assert "kept by scenario.OTHERS" in advice
