"""After the measurement: says which Python objects the growing blocks are, and what holds them."""

import bisect
import functools
import gc
import importlib.util
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ._blocks import BlockReader
from ._foreign_buffers import foreign_buffers, may_lend
from ._object_graph import ObjectGraph, describe_chain, type_name
from ._retrace import is_recycled, retrace

# The newest object or two may still be held by something else as well.
_HOLDER_SHARE = 0.7
_BACKWARD_DEPTH = 8
_LRU_CACHE: Any = type(functools.lru_cache(id))
# With fewer, it is not the number of entries that a whole soak made grow.
_LEAST_ENTRIES = 16


class Subject(NamedTuple):
    """The user's own code and objects, whose names are preferred in the answers."""

    module: types.ModuleType
    roots: Mapping[str, object]
    stages: Mapping[str, Callable[..., Any]]


def _common_path(paths: list[tuple[int, ...]]) -> tuple[int, ...]:
    """As far as most of the paths agree: its last object is the one that grows."""
    common: tuple[int, ...] = ()
    needed = _HOLDER_SHARE * len(paths)
    while True:
        longer = Counter(path[: len(common) + 1] for path in paths if len(path) > len(common))
        best = longer.most_common(1)
        if not best or (common and best[0][1] < needed):
            return common
        common = best[0][0]
        paths = [path for path in paths if path[: len(common)] == common]
        needed = min(needed, len(paths))


def _room_factor(holders: list[Any]) -> float:
    """How many times its present size the innermost holder can reach; 0 if it has no such end."""
    if len(holders) > 1 and type(holders[-1]) is dict:
        holders = holders[:-1]  # an lru_cache's own index
    holder, size, capacity = holders[-1], 0, None
    if type(holder) is deque:
        size, capacity = len(holder), holder.maxlen
    elif type(holder) is _LRU_CACHE:
        *_, capacity, size = holder.cache_info()
    # What grows in one that is full is something inside its entries.
    return capacity / size if capacity and _LEAST_ENTRIES <= size < capacity else 0.0


def _garbage_addresses() -> set[int]:
    """What a collection would free, in a program that has turned the collector off."""
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(flags)
    garbage = gc.garbage[kept:]
    del gc.garbage[kept:]
    return {id(each) for each in (*garbage, *gc.get_referents(*garbage))}


