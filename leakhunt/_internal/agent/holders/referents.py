"""Lists what an object refers to, a bounded number at a time.

None of the program's own code runs: containers are read through their base type's methods.
With `spares_shared`, objects on pages that are shared since a fork are left out untouched.
"""

import contextlib
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import chain, compress, islice, repeat
from operator import and_, is_
from typing import Any

from .borrowed import WORD_BYTES, OwnMemory, TableCursor, Traverser, traverse_function
from .budget import PAGE_BYTES, Budget, page_faults
from .layouts import LRU_CACHE, inner_blocks, lru_index

# Each object of a chunk may cost a copy of its page, so this bounds what one step can add.
CHUNK_OBJECTS = 256
_DEQUE_END_PAGES = 64
# An extension's object cannot be read in chunks. If it is too large to read whole, this much is.
_FIRST_REFERENTS = 1 << 13
_FEW_REFERENTS = 16
HAS_GC = 1 << 14
CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_ALWAYS_SMALL = (types.FunctionType, types.CellType, types.MethodType, types.BuiltinFunctionType)
_PYTHON_CLASS_TRAVERSAL = traverse_function(type("PythonClass", (), {}))
_LIST_ITEMS_OFFSET = list.__basicsize__ - 2 * WORD_BYTES

_Chunks = Iterator[list[Any]]


def _small(_: object) -> int:
    return 0


def _unknown(_: object) -> int:
    return CHUNK_OBJECTS + 1


def _array_length(array: Any) -> int:
    return max(int(array.size), _unknown(array)) if array.dtype.kind == "O" else 0


def _has_only_attributes(kind: type) -> bool:
    """Say whether it is a Python class with no base in C that holds references of its own."""
    while kind.__base__ and traverse_function(kind) == _PYTHON_CLASS_TRAVERSAL:
        kind = kind.__base__
    return not kind.__flags__ & HAS_GC


def _in_chunks(found: list[Any]) -> _Chunks:
    return (found[start : start + CHUNK_OBJECTS] for start in range(0, len(found), CHUNK_OBJECTS))


