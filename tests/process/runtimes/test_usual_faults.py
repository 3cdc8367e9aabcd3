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


def test_a_leak_after_the_arena_has_thrown_is_not_taken_for_the_arenas(soak):
    run = soak(
        """
        import numpy as np, onnxruntime
        from onnx import parser
        onnxruntime.set_default_logger_severity(4)
        MODEL = parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 13]> '
            "fill (int64[1] shape) => (float[N] zeros) { zeros = ConstantOfShape(shape) }"
        )
        SESSION = onnxruntime.InferenceSession(MODEL.SerializeToString())
        WARM = SESSION.run(None, {"shape": np.array([10_000_000])})

        def step(state, i):
            try:
                SESSION.run(None, {"shape": np.array([1 << 46])})
            except Exception:
                faults.allocate(2000, 0)
        """,
        2000,
    )
    (finding,) = run.findings
    assert (finding.pool, finding.per_iteration) == (None, pytest.approx(2000, rel=0.1))
