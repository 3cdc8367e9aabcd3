"""Works one library's pool on several threads, beside forks and failures, and checks each result.

Its arguments are the library, the number of rounds, and a model. Each round keeps 65,536 bytes.
"""

import contextlib
import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

ROWS = 8192
LIBRARY, ROUNDS, MODEL = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def with_onnxruntime():
    import numpy as np
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(MODEL, options)

    def run(tokens, using=session):
        return using.run(None, {"ids": np.zeros((1, tokens), np.int64)})[0]

    def churn(number):
        assert run(1 + number).sum() == 384 * (1 + number)
        assert run(3, onnxruntime.InferenceSession(MODEL, options)).sum() == 3 * 384
        with contextlib.suppress(Exception):  # an index out of range throws in mid-run
            session.run(None, {"ids": np.full((1, 4), 999)})
            os.abort()

    return churn, lambda: run(ROWS * 8 // 1536 + 1)


def with_pyarrow():
    import pyarrow as pa

    def churn(number):
        buffer = pa.allocate_buffer(number, resizable=True)
        for size in (5000, 70, 0, 300):
            buffer.resize(size, shrink_to_fit=True)
        with contextlib.suppress(MemoryError):
            buffer.resize(1 << 60)
            os.abort()
        with contextlib.suppress(MemoryError):
            pa.allocate_buffer(1 << 60)
            os.abort()
        assert (buffer.size, pa.array(map(str, range(number + 1)))[-1].as_py()) == (
            300,
            str(number),
        )

    return churn, lambda: pa.allocate_buffer(ROWS * 8)


def with_polars():
    import polars as pl

    def churn(number):
        words = pl.Series(range(number + 1)).cast(pl.String).str.join("-").item()
        assert words == "-".join(map(str, range(number + 1)))

    return churn, lambda: pl.Series(range(ROWS)) + 1


churn, make = globals()[f"with_{LIBRARY}"]()
mark, kept = ctypes.PyDLL(None).leakhunt_mark, []
with ThreadPoolExecutor(3) as threads:
    for number in range(ROUNDS):
        mark(None)
        working = threads.map(churn, range(number % 50, number % 50 + 6))
        if number % 10 == 0:
            if not (child := os.fork()):
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        kept.append(make())
        list(working)
