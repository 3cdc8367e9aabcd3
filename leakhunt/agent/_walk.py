"""Visits every object that some roots lead to, nearest first, in a bounded amount of memory.

It walks forwards because `gc.get_referrers` cannot see a dict or tuple that the collector has
stopped tracking, and a dict of arrays or strings is exactly that. It follows only objects to which
it holds a reference, so another thread cannot free one under it.
"""

import contextlib
import functools
import gc
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeAlias

from ._budget import Budget
from ._referents import CHUNK_OBJECTS, Referents

# An object, the trail of its owner, and its distance from the root.
Trail: TypeAlias = "tuple[Any, Trail | None, int]"

# Chains are cut here, since a linked list makes them as long as itself.
LONGEST_CHAIN = 12
_TRAIL_BYTES = 72
# Trails that wait their turn, with their ancestors, may take this share of the memory budget.
_QUEUE_SHARE = 0.3
_NESTED_BATCH, _NESTED_CAPACITY = 64, 512
# The items of a longer container are not worth the shared pages that reading them would copy.
_LARGE_LENGTH = 4096
# Objects that can refer to others take 32 bytes or more, so one bit for each 32 tells them apart.
_GRAIN_BITS, _REGION_BITS = 5, 18
_BYTE_BITS = _GRAIN_BITS + 3
_REGION_BYTES = 1 << (_REGION_BITS - _BYTE_BITS)


class _WalkEndedError(Exception):
    pass


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Surround a walk with this. It makes many objects, and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _new_bitmap() -> defaultdict[int, bytearray]:
    return defaultdict(functools.partial(bytearray, _REGION_BYTES))


def _flip(bitmap: defaultdict[int, bytearray], found: Iterable[Any], to: bool) -> list[Any]:
    """Set each object's bit to the given value, and return the objects whose bit changed."""
    changed = []
    for each in found:
        address = id(each)
        region, at = bitmap[address >> _REGION_BITS], (address >> _BYTE_BITS) % _REGION_BYTES
        bit = 1 << ((address >> _GRAIN_BITS) & 7)
        if bool(region[at] & bit) is not to:
            region[at] ^= bit
            changed.append(each)
    return changed


