"""Keeps a track's readings and groups bounded, however long the watch."""

import bisect
import collections
from collections.abc import Callable, Mapping
from typing import Any

from leakhunt._internal.model.watch import Track
from leakhunt._internal.sources.probe.history import MOST_CHECKPOINTS

_MOST_GROUPS = 24
_OTHERS = "others"
_NAMES_KEPT = 3


def _columns(track: Track) -> list[list[Any]]:
    return [track.seconds, *track.levels.values(), *track.floors.values()]


def add_reading(track: Track, seconds: float, levels: Mapping[str, int]) -> None:
    """A group that comes when there is no room left is counted among the others."""
    sums: collections.Counter[str] = collections.Counter()
    for name in sorted(levels, key=lambda name: -levels[name]):
        group = name if name in track.levels or len(track.levels) < _MOST_GROUPS else _OTHERS
        if group not in track.levels:
            track.levels[group], track.floors[group] = ([0] * len(track.seconds) for _ in range(2))
        sums[group] += levels[name]
    track.seconds.append(round(seconds, 3))
    for group in track.levels:
        track.levels[group].append(sums[group])
        track.floors[group].append(sums[group])
    if len(at := track.seconds) > MOST_CHECKPOINTS:
        dropped = min(range(1, len(at) - 1), key=lambda index: at[index + 1] - at[index - 1])
        for floor in track.floors.values():
            floor[dropped + 1] = min(floor[dropped : dropped + 2])
        for column in _columns(track):
            del column[dropped]


def cut_after(track: Track, seconds: float) -> None:
    kept = max(1, bisect.bisect_right(track.seconds, seconds))
    for column in _columns(track):
        del column[kept:]


class NamedTally:
    """Counts things by group into a track, and remembers which names multiplied."""

    def __init__(self, track: Track, group_of: Callable[[str], str]) -> None:
        self._track = track
        self._group_of = group_of
        self._first: collections.Counter[str] | None = None

    def grouped(self, amounts: Mapping[str, int]) -> collections.Counter[str]:
        groups: collections.Counter[str] = collections.Counter()
        for name, amount in amounts.items():
            groups[self._group_of(name)] += amount
        return groups

    def add(self, seconds: float, names: collections.Counter[str]) -> None:
        add_reading(self._track, seconds, self.grouped(names))
        self._first = names if self._first is None else self._first
        gained: dict[str, list[str]] = {}
        for name, _ in (names - self._first).most_common():
            group = self._group_of(name)
            kept = gained.setdefault(group if group in self._track.levels else _OTHERS, [])
            kept += [name] * (len(kept) < _NAMES_KEPT)
        # A process that is winding down has let go of them, and must not erase their names.
        self._track.gained |= gained
