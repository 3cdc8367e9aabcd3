"""A small ONNX model that every tested release can load. Each token gives 1,536 bytes of output."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TOKEN_BYTES = 384 * 4


def save_embedding_model(path):
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Relu", ["rows"], ["hidden"]),
    ]
    graph = helper.make_graph(
        nodes,
        "embedding",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "tokens"])],
        [helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "tokens", 384])],
        [numpy_helper.from_array(np.ones((64, 384), np.float32), "table")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, path)
    return path