class _Inspector:
    def __init__(self, request: dict[str, Any], subject: Subject) -> None:
        self._garbage = set() if request["collector_enabled"] else _garbage_addresses()
        self._graph = ObjectGraph(subject.module, subject.roots)
        self.reader = BlockReader(self._graph.objects)
        self._objgraph_path = request["objgraph"]
        self._arenas = sorted(request["arenas"])  # address, bytes, site
        self._arena_starts = [arena[0] for arena in self._arenas]
        self._lent: set[int] = set()

    def _arena_share(self, lender: object) -> tuple[int, set[int]]:
        """Bytes inside much larger blocks. A block of its own is counted where malloc gave it."""
        total_bytes, sites = 0, set()
        for address, size_bytes in foreign_buffers(lender):
            after = bisect.bisect_right(self._arena_starts, address)
            start, arena_bytes, site = self._arenas[after - 1] if after else (0, 0, 0)
            inside = address < start + arena_bytes and size_bytes < 0.9 * arena_bytes
            if inside and address not in self._lent:
                self._lent.add(address)
                total_bytes += size_bytes
                sites.add(site)
        return total_bytes, sites

    def _walk_backwards(self, address: int) -> list[str]:
        """For a heap too large to walk from its roots in time."""
        spec = importlib.util.spec_from_file_location("_leakhunt_objgraph", self._objgraph_path)
        assert spec is not None
        assert spec.loader is not None
        objgraph = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(objgraph)
        chain = objgraph.find_backref_chain(
            self.reader.fetch(address), objgraph.is_proper_module, max_depth=_BACKWARD_DEPTH
        )
        if not isinstance(chain[0], types.ModuleType) or len(chain) < 3:
            return []
        module, _, *held = chain
        name = next((key for key, value in vars(module).items() if value is held[0]), "?")
        return describe_chain(f"{module.__name__}.{name}", held[:-1] or held)

    def _queue_of_size(self, live_bytes: int) -> object:
        """A deque's blocks point only at each other, so it is known by its size."""
        queues = (each for each in self._graph.objects.values() if type(each) is deque)
        return next(
            (each for each in queues if 0.7 < sys.getsizeof(each) / (live_bytes or 1) < 1.4), None
        )

    def inspect(self, site: dict[str, Any]) -> dict[str, Any]:
        reachable = self._graph.objects
        owners: list[tuple[int, type]] = []
        object_addresses: list[int | None] = []
        arena_bytes, arena_sites = 0, set()
        for address, size_bytes, pointer_locations in site["blocks"]:
            found = self.reader.object_in(address, size_bytes) if site["is_python"] else None
            object_addresses.append(found[0] if found else None)
            if found and may_lend(found[1]):
                lent_bytes, sites = self._arena_share(self.reader.fetch(found[0]))
                arena_bytes += lent_bytes
                arena_sites |= sites
            # One that the walk missed may hang from an object that hides it from the collector.
            if found is None or found[0] not in reachable:
                live = (
                    at
                    for at in pointer_locations
                    if self.reader.still_points(at, address, size_bytes)
                )
                owner = next(filter(None, map(self.reader.object_around, live)), None)
                found = (owner, type(reachable[owner])) if owner else found
            if found:
                owners.append(found)
        is_ownerless = site["is_python"] and 2 * len(owners) < len(site["blocks"])
        if is_ownerless and (queue := self._queue_of_size(site["live_bytes"])):
            owners = [(id(queue), deque)] * len(site["blocks"])
        held = [address for address, _ in owners if address in reachable]
        holder: list[str] = []
        room_factor = 0.0
        if 2 * len(held) > len(owners):
            path = _common_path(self._graph.paths_to(held))
            holder = self._graph.describe(path)
            room_factor = _room_factor([reachable[step] for step in path])
        elif owners and self._objgraph_path and not self._graph.is_complete:
            holder = self._walk_backwards(owners[0][0])
        kinds = Counter(kind for _, kind in owners)
        return {
            "types": {type_name(kind): count for kind, count in kinds.most_common()},
            "owners": len({address for address, _ in owners}),
            "reachable": len(owners) if holder else len(held),
            "in_garbage": sum(address in self._garbage for address, _ in owners),
            "holder": holder,
            "room_factor": room_factor,
            "arena_bytes": arena_bytes / max(1, len(site["blocks"])),
            "arena_sites": sorted(arena_sites),
            "object_addresses": object_addresses,
            "recycled": bool(kinds) and is_recycled(kinds.most_common(1)[0][0], site),
        }


def inspect_after_soak(
    request: dict[str, Any],
    subject: Subject,
    run_more: Callable[[int, int], int] | None,
) -> dict[str, object]:
    sites: dict[str, dict[str, Any]] = {}
    if request["sites"]:
        was_enabled = gc.isenabled()
        gc.disable()  # a walk makes many objects, and no garbage
        inspector = _Inspector(request, subject)
        try:
            sites = {key: inspector.inspect(site) for key, site in request["sites"].items()}
        finally:
            inspector.reader.close()
            del inspector
            if was_enabled:
                gc.enable()
    recycled = {
        key: request["sites"][key] | {"type": next(iter(found["types"]))}
        for key, found in sites.items()
        if found["recycled"]
    }
    answer: dict[str, object] = {"sites": sites}
    if run_more and (recycled or request["tracemalloc"]):
        answer |= retrace(recycled, request["most_extra_iterations"], run_more, subject.stages)
    return answer
