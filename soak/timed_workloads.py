"""The workloads of the overhead benchmark. WORKLOAD chooses one.

This file is both a scenario and, run as a script, the bare loop that other tools watch. If TURNS
is set, it runs in slices: it waits for its turn on one pipe, and reports the slice's wall and CPU
time, checkpoints included, on another.
"""

import contextlib
import ctypes
import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Stage = Callable[[Any, Any], Any]

ITERATIONS = int(os.environ["ITERATIONS"])
SLICE_ITERATIONS = int(os.environ.get("SLICE_ITERATIONS", "1"))
LEAKS = "LEAKS_BLOCKS" in os.environ
CHURN_PAIRS = 20_000

faults = ctypes.CDLL(os.environ["FAULT_LIBRARY"])
pipes = [os.open(path, os.O_RDWR) for path in os.environ.get("TURNS", "").split()]
slice_began = (0.0, 0.0)


def _minilm() -> tuple[Any, Stage, Stage, Stage]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "scenarios"))
    import text_embedding as text

    return text.setup(), text.preprocess, text.infer, text.postprocess


def _transformers() -> tuple[Any, Stage, Stage, Stage]:
    from framework_loops import transformers_pipeline

    return transformers_pipeline(), lambda _, i: i, lambda step, i: step(i), lambda *_: None


def _small_pipeline() -> tuple[Any, Stage, Stage, Stage]:
    """A five-operator model on up to a hundred tokens: as little work as a request can be."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{os.environ['SMALL_MODEL']}/onnx/model.onnx", options)
    words = [f"word{number}" for number in range(50)]

    def encode(_: Any, i: int) -> Any:
        rng = random.Random(i)
        ids = np.array([[int(word[4:]) for word in rng.choices(words, k=rng.randint(4, 96))]])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}

    def decode(_: Any, vectors: Any) -> str:
        return json.dumps({"tags": vectors[0].argmax(axis=1).tolist(), "top": float(vectors.max())})

    return session, encode, lambda _, feed: session.run(None, feed)[0], decode


def _pure_python() -> tuple[Any, Stage, Stage, Stage]:
    def build(_: Any, i: int) -> Any:
        return [{"id": i + n, "name": f"item{n}", "tags": (n, str(n))} for n in range(200)]

    def rank(_: Any, rows: Any) -> Any:
        return sorted(rows, key=lambda row: row["name"][::-1])

    return None, build, rank, lambda _, rows: ",".join(row["name"].upper() for row in rows)


def _churn(threads: int) -> tuple[Any, Stage, Stage, Stage]:
    return None, lambda *_: None, lambda *_: faults.churn(CHURN_PAIRS, threads), lambda *_: None


_BUILDERS: dict[str, Callable[[], tuple[Any, Stage, Stage, Stage]]] = {
    "MiniLM": _minilm,
    "transformers": _transformers,
    "small pipeline": _small_pipeline,
    "pure Python": _pure_python,
    "C++, 1 thread": lambda: _churn(1),
    "C++, 8 threads": lambda: _churn(8),
}
if "threads" not in os.environ["WORKLOAD"]:  # all on one core, since the cores differ in noise
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
_state, _first, infer, _last = _BUILDERS[os.environ["WORKLOAD"]]()


def setup() -> Any:
    return _state


def _take_turn() -> None:
    global slice_began  # noqa: PLW0603
    spent = time.perf_counter() - slice_began[0], time.process_time() - slice_began[1]
    os.write(pipes[1], json.dumps([*spent, os.getpid()]).encode())
    os.read(pipes[0], 1)
    slice_began = time.perf_counter(), time.process_time()


def preprocess(state: Any, i: int) -> Any:
    if pipes and i % SLICE_ITERATIONS == 0:
        _take_turn()
    return _first(state, i)


def postprocess(state: Any, output: Any) -> Any:
    # The size is one that the workloads churn, so that dense tracing has the most to do.
    faults.allocate(32, not LEAKS)
    return _last(state, output)


def _watcher(tool: str) -> contextlib.AbstractContextManager[Any]:
    if tool == "memray":
        import memray

        aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
        capture = memray.FileDestination(os.environ["TRACE_FILE"], overwrite=True)
        return memray.Tracker(destination=capture, native_traces=True, file_format=aggregated)
    if tool == "tracemalloc":
        import tracemalloc

        tracemalloc.start()
    return contextlib.nullcontext()


if __name__ == "__main__":
    with _watcher(sys.argv[1]):
        for iteration in range(ITERATIONS):
            postprocess(_state, infer(_state, preprocess(_state, iteration)))
