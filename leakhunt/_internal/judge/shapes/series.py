"""Gives a recording's sites and exact counters as arrays, and finds the user's lines in stacks."""

import bisect
import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from ...agent.free_lists import FREE_LISTED, LARGEST_RECYCLED_BYTES
from ...model.domains import CLASSES_OF, NATIVE_CLASSES, Kind, is_bytes
from ...model.recording import Frame, History, Inspection, Levels, Recording, Site, Survivors
from ...model.result import Figure, Place
from ..thresholds import Span
from .trend import Floats, Shape, Trend, floats

_RECYCLED_NAMES = (None, *(each.__name__ for each in FREE_LISTED))  # or an unknown type

# The user's own lines in a stack, outermost first.
Route = tuple[tuple[str | None, int | None], ...]


@dataclass(frozen=True, eq=False)
class Suspect:
    """Something that grew. If it has no sites, only the exact counters saw it."""

    kind: Kind
    trend: Trend
    live: Floats  # at each checkpoint
    blocks_per_iteration: float = 0.0
    classes: frozenset[int] = frozenset()
    sites: tuple[Site, ...] = ()  # the first grew fastest, and its stack and stage stand for all
    stack: tuple[Frame, ...] = ()
    cache: Hashable = None  # the one that it fills, if that has a known capacity
    is_array: bool = False  # of a type that grows only when Python code replaces it

    @property
    def shown_site(self) -> Site:
        return self.sites[0]

    @functools.cached_property
    def route(self) -> Route:
        return route_of(self.stack)

    @functools.cached_property
    def late_sites(self) -> list[Site]:
        """Those that left blocks as it grew. What holds the others says nothing of its growth."""
        newest = [max(site.survivors.iteration, default=0) for site in self.sites]
        last = max(newest, default=0)
        least = float(np.clip(self.trend.measured_from, Span.START_UP_SHARE * last, last))
        return [site for site, born in zip(self.sites, newest, strict=True) if born >= least]

    @functools.cached_property
    def inspections(self) -> list[Inspection]:
        return [site.inspection for site in self.late_sites if site.inspection]

    def at_most(self, shape: Shape, rule: str, text: str, *figures: Figure) -> "Suspect":
        return replace(self, trend=self.trend.at_most(shape, rule, text, *figures))


def class_total(history: History, counts: dict[int, list[int]], classes: Iterable[int]) -> Floats:
    total = np.zeros(len(history.iteration))
    for size_class in classes:
        if size_class in counts:
            total += counts[size_class]
    return total


def exact_total(history: History, kind: Kind) -> Floats:
    """Return the exact counters' bytes, or their number of descriptors or threads."""
    counts = history.class_bytes if is_bytes(kind) else history.class_blocks
    return class_total(history, counts, CLASSES_OF[kind])


def native_heap(history: History) -> Floats:
    """Return the native bytes from malloc, without the blocks that pools carve out of them."""
    return class_total(history, history.class_bytes, NATIVE_CLASSES)


def _site_until(site: Site, checkpoints: int, iterations: int) -> Site:
    moves = bisect.bisect_left(site.levels.checkpoint, checkpoints)
    born = bisect.bisect_left(site.survivors.iteration, iterations)
    return structs.replace(
        site,
        levels=Levels(*(column[:moves] for column in structs.astuple(site.levels))),
        survivors=Survivors(*(column[:born] for column in structs.astuple(site.survivors))),
    )


def first_checkpoints(recording: Recording, count: int) -> Recording:
    """Cut a recording short. Its survivors are still those that lived to the true end."""
    columns = {
        name: {key: each[:count] for key, each in column.items()}
        if isinstance(column, dict)
        else column[:count]
        for name, column in structs.asdict(recording.history).items()
    }
    end = recording.history.iteration[count - 1]
    sites = [_site_until(site, count, end) for site in recording.sites]
    return structs.replace(
        recording, history=structs.replace(recording.history, **columns), sites=sites
    )


def largest_of(sites: Iterable[Site]) -> Site:
    return max(sites, key=lambda site: site.levels.live[-1])


