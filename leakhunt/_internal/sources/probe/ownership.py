"""Follows pointers from Python objects through native memory, to the blocks that they alone keep.

Reaching a block is not enough, since an object may only refer to what a registry owns. So this
does what CPython's collector does: it counts all pointers to each block, takes away those that
come from inside, and leaves out the blocks that still have some. Freed memory is full of stale
pointers, so a block is left out only if most of the blocks in the same position have others, and
sampled blocks, which are surely live, show that those are an owner's.
"""

import array
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .heap import FIRST_READ_BYTES, GRAIN_BYTES, MOST_COUNT, WORD_BYTES, Heap

# Types, models and other things that all entries share have at least this many pointers to them.
_LEAST_SHARED_COUNT = 16
_FIRST_ENTRIES = 24  # a trial, which shows what each entry costs to follow
_MOST_RECENT_OBJECTS = 1000  # these are followed last
# A trace doubles until that no longer adds to what is kept, and it has seen several times as much.
_FIRST_BLOCKS = 2000
_GROWTH_FACTOR = 2
_SETTLED_FACTOR = 1.1
_MARGIN_FACTOR = 8
_ENTERED_PER_DOUBTED = 32  # so that a long chain does not keep the others waiting for ever
_PLANNED_SHARE = 0.6  # of the time and the memory. The rest is for where stale pointers lead
_LEAST_ALIKE_BLOCKS = 8  # in one position, for a vote among them to mean something
_TRUSTED_DEPTH = 7  # of the blocks under a lone object that are taken for its own without a vote
_LEAST_WITNESSES = 3  # one or two pointers from live blocks may be left-overs in their padding
_MOST_ROUNDS = 200  # of leaving blocks out, each of which may show more that have other owners
# A block's position is told by the last four fields that lead to it, with a byte for each.
_POSITION_MASK = 0xFFFFFFFF
# A pointer further into a block than this is to something that has been carved out of it.
_LARGEST_HEADER_BYTES = 256
# From this size, jemalloc's own records point at a block.
_LARGE_BYTES = 14 << 10

_Indexes = NDArray[np.int64]
_Flags = NDArray[np.bool_]


class Kept(NamedTuple):
    keepers: dict[int, int]  # the object that alone keeps each known block, both by their numbers
    followed: int  # how many of the objects
    blocks: int  # that those keep, known or not
    is_whole: bool  # all that those lead to was seen
    positions: Set[int]  # at which more than one of those blocks lies