class Walk:
    """Calls `on_found` with an object and its owner's trail, whenever it meets a wanted one.

    Every deque is passed to it too, once. It returns True when nothing more is wanted.
    """

    def __init__(
        self,
        referents: Referents,
        budget: Budget,
        check: Callable[[], None],
        wanted: Container[int],
        on_found: Callable[[Any, Trail], bool],
    ) -> None:
        self._referents = referents
        self._budget = budget
        self._check = check
        self._wanted = wanted
        self._on_found = on_found
        self._seen = _new_bitmap()
        self._reserved = _new_bitmap()  # seen in a container that is put off, and not yet entered
        self._put_off: list[tuple[int, Trail]] = []
        # By the type's address, since a metaclass may define hashing. The list keeps it alive.
        self._sizers: dict[int, Callable[[Any], int] | None] = {}
        self._types: list[type] = []
        self._steps_to_check = 0
        self._copying_bytes = 0.0
        self._spares_shared = False

    def fence_off(self, found: Iterable[object]) -> None:
        """Never enter these objects, unless they are given as roots."""
        _flip(self._seen, found, True)

    def run(self, roots: Iterable[Trail], copying_share: float) -> bool:
        """Return whether all that is wanted has been found.

        Shared pages are copied only while less than `copying_share` of the budget is used.
        """
        self._copying_bytes = copying_share * self._budget.most_bytes
        try:
            self._pause()
            self._breadth_first(deque(roots), is_nested=False)
            while self._put_off:
                batch, self._put_off = sorted(self._put_off, key=lambda each: each[0]), []
                for _, trail in batch:
                    self._enter_reserved(trail)
        except _WalkEndedError:
            return True
        return False

    def _pause(self) -> None:
        self._steps_to_check = CHUNK_OBJECTS
        self._check()
        budget = self._budget
        self._spares_shared = budget.is_much_shared and budget.used_bytes > self._copying_bytes

    def _unseen(self, found: list[Any], owner: Trail) -> list[Any]:
        """Report the wanted objects, and return those that are new and may refer to others."""
        wanted, sizers, seen = self._wanted, self._sizers, self._seen
        unseen = []
        for each in found:
            address, kind = id(each), type(each)
            if address in wanted and self._on_found(each, owner):
                raise _WalkEndedError
            try:
                sizer = sizers[id(kind)]
            except KeyError:
                sizer = sizers[id(kind)] = self._referents.sizer_for(kind)
                self._types.append(kind)
            if sizer is None:
                continue
            # This is `_flip`, written out because it runs for every reference in the heap.
            region, at = seen[address >> _REGION_BITS], (address >> _BYTE_BITS) % _REGION_BYTES
            bit = 1 << ((address >> _GRAIN_BITS) & 7)
            if not region[at] & bit:
                region[at] |= bit
                unseen.append(each)
                if kind is deque and self._on_found(each, owner):
                    raise _WalkEndedError
        self._steps_to_check -= len(found) + 1
        if self._steps_to_check < 0:
            self._pause()
        return unseen

    def _length(self, owner: Any) -> int:
        kind = type(owner)
        sizer = self._sizers.get(id(kind)) or self._referents.sizer_for(kind)
        return sizer(owner) if sizer else 0

    def _chunks(self, owner: Any, length: int) -> Iterable[list[Any]]:
        if length <= CHUNK_OBJECTS and not self._spares_shared:
            found = gc.get_referents(owner)
            if length and issubclass(type(owner), dict):
                found += dict.keys(owner)  # the collector skips string keys
            return (found,)
        is_costly = self._budget.is_much_shared and length > _LARGE_LENGTH
        return self._referents.chunks(owner, self._spares_shared or is_costly)

    def _breadth_first(self, queue: "deque[Trail]", is_nested: bool) -> None:
        most_trails = int(_QUEUE_SHARE * self._budget.most_bytes / _TRAIL_BYTES)
        while queue:
            # Each waiting trail may be all that keeps its ancestors.
            capacity = _NESTED_CAPACITY
            if not is_nested:
                capacity = max(capacity, most_trails // (queue[-1][2] + 1))
            if len(queue) > capacity:
                # The newest are finished out of turn. They are deeper than the rest, so the
                # nesting ends at the longest chain.
                newest = [queue.pop() for _ in range(_NESTED_BATCH)]
                self._breadth_first(deque(reversed(newest)), is_nested=True)
                continue
            trail = queue.popleft()
            owner, _, depth = trail
            if depth == LONGEST_CHAIN:
                self._sweep([owner], trail)
                continue
            length = self._length(owner)
            is_put_off = length > CHUNK_OBJECTS + 1 and len(queue) + length > capacity
            reserved_count = 0
            for found in self._chunks(owner, length):
                if is_put_off:
                    # Its items are claimed now, so that no longer chain gets to them first.
                    reserved_count += len(_flip(self._reserved, self._unseen(found, trail), True))
                else:
                    for each in self._unseen(found, trail):
                        queue.append((each, trail, depth + 1))
            if reserved_count:
                self._put_off.append((reserved_count, trail))

    def _enter_reserved(self, trail: Trail) -> None:
        owner, _, depth = trail
        for found in self._chunks(owner, self._length(owner)):
            self._pause()
            items = _flip(self._reserved, self._may_refer(found), False)
            self._breadth_first(deque((each, trail, depth + 1) for each in items), is_nested=True)

    def _may_refer(self, found: list[Any]) -> list[Any]:
        return [each for each in found if self._sizers.get(id(type(each)))]

    def _sweep(self, owners: list[Any], trail: Trail, nesting: int = 0) -> None:
        """Visit all that lies past the end of a chain. Those objects need no trails."""
        queue = deque(owners)
        while queue:
            owner = queue.popleft()
            length = self._length(owner)
            for found in self._chunks(owner, length):
                unseen = self._unseen(found, trail)
                if length > _LARGE_LENGTH and nesting < LONGEST_CHAIN:
                    self._sweep(unseen, trail, nesting + 1)  # so that they do not all wait at once
                else:
                    queue += unseen
