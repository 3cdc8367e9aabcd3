"""Finds which sampled blocks are held by a bounded cache, and by nothing else."""

import types
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..messages import CacheAnswer, Request
from .blocks import BlockReader
from .borrowed import OwnMemory
from .budget import Budget, OutOfBudgetError
from .caches import Cache, CacheReader, Place
from .chains import ChainWriter
from .linked_entries import are_linked
from .object_graph import ObjectGraph
from .referents import Referents

# The samples of one site cannot show that more caches than this are a fixed number of them.
_MOST_CACHES_PER_SITE = 64
# Each walk past the known caches may meet one more that holds the same objects.
_MOST_WALKS_PAST = 3
# A cache with fewer entries is there to keep a model or a client, which may itself hold a leak.
_LEAST_SHARING_ENTRIES = 16

_Owners = Mapping[str, list[tuple[int, type] | None]]  # by site, one for each block


class CacheContents:
    def __init__(
        self,
        scenario: types.ModuleType,
        roots: Mapping[str, object],
        memory: OwnMemory,
        budget: Budget,
    ) -> None:
        self.places: dict[int, Place] = {}  # by the address of a block's owner
        self.uncached: dict[str, list[int]] = {}
        self._scenario = scenario
        self._roots = roots
        self._memory = memory
        self._budget = budget
        self._reader = CacheReader(memory, budget)
        self._blocks: dict[str, dict[Cache, list[tuple[int, int]]]] = {}
        self._sampled_shares: dict[Cache, float] = {}
        self._linked: set[Cache] = set()
        self._graphs: list[ObjectGraph] = []  # which keep every address here in use

    def _walk(self, goals: list[list[int]], shut: Iterable[Cache] = ()) -> ObjectGraph:
        caches = {id(each.chain.objects[-1]): each for each in shut}
        graph = ObjectGraph(Referents(self._memory, self._budget, caches.keys()), goals)
        parts = [part for cache in caches.values() for part in cache.parts.values()]
        graph.search(self._scenario, self._roots, self._budget, parts)
        if graph.has_run_out:
            raise OutOfBudgetError
        self._graphs.append(graph)
        return graph

    def _place(self, graph: ObjectGraph, address: int) -> None:
        if address in graph.chains and (
            place := self._reader.place_of(graph.chains[address], graph.objects[address])
        ):
            self.places[address] = place

    def _far_owners(
        self, graph: ObjectGraph, reader: BlockReader, request: Request, owners: _Owners
    ) -> dict[tuple[str, int], int]:
        """Find owners for the blocks that no reachable object points straight at."""
        candidates = {
            (key, number): reader.owners_at(request["sites"][key]["far_pointers"][number])
            for key, each in owners.items()
            for number, owner in enumerate(each)
            if not owner or owner[0] not in graph.objects
        }
        far = self._walk(list(filter(None, candidates.values())))
        found = {}
        for block, addresses in candidates.items():
            found[block] = next(filter(far.objects.__contains__, addresses), 0)
            self._place(far, found[block])
        return found

    def _drop_those_held_elsewhere(self, graph: ObjectGraph) -> None:
        """Walk again without entering the caches. What is still reached would outlive its entry."""
        shut = {place.cache for place in self.places.values()}
        for _ in range(_MOST_WALKS_PAST):
            goals = [[address] for address, place in self.places.items() if place.entry]
            past, count = self._walk(goals, shut), len(shut)
            for address, chain in past.chains.items():
                other = self._reader.place_of(chain, past.objects[address])
                if other and other.cache.entries >= _LEAST_SHARING_ENTRIES:
                    shut.add(other.cache)
                    both = self.places[address], other
                    self.places[address] = max(both, key=lambda each: each.cache.room_factor)
                else:
                    del self.places[address]
                    graph.chains[address] = chain
            if len(shut) == count:
                return

    def _sort(self, addresses: list[int]) -> dict[Cache, list[tuple[int, int]]]:
        """Sort a site's blocks by cache, or forget their places if the caches are too many."""
        by_cache = defaultdict(list)
        for number, address in enumerate(addresses):
            if place := self.places.get(address):
                by_cache[place.cache].append((number, place.entry))
        if len(by_cache) <= _MOST_CACHES_PER_SITE:
            return by_cache
        for address in addresses:
            self.places.pop(address, None)
        return {}

    def _search(
        self, graph: ObjectGraph, reader: BlockReader, request: Request, owners: _Owners
    ) -> None:
        near = {key: [it[0] if it else 0 for it in each] for key, each in owners.items()}
        for addresses in near.values():
            for address in addresses:
                self._place(graph, address)
            self._sort(addresses)
        if not self.places:
            return
        far = self._far_owners(graph, reader, request, owners)
        self._drop_those_held_elsewhere(graph)
        entries: dict[Cache, dict[int, object]] = defaultdict(dict)
        for place in self.places.values():
            entries[place.cache] |= {place.entry: place.held} if place.entry else {}
        shut = {at for cache in entries for at in (id(cache.chain.objects[-1]), *cache.parts)}
        referents = Referents(self._memory, self._budget)
        for key, addresses in near.items():
            self._blocks[key] = self._sort(
                [far.get((key, number), at) for number, at in enumerate(addresses)]
            )
            self.uncached[key] = [
                number
                for number, address in enumerate(addresses)
                if address in graph.objects and address not in self.places
            ]
            for cache in self._blocks[key].keys() - self._sampled_shares.keys():
                self._sampled_shares[cache] = self._reader.sampled_share(
                    cache, entries[cache].keys()
                )
                if are_linked(entries[cache], shut, referents, self._budget):
                    self._linked.add(cache)

    def search(
        self, graph: ObjectGraph, reader: BlockReader, request: Request, owners: _Owners
    ) -> bool:
        """Return whether it finished. If it did not, no block is said to be in a cache."""
        try:
            self._search(graph, reader, request, owners)
        except OutOfBudgetError:
            had_places = bool(self.places)
            self.places, self._blocks = {}, {}
            return not had_places
        return True

    def describe(self, key: str, writer: ChainWriter) -> list[CacheAnswer]:
        answers: list[CacheAnswer] = []
        for cache, blocks in self._blocks.get(key, {}).items():
            own_bytes, own_full_bytes = cache.own_bytes()
            answers.append(
                {
                    "address": id(cache.chain.objects[-1]),
                    "holder": writer.describe(cache.chain),
                    "capacity": cache.capacity,
                    "room_factor": cache.room_factor,
                    "sampled_share": self._sampled_shares[cache],
                    "is_linked": cache in self._linked,
                    "own_bytes": own_bytes,
                    "own_full_bytes": own_full_bytes,
                    "blocks": blocks,
                }
            )
        return answers
