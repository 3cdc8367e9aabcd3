"""Keeps a bounded number of checkpoints, however long the run."""

import functools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import NamedTuple

import numpy as np

from ...model.domains import CLASSES_OF, NATIVE_CLASSES
from ...model.recording import History, Levels
from ..thinning import surplus
from .layout import STRUCTS

MOST_CHECKPOINTS = 160
_NOT_CUMULATIVE = ("iteration", "rss_high", "dense", "ends_pause", "jvm")
_HEAP_CLASSES = [*NATIVE_CLASSES, *CLASSES_OF["python"]]


class Level(NamedTuple):  # in the order of the columns of `Levels`
    live: int
    blocks: int
    floor: int
    high_iteration: int


class ThinnedHistory:
    def __init__(self) -> None:
        self.checkpoints: list[np.void] = []
        # A doubling buffer takes most of its steps near the start.
        self.choose_surplus: Callable[[list[int]], Iterable[int]] = functools.partial(
            surplus, most=MOST_CHECKPOINTS, keeps_start=True
        )
        self._at: list[int] = []
        self._changes: list[dict[int, Level]] = []
        self._paused = np.zeros(STRUCTS["checkpoint"].itemsize // 8, np.int64)
        self._before_pause: np.void | None = None

    @property
    def iterations(self) -> int:
        return int(self.checkpoints[-1]["iteration"]) if self.checkpoints else 0

    @property
    def paused_rss(self) -> int:
        """What the inspections in mid-run have left resident."""
        paused = self._paused.view(STRUCTS["checkpoint"])[0]
        return int(paused["rss_anonymous"] + paused["rss_files"] + paused["rss_shared"])

    def copy(self) -> "ThinnedHistory":
        copy = ThinnedHistory()
        copy.checkpoints, copy._changes = self.checkpoints.copy(), self._changes.copy()
        copy._at = self._at.copy()
        copy._paused, copy._before_pause = self._paused, self._before_pause
        return copy

    def _give_back_reused(self, rebased: np.void) -> None:
        """Count the pages that an inspection left free again, as the program's blocks fill them."""
        if (before := self._before_pause) is None:
            return
        live_gain = (rebased["totals"]["bytes"] - before["totals"]["bytes"])[_HEAP_CLASSES].sum()
        self._paused = self._paused.copy()  # a copy of the history may share it
        paused = self._paused.view(rebased.dtype)[0]
        resident_gain = rebased["rss_anonymous"] - before["rss_anonymous"]
        reused = max(0, min(paused["rss_anonymous"], live_gain - resident_gain))
        paused["rss_anonymous"] -= reused
        rebased["rss_anonymous"] += reused

    def _give_back_freed(self, rebased: np.void) -> None:
        """Stop taking out blocks of a pause that have been freed, as a count below zero shows."""
        if (before := self._before_pause) is None:
            return
        self._paused = self._paused.copy()
        paused = self._paused.view(rebased.dtype)[0]["totals"]
        for name in ("blocks", "bytes"):
            # After a late start, a count is of changes alone, and may already be negative.
            lacking = np.minimum(0, before["totals"][name]) - rebased["totals"][name]
            freed = np.clip(lacking, 0, np.maximum(0, paused[name]))
            paused[name] -= freed
            rebased["totals"][name] += freed

    def _without_pauses(self, checkpoint: np.void) -> np.void:
        """Take out the time and the memory that went to an inspection in mid-run."""
        words = np.array([checkpoint]).view(np.int64)
        if checkpoint["ends_pause"] and self.checkpoints:
            self._paused = words - np.array(self.checkpoints[-1:]).view(np.int64)
            self._before_pause = self.checkpoints[-1]
        rebased: np.void = (words - self._paused).view(checkpoint.dtype)[0]
        self._give_back_freed(rebased)
        self._give_back_reused(rebased)
        for name in _NOT_CUMULATIVE:
            rebased[name] = checkpoint[name]
        return rebased

    def add(self, checkpoint: np.void, changes: dict[int, Level]) -> None:
        self.checkpoints.append(self._without_pauses(checkpoint))
        self._changes.append(changes)
        self._at.append(int(checkpoint["iteration"]))
        for index in self.choose_surplus(self._at.copy()):
            self._fold_into_next(index)

    def forget(self, sites: Set[int]) -> None:
        """Drop the levels of sites that the probe has given back."""
        self._changes = [
            {site: each[site] for site in each.keys() - sites} for each in self._changes
        ]

    def _fold_into_next(self, index: int) -> None:
        del self.checkpoints[index], self._at[index]
        earlier = self._changes.pop(index)
        later = self._changes[index] = self._changes[index].copy()  # a copy may share it
        for site, level in earlier.items():
            if (last := later.setdefault(site, level)).floor > level.floor:
                later[site] = last._replace(floor=level.floor)

    def site_levels(self) -> dict[int, Levels]:
        rows: dict[int, list[tuple[int, ...]]] = {}
        for checkpoint, changes in enumerate(self._changes):
            for site, level in changes.items():
                rows.setdefault(site, []).append((checkpoint, *level))
        return {site: Levels(*map(list, zip(*each, strict=True))) for site, each in rows.items()}

    def to_record(
        self, stages: Mapping[int, str], pools: Mapping[int, str], began_late: bool = False
    ) -> History:
        if not self.checkpoints:
            return History()
        rows = np.array(self.checkpoints, dtype=STRUCTS["checkpoint"])
        blocks, live_bytes = rows["totals"]["blocks"].T, rows["totals"]["bytes"].T
        if began_late:  # releasing what was there before takes a count below zero
            blocks, live_bytes = (
                it - it.min(axis=1, initial=0)[:, None] for it in (blocks, live_bytes)
            )
        used = np.flatnonzero(blocks.any(axis=1)).tolist()
        rss = rows["rss_anonymous"] + rows["rss_files"] + rows["rss_shared"]
        jvm = rows["jvm"] if rows["jvm"]["is_present"].any() else rows["jvm"][:0]
        return History(
            iteration=rows["iteration"].tolist(),
            seconds=((rows["time_ns"] - rows["time_ns"][0]) / 1e9).tolist(),
            cpu_seconds=((rows["cpu_ns"] - rows["cpu_ns"][0]) / 1e9).tolist(),
            rss=np.maximum(rss, rows["rss_anonymous"]).tolist(),
            rss_anonymous=rows["rss_anonymous"].tolist(),
            pymalloc_pools=rows["pymalloc_bytes"].tolist(),
            mappings_resident=rows["mappings_resident"].tolist(),
            stacks_resident=rows["stacks_resident"].tolist(),
            allocator_held=rows["allocator_held"].tolist(),
            dense=(rows["dense"] != 0).tolist(),
            allocations=rows["allocations"].tolist(),
            routed_requests=rows["routed_requests"].tolist() if rows["routed_requests"][-1] else [],
            unknown_pool_blocks=rows["unknown_pool_blocks"].tolist() * began_late,
            unknown_mapped_bytes=rows["unknown_mapped_bytes"].tolist() * began_late,
            jvm_data_resident=jvm["data_resident"].tolist(),
            jvm_code_resident=jvm["code_resident"].tolist(),
            jvm_shared_resident=jvm["shared_resident"].tolist(),
            jvm_metaspace=jvm["metaspace_bytes"].tolist(),
            jvm_live=jvm["live_bytes"].tolist(),
            jvm_most_live=jvm["most_live_bytes"].tolist(),
            jvm_collections=jvm["collections"].tolist(),
            stage_seconds={
                stage: (rows["stage_ns"][:, number] / 1e9).tolist()
                for number, stage in stages.items()
                if rows["stage_ns"][-1, number]
            },
            pool_bytes={name: rows["pool_bytes"][:, at].tolist() for at, name in pools.items()},
            class_blocks={size_class: blocks[size_class].tolist() for size_class in used},
            class_bytes={size_class: live_bytes[size_class].tolist() for size_class in used},
        )
