"""Recognises caches that state a bound, and finds the entry that a chain of references is in."""

import contextlib
import gc
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import chain as concatenated
from typing import Any, NamedTuple

from .borrowed import OwnMemory, TableCursor
from .budget import Budget
from .layouts import LRU_CACHE, deque_blocks, lru_index
from .object_graph import Chain
from .referents import CHUNK_OBJECTS

# No machine holds this many entries, so a bound such as `sys.maxsize` means that there is none.
_NO_BOUND = 1 << 40
# A dict is replaced when two thirds of its slots have been used, by one with three for each entry.
_SLOTS_WHILE_FILLING, _SLOTS_WHILE_EVICTING = 1.5, 3
_NODE_BYTES = 32  # of an OrderedDict
_MOST_LINKS = 1000
# Fewer sampled entries say little about where in the cache the others are.
_LEAST_SPANNING_ENTRIES = 16
# An sqlite3 connection keeps a weak reference to each cursor, and drops the dead ones after about
# 200. A list that is longer than this must have live cursors in it.
_SQLITE_CURSORS = 202


def _slots(wanted: float) -> float:
    return float(2 ** math.ceil(math.log2(max(8, wanted))))


@dataclass(eq=False)
class Cache:
    chain: Chain  # which ends at the cache
    size: float  # in the unit of its capacity, which need not be entries
    capacity: float
    index: Any  # the dict, list or deque that has an item for each entry
    parts: dict[int, Any]  # the containers that it is made of, by address

    def __post_init__(self) -> None:
        # Comparing types by equality would run the code of a metaclass.
        is_plain = type(self.index) is dict or type(self.index) is list
        self.entries = max(1, len(self.index) if is_plain else deque.__len__(self.index))

    @property
    def room_factor(self) -> float:
        return max(1.0, self.capacity / self.size)

    def own_bytes(self) -> tuple[int, int]:
        """Return the size of its containers now, and once it is full and has been evicting."""
        room, entries = self.room_factor, self.entries
        table_factor = _slots(_SLOTS_WHILE_EVICTING * entries * room) / _slots(
            (_SLOTS_WHILE_FILLING if room > 1 else _SLOTS_WHILE_EVICTING) * entries
        )
        table_bytes = other_bytes = 0
        for part in self.parts.values():
            for base in (OrderedDict, dict, set, list, deque):
                if issubclass(type(part), base):
                    size_bytes = base.__sizeof__(part)
                    node_bytes = _NODE_BYTES * dict.__len__(part) if base is OrderedDict else 0
                    even_bytes = size_bytes if base in (list, deque) else node_bytes
                    other_bytes += even_bytes
                    table_bytes += size_bytes - even_bytes
                    break
        return table_bytes + other_bytes, int(table_bytes * table_factor + other_bytes * room)


class Place(NamedTuple):
    cache: Cache
    entry: int = 0  # the address of the key, value or link; 0 in the cache's own containers
    held: object = None  # the key or value at that address, but never the cache's own link


def _is_of_cachetools(kind: type) -> bool:
    module = type.__getattribute__(kind, "__dict__").get("__module__")
    return type(module) is str and "cachetools" in module.split(".")


def _ring_of(root: Any) -> Iterator[Any]:
    """Yield the root of a ring of links. An LFU cache's links hold its keys, so yield those too."""
    yield root
    link = root
    with contextlib.suppress(AttributeError):
        for _ in range(_MOST_LINKS):
            yield from (link.keys, link)
            if (link := link.next) is root:
                return


def _share_of_life_lived(attributes: dict[str, Any]) -> float:
    """Return how much of a TTLCache's time to live its entries took to come, or 0 if unknown."""
    root, lifetime = attributes.get("_TTLCache__root"), attributes.get("_TTLCache__ttl")
    if not _is_of_cachetools(type(root)):
        return 0.0
    first, last = (getattr(getattr(root, end), "expires", None) for end in ("next", "prev"))
    times: list[Any] = [first, last, lifetime]
    if not all(type(each) in (int, float) for each in times) or times[2] <= 0:
        return 0.0
    return float((times[1] - times[0]) / times[2])


def _read_cachetools(chain: Chain) -> Cache | None:
    """Read its private attributes, since a subclass may have replaced the public ones."""
    bases = filter(_is_of_cachetools, type.__getattribute__(type(chain.objects[-1]), "__mro__"))
    prefixes = tuple(f"_{base.__name__.lstrip('_')}__" for base in bases)
    if "_Cache__" not in prefixes:
        return None
    attributes: Any = dict.copy(object.__getattribute__(chain.objects[-1], "__dict__"))
    size, capacity = attributes.get("_Cache__currsize"), attributes.get("_Cache__maxsize")
    index = attributes.get("_Cache__data")
    if type(index) is not dict or not all(type(it) in (int, float) for it in (size, capacity)):
        return None
    # At this pace, entries expire as fast as they come once the oldest has lived its time.
    if (lived := _share_of_life_lived(attributes)) > 0 and len(index) >= _LEAST_SPANNING_ENTRIES:
        capacity = min(capacity, size / lived)
    parts: list[Any] = []
    for name, value in attributes.items():
        if type(name) is str and name.startswith(prefixes):
            if name.endswith("__root") and _is_of_cachetools(type(value)):
                parts += _ring_of(value)
            elif issubclass(type(value), dict | list):
                parts.append(value)
    by_address = {id(each): each for each in parts}
    return Cache(chain, size, capacity, index, by_address)


