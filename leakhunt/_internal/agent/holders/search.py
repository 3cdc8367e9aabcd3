"""Says which Python objects the growing blocks are, and what holds them, after the measurement."""

import bisect
import contextlib
import ctypes
import gc
import sys
import types
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..messages import Answers, MayKeep, Request, SiteAnswer
from ..type_names import type_name
from .blocks import Block, BlockReader, foreign_buffers, may_lend
from .borrowed import OwnMemory
from .budget import Budget, OutOfBudgetError
from .cache_contents import CacheContents
from .chains import ChainWriter, WrittenNames
from .keepers import extent_of, find_lone_objects, followed_bytes, list_entries, may_keep_native
from .object_graph import Chain, Namespace, ObjectGraph, split_modules
from .referents import Referents
from .retrace import Holder, Retracer, is_recycled

# The newest object or two may still be held by something else as well.
_HOLDER_SHARE = 0.7
# A holder with fewer entries than this did not grow for a whole soak by gaining entries.
_LEAST_ENTRIES = 16
# A program may keep a few of a cache's objects elsewhere too, such as the best result so far.
_MOST_STRAYS = 3
_MOST_FOLLOWED_HOLDERS = 6

_Owners = list[tuple[int, type]]
_AskForKeepers = Callable[[MayKeep], list[int]]


class Subject(NamedTuple):
    """The user's own code and objects, whose names are preferred in the answers."""

    module: types.ModuleType
    roots: Mapping[str, object]
    stages: Mapping[str, Callable[..., Any]]


class _Keeping(NamedTuple):
    """A holder of objects that may keep native memory."""

    chain: Chain
    depths: list[int]
    kinds: set[type]


def _common_chain(chains: list[Chain]) -> Chain:
    """Follow the chains as far as most of them agree. The last object is the one that grows."""
    needed = _HOLDER_SHARE * len(chains)
    length = 0
    while True:
        longer = [each for each in chains if len(each.objects) > length]
        best = Counter(id(each.objects[length]) for each in longer).most_common(1)
        if not best or (length and best[0][1] < needed):
            return Chain(chains[0].namespace, chains[0].objects[:length])
        chains = [each for each in longer if id(each.objects[length]) == best[0][0]]
        needed = min(needed, len(chains))
        length += 1


def _may_collect(request: Request, budget: Budget) -> bool:
    """Say whether to collect, which writes to every tracked object and so copies shared pages.

    A child's inherited objects are frozen. If the collector is on, the last checkpoint has just
    made those copies.
    """
    if budget.spares_service:
        return False
    return request["collector_enabled"] or not (request["has_children"] and budget.is_much_shared)


