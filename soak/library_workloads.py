"""Work for one library, which is named on the command line. It writes a digest of each round.

Each library has threads and an allocator of its own, which is what makes it a test of the probe.
"""

import ctypes
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROUNDS = 600
Round = Callable[[int], bytes]


def columns(seed: int) -> dict[str, object]:
    random = np.random.default_rng(seed)
    keys = random.integers(0, 50, 2000 + 500 * seed)
    return {
        "key": keys,
        "value": random.integers(0, 1000, len(keys)),
        "text": [f"row {key}" for key in keys],
    }


def torch_inference(_: Path) -> Round:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(2)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    text = torch.nn.TransformerEncoder(layer, 2).eval()
    image = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
    # Its workers are forked, and hand their batches over in shared memory.
    loader = torch.utils.data.DataLoader(torch.rand(16, 3, 32, 32), 2, num_workers=2)
    batches = list(loader)

    def run(i: int) -> bytes:
        with torch.inference_mode():
            outputs = text(torch.rand(2, 4 + i % 8, 64)), image(batches[i % 8])
        return b"".join(each.numpy().tobytes() for each in outputs)

    return run


def pyarrow_tables(scratch: Path) -> Round:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def run(i: int) -> bytes:
        pq.write_table(pa.table(columns(i % 8)), scratch / "table.parquet")
        table = pq.read_table(scratch / "table.parquet", memory_map=bool(i % 2))
        totals = table.group_by("text").aggregate([("value", "sum")]).sort_by("text")
        return repr(totals.to_pydict()).encode()

    return run


def polars_queries(scratch: Path) -> Round:
    import polars as pl

    def run(i: int) -> bytes:
        pl.DataFrame(columns(i % 8)).write_parquet(scratch / "table.parquet")
        rows = pl.scan_parquet(scratch / "table.parquet").filter(pl.col("value") > 100)
        totals = rows.group_by("text").agg(pl.col("value").sum())
        return repr(rows.join(totals, on="text").unique().sort(pl.all()).collect().rows()).encode()

    return run


def onnxruntime_inference(_: Path) -> Round:
    import onnxruntime
    from onnxruntime.datasets import get_example

    session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"))
    threads = ThreadPoolExecutor(3)

    def infer(seed: int) -> bytes:
        values = np.random.default_rng(seed).random((3, 4, 5), np.float32)
        return bytes(session.run(None, {"x": values})[0].tobytes())

    return lambda i: b"".join(threads.map(infer, range(i, i + 20)))


WORKLOADS = {
    "torch": torch_inference,
    "onnxruntime": onnxruntime_inference,
    "pyarrow": pyarrow_tables,
    "polars": polars_queries,
}


def main(name: str, digests_file: str) -> None:
    mark = getattr(ctypes.PyDLL(None), "leakhunt_mark", lambda _: None)
    with tempfile.TemporaryDirectory() as scratch, open(digests_file, "w") as digests:
        run = WORKLOADS[name](Path(scratch))
        for i in range(ROUNDS):
            mark(None)
            print(json.dumps([i, hashlib.sha256(run(i)).hexdigest()]), file=digests, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
