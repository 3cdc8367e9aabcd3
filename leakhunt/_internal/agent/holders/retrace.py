"""Runs a few more iterations under tracemalloc, to find the lines that made recycled objects.

CPython hands out dicts, lists, tuples and floats from free lists, and numpy small buffers from
its own cache. The probe sees the call that first made such a block, which is often a bystander's.
tracemalloc is told of each reuse, so it knows the line that really made the object.
"""

import ast
import contextlib
import functools
import gc
import linecache
import os
import sys
import threading
import tracemalloc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

from ..drivers import ScenarioError
from ..free_lists import FREE_LISTED, LARGEST_RECYCLED_BYTES
from ..messages import Answers, Origin, Request, SiteAnswer, SiteQuestion
from ..unpatched import real
from .borrowed import OwnMemory
from .budget import Budget, OutOfBudgetError, collector_paused
from .object_graph import AGENT_FOLDER
from .referents import CHUNK_OBJECTS, CONTAINERS, Referents

# An instance's length says nothing of its attributes, so it is taken to have this many.
_USUAL_REFERENTS = 8
# In a longer container there is time to enter only the items that are themselves new.
_LONGEST_ENTERED = 100_000
# Every instance refers to its class, which would be searched again for each of them.
_SHARED_BY_ALL = (type, ModuleType)
# The public function is Python code around this one, and much slower.
_traceback_of = vars(tracemalloc)["_get_object_traceback"]

_NUMPY_CACHED_BYTES = 1024
_FRAMES = 32
_LEAST_ITERATIONS = 200
_OBJECTS_WANTED = 20
_LONGEST_NS = 3_000_000_000
_LONGEST_COUNT_NS = 5_000_000_000
# A snapshot of the traces, and the counts made from it, take about twice what the traces do.
_SNAPSHOT_FACTOR = 2
# The trace of a small object is about twice its size, so an iteration under tracemalloc may need
# this many times the memory that it usually takes and gives back.
_TRACED_SWING_FACTOR = 3
# With less of the budget left than this leaves, the answer would come too late.
_LATEST_START_SHARE = 0.85
_WATCH_SECONDS = 0.005
# Parsing a file takes up to about this many times its size.
_PARSING_FACTOR = 150
_LINES_SHOWN = 10

_Stack = tuple[tuple[str, int], ...]
_Counts = Counter[tuple[tracemalloc.Traceback | None, int | str]]


class Holder(NamedTuple):
    container: object
    depth: int  # how many references lead from it to the furthest of its sampled objects


def _traced_items(container: Any) -> list[Any]:
    """Return the items that were made under tracing, in one step that no thread can disturb."""
    base = next(each for each in CONTAINERS if issubclass(type(container), each))
    views: tuple[Any, ...] = (dict.keys, dict.values) if base is dict else (base.__iter__,)
    items = chain.from_iterable(chain(*[map(view, [container]) for view in views]))
    return list(filter(_traceback_of, items))


class TracedObjects:
    """Finds the objects under a holder that tracemalloc has seen being made.

    Under tracemalloc every allocation takes microseconds, and even `id` allocates. So unlike the
    ordinary walk, this remembers nothing of where it has been, and stops at a given depth.
    """

    def __init__(
        self,
        kinds: Collection[type],
        referents: Referents,
        spares_shared: bool,
        check: Callable[[], None],
    ) -> None:
        """`check` is called at every step, and raises to end the search."""
        self.found: dict[int, object] = {}
        self._kinds = kinds
        self._referents = referents
        self._spares_shared = spares_shared
        self._check = check
        self._sizers: dict[type, Callable[[Any], int] | None] = {}

    def search_under(self, holder: Holder) -> None:
        if issubclass(type(holder.container), _SHARED_BY_ALL) and holder.depth:
            self.search(gc.get_referents(holder.container), holder.depth - 1)
        else:
            self.search([holder.container], holder.depth)

    def search(self, objects: list[Any], depth: int) -> None:
        self._check()
        small: list[Any] = []
        small_length = 0
        for each in objects:
            kind = type(each)
            metaclass: Any = type(kind)
            if metaclass.__hash__ is not type.__hash__:
                continue  # hashing it would run its metaclass's code
            if kind in self._kinds and tracemalloc.get_object_traceback(each):
                self.found[id(each)] = each
            if not depth:
                continue
            if kind not in self._sizers:
                is_shared = issubclass(kind, _SHARED_BY_ALL)
                self._sizers[kind] = None if is_shared else self._referents.sizer_for(kind)
            if not (sizer := self._sizers[kind]):
                continue
            length = sizer(each)
            is_long_container = length > _LONGEST_ENTERED and issubclass(kind, CONTAINERS)
            if is_long_container and not self._spares_shared:
                self.search(_traced_items(each), depth - 1)
                continue
            if length > CHUNK_OBJECTS:
                for chunk in self._referents.chunks(each, self._spares_shared):
                    self.search(chunk, depth - 1)
                continue
            small.append(each)
            small_length += length or _USUAL_REFERENTS
            if small_length > CHUNK_OBJECTS:
                self.search(gc.get_referents(*small), depth - 1)
                small, small_length = [], 0
        if small:
            self.search(gc.get_referents(*small), depth - 1)


