"""The usual faults of ONNX Runtime and of services are recognised, and their advice cures them."""

import pytest
import usual_faults as faults
from embedding_model import TOKEN_BYTES
from long_cases import long_case

QUICK = ("outputs", "labels")


@pytest.mark.parametrize(
    "fault",
    [
        (pytest.param if each.name in QUICK else long_case)(each, id=each.name)
        for each in (*faults.OF_ONNXRUNTIME, *faults.OF_SERVICES)
    ],
)
def test_the_advice_takes_the_leak_away(soak, tmp_path, fault):
    leaking = faults.check_advice(soak, tmp_path, fault)
    assert sum(each.per_iteration for each in leaking.findings[1:]) < 100
    if fault is faults.KEPT_OUTPUTS:  # although the arena never had to grow for them
        assert leaking.findings[0].per_iteration == pytest.approx(20 * TOKEN_BYTES, rel=0.05)
        assert "of native memory that they keep" in leaking.summary
