"""After the measurement, asks what holds the blocks of the sites that grew."""

import bisect
import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..agent.messages import Answers, Cost, MayKeep, Request, SiteAnswer
from ..judge.shapes.series import Suspect
from ..model.domains import DOMAINS
from ..model.names import function_in_library, printable, short_library
from ..model.recording import Frame, HolderSearch, Inspection, Keeper, Recording, Site, TracedGrowth
from ..sources import procfs
from ..sources.probe.heap import TraceAbandonedError
from ..sources.probe.pointer_scan import Pointer, drop_chance_pointers, find_pointers, follow_back
from ..sources.probe.recorder import Recorder
from ..sources.symbols.elf import open_library
from ..verdict.assembly import is_own, with_own_code
from ..verdict.process import worth_inspecting
from .capacities import cache_shares, established_caches, table_slots
from .keepers import Share, find_keepers
from .limits import LEAST_ROOM_BYTES

_BLOCKS_PER_SITE = 600
# The target needs up to about this much for each block that it is asked about, and the blocks of
# all sites together may take this share of its room, up to a fixed number.
_BYTES_PER_BLOCK = 2000
_REQUEST_SHARE = 0.15
_MOST_BLOCKS = 8000
_MOST_ARENAS = 4000
_LEAST_REACHED_SHARE = 0.2  # a keeper must lead to half, and the scan leaves some pointers out
_SAMPLED_FIELDS = ["address", "bytes", "weight", "iteration"]
_GLOBAL = "a global variable of "
_MOST_SITES = 128
_WORD_BYTES, _PYMALLOC_GRAIN_BYTES = 8, 16
_LEAST_ARENA_BYTES = 256 << 10
_MAY_BE_MISSING = (
    "so the report may not say what holds a leak, or may give the wrong line for a small object."
)
_SHORTFALLS = {
    "room": (
        "Too little memory was left under the limit to search all of Python's objects, "
        f"{_MAY_BE_MISSING} Raise --memory-limit or the container's limit, or make the run "
        "shorter. A search can use up to 64 MiB in each process that leaks."
    ),
    "memory": (
        f"Searching all of Python's objects would have added over 64 MiB, {_MAY_BE_MISSING} "
        "Run it with less data loaded, or in one process that does not fork."
    ),
    "time": (
        f"Searching all of Python's objects would have taken too long, {_MAY_BE_MISSING} "
        "Run it with less data loaded, or with fewer workers."
    ),
}
_NOT_FOLLOWED = (
    "Following its pointers would have taken too much time or memory, so native memory is put with "
    "the Python objects of the same line, which may not be what keeps it. Run it with less data "
    "loaded, or with fewer workers."
)
_SITES_PER_SUSPECT = 8
# Parts of a cache may seem level: its table between two steps, or its entries once it is full.
# So the largest of the other sites that the work filled are looked at too.
_MOST_LEVEL_SITES = 16
_LEAST_LEVEL_BYTES = 16 << 10


class _Sampled(NamedTuple):
    address: int
    size_bytes: int
    site: int
    weight: int
    iteration: int


def _gained_bytes(site: Site) -> float:
    rows = zip(site.survivors.iteration, site.survivors.amount, site.survivors.weight, strict=True)
    return sum(amount * weight for born, amount, weight in rows if born > 0)


def _is_replaced_buffer(site: Site) -> bool:
    is_one_block = len(site.survivors.amount) == 1 and site.survivors.iteration[0] > 0
    return is_one_block and site.kind == "native" and site.oldest_death_iterations > 0


def _choose_sites(recording: Recording, suspects: list[Suspect]) -> dict[int, float]:
    """Return each growing site's blocks per iteration, the gravest first, and then level sites."""
    chosen = {
        site.id: suspect.blocks_per_iteration / len(suspect.sites)
        for part in (slice(_SITES_PER_SUSPECT), slice(_SITES_PER_SUSPECT, None))
        for suspect in suspects
        for site in sorted(suspect.sites, key=lambda each: -each.levels.live[-1])[part]
    }
    if any(suspect.kind == "python" for suspect in suspects):
        level = (
            it for it in recording.sites if it.id not in chosen and DOMAINS[it.kind].has_addresses
        )
        gains = sorted(((_gained_bytes(site), site.id) for site in level), reverse=True)
        chosen |= {at: 0.0 for gain, at in gains[:_MOST_LEVEL_SITES] if gain >= _LEAST_LEVEL_BYTES}
    return chosen


def _choose_blocks(samples: NDArray[np.void], site: Site, iterations: int) -> NDArray[np.void]:
    """Choose blocks from all over the run that are older than any which was released."""
    settled = samples["iteration"] < iterations - site.oldest_death_iterations
    samples = samples[settled] if settled.sum() > 8 else samples
    # An even stride could fall in step with a leak of every tenth block, and miss it altogether.
    return samples[np.sort(np.random.default_rng(0).permutation(len(samples))[:_BLOCKS_PER_SITE])]