class Referents:
    def __init__(self, memory: OwnMemory, budget: Budget, shut: Set[int] = frozenset()) -> None:
        """`shut` has the addresses of lru_caches whose entries are to be left out."""
        self.has_left_out = False
        self._shut = shut
        self._memory = memory
        self._budget = budget
        self._traverser = Traverser()
        self._array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", None)

    def sizer_for(self, kind: type) -> Callable[[Any], int] | None:
        """Return a function that gives an instance's length, or None if it refers to nothing.

        Up to a length of `CHUNK_OBJECTS`, `gc.get_referents` may be called on the instance.
        """
        if kind is self._array_type:
            return _array_length  # numpy tells the collector of no referents
        if not kind.__flags__ & HAS_GC:
            return None
        for base in CONTAINERS:
            if issubclass(kind, base):
                length: Callable[[Any], int] = base.__len__
                return length
        is_small = any(kind is each for each in _ALWAYS_SMALL) or _has_only_attributes(kind)
        return _small if is_small else _unknown

    def chunks(self, owner: Any, spares_shared: bool) -> _Chunks:
        """Yield all that the owner refers to. Some objects may come twice."""
        kind = type(owner)
        base = next((each for each in CONTAINERS if issubclass(kind, each)), None)
        if base and kind is not base:
            # A subclass's attributes are traversed before its items.
            yield self._first(owner, CHUNK_OBJECTS, spares_shared)[0]
        if kind is self._array_type:
            yield from self._of_array(owner, spares_shared)
        elif kind is LRU_CACHE:
            if id(owner) not in self._shut:
                yield from self._of_any(owner, spares_shared)
                yield [lru_index(owner, self._memory)]  # which comes too late in a large one
            yield [vars(owner)]
        elif base is None:
            yield from self._of_any(owner, spares_shared)
        elif base is deque:
            yield from self._of_deque(owner, spares_shared)
        elif base is list or base is tuple:
            yield from self._of_sequence(owner, base, spares_shared)
        elif spares_shared:
            yield from self._of_shared_table(owner)
        else:
            yield from self._of_table(owner, base)

    def inner_blocks(self, container: object, wanted: Set[int]) -> Iterator[int]:
        """Yield those of the wanted addresses that are a deque's or an OrderedDict's own blocks."""
        for addresses in inner_blocks(container, self._memory):
            self._budget.check()
            yield from filter(wanted.__contains__, addresses)

    def first_few(self, owner: object) -> list[object]:
        return self._first(owner, _FEW_REFERENTS, spares_shared=False)[0]

    def _is_private(self, address: int) -> bool:
        if self._memory.is_shared(address):
            self.has_left_out = True
            return False
        return True

    def _has_private(self, addresses: Iterable[int]) -> bool:
        """Say whether any address is unshared. Asking once a page is far quicker for neighbours."""
        pages = set(map(and_, addresses, repeat(-PAGE_BYTES)))
        return any(map(self._is_private, pages))

    def _first(self, owner: object, most: int, spares_shared: bool) -> tuple[list[object], bool]:
        """Return the first referents, and whether those are all."""
        addresses, is_whole = self._traverser.addresses(owner, most)
        chosen = list(filter(self._is_private, addresses)) if spares_shared else addresses
        return self._traverser.take(owner, most + 1, chosen) if chosen else [], is_whole

    def _of_any(self, owner: object, spares_shared: bool) -> _Chunks:
        found, is_whole = self._first(owner, CHUNK_OBJECTS, spares_shared)
        if not is_whole:
            # The list of them is copied as it grows, and the search has other needs too.
            affordable = self._budget.left_bytes // (4 * WORD_BYTES)
            if not spares_shared and self._traverser.has_at_most(owner, affordable):
                found = gc.get_referents(owner)
            else:
                found, is_whole = self._first(owner, _FIRST_REFERENTS, spares_shared)
                self.has_left_out |= not is_whole
        return _in_chunks(found)

    def _item_addresses(self, owner: Any, base: Any, start: int) -> list[int]:
        """Return a chunk of a list's or a tuple's addresses. They may be stale."""
        first_item = id(owner) + tuple.__basicsize__
        if base is list:
            (first_item,) = self._memory.words(id(owner) + _LIST_ITEMS_OFFSET, 1)
        count = max(0, min(CHUNK_OBJECTS, base.__len__(owner) - start))
        return self._memory.words(first_item + start * WORD_BYTES, count)

    def _of_sequence(self, owner: Any, base: Any, spares_shared: bool) -> _Chunks:
        for start in range(0, base.__len__(owner), CHUNK_OBJECTS):
            spans = [slice(start, start + CHUNK_OBJECTS)]
            if spares_shared:
                addresses = self._item_addresses(owner, base, start)
                is_private = map(
                    self._is_private, addresses if self._has_private(addresses) else ()
                )
                spans = [slice(at, at + 1) for at, each in enumerate(is_private, start) if each]
            yield [item for span in spans for item in base.__getitem__(owner, span)]

    def _of_array(self, array: Any, spares_shared: bool) -> _Chunks:
        if array.dtype.kind != "O":
            return
        if spares_shared and not array.flags.c_contiguous:
            if not array.flags.f_contiguous:
                yield [array.base]
                return
            array = array.T
        first_item = array.__array_interface__["data"][0]
        for start in range(0, array.size, CHUNK_OBJECTS):
            places: slice | list[int] = slice(start, start + CHUNK_OBJECTS)
            if spares_shared:
                count = min(CHUNK_OBJECTS, array.size - start)
                addresses = self._memory.words(first_item + start * WORD_BYTES, count)
                places = [at for at, each in enumerate(addresses, start) if self._is_private(each)]
            yield array.flat[places].tolist() if places else []

    def _of_table(self, owner: Any, base: Any) -> _Chunks:
        width = 2 if base is dict else 1
        entries_read = 0
        # An ordinary iterator is much faster, for as long as no other thread disturbs it.
        with contextlib.suppress(RuntimeError):
            items = chain.from_iterable(dict.items(owner)) if base is dict else base.__iter__(owner)
            while found := list(islice(items, CHUNK_OBJECTS)):
                entries_read += len(found) // width
                yield found
            return
        # An entry's position is at least its number, so nothing is passed over.
        cursor = TableCursor(owner, entries_read)
        while found := cursor.next_objects(CHUNK_OBJECTS // width):
            yield found

    def _of_shared_table(self, owner: object) -> _Chunks:
        cursor = TableCursor(owner)
        while entries := cursor.next_addresses(CHUNK_OBJECTS // cursor.width):
            if not any(self._has_private(column) for column in [*zip(*entries, strict=True)][2:]):
                yield []
                continue
            yield [
                found
                for _, position, *addresses in entries
                for field, address in enumerate(addresses)
                if self._is_private(address)
                for found in cursor.object_before(position, field)
            ]

    def _of_deque(self, owner: Any, spares_shared: bool) -> _Chunks:
        if not spares_shared:
            yield from self._of_deque_end(owner, deque.__iter__, spares_shared)
            return
        # A deque gives no addresses, but what is new in it lies at its ends. So it is read from
        # each end until that starts to copy pages.
        for direction in (deque.__reversed__, deque.__iter__):
            yield from self._of_deque_end(owner, direction, spares_shared)

    def _of_deque_end(
        self, owner: Any, direction: Callable[[Any], Iterator[Any]], spares_shared: bool
    ) -> _Chunks:
        items, length = direction(owner), deque.__len__(owner)
        items_read, copied_pages, count = 0, 0, CHUNK_OBJECTS
        while items_read < length:
            faults = page_faults()
            try:
                found = list(islice(items, count))
            except RuntimeError:
                yield []  # which lets the caller look at the clock
                # Another thread has changed it, and the place must be found again from the end.
                # That is slow, so the chunks become as large as the budget allows.
                item_bytes = PAGE_BYTES if spares_shared else WORD_BYTES
                count = max(count, self._budget.most_bytes // (16 * item_bytes))
                items = islice(direction(owner), items_read, None)
                continue
            copied_pages += page_faults() - faults
            items_read += len(found) or length
            yield from _in_chunks(found)
            if spares_shared and copied_pages > _DEQUE_END_PAGES:
                self.has_left_out |= items_read < length
                return

    def index_of(self, sequence: list[Any] | tuple[Any, ...], target: object) -> int | None:
        for start in range(0, len(sequence), CHUNK_OBJECTS):
            addresses = self._item_addresses(sequence, type(sequence), start)
            if id(target) in addresses:
                return start + addresses.index(id(target))
        return None

    def key_of(self, mapping: Any, target: object) -> list[object]:
        """Return the first key whose value is the target, or nothing."""
        if not self._budget.is_much_shared:
            with contextlib.suppress(RuntimeError):
                is_target = map(is_, dict.values(mapping), repeat(target))
                return list(islice(compress(dict.keys(mapping), is_target), 1))
        cursor = TableCursor(mapping)
        while entries := cursor.next_addresses(CHUNK_OBJECTS):
            for _, position, _, value_address in entries:
                if value_address == id(target):
                    return cursor.object_before(position, 0)
            self._budget.check()
        return []
