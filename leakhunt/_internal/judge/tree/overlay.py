"""Makes one recording of many short-lived workers: their mean, each counted from its own birth.

Laid end to end, every worker's start-up would look like a steady leak. Laid over each other,
start-ups coincide, and a leak too slow to show in one life has all their evidence.
"""

import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from msgspec.structs import asdict, astuple, replace

from ...model.recording import Frame, History, Levels, Recording, RouteShare, Site, Survivors
from ...model.series import MEMORY, Series
from ..shapes.series import SiteSeries
from ..shapes.trend import Floats, floats
from ..thresholds import Staircase, Workers
from ..totals import values_at

_Key = tuple[str, str | None, tuple[Frame, ...]]


def length_of(recording: Recording) -> int:
    return recording.history.iteration[-1] if recording.history.iteration else 0


def _key(recording: Recording, site: Site) -> _Key:
    """Leave out the source lines of native frames, which not every worker has had read."""
    frames = (recording.frames[at] for at in site.stack)
    plain = (
        Frame(each.function, offset=each.offset) if each.library else each
        for each in frames
        if not each.inlined
    )
    return site.kind, site.stage, tuple(plain)


def _site_id(key: _Key) -> int:
    """Give a site one id whichever workers are included, so that two looks find the same leak."""
    return zlib.crc32(repr(key).encode())


def _examined(site: Site) -> int:
    return site.inspection.examined if site.inspection else -1