class Inquiry:
    """Scans for pointers, puts the questions to the agent, and files its answers."""

    def __init__(
        self, recorder: Recorder, snapshot: Recording, note: Callable[[str], None]
    ) -> None:
        """Scan the process for pointers to the blocks of the sites that grew."""
        self.search: HolderSearch | None = None
        self._note = note
        self._room_bytes = 0
        self._shares: dict[int, Share] = {}
        self._recorder = recorder
        self._samples_by_site = recorder.reading.samples_by_site
        self._code = snapshot.code
        self._recording = recording = with_own_code(snapshot)
        pid = recording.pid
        growing = worth_inspecting(recording)
        self._growing = {site.id for each in growing for site in each.sites}
        self._suspects = suspects = _choose_sites(recording, growing)
        self._sites = {site.id: site for site in recording.sites}
        self._blocks = {
            number: _choose_blocks(samples, self._sites[number], recording.history.iteration[-1])
            for number in list(suspects)[:_MOST_SITES]
            if (samples := self._samples_by_site.get(number)) is not None
            and DOMAINS[self._sites[number].kind].has_addresses
        }
        self._regions = procfs.regions(pid)
        code = {region.path for region in self._regions if "x" in region.permissions}
        starts = {region.path: region.start for region in reversed(self._regions)}
        self._library_starts = sorted((starts[path], path) for path in code if path[:1] == "/")
        self._memory_bytes_of = functools.cache(
            lambda path: open_library(recorder.file_at(path)).memory_bytes
        )
        self._sampled = sorted(
            _Sampled(address, size_bytes, number, *rest)
            for number, samples in self._samples_by_site.items()
            if self._blocks and number in self._sites
            if DOMAINS[self._sites[number].kind].has_addresses
            for address, size_bytes, *rest in samples[_SAMPLED_FIELDS].tolist()
        )
        self._sampled_starts = [each.address for each in self._sampled]
        sizes = {
            address: size_bytes
            for blocks in self._blocks.values()
            for address, size_bytes in blocks[["address", "bytes"]].tolist()
        }
        self._pointers = find_pointers(pid, self._regions, sizes) if sizes else {}
        for blocks in self._blocks.values() if self._pointers else ():
            drop_chance_pointers(self._pointers or {}, blocks["address"].tolist(), self._is_padding)
        if self._pointers is None:
            note(
                "The process's memory could not be scanned, so it is unknown whether anything "
                "still points to the leak. Allow ptrace, for example with --cap-add SYS_PTRACE."
            )
        self._far_pointers = self._follow_back(pid)

    def _follow_back(self, pid: int) -> dict[int, list[int]]:
        """Look further only if Python's objects grew too, since those are what it would lead to."""
        if not any(self._sites[number].kind == "python" for number in self._blocks):
            return {}

        def start_of(location: int) -> int | None:
            return sample.address if (sample := self._sample_around(location)) else None

        locations = {
            at: [it.location for it in each] for at, each in (self._pointers or {}).items()
        }
        return follow_back(pid, self._regions, locations, start_of)

    @property
    def has_questions(self) -> bool:
        return bool(self._blocks)

    def _pointers_to(self, address: int) -> list[Pointer]:
        return (self._pointers or {}).get(address, [])

    def _thin_blocks(self, room_bytes: int) -> None:
        """Cut the sites with the most blocks down, until the request fits in the target."""
        most_blocks = min(_MOST_BLOCKS, _REQUEST_SHARE * room_bytes / _BYTES_PER_BLOCK)
        counts = np.array([len(blocks) for blocks in self._blocks.values()])
        per_site = _BLOCKS_PER_SITE
        while per_site > 1 and np.minimum(counts, per_site).sum() > most_blocks:
            per_site -= 1
        for number, blocks in self._blocks.items():
            chosen = np.linspace(0, len(blocks) - 1, min(per_site, len(blocks)))
            self._blocks[number] = blocks[chosen.round().astype(int)]

    def _iteration_bytes(self) -> int:
        """Return the most that one more iteration is likely to take, if only for a moment."""
        peak, history = self._recording.peak, self._recording.history
        if not history.iteration:
            return 0
        swing_bytes = 0 if peak.iteration is None else max(0, peak.rss - history.rss[-1])
        middle = (len(history.rss) - 1) // 2
        iterations = max(1, history.iteration[-1] - history.iteration[middle])
        return swing_bytes + max(0, history.rss[-1] - history.rss[middle]) // iterations

    def request(self, with_tracemalloc: bool, room_bytes: int) -> Request | None:
        """Return the questions for the agent. With too little room to answer, there are none."""
        if room_bytes < LEAST_ROOM_BYTES:
            self._file_cost(Cost(0, 0.0, "room"))
            return None
        self._thin_blocks(room_bytes)
        self._room_bytes = room_bytes
        # Where the probe sees inside a pool, its blocks have sites of their own.
        arenas = [
            each[:3]
            for each in self._sampled
            if each.size_bytes >= _LEAST_ARENA_BYTES
            and not (self._sites[each.site].grows_pool or self._sites[each.site].pool)
        ]
        return {
            "sites": {
                str(number): {
                    "is_python": self._sites[number].kind == "python",
                    "blocks_per_iteration": self._suspects[number],
                    "blocks": [
                        (
                            address,
                            size_bytes,
                            [each.location for each in self._pointers_to(address)],
                        )
                        for address, size_bytes in blocks[["address", "bytes"]].tolist()
                    ],
                    "far_pointers": [
                        self._far_pointers.get(address, [])
                        for address in blocks["address"].tolist()
                    ],
                }
                for number, blocks in self._blocks.items()
            },
            "arenas": sorted(arenas, key=lambda each: -each[1])[:_MOST_ARENAS],
            "collector_enabled": self._recording.collector_enabled,
            "has_children": procfs.has_children(self._recording.pid),
            "keeps_private": self._recording.keeps_private,
            "room_bytes": room_bytes,
            "iteration_bytes": self._iteration_bytes(),
            "tracemalloc": with_tracemalloc,
            "most_extra_iterations": max(self._recording.history.iteration, default=0) // 4,
            "has_native_growth": any(
                self._sites[it].kind != "python" and self._may_be_reached(it)
                for it in self._growing & self._growing_samples.keys()
            ),
        }

    def _may_be_reached(self, number: int) -> bool:
        """Say whether enough of a site's blocks have pointers for a keeper to be found."""
        found = self._recorder.inspections.get(number)
        if found is None or found.pointed_at is None:
            return True
        return found.pointed_at > _LEAST_REACHED_SHARE * found.examined

    @functools.cached_property
    def _growing_samples(self) -> dict[int, NDArray[np.void]]:
        """The samples of the sites that grew, but for a pool's own memory.

        A table that doubles may seem level between two steps, and be the true owner of the rest.
        """
        tables = {site.id for site in self._sites.values() if _is_replaced_buffer(site)}
        return {
            number: self._samples_by_site[number]
            for number in (self._growing | tables) & self._samples_by_site.keys()
            if DOMAINS[self._sites[number].kind].has_addresses
            and not self._sites[number].grows_pool
        }

    def follow_pointers(self, asked: MayKeep, has_time: bool) -> list[int]:
        """Find what keeps the native blocks, and return the numbers of those objects."""
        samples, room_bytes = self._growing_samples, self._room_bytes // 2
        with contextlib.suppress(TraceAbandonedError):
            if has_time:
                self._shares = find_keepers(self._recording, samples, asked, room_bytes)
                return sorted({it.keeper for it in self._shares.values() if it.keeper is not None})
        if asked.containers:
            self._note(_NOT_FOLLOWED)
        return []

    def _file_cost(self, cost: Cost) -> None:
        self.search = HolderSearch(*cost)
        if cost.stopped_by:
            self._note(_SHORTFALLS[cost.stopped_by])

    def _sample_around(self, location: int) -> _Sampled | None:
        after = bisect.bisect_right(self._sampled_starts, location)
        sample = self._sampled[after - 1] if after else None
        return sample if sample and location < sample.address + sample.size_bytes else None

    def _is_padding(self, location: int) -> bool:
        """Say whether this is the unused last word of a sampled Python block."""
        sample = self._sample_around(location - _WORD_BYTES)
        if not sample or self._sites[sample.site].kind != "python":
            return False
        offset = location - sample.address
        return offset >= sample.size_bytes and offset % _PYMALLOC_GRAIN_BYTES != 0

    def _describe_location(self, location: int, site: int) -> str:
        if sample := self._sample_around(location):
            if sample.site == site:
                return "other blocks from the same call"
            if stack := self._recorder.stacks.stack_of(sample.site):
                return f"a block from {function_in_library(stack[-1])}"
        # Its zeroed data lies in an unnamed region, so the library itself is asked where it ends.
        if after := bisect.bisect_right(self._library_starts, location, key=lambda each: each[0]):
            start, path = self._library_starts[after - 1]
            if location < start + self._memory_bytes_of(path):
                return _GLOBAL + printable(short_library(os.path.basename(path)))
        return "a block on the heap"

    def _marked_stage(self, stack: list[Frame]) -> str | None:
        """Take the stage of other blocks from the same line, since tracemalloc sees no marks."""
        own = [(it.file, it.line) for it in stack if self._code and is_own(it, self._code)][-1:]
        frames = {
            at for at, each in enumerate(self._recording.frames) if (each.file, each.line) in own
        }
        stages = {site.stage for site in self._recording.sites if frames.intersection(site.stack)}
        return stages.pop() if len(stages) == 1 else None

    def _examined_share(self, number: int) -> float:
        """Return the share of a site's blocks that were old enough to be chosen."""
        samples = self._samples_by_site[number]
        is_older = samples["iteration"] <= self._blocks[number]["iteration"][-1]
        return float(samples["weight"][is_older].sum() / samples["weight"].sum())

    def _allow_for_young_blocks(self, answers: Answers) -> None:
        """Raise each cache's sampled share by the blocks that were sampled but not examined."""
        caches = [(int(key), it) for key, each in answers.sites.items() for it in each["caches"]]
        least: dict[int, float] = {}
        for number, cache in caches:
            address = cache["address"]
            least[address] = min(least.get(address, 1.0), self._examined_share(number))
        for _, cache in caches:
            cache["sampled_share"] = min(1.0, cache["sampled_share"] / least[cache["address"]])

    def _table_slots(self, number: int, locations: list[list[int]]) -> int:
        """Return the slots of the table that the site's blocks hang from, or 0 if there is none."""
        births = self._blocks[number]["iteration"].tolist()
        by_table: dict[_Sampled, list[tuple[int, int]]] = {}
        for born, each in zip(births, locations, strict=True):
            for table, location in {self._sample_around(at): at for at in each}.items():
                if table:
                    by_table.setdefault(table, []).append((born, location))
        tables = by_table.items()
        return max((table_slots(it.iteration, each, len(births)) for it, each in tables), default=0)

    def _file_site(
        self, number: int, answer: SiteAnswer | None, established: Set[int] = frozenset()
    ) -> Inspection:
        found: dict[str, Any] = {**answer} if answer else {}
        addresses = self._blocks[number]["address"].tolist()
        object_addresses = found.pop("object_addresses", [None] * len(addresses))
        sources: Counter[str] = Counter()
        owning_sites: Counter[int] = Counter()
        locations = []
        for address, object_address in zip(addresses, object_addresses, strict=True):
            # The collector's own lists point at an object's header; they hold nothing.
            pointers = [
                it for it in self._pointers_to(address) if object_address in (None, it.value)
            ]
            locations.append([each.location for each in pointers])
            sources.update({self._describe_location(each.location, number) for each in pointers})
            owners = filter(None, (self._sample_around(each.location) for each in pointers))
            owning_sites.update({each.site: each.weight for each in owners})
        from_globals = (count for name, count in sources.items() if name.startswith(_GLOBAL))
        lost = [at for at, each in enumerate(locations) if not each and self._pointers is not None]
        found["caches"], strays = cache_shares(
            found.get("caches", []),
            {*found.get("uncached", []), *lost},
            self._blocks[number]["iteration"].tolist(),
            established,
        )
        found["uncached"] = len(strays)
        found["are_uncached_young"] = 2 * min(strays, default=0) >= max(1, len(addresses))
        # Blocks that point at each other are nodes, which can multiply while their table is fixed.
        is_chained = 2 * owning_sites[number] > len(addresses)
        self._recorder.inspections[number] = inspection = Inspection(
            examined=len(addresses),
            live_bytes=sum(self._sites[number].levels.live[-1:]),
            table_slots=0 if is_chained else self._table_slots(number, locations),
            pointed_at=None if self._pointers is None else sum(map(bool, locations)),
            pointed_from_globals=max(from_globals, default=0),
            pointers_from=dict(sources.most_common(4)),
            owning_sites=dict(owning_sites.most_common(4)),
            **found,
        )
        return inspection

    def file_scan_alone(self) -> None:
        """File what the pointers say of native blocks. Python's objects need the agent's answer."""
        for number in self._blocks:
            if self._sites[number].kind != "python":
                self._file_site(number, None)

    def file_answers(self, answers: Answers, cost: Cost) -> list[TracedGrowth]:
        self._file_cost(cost)
        self._allow_for_young_blocks(answers)
        self._recorder.keepers |= {
            site: Keeper(share, [] if keeper is None else answers.keepers[keeper], is_lone)
            for site, (keeper, share, is_lone) in self._shares.items()
            if keeper is None or keeper in answers.keepers
        }
        established = {
            address
            for key, answer in answers.sites.items()
            for address in established_caches(answer["caches"], len(self._blocks[int(key)]))
        }
        for key, answer in answers.sites.items():
            inspection = self._file_site(int(key), answer, established)
            if origin := answers.origins.get(key):
                stack = [Frame(*frame) for frame in origin.stack]
                self._recorder.retraced_stacks[int(key)] = stack
                inspection.retraced_stage = origin.stage or self._marked_stage(stack)
        return [TracedGrowth(*line) for line in answers.traced_lines]