def is_recycled(kind: type, site: SiteQuestion) -> bool:
    largest_bytes = max(size_bytes for _, size_bytes, _ in site["blocks"])
    if site["is_python"]:
        return kind in FREE_LISTED and largest_bytes <= LARGEST_RECYCLED_BYTES
    return kind.__name__ == "ndarray" and largest_bytes < _NUMPY_CACHED_BYTES


def _stack(traceback: tracemalloc.Traceback | None) -> _Stack:
    """Return a trace's frames, or none if the agent or tracemalloc itself made the allocation."""
    frames = [(frame.filename, frame.lineno) for frame in traceback or ()]
    if not frames or frames[-1][0].startswith((AGENT_FOLDER, tracemalloc.__file__)):
        return ()
    if all(path.startswith((AGENT_FOLDER, threading.__file__)) for path, _ in frames):
        return ()
    return tuple(frame for frame in frames if not frame[0].startswith(AGENT_FOLDER))


def _by_stack(counts: _Counts) -> Counter[tuple[_Stack, int | str]]:
    """Regroup counts by stack. Call it after tracing has stopped, or it would itself be traced."""
    found: Counter[tuple[_Stack, int | str]] = Counter()
    for (traceback, mark), count in counts.items():
        if stack := _stack(traceback):
            found[stack, mark] += count
    return found


@functools.cache
def _functions_in(path: str) -> list[tuple[str, range]]:
    try:
        # A collection lets other threads run, and CPython's parser fails if one of them parses.
        with collector_paused():
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return [("?", range(sys.maxsize))]
    return [
        (node.name, range(node.lineno, (node.end_lineno or 0) + 1))
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]


def _function_at(path: str, line: int, budget: Budget) -> str:
    """Name the function around a line from its source, since tracemalloc keeps no names."""
    budget.refresh()
    with contextlib.suppress(OSError):
        if _PARSING_FACTOR * os.path.getsize(path) > budget.left_bytes:
            return "?"
    around = [name for name, lines in _functions_in(path) if line in lines]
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
    site: SiteQuestion, type_name: str, grown: Counter[tuple[_Stack, int | str]], expected: float
) -> _Stack | None:
    """Return the stack that made such objects in a number nearest to `expected`."""
    by_type: set[int | str] = {type_name}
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


@contextlib.contextmanager
def _tracing(most_bytes: int) -> Iterator[None]:
    """Trace, and stop at once if the traces outgrow `most_bytes`, even within an iteration."""
    if tracemalloc.is_tracing():  # the program's own tracing is left as it is
        yield
        return
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_WATCH_SECONDS):
            if tracemalloc.get_tracemalloc_memory() > most_bytes:
                tracemalloc.stop()

    watcher = threading.Thread(target=watch, daemon=True)
    with contextlib.suppress(RuntimeError):  # a program that leaks threads may have none left
        watcher.start()
    tracemalloc.start(_FRAMES)
    try:
        yield
    finally:
        is_over.set()
        if watcher.is_alive():
            watcher.join()
        tracemalloc.stop()


