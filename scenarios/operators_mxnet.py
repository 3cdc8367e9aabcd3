# /// script
# requires-python = ">=3.10,<3.12"
# dependencies = [
#   "mxnet>=1.6,<2",
#   "numpy==1.23.5",  # the last with np.bool, which MXNet uses
# ]
# ///
"""Run one operator in MXNet, to compare two versions: dot, relu, dropout or broadcast."""

import os
import sys
from collections.abc import Callable
from typing import Any

# Operators then run on the calling thread, so that handing them to another is not what is timed.
os.environ.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")

from mxnet import nd

PARAMS: dict[str, Any] = {
    "operator": "dot",  # dot, relu, dropout or broadcast
    "size": 512,  # the side of the square float32 matrices
}

OPERATORS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "dot": lambda a, b, row: nd.dot(a, b),
    "relu": lambda a, b, row: nd.relu(a),
    # Outside training, dropout only copies its input.
    "dropout": lambda a, b, row: nd.Dropout(a, p=0.5, mode="always"),
    "broadcast": lambda a, b, row: nd.broadcast_add(a, row),
}


def setup() -> list[Any]:
    if PARAMS["operator"] not in OPERATORS:
        sys.exit(f"There is no operator {PARAMS['operator']!r}. Choose {', '.join(OPERATORS)}.")
    if (size := PARAMS["size"]) < 1:
        sys.exit(f"size is {size}. Give 1 or more.")
    return [nd.random.normal(shape=(rows, size)) for rows in (size, size, 1)]


def step(operands: list[Any], i: int) -> Any:
    result = OPERATORS[PARAMS["operator"]](*operands)
    result.wait_to_read()  # under any other engine, the call only queues the work
    return result
