"""A model whose weights lie in a second file, which onnxruntime finds through `realpath`."""

import onnx
import pytest

from leakhunt._internal.workflows.starting.small_model import write_small_model

SCENARIO = """
import numpy as np, onnxruntime
KEPT = []
def setup():
    return onnxruntime.InferenceSession({model!r})
def step(session, i):
    ids = np.ones((1, 8), np.int64)
    (output,) = session.run(None, dict(input_ids=ids, attention_mask=ids, token_type_ids=ids))
    {leak}
"""


@pytest.fixture
def model(tmp_path):
    path = write_small_model(tmp_path) / "onnx/model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert path.stat().st_size < 2000 < path.with_name("weights.bin").stat().st_size
    return str(path)


def test_it_loads_and_is_cleared(soak, model):
    assert soak(SCENARIO.format(model=model, leak="")).verdict == "clean"


def test_leaks_beside_it_are_named_with_their_lines_frames_and_holder(soak, model):
    leak = "faults.allocate(1000, 0)\n    KEPT.append(output.tobytes())"
    python, native = soak(SCENARIO.format(model=model, leak=leak)).findings[:2]
    assert (python.kind, python.place.line) == ("python", 10)
    assert python.holder[0].endswith("KEPT (list)")
    assert (native.kind, native.place.line) == ("native", 9)
    assert native.per_iteration == pytest.approx(1000, rel=0.1)
    assert native.stack[-1].library == "libfaults.so"