class Trace:
    """The blocks that some objects lead to. The objects are its first blocks."""

    def __init__(
        self,
        heap: Heap,
        objects: Sequence[tuple[int, int]],
        shared_count: int,
        usual_positions: Set[int] | None = None,
    ) -> None:
        """Outside `usual_positions`, if given, only a block with no other pointer is entered."""
        self._usual_positions = usual_positions
        self._heap, self._shared_count = heap, min(MOST_COUNT, shared_count)
        self._object_count = len(objects)
        self._numbers = {address & -GRAIN_BYTES: at for at, (address, _) in enumerate(objects)}
        self._addresses = array.array("q", (address for address, _ in objects))
        self._sizes = array.array("q", (size_bytes for _, size_bytes in objects))
        self._positions = array.array("q", [0] * len(objects))
        self._others = array.array("q", [0] * len(objects))  # pointers to it that may be an owner's
        self._sources, self._targets = array.array("q"), array.array("q")
        self._locations = array.array("q")  # of those pointers
        self._unmet = array.array("q", self._others)  # of those, the ones not yet met
        self._is_entered, self._depths = bytearray(len(objects)), bytearray(len(objects))
        # By position: how many more blocks had all their pointers met than were given up on.
        self._lead_of_met: Counter[int] = Counter()
        self._entered, self._next = 0, deque(range(len(objects)))
        self._doubted: OrderedDict[int, tuple[int, int]] = OrderedDict()  # the blocks under each
        self._known: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._addresses)

    def _add(self, address: int, parent: int, position: int) -> int | None:
        heap = self._heap
        count = heap.count_at(address)
        is_usual = self._usual_positions is None or position in self._usual_positions
        is_near = parent < self._object_count
        if not 0 < count < (self._shared_count if is_usual or is_near else 2):
            return None
        self._numbers[address] = number = len(self)
        size_bytes = 0
        if (known := heap.known_around(address)) is not None:
            self._known[number], block = known, heap.known[known]
            if address - block.address < _LARGEST_HEADER_BYTES:
                size_bytes = block.address + block.size_bytes - address
            count -= block.is_in_pool or block.size_bytes >= _LARGE_BYTES  # an allocator's index
        self._addresses.append(address)
        self._sizes.append(size_bytes)
        self._positions.append(position)
        self._others.append(count)
        self._depths.append(min(self._depths[parent] + 1, _TRUSTED_DEPTH + 1))
        self._unmet.append(0 if is_near else count)
        self._is_entered.append(False)
        return number

    def _enter(self, source: int) -> None:
        start, path = self._addresses[source], self._positions[source] << 8 & _POSITION_MASK
        size_bytes, fields = self._heap.read_block(start, self._sizes[source])
        first_new = len(self)
        for offset, address in fields:
            target = self._numbers.get(address)
            if target is None and not start <= address < start + size_bytes:
                field = 0xFF if size_bytes > FIRST_READ_BYTES else 1 + offset
                target = self._add(address, source, path | field)
            if target is None:
                continue
            self._sources.append(source)
            self._targets.append(target)
            self._locations.append(start + WORD_BYTES * offset)
            self._unmet[target] -= 1
            if self._unmet[target] == 0:
                self._next += range(*self._doubted.pop(target, (0, 0)))
                self._lead_of_met[self._positions[target]] += 2 * self._is_entered[target]
        position, self._is_entered[source] = self._positions[source], True
        self._lead_of_met[position] += self._unmet[source] <= 0
        if self._unmet[source] <= 0 or self._lead_of_met[position] >= _LEAST_ALIKE_BLOCKS:
            self._next += range(first_new, len(self))
        elif first_new < len(self):
            self._doubted[source] = first_new, len(self)

    def _grow_to(self, most_entered: int, deadline: float) -> bool:
        """Enter more blocks. Return False if there is no time or room for that.

        What hangs from a block waits for as long as some pointer to that block has not been met,
        unless that is rare in its position, and so is likely to be a stale one.
        """
        while (self._next or self._doubted) and self._entered < most_entered:
            is_large = max(len(self), len(self._sources) // 4) >= self._heap.most_blocks
            if is_large or time.monotonic() > deadline:
                return False
            if self._doubted and (not self._next or self._entered % _ENTERED_PER_DOUBTED == 0):
                doubted, under = self._doubted.popitem(last=False)
                self._next += range(*under)
                self._lead_of_met[self._positions[doubted]] -= 1
            self._enter(self._next.popleft())
            self._entered += 1
        return True

    def _owners(self, sources: _Indexes, targets: _Indexes, is_open: _Flags) -> _Indexes:
        """Return the object from which each block is first reached, or -1."""
        is_followed = is_open[sources] & is_open[targets]
        order = np.argsort(sources[is_followed], kind="stable")
        ends = sources[is_followed][order].searchsorted(np.arange(len(self) + 1)).tolist()
        following = array.array("q", targets[is_followed][order].tobytes())
        owners = [*range(self._object_count), *[-1] * (len(self) - self._object_count)]
        queue = deque(range(self._object_count))
        while queue:
            source = queue.popleft()
            for target in following[ends[source] : ends[source + 1]]:
                if owners[target] < 0:
                    owners[target] = owners[source]
                    queue.append(target)
        return np.array(owners, np.int64)

    def _pointers_from_samples(self) -> tuple[_Indexes, _Indexes, _Indexes]:
        """Return each one's sample, as a block of this trace or 0, its target and its weight."""
        samples, addresses, weights = self._heap.sampled_pointers
        reached = np.array(self._addresses)
        order = reached.argsort()
        targets = order[np.minimum(reached[order].searchsorted(addresses), len(order) - 1)]
        is_here = reached[targets] == addresses
        blocks = np.zeros(len(self._heap.known), np.int64)
        blocks[list(self._known.values())] = list(self._known)
        return blocks[samples[is_here]], targets[is_here], weights[is_here]

    def _sole_owners(self, trusted_depth: int) -> _Indexes:
        """Return the object that alone keeps each block, or -1."""
        sources, targets, others = map(np.array, (self._sources, self._targets, self._others))
        # What an object itself points at is its own, though its binding keeps an index of those.
        others[np.frombuffer(self._depths, np.uint8) <= trusted_depth] = 0
        # A pointer to the middle of a block makes a second block of its rest.
        is_first = np.zeros(len(sources), bool)
        is_first[np.unique(np.array(self._locations), return_index=True)[1]] = True
        samples, sampled_targets, weights = self._pointers_from_samples()
        _, position = np.unique(np.array(self._positions), return_inverse=True)
        is_kept, is_owned_elsewhere = np.ones(len(self), bool), np.zeros(position.max() + 1, bool)

        def by_position(blocks: _Indexes, amounts: _Indexes | None = None) -> _Indexes:
            return np.bincount(position[blocks], amounts, len(is_owned_elsewhere))

        is_rare = by_position(np.arange(len(self))) < _LEAST_ALIKE_BLOCKS
        for turn in range(1, _MOST_ROUNDS):
            from_inside = np.bincount(targets[is_kept[sources] & is_first], minlength=len(self))
            is_shared = is_kept & (others > from_inside)
            is_outer = ((samples == 0) | ~is_kept[samples]) & is_shared[sampled_targets]
            outer = sampled_targets[is_outer]
            owned = by_position(outer, weights[is_outer]) * (by_position(outer) >= _LEAST_WITNESSES)
            owned = owned + by_position(np.unique(targets[~is_kept[sources] & is_shared[targets]]))
            most = by_position(np.flatnonzero(is_kept)) / 2
            is_owned_elsewhere |= (by_position(np.flatnonzero(is_shared)) > most) & (
                is_rare | (owned > most)
            )
            if not (is_shut := is_shared & is_owned_elsewhere[position]).any():
                break
            is_kept &= ~is_shut
            if turn & (turn - 1) == 0:  # this is slow, and only hastens the end
                is_kept = self._owners(sources, targets, is_kept) >= 0
        return self._owners(sources, targets, is_kept)

    def follow(self, deadline: float, trusted_depth: int, margin_factor: float) -> Kept:
        """Follow pointers until all that the objects keep has been seen, and more beyond it.

        Stale pointers lead all over the heap, so the trace itself never comes to an end. The margin
        is for the pointers that lead back to a block from further on.
        """
        most_blocks, last_count = max(_FIRST_BLOCKS, _GROWTH_FACTOR * self._object_count), 0
        while True:
            has_room = self._grow_to(most_blocks, deadline)
            owners = self._sole_owners(trusted_depth)
            count = int((owners >= 0).sum())
            # Freed blocks point at each other too, so a few more always seem to be kept.
            is_whole = self._entered == len(self) or count < _SETTLED_FACTOR * last_count
            has_margin = self._entered >= margin_factor * count or self._entered == len(self)
            if (is_whole and has_margin) or not has_room:
                keepers = {it: int(owners[at]) for at, it in self._known.items() if owners[at] >= 0}
                positions, alike = np.unique(
                    np.array(self._positions)[owners >= 0], return_counts=True
                )
                usual = set(positions[alike > 1].tolist())
                return Kept(keepers, self._object_count, count, is_whole, usual)
            most_blocks, last_count = _GROWTH_FACTOR * self._entered, count


def kept_by_entries(heap: Heap, objects: Sequence[tuple[int, int]], deadline: float) -> Kept:
    """Follow a few of a container's objects, and then as many as that shows there is room for."""
    # The allocator's caches and the stacks still have stale pointers into the newest entries.
    newest = min(_MOST_RECENT_OBJECTS, len(objects) // 3)
    objects = [*objects[newest:], *objects[:newest]]
    shared_count, began = max(_LEAST_SHARED_COUNT, len(objects) // 2), time.monotonic()
    trace = Trace(heap, objects[:_FIRST_ENTRIES], shared_count)
    first = trace.follow(deadline, trusted_depth=1, margin_factor=_MARGIN_FACTOR)
    now = time.monotonic()
    affordable = min(heap.most_blocks, len(trace) * (deadline - now) / (now - began))
    count = min(len(objects), int(_PLANNED_SHARE * affordable / first.blocks * first.followed))
    if count <= first.followed:
        return first
    trace = Trace(heap, objects[:count], shared_count, first.positions)
    second = trace.follow(deadline, trusted_depth=1, margin_factor=1)
    return second if second.is_whole else first


def kept_by_each(heap: Heap, objects: Sequence[tuple[int, int]], deadline: float) -> Kept:
    """Follow objects that have nothing to do with each other."""
    trace = Trace(heap, objects, _LEAST_SHARED_COUNT)
    # The first few blocks of a structure have no others like them, which could outvote chance.
    return trace.follow(deadline, trusted_depth=_TRUSTED_DEPTH, margin_factor=_MARGIN_FACTOR)