def fastest_first(sites: Sequence[Site], since: float) -> tuple[Site, ...]:
    """Put first the site that has left the most since then, or the largest if none has left any."""

    def left(site: Site) -> tuple[float, int]:
        kept = site.survivors
        first = bisect.bisect_left(kept.iteration, since)
        return float(np.dot(kept.weight[first:], kept.amount[first:])), site.levels.live[-1]

    fastest = sites[0] if len(sites) == 1 else max(sites, key=left)
    return fastest, *(site for site in sites if site is not fastest)


def stack_of(recording: Recording, site: Site) -> list[Frame]:
    retraced = site.inspection.retraced_stack if site.inspection else []
    return [recording.frames[index] for index in retraced or site.stack]


def stage_of(site: Site) -> str | None:
    found = site.inspection
    return found.retraced_stage if found and found.retraced_stack else site.stage


def is_recycled(sites: Iterable[Site]) -> bool:
    """Say whether the blocks come from a free list, so that age and stack prove little."""
    return any(site.inspection.is_recycled for site in sites if site.inspection)


def may_be_recycled(site: Site) -> bool:
    """An inspection marks only the sites that grew steadily, and a leak also has many strays."""
    types = site.inspection.types if site.inspection else {}
    is_small = max(site.survivors.amount, default=0) <= LARGEST_RECYCLED_BYTES
    return site.kind == "python" and is_small and next(iter(types), None) in _RECYCLED_NAMES


def route_of(stack: Sequence[Frame]) -> Route:
    """Return the user's lines in a stack, or else its Python lines, or its outermost function."""
    own = tuple((frame.file or frame.function, frame.line) for frame in stack if frame.own)
    python = tuple((frame.file, frame.line) for frame in stack if frame.library is None)
    return own or python or tuple((frame.function, None) for frame in stack[:1])


def place_in(recording: Recording, stack: Sequence[Frame]) -> Place | None:
    for frame in reversed(stack):
        if frame.own and frame.file and frame.line:
            source = recording.sources.get(frame.file, {}).get(frame.line)
            return Place(frame.file, frame.line, frame.function, source and source.strip())
    return None


class SiteSeries:
    """The survivors and levels of any number of sites of one kind, taken together."""

    def __init__(self, sites: Sequence[Site], checkpoints: int = 0) -> None:
        """Give the number of checkpoints if the levels are wanted."""
        self.sites = sites
        self._checkpoints = checkpoints
        self.born = floats([at for site in sites for at in site.survivors.iteration])
        self.weight = floats([each for site in sites for each in site.survivors.weight])
        self.amount = floats([each for site in sites for each in site.survivors.amount])
        self._size_class = floats([each for site in sites for each in site.survivors.size_class])
        self.oldest_death = max((site.oldest_death_iterations for site in sites), default=0)

    @property
    def kind(self) -> Kind:
        return self.sites[0].kind

    @functools.cached_property
    def levels(self) -> tuple[Floats, Floats, Floats]:
        """Return, by checkpoint, the live amount, its blocks, and its floor since the last."""
        live, blocks, floor = np.zeros((3, self._checkpoints))
        for site in self.sites:
            levels = site.levels
            latest = np.searchsorted(levels.checkpoint, np.arange(self._checkpoints), "right")
            site_live = floats([0, *levels.live])[latest]
            live += site_live
            blocks += floats([0, *levels.blocks])[latest]
            site_live[levels.checkpoint] = levels.floor
            floor += site_live
        return live, blocks, floor

    def steps(self, at: Floats) -> tuple[Floats, Floats]:
        """Return the iteration at which the level reached each new high, and that level."""
        live = self.levels[0]
        exact = np.full(self._checkpoints, -1.0)
        for site in self.sites:
            index = site.levels.checkpoint
            exact[index] = np.maximum(exact[index], site.levels.high_iteration)
        risen = 1 + np.flatnonzero(live[1:] > np.maximum.accumulate(live)[:-1])
        return np.where(exact[risen] >= at[risen - 1], exact[risen], at[risen]), live[risen]

    def sampling_variance(self, since: float = -np.inf) -> float:
        """Return the variance that sampling gives the amount of the survivors born since then."""
        each = self.weight * (self.weight - 1) * np.square(self.amount)
        return float(each[self.born >= since].sum())

    def classes_since(self, iteration: float) -> set[int]:
        return set(self._size_class[self.born >= iteration].astype(int).tolist())
