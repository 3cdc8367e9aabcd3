"""An excuse for one leak must not cover another that happens to be beside it."""

import pytest

from leakhunt._internal.judge.gate.budgets import Budgets, parse_rules
from leakhunt._internal.judge.gate.gate import apply_gate

LIBRARY = """
import ctypes, os
KEPT = []
def loses(size): ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytes(size)))
def known_bug(): loses(3000)
def other_bug(): loses(1000)
def opens(): os.open("/dev/null", os.O_RDONLY)
def keeps(size): KEPT.append(bytes(size))
def opens_and_keeps(size): opens(); size and keeps(size)
"""


@pytest.fixture
def soak_step(soak_outcome, tmp_path):
    """The library is not the user's own code, so all its leaks come from one line."""
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(LIBRARY)

    def run(body):
        source = f"from library import *\ndef step(state, i):\n    {body}"
        return soak_outcome(source, 2000, environment={"PYTHONPATH": str(packages)}).result

    return run


def leaked_despite(result, rules="", baseline=()):
    budgets = Budgets(suppressions=tuple(parse_rules(rules, "known.supp")), baseline=baseline)
    checks = apply_gate(result, budgets).checks
    return sum(each.measured for each in checks if each.outcome == "failed")


def test_two_functions_that_lose_objects_need_a_rule_each(soak_step):
    result = soak_step("known_bug(); other_bug()")
    assert leaked_despite(result, "leak:known_bug") == pytest.approx(1033, rel=0.1)
    assert leaked_despite(result, "leak:known_bug\nleak:other_bug") == 0
    assert leaked_despite(result, baseline=result.runs) == 0


def test_a_rule_covers_one_function_of_those_that_fill_a_list(soak_step):
    result = soak_step("keeps(3000)\n    KEPT.append(bytes(1000))")
    assert leaked_despite(result, "leak:keeps") == pytest.approx(1033, rel=0.1)
    assert leaked_despite(result, baseline=result.runs) == 0


def test_a_lists_own_table_goes_with_its_items(soak_step):
    result = soak_step("KEPT.append(os.fsencode(str(i)))")
    assert result.verdict == "leak"
    assert leaked_despite(result, "leak:fsencode") == 0


def test_a_known_leak_of_descriptors_does_not_cover_large_objects(soak_step):
    before = soak_step("i % 5 or opens_and_keeps(size=0)")
    now = soak_step("i % 5 or opens_and_keeps(size=50_000)")
    assert leaked_despite(now, "leak:^opens$") == pytest.approx(10_000, rel=0.1)
    assert leaked_despite(now, baseline=before.runs) == pytest.approx(10_000, rel=0.1)
    assert leaked_despite(now, baseline=now.runs) == 0


def test_containers_on_one_object_are_not_one_known_leak(soak_outcome):
    def soak_with(*names):
        source = f"""
            class Model:
                def __init__(self): self.cache, self.history, self.audit = {{}}, [], []
            def setup(): return {{"model": Model()}}
            def step(state, i):
                if "cache" in {names}: state["model"].cache[i] = bytes(3000)
                if "history" in {names}: state["model"].history.append(bytearray(900))
                if "audit" in {names}: state["model"].audit.append("x" * 60 + str(i))
        """
        return soak_outcome(source, 2000).result

    known = soak_with("cache", "history").runs
    assert leaked_despite(soak_with("history"), baseline=known) == 0
    worse = soak_with("cache", "history", "audit")
    assert leaked_despite(worse, baseline=known) == pytest.approx(121, rel=0.2)