class Retracer:
    def __init__(
        self,
        run_more: Callable[[int, int], int],
        memory: OwnMemory,
        budget: Budget,
        may_collect: bool,
    ) -> None:
        self._run_more = run_more
        self._memory = memory
        self._referents = Referents(memory, budget)
        self._budget = budget
        self._may_collect = may_collect
        self._has_counted_objects = True
        self._earlier_traces_bytes = tracemalloc.get_tracemalloc_memory()

    def _spare_bytes(self) -> int:
        """Return what is left of the budget, after the snapshot that is still to be taken."""
        traces_bytes = tracemalloc.get_tracemalloc_memory()
        self._budget.other_threads_bytes = max(0, traces_bytes - self._earlier_traces_bytes)
        self._budget.refresh()
        return self._budget.left_bytes - _SNAPSHOT_FACTOR * traces_bytes

    def _run(self, iterations: int, most_ns: int, share: float) -> int:
        """Run in growing steps, while the next is likely to fit in a share of the spare memory."""
        end_ns = real.monotonic_ns() + most_ns
        first_bytes = self._spare_bytes()
        done, step = 0, 1
        while step > 0 and real.monotonic_ns() < end_ns and tracemalloc.is_tracing():
            with self._memory.closed():
                ran = self._run_more(step, end_ns)
            if not ran:
                break
            done += ran
            spent_bytes = max(1, first_bytes - self._spare_bytes())
            affordable = int(done * (share * first_bytes / spent_bytes - 1))
            step = min(iterations - done, 2 * done, affordable)
        return done

    def _traced_objects(self, holders: list[Holder], type_names: set[str]) -> list[object]:
        """Return the traced objects of the named types that the holders lead to."""
        budget, end_ns = self._budget, real.monotonic_ns() + _LONGEST_COUNT_NS

        def check() -> None:
            budget.check()
            if real.monotonic_ns() > end_ns:
                budget.note_shortfall("time")
                raise OutOfBudgetError

        kinds = {kind for kind in FREE_LISTED if kind.__name__ in type_names}
        objects = TracedObjects(kinds, self._referents, budget.is_much_shared, check)
        try:
            with budget.collecting_at_checks():
                for holder in holders if kinds and self._has_counted_objects else ():
                    objects.search_under(holder)
        except OutOfBudgetError:
            self._has_counted_objects = False
        return list(objects.found.values())

    def _collect(self) -> None:
        if self._may_collect:
            gc.collect(2 if gc.isenabled() else 0)  # a full collection also empties the free lists

    def _count_live(self, holders: list[Holder], type_names: set[str]) -> _Counts:
        """Count live blocks by origin and size, and held objects by origin and type."""
        self._collect()
        self._check_room()
        try:
            traces = tracemalloc.take_snapshot().traces
        except RuntimeError:  # tracing has just been stopped
            self._budget.note_shortfall()
            raise OutOfBudgetError from None
        found: _Counts = Counter((trace.traceback, trace.size) for trace in traces)
        self._budget.refresh()
        del traces
        found.update(
            (tracemalloc.get_object_traceback(each), type(each).__name__)
            for each in self._traced_objects(holders, type_names)
        )
        return found

    def _check_room(self) -> None:
        if self._spare_bytes() <= 0 or not tracemalloc.is_tracing():
            self._budget.note_shortfall()
            raise OutOfBudgetError

    def _measure(
        self, iterations: int, holders: list[Holder], type_names: set[str]
    ) -> tuple[Counter[tuple[_Stack, int | str]], int]:
        """Return what grew, and in how many iterations."""
        with _tracing(self._budget.left_bytes // (1 + _SNAPSHOT_FACTOR)):
            self._collect()
            self._check_room()
            # The first part lets caches and last results be replaced by traced ones.
            self._run(_LEAST_ITERATIONS // 2, _LONGEST_NS // 2, share=0.25)
            before = self._count_live(holders, type_names)
            done = self._run(iterations, _LONGEST_NS, share=0.6)
            after = self._count_live(holders, type_names)
        grown = _by_stack(after) - _by_stack(before)
        if not self._has_counted_objects:  # a part of the objects would mislead, so sizes must do
            grown = Counter({key: n for key, n in grown.items() if isinstance(key[1], int)})
        return grown, done

    def retrace(
        self,
        sites: dict[str, SiteAnswer],
        holders: list[Holder],
        request: Request,
        stages: Mapping[str, Callable[..., Any]],
    ) -> Answers:
        """Add to the answers the true origin of each site whose objects come from a free list."""
        recycled = {key: next(iter(it["types"])) for key, it in sites.items() if it["is_recycled"]}
        asked = request["sites"]
        slowest = min((asked[key]["blocks_per_iteration"] for key in recycled), default=1.0)
        iterations = min(request["most_extra_iterations"], int(_OBJECTS_WANTED / (slowest or 1)))
        type_names = set(recycled.values())
        try:
            self._budget.check(_LATEST_START_SHARE)
            self._budget.check_room_for(_TRACED_SWING_FACTOR * request["iteration_bytes"])
            grown, done = self._measure(max(_LEAST_ITERATIONS, iterations), holders, type_names)
        except (OutOfBudgetError, ScenarioError):  # it may not be written to go past its length
            return Answers(sites, {}, [], {})
        origins = {}
        for key, type_name in recycled.items():
            expected = asked[key]["blocks_per_iteration"] * done
            if stack := _origin(asked[key], type_name, grown, expected):
                frames = [(_function_at(*frame, self._budget), *frame) for frame in stack]
                origins[key] = Origin(frames, _stage_of(stack, stages))
        by_line: Counter[tuple[str, int]] = Counter()
        for (stack, mark), count in grown.items():
            if isinstance(mark, int):
                by_line[stack[-1]] += mark * count
        lines = [(*line, total / max(1, done)) for line, total in by_line.most_common(_LINES_SHOWN)]
        return Answers(sites, origins, lines, {})