class _Inspector:
    def __init__(
        self, request: Request, subject: Subject, memory: OwnMemory, budget: Budget
    ) -> None:
        self.holders: dict[str, Holder] = {}  # by site
        self._request = request
        self._budget = budget
        self._reader = BlockReader(memory, budget)
        self._blocks = {
            key: [self._reader.read(site["is_python"], *block) for block in site["blocks"]]
            for key, site in request["sites"].items()
        }
        self._referents = referents = Referents(memory, budget)
        self._subject = subject
        self._keeping: dict[int, _Keeping] = {}  # by the container's address
        self._graph = self._new_graph(referents)
        self._graph.search(subject.module, subject.roots, budget)
        names = WrittenNames(split_modules(subject.module)[0], referents, budget)
        self._writer = ChainWriter(referents, None if request["keeps_private"] else names.has)
        self._arenas = sorted(request["arenas"])  # address, bytes, site
        self._arena_starts = [arena[0] for arena in self._arenas]
        self._lent: set[int] = set()
        self._contents = CacheContents(subject.module, subject.roots, memory, budget)

    def _new_graph(self, referents: Referents) -> ObjectGraph:
        goals: list[list[int]] = []
        also_wanted, inner = [], []
        for key, blocks in self._blocks.items():
            own_goals = [[each.found[0]] if each.found else each.owners for each in blocks]
            goals += filter(None, own_goals)
            also_wanted += [at for each in blocks for at in (*each.starts, *each.owners)]
            # No object points at most of a deque's blocks, or of an OrderedDict's nodes.
            if self._request["sites"][key]["is_python"]:
                unowned = [each.address for each in blocks if not (each.found or each.owners)]
                inner += unowned
                goals += [[at] for at in unowned] if 2 * len(unowned) > len(blocks) else []
        return ObjectGraph(referents, goals, also_wanted, inner)

    def _reached(self, addresses: list[int]) -> tuple[int, type] | None:
        objects = self._graph.objects
        return next(((at, type(objects[at])) for at in addresses if at in objects), None)

    def _lender_at(self, address: int, kind: type) -> object:
        if address in self._graph.objects:
            return self._graph.objects[address]
        # Nothing is known to keep this one alive, so no other thread may exist to free it.
        is_safe = len(sys._current_frames()) == 1 and self._reader.type_at(address) is kind
        return ctypes.cast(address, ctypes.py_object).value if is_safe else None

    def _arena_share(self, lender: object) -> tuple[int, set[int]]:
        """Return the bytes that an object holds in much larger blocks, and those blocks' sites."""
        # A buffer that is a block of its own is already counted where malloc gave it.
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

    def _object_of(self, block: Block) -> tuple[int, type] | None:
        return self._reached(block.starts) or block.found

    def _owner_of(self, block: Block) -> tuple[int, type] | None:
        # An object that the walk missed may hang from one that hides it from the collector.
        container = self._graph.containers.get(block.address, 0)
        return self._reached([*block.starts, *block.owners, container]) or block.found

    def _inspect(self, key: str, owners: _Owners) -> SiteAnswer:
        site, graph = self._request["sites"][key], self._graph
        objects = list(map(self._object_of, self._blocks[key]))
        arena_bytes, arena_sites = 0, set()
        for address, kind in filter(None, objects):
            if may_lend(kind) and (lender := self._lender_at(address, kind)) is not None:
                lent_bytes, sites = self._arena_share(lender)
                arena_bytes += lent_bytes
                arena_sites |= sites
        held = [address for address, _ in owners if address in graph.objects]
        holder: list[str] = []
        # A walk that did not finish has seen only a part of what the holder keeps.
        is_enough = not graph.is_complete and len(set(held)) >= _LEAST_ENTRIES
        if 2 * len(held) > len(owners) or is_enough:
            # If some are in a bounded cache and others are not, the holder of those is at fault.
            uncached = [address for address in held if address not in self._contents.places]
            blamed = uncached if len(uncached) > _MOST_STRAYS else held
            chains = [graph.chains[address] for address in blamed]
            chain = _common_chain(chains)
            holder = self._writer.describe(chain)
            depth = max(len(each.objects) for each in chains) - len(chain.objects)
            self.holders[key] = Holder(chain.objects[-1], depth)
            if depth and (wrappers := {kind for _, kind in owners if may_keep_native(kind)}):
                keeping = self._keeping.setdefault(
                    id(chain.objects[-1]), _Keeping(chain, [], set())
                )
                keeping.depths.append(depth)
                keeping.kinds.update(wrappers)
        blocks = self._blocks[key]
        owned_count = sum(bool(block.owners) for block in blocks)
        may_have_holder = site["is_python"] or 2 * owned_count > len(blocks)
        is_cut_short = may_have_holder and not (holder or graph.is_complete)
        kinds = Counter(kind for _, kind in owners)
        return {
            "types": {type_name(kind): count for kind, count in kinds.most_common()},
            "owners": len({address for address, _ in owners}),
            "reachable": len(owners) if holder else len(held),
            "in_garbage": 0,
            "holder": holder,
            "is_cut_short": is_cut_short,
            "caches": self._contents.describe(key, self._writer),
            "uncached": self._contents.uncached.get(key, []),
            "arena_bytes": arena_bytes / max(1, len(objects)),
            "arena_sites": sorted(arena_sites),
            "object_addresses": [each[0] if each else None for each in objects],
            "is_recycled": bool(kinds)
            and is_recycled(kinds.most_common(1)[0][0], site)
            and site["blocks_per_iteration"] > 0,
        }

    def _count_garbage(self, answers: dict[str, SiteAnswer], owners: dict[str, _Owners]) -> None:
        """Collect, and see which objects have gone. Listing the garbage would take memory."""
        unreached = {
            key: [each for each in owners[key] if each[0] not in self._graph.objects]
            for key, answer in answers.items()
            if not answer["holder"]
        }
        if not any(unreached.values()):
            return
        if not _may_collect(self._request, self._budget):
            for key, each in unreached.items():
                answers[key]["is_cut_short"] |= bool(each)
            return
        gc.collect()
        for key, each in unreached.items():
            gone = sum(self._reader.type_at(address) is not kind for address, kind in each)
            answers[key]["in_garbage"] = gone

    def answers(self) -> dict[str, SiteAnswer]:
        by_block = {key: list(map(self._owner_of, each)) for key, each in self._blocks.items()}
        owners = {key: list(filter(None, each)) for key, each in by_block.items()}
        is_whole = self._contents.search(self._graph, self._reader, self._request, by_block)
        answers = {key: self._inspect(key, owners[key]) for key in self._blocks}
        if not self._request["collector_enabled"]:
            self._count_garbage(answers, owners)
        if not is_whole or any(each["is_cut_short"] for each in answers.values()):
            self._budget.note_shortfall()
        else:
            self._budget.stopped_by = None  # what the walk left unseen did not matter
        return answers

    def keepers(self, ask: _AskForKeepers) -> dict[int, list[str]]:
        """Have the supervisor find what keeps native blocks, and describe the chains to that."""
        referents, budget, subject = self._referents, self._budget, self._subject
        chains, containers = [], []
        fullest = sorted(self._keeping.values(), key=lambda each: -len(each.depths))
        for chain, depths, kinds in fullest[:_MOST_FOLLOWED_HOLDERS]:
            if entries := list_entries(chain.objects[-1], max(depths), kinds, referents, budget):
                chains.append(chain)
                containers.append(entries)
        namespaces = [*split_modules(subject.module)[0], Namespace(dict(subject.roots))]
        lone = find_lone_objects(namespaces, referents, budget, self._keeping.keys())
        extents = [extent_of(each.objects[-1]) for each in lone]
        question = MayKeep(containers, extents, followed_bytes(self._reader.types, budget))
        chains += lone
        return {at: self._writer.describe(chains[at]) for at in (ask(question) if chains else ())}


