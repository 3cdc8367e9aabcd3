"""Visits every object that some roots lead to, nearest first, in a bounded amount of memory.

It walks forwards because `gc.get_referrers` cannot see a dict or tuple that the collector has
stopped tracking, and a dict of arrays or strings is exactly that. It follows only objects to which
it holds a reference, so another thread cannot free one under it.
"""

import functools
import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import compress, repeat
from operator import is_
from typing import Any, NamedTuple

from .borrowed import WORD_BYTES
from .budget import Budget
from .referents import CHUNK_OBJECTS, Referents

# Chains are cut here, since a linked list makes them as long as itself.
LONGEST_CHAIN = 12
_TRAIL_BYTES = 160
# One container may fill only a part of the queue, so each of its items is counted as this much.
_WAITING_ITEM_BYTES = 64
# Trails that wait their turn, with their ancestors, may take this share of the memory budget.
_QUEUE_SHARE = 0.25
# Past that, the newest are finished out of turn, each with a queue of this share.
_NESTED_QUEUE_SHARE = 0.005
# An instance's length says nothing of its attributes, so it is taken to have this many.
_USUAL_REFERENTS = 4
# The items of a longer container are not worth the shared pages that reading them would copy.
_LARGE_LENGTH = 4096
# Reading a dict or a set without touching its items is slow, so a longer one is read last.
_LONGEST_SHARED_TABLE = 1_000_000
_TABLES = (dict, set, frozenset)
_DEQUE_LENGTH = deque.__len__
# The references of a container, of a chunk that was read from it, and of the call that counts.
_ONE_OWNER_COUNT = 3
# Objects that can refer to others take 32 bytes or more, so one bit for each 32 tells them apart.
_GRAIN_BITS, _REGION_BITS = 5, 18
_BYTE_BITS = _GRAIN_BITS + 3
_REGION_BYTES = 1 << (_REGION_BITS - _BYTE_BITS)


class Trail(NamedTuple):
    """Some objects at one distance from the roots, each of which one of the parent's refers to.

    Which one is worked out only for the few that are wanted. That saves most of the walk's time.
    """

    objects: list[Any]
    parent: "Trail | None" = None
    depth: int = 0
    size_bytes: int = _TRAIL_BYTES  # with its ancestors


def _extend(trail: Trail, objects: list[Any]) -> Trail:
    size_bytes = trail.size_bytes + _TRAIL_BYTES + WORD_BYTES * len(objects)
    return Trail(objects, trail, trail.depth + 1, size_bytes)


def _referents_of_small(owners: list[Any]) -> list[Any]:
    found = gc.get_referents(*owners)
    for owner in owners:
        if issubclass(type(owner), dict):
            found += dict.keys(owner)  # the collector skips string keys
    return found


def chain_to(target: object, trail: Trail | None) -> list[Any]:
    """Return the objects that lead from a root to the target, which the trail refers to."""
    chain = [target]
    while trail:
        owners: Iterable[Any] = trail.objects
        if len(trail.objects) > 1:
            owners = (
                each
                for each in trail.objects
                if any(map(is_, _referents_of_small([each]), repeat(chain[-1])))
            )
        # If another thread has just moved it, a sibling of its owner stands in.
        chain.append(next(iter(owners), trail.objects[0]))
        trail = trail.parent
    return chain[::-1]


def _with_other_owners(chunk: list[Any]) -> list[Any]:
    """Return those of a container's items that something else refers to as well."""
    counts = list(map(sys.getrefcount, chunk))
    if max(counts, default=0) <= _ONE_OWNER_COUNT:
        return []
    return list(compress(chunk, map(_ONE_OWNER_COUNT.__lt__, counts)))


