"""--check-finite: what it finds in a value, and what a soak makes of that."""

import array
import collections
import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from leakhunt._internal.agent.outputs import BadNumberSearch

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
