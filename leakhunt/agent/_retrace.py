"""A short extra stretch under tracemalloc, after the measurement.

CPython hands out dicts, lists, tuples and floats from free lists, and numpy small buffers from
its own cache. The probe sees the call that first made such a block, which is often a bystander's.
tracemalloc is told of each reuse, so it knows the line that really made the object.
"""

import ast
import gc
import linecache
import os
import tracemalloc
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from ._drivers import ScenarioError
from ._unpatched import real

_FREE_LISTED = (dict, list, tuple, float, slice, range)
_NUMPY_CACHED_BYTES = 1024
_LARGEST_RECYCLED_BYTES = 256
_FRAMES = 32
_LEAST_ITERATIONS = 200
_OBJECTS_WANTED = 20
_LONGEST_NS = 3_000_000_000
_LINES_SHOWN = 10
_AGENT_FOLDER = os.path.dirname(__file__)

_Stack = tuple[tuple[str, int], ...]
_Census = Counter[tuple[tracemalloc.Traceback | None, int | str]]


def is_recycled(kind: type, site: dict[str, Any]) -> bool:
    largest_bytes = max(size_bytes for _, size_bytes, _ in site["blocks"])
    if site["is_python"]:
        return kind in _FREE_LISTED and largest_bytes <= _LARGEST_RECYCLED_BYTES
    return kind.__name__ == "ndarray" and largest_bytes < _NUMPY_CACHED_BYTES


def _stack(traceback: tracemalloc.Traceback | None) -> _Stack:
    """Empty for what the agent, or tracemalloc itself, allocated."""
    frames = [(frame.filename, frame.lineno) for frame in traceback or ()]
    if not frames or frames[-1][0].startswith((_AGENT_FOLDER, tracemalloc.__file__)):
        return ()
    return tuple(frame for frame in frames if not frame[0].startswith(_AGENT_FOLDER))


def _census(type_names: set[str]) -> _Census:
    """Live blocks by origin and size, and objects of the named types by origin and type."""
    gc.collect(2 if gc.isenabled() else 0)  # a full collection also empties the free lists
    found: _Census = Counter(
        (trace.traceback, trace.size) for trace in tracemalloc.take_snapshot().traces
    )
    wanted = {kind for kind in _FREE_LISTED if kind.__name__ in type_names}
    tracked = gc.get_objects() if wanted else []
    objects = {
        id(each): each
        for each in chain(tracked, gc.get_referents(*tracked))
        if type(each) in wanted and tracemalloc.get_object_traceback(each)
    }
    found.update(
        (tracemalloc.get_object_traceback(each), type(each).__name__) for each in objects.values()
    )
    return found


def _by_stack(census: _Census) -> Counter[tuple[_Stack, int | str]]:
    """Only once tracing has stopped: under it, reading each frame would itself be traced."""
    found: Counter[tuple[_Stack, int | str]] = Counter()
    for (traceback, mark), count in census.items():
        if stack := _stack(traceback):
            found[stack, mark] += count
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


def _stage_of(stack: _Stack, stages: Mapping[str, Callable[..., Any]]) -> str | None:
    for path, line in stack:
        for name, function in stages.items():
            code = getattr(function, "__code__", None)
            if code and code.co_filename == path and any(line == at for *_, at in code.co_lines()):
                return name
    # With one stage there is no doubt, though its function may be a wrapper or the agent's own.
    return "step" if "step" in stages else None


def _origin(
    site: dict[str, Any], grown: Counter[tuple[_Stack, int | str]], expected: float
) -> _Stack | None:
    """Of the lines that made such objects, the one whose count is nearest to what is expected."""
    by_type: set[int | str] = {site["type"]}
    by_size: set[int | str] = {size_bytes for _, size_bytes, _ in site["blocks"]}
    # Lost objects that the collector does not track can be known only by their size.
    for marks in (by_type, by_size):
        counts: Counter[_Stack] = Counter()
        for (stack, mark), count in grown.items():
            counts[stack] += count if mark in marks else 0
        likely = [stack for stack, count in counts.items() if count >= max(3, expected / 2)]
        if likely:
            return min(likely, key=lambda stack: abs(counts[stack] - expected))
    return None


def retrace(
    recycled: dict[str, Any],
    most_iterations: int,
    run_more: Callable[[int, int], int],
    stages: Mapping[str, Callable[..., Any]],
) -> dict[str, object]:
    type_names = {site["type"] for site in recycled.values()}
    slowest = min((site["blocks_per_iteration"] for site in recycled.values()), default=1.0)
    iterations = max(_LEAST_ITERATIONS, min(most_iterations, int(_OBJECTS_WANTED / (slowest or 1))))
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start(_FRAMES)
    try:
        _census(set())
        # The first part lets caches and last results be replaced by traced ones.
        run_more(_LEAST_ITERATIONS // 2, real.monotonic_ns() + _LONGEST_NS // 2)
        before = _census(type_names)
        done = run_more(iterations, real.monotonic_ns() + _LONGEST_NS)
        after = _census(type_names)
    except ScenarioError:
        return {}  # it was not written to go on past its length
    finally:
        if not was_tracing:
            tracemalloc.stop()
    grown = _by_stack(after) - _by_stack(before)
    origins = {}
    for key, site in recycled.items():
        if stack := _origin(site, grown, site["blocks_per_iteration"] * done):
            frames = [(_function_at(path, line), path, line) for path, line in stack]
            origins[key] = {"stack": frames, "stage": _stage_of(stack, stages)}
    by_line: Counter[tuple[str, int]] = Counter()
    for (stack, mark), count in grown.items():
        if isinstance(mark, int):
            by_line[stack[-1]] += mark * count
    lines = [(*line, total / max(1, done)) for line, total in by_line.most_common(_LINES_SHOWN)]
    return {"origins": origins, "traced_lines": lines}
