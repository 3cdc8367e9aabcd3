"""A short extra stretch under tracemalloc, after the measurement.

CPython hands out dicts, lists, tuples and floats from free lists, and numpy small buffers from
its own cache. The probe sees the call that first made such a block, which is often a bystander's.
tracemalloc is told of each reuse, so it knows the line that really made the object.
"""

import ast
import gc
import linecache
import os
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from typing import Any

from ._drivers import ScenarioError
from ._scenario import Scenario

_FREE_LISTED = (dict, list, tuple, float, slice, range)
_NUMPY_CACHED_BYTES = 1024
_LARGEST_RECYCLED_BYTES = 256
_FRAMES = 32
_LONGEST_NS = 3_000_000_000
_LINES_SHOWN = 10
_AGENT_FOLDER = os.path.dirname(__file__)

_Stack = tuple[tuple[str, int], ...]


def is_recycled(kind: type, site: dict[str, Any]) -> bool:
    largest_bytes = max(size_bytes for _, size_bytes, _ in site["blocks"])
    if site["is_python"]:
        return kind in _FREE_LISTED and largest_bytes <= _LARGEST_RECYCLED_BYTES
    return kind.__name__ == "ndarray" and largest_bytes < _NUMPY_CACHED_BYTES


def _census() -> Counter[tuple[_Stack, int]]:
    """Live blocks by stack and size. A full collection also empties the free lists."""
    gc.collect(2 if gc.isenabled() else 0)
    found: Counter[tuple[_Stack, int]] = Counter()
    for trace in tracemalloc.take_snapshot().traces:
        frames = [(frame.filename, frame.lineno) for frame in trace.traceback]
        if not frames[-1][0].startswith(_AGENT_FOLDER) and frames[-1][0] != tracemalloc.__file__:
            stack = tuple(each for each in frames if not each[0].startswith(_AGENT_FOLDER))
            found[stack, trace.size] += 1
    return found


def _function_at(path: str, line: int) -> str:
    """tracemalloc keeps no function names, so the source is asked."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return "?"
    around = [
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return around[-1] if around else "<module>"


def _stage_of(stack: _Stack, scenario: Scenario) -> str | None:
    for path, line in stack:
        for name, function in scenario.stages.items():
            code = getattr(function, "__code__", None)
            if code and code.co_filename == path and any(line == at for *_, at in code.co_lines()):
                return name
    return None


def retrace(
    recycled: dict[str, Any],
    iterations: int,
    run_more: Callable[[int, int], int],
    scenario: Scenario,
) -> dict[str, object]:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start(_FRAMES)
    try:
        _census()
        # The first part lets caches and last results be replaced by traced ones.
        run_more(iterations // 2, time.monotonic_ns() + _LONGEST_NS // 2)
        before = _census()
        done = run_more(iterations, time.monotonic_ns() + _LONGEST_NS)
        grown = _census() - before
    except ScenarioError:
        return {}  # it was not written to go on past its length
    finally:
        if not was_tracing:
            tracemalloc.stop()
    origins = {}
    for key, site in recycled.items():
        sizes = {size_bytes for _, size_bytes, _ in site["blocks"]}
        candidates: Counter[_Stack] = Counter()
        for (stack, size_bytes), count in grown.items():
            if size_bytes in sizes:
                candidates[stack] += count
        # The nearest rate picks this site's objects from others of the same size.
        expected = site["blocks_per_iteration"] * done
        nearest = min(candidates, key=lambda stack: abs(candidates[stack] - expected), default=None)
        if nearest and candidates[nearest] >= max(2, expected / 2):
            frames = [(_function_at(path, line), path, line) for path, line in nearest]
            origins[key] = {"stack": frames, "stage": _stage_of(nearest, scenario)}
    by_line: Counter[tuple[str, int]] = Counter()
    for (stack, size_bytes), count in grown.items():
        by_line[stack[-1]] += size_bytes * count
    lines = [(*line, total / max(1, done)) for line, total in by_line.most_common(_LINES_SHOWN)]
    return {"origins": origins, "traced_lines": lines}
