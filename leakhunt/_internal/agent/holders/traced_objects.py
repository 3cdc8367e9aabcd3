"""Finds the objects under a holder that tracemalloc has seen being made.

While tracemalloc runs, every allocation takes microseconds, and even `id` allocates. So this does
not use the ordinary walk. It remembers nothing of where it has been, and stops at a given depth.
"""

import gc
import tracemalloc
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, NamedTuple

from .referents import CHUNK_OBJECTS, CONTAINERS, Referents

# An instance's length says nothing of its attributes, so it is taken to have this many.
_USUAL_REFERENTS = 8
# In a longer container there is time to enter only the items that are themselves new.
_LONGEST_ENTERED = 100_000
# The public function is Python code around this one, and much slower.
_traceback_of = vars(tracemalloc)["_get_object_traceback"]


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
                self._sizers[kind] = self._referents.sizer_for(kind)
            if not (sizer := self._sizers[kind]):
                continue
            length = sizer(each)
            if (
                length > _LONGEST_ENTERED
                and issubclass(kind, CONTAINERS)
                and not self._spares_shared
            ):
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