def _read_sqlite_cursors(chain: Chain) -> Cache | None:
    """Only a plain connection counts, since a subclass may have lists of its own."""
    *owners, found = chain.objects
    module = sys.modules.get("_sqlite3")
    is_connection = module and owners and type(owners[-1]) is vars(module).get("Connection")
    if not is_connection or len(found) > _SQLITE_CURSORS:
        return None
    # From Python 3.11 its last list is of blobs. That is never pruned, so it is a real leak.
    lists = [each for each in gc.get_referents(owners[-1]) if type(each) is list]
    if hasattr(owners[-1], "blobopen") and lists and lists[-1] is found:
        return None
    return Cache(chain, len(found), _SQLITE_CURSORS, found, {id(found): found})


class CacheReader:
    def __init__(self, memory: OwnMemory, budget: Budget) -> None:
        self._memory = memory
        self._budget = budget
        self._known: dict[int, Cache | None] = {}  # the chains keep these addresses in use

    def _read(self, chain: Chain) -> Cache | None:
        found = chain.objects[-1]
        if issubclass(type(found), deque):
            capacity = vars(deque)["maxlen"].__get__(found) or math.inf
            return Cache(chain, deque.__len__(found), capacity, found, {id(found): found})
        if type(found) is LRU_CACHE:
            *_, capacity, size = LRU_CACHE.cache_info(found)
            index = lru_index(found, self._memory)
            return Cache(chain, size, capacity or math.inf, index, {id(index): index})
        return _read_sqlite_cursors(chain) if type(found) is list else _read_cachetools(chain)

    def _cache_at(self, chain: Chain, at: int) -> Cache | None:
        if (address := id(chain.objects[at])) not in self._known:
            cache = self._read(Chain(chain.namespace, chain.objects[: at + 1]))
            is_bounded = cache and cache.size > 0 and cache.entries * cache.room_factor < _NO_BOUND
            self._known[address] = cache if is_bounded else None
        return self._known[address]

    def _places(self, chain: Chain, owner: object) -> Iterator[Place]:
        for at, found in enumerate(chain.objects):
            if not (cache := self._cache_at(chain, at)):
                continue
            rest = chain.objects[at:]
            last_part = max((n for n, it in enumerate(rest) if id(it) in cache.parts), default=None)
            if last_part is None and type(found) is LRU_CACHE and len(rest) > 1:
                # It refers straight to its keys and results, and also to its function.
                attributes = vars(found)
                if rest[1] is not attributes and rest[1] is not attributes.get("__wrapped__"):
                    yield Place(cache, id(rest[1]), rest[1])
            elif last_part is not None and last_part + 1 < len(rest):
                entry = rest[last_part + 1]
                yield Place(cache, id(entry), None if _is_of_cachetools(type(entry)) else entry)
            elif last_part is not None and rest[-1] is owner:  # or else the chain was cut short
                yield Place(cache)

    def place_of(self, chain: Chain, owner: object) -> Place | None:
        """Find the owner's cache. Of nested ones, that with most entries is the one that fills."""
        self._budget.check()
        return max(self._places(chain, owner), key=lambda each: each.cache.entries, default=None)

    def _addresses_in_order(self, index: Any) -> Iterator[list[Any]]:
        if type(index) is list:
            yield [(id(each),) for each in index]
            return
        if type(index) is not dict:
            yield from ([(it,) for it in items] for _, items in deque_blocks(index, self._memory))
            return
        cursor = TableCursor(index)
        while rows := cursor.next_addresses(CHUNK_OBJECTS):
            yield [row[2:] for row in rows]

    def sampled_share(self, cache: Cache, entries: Set[int]) -> float:
        """Return the share of the cache that the sampled entries stand for.

        It may have been loaded before the measurement, or have gone on filling since.
        """
        first = last = count = 0
        rows = concatenated.from_iterable(self._addresses_in_order(cache.index))
        for position, addresses in enumerate(rows):
            if not entries.isdisjoint(addresses):
                first, last, count = first if count else position, position, count + 1
            if position % CHUNK_OBJECTS == 0:
                self._budget.check()
        if count < _LEAST_SPANNING_ENTRIES:
            return 1.0
        return min(1.0, (last - first) * (count + 1) / (count - 1) / cache.entries)
