# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "onnx>=1.16", "onnxruntime"]
# ///
"""Run one operator in onnxruntime, to compare two versions: dot, relu, dropout or broadcast."""

import sys
from typing import Any

import numpy as np
import onnxruntime
from onnx import parser

PARAMS: dict[str, Any] = {
    "operator": "dot",  # dot, relu, dropout or broadcast
    "size": 512,  # the side of the square float32 matrices
    "threads": 1,  # onnxruntime's threads for the operator
}

OPERATORS = {
    "dot": "y = MatMul(a, b)",
    "relu": "y = Relu(a)",
    # Outside training, dropout only copies its input.
    "dropout": """ratio = Constant<value = float {0.5}>()
                  training = Constant<value = bool {1}>()
                  y = Dropout(a, ratio, training)""",
    "broadcast": "y = Add(a, row)",
}


def setup() -> tuple[Any, dict[str, Any]]:
    if PARAMS["operator"] not in OPERATORS:
        sys.exit(f"There is no operator {PARAMS['operator']!r}. Choose {', '.join(OPERATORS)}.")
    if (size := PARAMS["size"]) < 1:
        sys.exit(f"size is {size}. Give 1 or more.")
    square = f"float[{size}, {size}]"
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        operator ({square} a, {square} b, float[1, {size}] row) => ({square} y) {{
            {OPERATORS[PARAMS["operator"]]}
        }}""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = PARAMS["threads"]
    # The optimiser could rewrite or remove the very operator that is being timed.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session, {"a": a, "b": b, "row": b[:1]}


def step(state: tuple[Any, dict[str, Any]], i: int) -> Any:
    session, feed = state
    return session.run(None, feed)[0]