class _WalkEndedError(Exception):
    pass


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
    """Walks the heap, and calls `on_found` with each wanted object and its owner's trail.

    Every deque and OrderedDict is passed to it too, once. It returns True when no more is wanted.
    """

    def __init__(
        self,
        referents: Referents,
        budget: Budget,
        check: Callable[[], None],
        wanted: Set[int],
        on_found: Callable[[Any, Trail], bool],
    ) -> None:
        self._referents = referents
        self._budget = budget
        self._check = check
        self._wanted = wanted
        self._on_found = on_found
        self._seen = _new_bitmap()
        self._reserved = _new_bitmap()  # seen in a container that is put off, and not yet entered
        self._put_off: list[tuple[int, int, Trail]] = []  # each after its length and claimed count
        # By the type's address, since a metaclass may define hashing. The list keeps it alive.
        self._sizers: dict[int, Callable[[Any], int] | None] = {}
        self._types: list[type] = []
        self._last: list[Trail] | None = []  # none once their turn has come
        self._steps_to_check = 0
        self._copying_bytes = 0.0
        self._spares_shared = False

    def fence_off(self, found: Iterable[object]) -> None:
        """Never enter these objects, unless they are given as roots."""
        _flip(self._seen, found, True)

    def run(self, roots: Iterable[Trail], copying_share: float) -> bool:
        """Walk from the roots, and return whether all that is wanted has been found.

        Shared pages are copied only while less than `copying_share` of the budget is used.
        """
        self._copying_bytes = copying_share * self._budget.most_bytes
        try:
            self._pause()
            self._breadth_first(roots, _QUEUE_SHARE)
            while self._put_off:
                batch, self._put_off = sorted(self._put_off, key=lambda each: each[0]), []
                for length, claimed_count, owner in batch:
                    self._enter_reserved(owner, length, claimed_count)
        except _WalkEndedError:
            return True
        return False

    def run_last(self) -> None:
        """Enter the tables that were too slow to read before every root had had its turn."""
        tables, self._last = self._last or [], None
        self.run(tables, self._copying_bytes / self._budget.most_bytes)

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
                has_inner_blocks = sizer is _DEQUE_LENGTH or kind is OrderedDict
                if has_inner_blocks and self._on_found(each, owner):
                    raise _WalkEndedError
        self._steps_to_check -= len(found) + 1
        if self._steps_to_check < 0:
            self._pause()
        return unseen

    def _chunks(self, owner: Any, length: int) -> Iterator[list[Any]]:
        is_costly = self._budget.is_much_shared and length > _LARGE_LENGTH
        return self._referents.chunks(owner, self._spares_shared or is_costly)

    def _groups(self, objects: list[Any]) -> Iterator[tuple[list[Any], int | None]]:
        """Yield small objects in groups that are read at once, and others alone with a length."""
        # After a fork the memory must be looked at more often.
        most_referents = 0 if self._budget.is_much_shared else CHUNK_OBJECTS
        sizers: dict[int, Any] = self._sizers
        small, referent_count = [], 0
        for each in objects:
            # A root's type may be new, and so may that of an object whose class was replaced.
            sizer = sizers.get(id(type(each))) or self._referents.sizer_for(type(each))
            length = sizer(each) if sizer else 0
            if length > CHUNK_OBJECTS or self._spares_shared:
                yield [each], length
                continue
            small.append(each)
            referent_count += length or _USUAL_REFERENTS
            if referent_count > most_referents:
                yield small, None
                small, referent_count = [], 0
        if small:
            yield small, None

    def _breadth_first(self, trails: Iterable[Trail], queue_share: float) -> None:
        queue = deque(trails)
        spare_bytes = queue_share * self._budget.most_bytes - sum(each.size_bytes for each in queue)
        while queue:
            trail = queue.popleft()
            spare_bytes += trail.size_bytes
            for following in self._step(trail, spare_bytes):
                if following.size_bytes <= spare_bytes:
                    spare_bytes -= following.size_bytes
                    queue.append(following)
                else:  # each nested walk starts deeper, so the nesting ends at the longest chain
                    self._breadth_first([following], _NESTED_QUEUE_SHARE)

    def _step(self, trail: Trail, spare_bytes: float) -> Iterator[Trail]:
        """Yield the new objects that lie one reference further."""
        if trail.depth == LONGEST_CHAIN:
            for each in trail.objects:
                self._sweep([each], trail._replace(objects=[each]))
            return
        for group, length in self._groups(trail.objects):
            owners = Trail(group, trail.parent, trail.depth, trail.size_bytes)
            if length is None:
                if unseen := self._unseen(_referents_of_small(group), owners):
                    yield _extend(owners, unseen)
                continue
            is_slow = length > _LONGEST_SHARED_TABLE and issubclass(type(group[0]), _TABLES)
            if is_slow and self._budget.is_much_shared and self._last is not None:
                self._last.append(owners)
                continue
            chunks = self._chunks(group[0], length)
            # A container's length does not tell how many items come, since shared ones may not.
            most_items = max(2 * _LARGE_LENGTH, spare_bytes / _WAITING_ITEM_BYTES)
            for found in chunks:
                if unseen := self._unseen(found, owners):
                    yield _extend(owners, unseen)
                most_items -= len(found)
                if most_items < 0:
                    self._reserve(owners, length, chunks)

    def _reserve(self, owner: Trail, length: int, rest: Iterator[list[Any]]) -> None:
        """Put the rest of a container off, but claim its items so that no longer chain does."""
        claimed_count = 0
        for found in rest:
            if not self._wanted.isdisjoint(map(id, found)):
                wanted = [each for each in found if id(each) in self._wanted]
                if any(self._on_found(each, owner) for each in wanted):
                    raise _WalkEndedError
            claimed = self._unseen(_with_other_owners(found), owner)
            claimed_count += len(_flip(self._reserved, claimed, True))
            self._pause()
        self._put_off.append((length, claimed_count, owner))

    def _enter_reserved(self, owner: Trail, length: int, claimed_count: int) -> None:
        for found in self._chunks(owner.objects[0], length):
            may_refer = (each for each in found if self._sizers.get(id(type(each))))
            reserved = _flip(self._reserved, may_refer, False) if claimed_count else []
            claimed_count -= len(reserved)
            if items := reserved + self._unseen(found, owner):
                self._breadth_first([_extend(owner, items)], _NESTED_QUEUE_SHARE)

    def _sweep(self, objects: list[Any], trail: Trail, nesting: int = 0) -> None:
        """Visit all that lies past the end of a chain. Those objects need no trails."""
        queue = deque(objects)
        while queue:
            batch = [queue.popleft() for _ in range(min(len(queue), CHUNK_OBJECTS))]
            for group, length in self._groups(batch):
                if length is None:
                    queue += self._unseen(_referents_of_small(group), trail)
                    continue
                for found in self._chunks(group[0], length):
                    unseen = self._unseen(found, trail)
                    if length > _LARGE_LENGTH and nesting < LONGEST_CHAIN:
                        self._sweep(unseen, trail, nesting + 1)  # so that they do not all wait
                    else:
                        queue += unseen