def _search(
    request: Request, subject: Subject, memory: OwnMemory, budget: Budget, ask: _AskForKeepers
) -> tuple[Answers, dict[str, Holder]]:
    """Return the answers, and the object that holds each site's blocks."""
    answers, holders = Answers({}, {}, [], {}), {}
    with budget.collecting_at_checks(), contextlib.suppress(OutOfBudgetError):
        if request["sites"]:
            inspector = _Inspector(request, subject, memory, budget)
            answers, holders = answers._replace(sites=inspector.answers()), inspector.holders
            if request["has_native_growth"]:
                answers = answers._replace(keepers=inspector.keepers(ask))
    return answers, holders


def inspect_after_soak(
    request: Request,
    subject: Subject,
    budget: Budget,
    run_more: Callable[[int, int], int] | None,
    ask_for_keepers: _AskForKeepers,
) -> Answers:
    with contextlib.closing(OwnMemory()) as memory:
        answers, holders = _search(request, subject, memory, budget, ask_for_keepers)
        recycled = [key for key, found in answers.sites.items() if found["is_recycled"]]
        if not (run_more and (recycled or request["tracemalloc"])):
            return answers
        # Sites that share a holder need one search under it, as deep as the deepest of them.
        holders = {key: each for key, each in holders.items() if key in recycled}
        by_depth = sorted(holders.values(), key=lambda each: each.depth)
        distinct = list({id(each.container): each for each in by_depth}.values())
        retracer = Retracer(run_more, memory, budget, _may_collect(request, budget))
        retraced = retracer.retrace(answers.sites, distinct, request, subject.stages)
        return retraced._replace(keepers=answers.keepers)