def _common_start(stacks: Iterable[Iterable[Any]]) -> list[Any]:
    columns = zip(*stacks, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _outer_frames(worker: Recording) -> list[int]:
    """Return the outer frames that all of its main thread's work has in common."""
    stacks = [
        site.stack
        for site in worker.sites
        if site.stack and max(site.survivors.iteration, default=0) >= 0
    ]
    roots = Counter(stack[0] for stack in stacks).most_common(1)
    return _common_start(stack for stack in stacks if stack[0] == roots[0][0])


def _from_their_fork(workers: Sequence[Recording]) -> list[Recording]:
    """Cut the master's frames off, since it starts and replaces workers from different lines."""
    outers = [_outer_frames(worker) for worker in workers]
    frames = [
        [worker.frames[at] for at in outer] for worker, outer in zip(workers, outers, strict=True)
    ]
    shared = [each for each in frames[0] if all(each in other for other in frames)]
    if not shared:
        return list(workers)
    paths = [each[: each.index(shared[-1])] for each in frames]
    kept = len(_common_start(map(reversed, paths)))
    trimmed = []
    for worker, outer, path in zip(workers, outers, paths, strict=True):
        above = outer[: len(path) - kept]
        sites = [
            replace(site, stack=site.stack[len(above) :])
            if site.stack[: len(above)] == above
            else site
            for site in worker.sites
        ]
        trimmed.append(replace(worker, sites=sites))
    return trimmed


def _mean_routes(sites: list[Site], workers: int) -> dict[str, RouteShare]:
    shares: dict[str, list[RouteShare]] = defaultdict(list)
    for site in sites:
        for route, share in site.routes.items():
            shares[route].append(share)
    return {
        route: RouteShare(sum(it.amount for it in each) // workers, sum(it.requests for it in each))
        for route, each in shares.items()
    }


class _Overlay:
    def __init__(self, workers: Sequence[Recording]) -> None:
        self._workers = workers
        self._at = floats(min(workers, key=length_of).history.iteration)
        self.frames: dict[Frame, int] = {}

    def _aligned(self, worker: Recording, series: Sequence[float] | Floats) -> Floats:
        return np.interp(self._at, worker.history.iteration, series)

    def _mean_column(self, columns: list[Any]) -> Any:
        if isinstance(columns[0], dict):
            names = {name for column in columns for name in column}
            return {
                name: self._mean_column([each.get(name, []) for each in columns]) for name in names
            }
        present = [
            (worker, each) for worker, each in zip(self._workers, columns, strict=True) if each
        ]
        mean = sum(self._aligned(*each) for each in present) / len(columns)
        kind = type(present[0][1][0])
        return (mean if kind is float else np.round(mean).astype(kind)).tolist()  # type: ignore[union-attr]

    def history(self) -> History:
        histories = [asdict(worker.history) for worker in self._workers]
        columns = {name: [each[name] for each in histories] for name in histories[0]}
        return History(
            **{name: self._mean_column(each) for name, each in columns.items() if any(each)}
        )

    def _levels(self, parts: list[tuple[Recording, Site]], is_chance: bool) -> Levels:
        total = np.zeros((3, len(self._at)))
        for worker, site in parts:
            levels = SiteSeries([site], len(worker.history.iteration)).levels
            total += [self._aligned(worker, each) for each in levels]
        live, blocks, floor = np.round(total / len(self._workers)).astype(int)
        if is_chance:
            return Levels([0], [int(live[-1])], [int(blocks[-1])], [int(live[-1])], [-1])
        moved = np.flatnonzero((np.diff(live, prepend=0) != 0) | (floor != live))
        columns = (each[moved].tolist() for each in (live, blocks, floor, self._at.astype(int) - 1))
        return Levels(moved.tolist(), *columns)

    def _indexes(self, worker: Recording, stack: list[int]) -> list[int]:
        return [self.frames.setdefault(worker.frames[at], len(self.frames)) for at in stack]

    def _live_when_inspected(self, worker: Recording, site: Site, mean: Levels) -> int:
        """Return the mean's bytes at the age at which this worker's site was inspected."""
        assert site.inspection is not None
        at = floats(worker.history.iteration)
        own = SiteSeries([site], len(at)).levels[0]
        age = at[own <= site.inspection.live_bytes].max(initial=0)
        index = int(self._at[mean.checkpoint].searchsorted(age, "right"))
        return mean.live[index - 1] if index and site.inspection.live_bytes else 0

    def site(self, key: _Key, parts: list[tuple[Recording, Site]]) -> Site:
        count, end = len(self._workers), self._at[-1]
        rows = sorted(
            (born, amount, weight / count, size_class)
            for _, site in parts
            for born, amount, weight, size_class in zip(*astuple(site.survivors), strict=True)
            if born < end
        )
        events = sum(weight for born, _, weight, _ in rows if born >= 0)
        oldest_death = max(site.oldest_death_iterations for _, site in parts)
        is_chance = events < Workers.LEAST_EVENTS_PER_LIFE and not oldest_death
        if is_chance:
            rows = [(-1, *row[1:]) for row in rows]
        worker, lead = max(parts, key=lambda each: (_examined(each[1]), len(each[1].stack)))
        levels = self._levels(parts, is_chance)
        if found := lead.inspection:
            ids = {site.id: _site_id(_key(worker, site)) for site in worker.sites}
            found = replace(
                found,
                live_bytes=self._live_when_inspected(worker, lead, levels),
                retraced_stack=self._indexes(worker, found.retraced_stack),
                owning_sites={ids.get(at, 0): each for at, each in found.owning_sites.items()},
                arena_sites=[ids.get(at, 0) for at in found.arena_sites],
            )
        return replace(
            lead,
            id=_site_id(key),
            stack=self._indexes(worker, lead.stack),
            levels=levels,
            survivors=Survivors(*map(list, zip(*rows, strict=True))),
            oldest_death_iterations=oldest_death,
            targets=dict(sum((Counter(site.targets) for _, site in parts), Counter())),
            inspection=found,
            routes=_mean_routes([site for _, site in parts], count),
            trigger=next((it.trigger for _, it in parts if it.trigger is not None), None),
            is_garbage=any(site.is_garbage for _, site in parts),
        )


def _median(values: Sequence[Any]) -> Any:
    known = [each for each in values if each is not None]
    return statistics.median_low(known) if known else None


def _median_series(lives: list[Series], length: int) -> Series:
    """Take the workers' median. In a mean, one step in each life would add up to a slope."""
    longest = max(lives, key=lambda each: len(each.at))
    pooled = lives if len(lives) >= Staircase.LEAST_POOLED_LIVES else [longest]
    at = sorted({age for each in pooled for age in each.at if age < length})
    at = at[:: 1 + len(at) // Staircase.MOST_OVERLAID_READINGS]
    peak = max((each.peak for each in lives if each.peak), default=None)
    unknown = next((each.unknown for each in lives if each.unknown), None)
    merged = Series(longest.axis, at, peak=peak, unknown=unknown)
    for table in ("levels", "floors", "shares"):
        for name in getattr(longest, table):
            owners = [each for each in lives if name in getattr(each, table)]
            aligned = (values_at(each, getattr(each, table)[name], at) for each in owners)
            getattr(merged, table)[name] = list(map(_median, zip(*aligned, strict=True)))
    names = dict.fromkeys(name for each in lives for name in each.names.get(MEMORY, ()))
    return replace(merged, names={MEMORY: list(names)})


def overlay(workers: Sequence[Recording]) -> Recording:
    """Return their mean, which is as long as the shortest and has the first one's pid and name."""
    workers = _from_their_fork(workers)
    parts: dict[_Key, list[tuple[Recording, Site]]] = defaultdict(list)
    for worker in workers:
        for site in worker.sites:
            parts[_key(worker, site)].append((worker, site))
    merged = _Overlay(workers)
    sites = [merged.site(*each) for each in parts.items()]
    sources: dict[str, dict[int, str]] = defaultdict(dict)
    lives: dict[str, list[Series]] = defaultdict(list)
    length = min(map(length_of, workers))
    requests = sum((Counter(each.route_requests) for each in workers), Counter[str]())
    for worker in workers:
        for kind, series in worker.series.items():
            lives[kind].append(series)
        for file, lines in worker.sources.items():
            sources[file] |= lines
    return replace(
        workers[0],
        workers=len(workers),
        history=merged.history(),
        series={kind: _median_series(each, length) for kind, each in lives.items()},
        sites=[site for site in sites if site.levels.checkpoint or site.live_at_peak],
        frames=list(merged.frames),
        sources=dict(sources),
        route_requests={route: -(-count // len(workers)) for route, count in requests.items()},
        peak=max((each.peak for each in workers), key=lambda peak: peak.rss),
    )
