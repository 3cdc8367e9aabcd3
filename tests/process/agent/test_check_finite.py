"""--check-finite: what it finds in a value, and what a soak makes of that."""

import array
import collections
import dataclasses
import json
import tracemalloc

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from leakhunt._internal.agent.outputs import BadNumberSearch
from leakhunt._internal.judge.gate.gate import Budgets, apply_gate

NAN, INF = float("nan"), float("inf")
Pair = collections.namedtuple("Pair", "label score")


@dataclasses.dataclass(slots=True)
class Prediction:
    scores: object


class Tensor:
    """With the methods of torch's, and like one on a GPU no way to numpy."""

    def __init__(self, values):
        self._values = np.asarray(values)
        self.shape = self._values.shape

    def detach(self):
        return self

    def is_floating_point(self):
        return self._values.dtype.kind == "f"

    def is_complex(self):
        return False

    def isfinite(self):
        return np.isfinite(self._values)

    def reshape(self, length):
        return Tensor(self._values.reshape(length))

    def item(self):
        return self._values.item()

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return Tensor(self._values[index])


def spoilt(dtype, shape=(2, 3), at=(1, 2)):
    values = np.ones(shape, dtype)
    values[at] = NAN
    return values


@pytest.mark.parametrize(
    "dtype", [*np.typecodes["AllFloat"], ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, object]
)
def test_arrays_of_every_type(dtype):
    assert BadNumberSearch().find(spoilt(dtype)).path == "[1, 2]"
    assert BadNumberSearch().find(np.ones(3, dtype)) is None


@pytest.mark.parametrize(
    ("value", "path", "number"),
    [
        (-INF, "", "-inf"),
        (complex(1, INF), "", "(1+infj)"),
        (np.float16(INF), "", "inf"),
        (spoilt("f4", (300, 400), (250, 7)).T, "[7, 250]", "nan"),
        (np.array([(1, 0.0), (2, NAN)], [("id", "i4"), ("p", "f4")]), "['p'][1]", "nan"),
        (np.ma.array([NAN, INF], mask=[True, False]), "[1]", "inf"),
        ({"a": [1, "b", (0.0, NAN)]}, "['a'][2][1]", "nan"),
        (Prediction([Pair("cat", INF)]), ".scores[0].score", "inf"),
        (collections.UserDict(a=array.array("f", [0, NAN])), "['a'][1]", "nan"),
        ([onnxruntime.OrtValue.ortvalue_from_numpy(spoilt("f4"))], "[0][1, 2]", "nan"),
        (Tensor(spoilt("f4", (600, 500), (599, 3))), "[599, 3]", "nan"),
    ],
)
def test_the_number_is_located(value, path, number):
    assert BadNumberSearch().find(value) == (path, number)


def test_what_holds_no_floats_is_left_alone():
    numbers = (each for each in [NAN])
    value = ["nan", 3, None, np.arange(3), np.empty(0), Tensor([1]), numbers, np.ndarray]
    value.append(value)
    search = BadNumberSearch()
    assert (search.find(value), search.saw_floats, search.unreadable) == (None, False, None)
    assert len(list(numbers)) == 1


def test_what_cannot_be_read_is_named_and_passed_over():
    class OnDevice:
        def numpy(self):
            raise RuntimeError

    search = BadNumberSearch()
    assert search.find([OnDevice(), NAN]).path == "[1]"
    assert search.unreadable.endswith("OnDevice")


def test_a_large_array_is_not_copied():
    values = np.ones((2000, 2000), "f4").T
    tracemalloc.start()
    try:
        BadNumberSearch().find(values)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < values.nbytes / 20


PIPELINE = """
    def preprocess(state, i):
        return i

    {kind} infer(state, x):
        return dict(logits=[1.0, float("nan") if x >= 700 else 2.0])

    def postprocess(state, y):
        return sum(y["logits"])
    """


@pytest.mark.parametrize(("kind", "threads"), [("async def", 1), ("def", 3)])
def test_the_first_iteration_and_stage_are_named(soak, kind, threads):
    run = soak(PIPELINE.format(kind=kind), 2000, check_finite=True, threads=threads)
    first = run.finiteness.first
    assert (first.iteration, first.stage, first.where) == (700, "infer", "result['logits'][1]")
    assert (run.finiteness.checked, run.finiteness.not_finite) == (4000, 2600)
    assert (run.iterations, run.verdict) == (2000, "clean")
    assert [each.stage for each in run.latency] == ["preprocess", "infer", "postprocess"]


def test_it_fails_the_gate_and_is_in_every_report(tmp_path, write_scenario, cli):
    scenario = write_scenario(PIPELINE.format(kind="def"))
    soaked = cli("soak", scenario, "--check-finite", "--iterations", 1000, "--out", "run")
    assert soaked.returncode == 0
    markdown = cli("report", "run", "--format", "markdown").stdout
    page = (tmp_path / "run/report.html").read_text()
    for text in (soaked.stdout, markdown, page.partition("Bug report")[0]):
        assert "At iteration 700, in infer" in text
    gated = cli("gate", "run", "--json")
    checks = {each["name"]: each["outcome"] for each in json.loads(gated.stdout)["gate"]["checks"]}
    assert (gated.returncode, checks) == (1, {"leak": "passed", "finite": "failed"})


@pytest.mark.parametrize(("result", "exit_status"), [("0.5", 0), ("[i, 'text']", 4)])
def test_a_gate_passes_only_if_something_was_checked(soak_outcome, result, exit_status):
    outcome = soak_outcome(f"def step(state, i):\n    return {result}", 1000, check_finite=True)
    assert apply_gate(outcome.result, Budgets()).exit_status == exit_status


def test_the_check_is_outside_the_stage(soak_outcome):
    source = """
        class Costly:
            def numpy(self):
                faults.allocate(1 << 16, 0)
                return 1.0

        def step(state, i):
            return Costly()
        """
    (run,) = soak_outcome(source, 200, check_finite=True).result.runs
    assert [finding.stage for finding in run.findings] == [None]
    assert [(each.stage, each.count <= 200) for each in run.latency] == [("step", True)]


def test_a_bad_number_outlives_the_crash_that_it_causes(soak_outcome):
    source = PIPELINE.format(kind="def").replace(
        'sum(y["logits"])', 'y["logits"][1] == 2 or ctypes.CDLL(None)._exit(9)'
    )
    (run,) = soak_outcome(source, 1000, check_finite=True).result.runs
    assert (run.status, run.finiteness.first.iteration) == ("crashed", 700)


@pytest.mark.parametrize(("keeps_private", "key"), [(False, "<str>"), (True, "'ann@example.org'")])
def test_a_key_from_data_is_stored_only_if_the_user_asks(soak, keeps_private, key):
    source = """
        def step(state, i):
            return {"users": {"@".join(["ann", "example.org"]): [float("nan")]}}
    """
    run = soak(source, 100, check_finite=True, keeps_private=keeps_private)
    assert run.finiteness.first.where == f"result['users'][{key}][0]"
