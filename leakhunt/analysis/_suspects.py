"""Judges every site, then those too thin to judge alone, then the exact counters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from leakhunt.analysis._by_age import CONVINCING_EVENTS, judge_by_age
from leakhunt.analysis._by_level import judge_by_level
from leakhunt.analysis._by_steps import judge_by_steps
from leakhunt.analysis._series import Series, class_total, exact_total, floats, route_of
from leakhunt.analysis._trend import FLAT, START_UP_SHARE, Floats, Shape, Trend
from leakhunt.record._recording import (
    CLASSES_OF,
    DESCRIPTOR_CLASS,
    Kind,
    Recording,
    Site,
)

# A survivor counts as kept once it is this much older than any block that its site released.
_KEPT_AGE_FACTOR = 1.25
# Where blocks live longer than this share of the run, too little is left to judge by age.
_LONGEST_LIFE_SHARE = 0.5
# A staircase is a few blocks. Many, that happen to rise together, are judged by their level.
_MOST_STAIRCASE_BLOCKS = 64
# The exact counters overrule a site if they surely show less than this much of its growth.
_LEAST_CONFIRMED_SHARE = 0.35
_DESCRIPTOR_HEADROOM = 8


@dataclass(frozen=True)
class Suspect:
    """Something that grew. With no sites, only the exact counters saw it."""

    kind: Kind
    trend: Trend
    sites: tuple[Site, ...]
    live: Floats  # at each checkpoint
    blocks_per_iteration: float
    classes: frozenset[int]


def judged_length(recording: Recording) -> int:
    """Once descriptors run out, their leak stops for the wrong reason, so judging ends."""
    history = recording.history
    counts = history.class_blocks.get(DESCRIPTOR_CLASS, [])
    limit = (recording.descriptor_limit or np.inf) - _DESCRIPTOR_HEADROOM
    full = next((index for index, count in enumerate(counts) if count >= limit), None)
    return history.iteration[full - 1] if full else history.iteration[-1]


class _Judge:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._history = recording.history
        self._at = floats(recording.history.iteration)
        self._start = float(recording.warmup_iterations or 0)
        self._first = min(int(self._at.searchsorted(self._start)), len(self._at) - 2)

    def _by_level(self, live: Floats, floor: Floats) -> Trend:
        first = self._first
        return judge_by_level(self._at[first:], live[first:], floor[first:])

    def _shape(self, series: Series, start: float) -> Trend:
        end = judged_length(self._recording) if series.kind == "fd" else float(self._at[-1])
        unproven = np.ceil(_KEPT_AGE_FACTOR * series.oldest_death) + 1
        trend = FLAT
        if unproven < _LONGEST_LIFE_SHARE * end:
            trend = judge_by_age(series.born, series.weight, series.amount, start, end - unproven)
        if trend.shape == Shape.GROWING:
            return trend
        live, blocks, floor = series.levels
        others = []
        if series.oldest_death:
            others.append(self._by_level(live, floor))
        # An arena adds ever larger blocks and releases none, so this is asked in any case.
        if 0 < blocks[-1] <= _MOST_STAIRCASE_BLOCKS and series.kind not in ("fd", "thread"):
            step_at, height = series.steps(self._at)
            if len(height) and live[-1] == height[-1]:
                others.append(
                    judge_by_steps(step_at[step_at >= start], height[step_at >= start], end)
                )
        # Where blocks come and go, the level knows better than their ages when growth ended.
        return max([*others, trend], key=lambda each: (each.shape, each.in_steps))

    def _counters_deny(self, series: Series, trend: Trend, blocks_per_iteration: float) -> bool:
        """A pool that is being refilled grows at one site as it shrinks at another."""
        stretch = (self._at >= trend.measured_from) & (self._at <= trend.until)
        if series.kind == "thread" or trend.in_steps or stretch.sum() < 6:
            return False
        at = self._at[stretch]
        classes = series.classes_since(trend.measured_from)
        blocks = class_total(self._history, self._history.class_blocks, classes)
        for counter, rate in (
            (blocks[stretch], blocks_per_iteration),
            (exact_total(self._history, series.kind)[stretch], trend.rate),
        ):
            slope = np.polyfit(at - at[0], counter - counter[0], 1)[0]
            wobble = float(np.ptp(counter - slope * at))
            claimed = rate * (at[-1] - at[0])
            if abs(slope) * (at[-1] - at[0]) + wobble < _LEAST_CONFIRMED_SHARE * claimed:
                return True
        return False

    def _suspect(self, sites: list[Site], start: float) -> Suspect:
        series = Series(sites, len(self._at))
        trend = self._shape(series, start)
        live, blocks, _ = series.levels
        blocks_per_iteration = 0.0
        if trend.shape > Shape.LEVELLED:
            recent = (series.born >= trend.measured_from) & (blocks[-1] > 1)
            amount = float((series.weight * series.amount)[recent].sum())
            blocks_per_iteration = (
                trend.rate * series.weight[recent].sum() / amount if amount else 0
            )
            if series.oldest_death and blocks[-1] <= _MOST_STAIRCASE_BLOCKS and trend.rate:
                gained = blocks[-1] - np.interp(trend.measured_from, self._at, blocks)
                blocks_per_iteration = min(blocks_per_iteration, max(0, gained) / self._at[-1])
            if self._counters_deny(series, trend, blocks_per_iteration):
                trend = FLAT
        classes = frozenset(series.classes_since(trend.measured_from))
        return Suspect(series.kind, trend, tuple(sites), live, blocks_per_iteration, classes)

    def _pooled(self, thin: list[Site], key: Callable[[Site], Hashable]) -> Iterator[Suspect]:
        groups: dict[Hashable, list[Site]] = defaultdict(list)
        for site in thin:
            groups[site.kind, key(site)].append(site)
        start = max(self._start, START_UP_SHARE * self._at[-1])
        for sites in groups.values():
            if (
                len(sites) > 1
                and (suspect := self._suspect(sites, start)).trend.shape == Shape.GROWING
            ):
                yield suspect

    def _by_counters(self, known: list[Suspect]) -> Iterator[Suspect]:
        """The safety net: a class that rises steadily, where no sampled site does."""
        explained = {
            size_class
            for suspect in known
            if suspect.trend.shape > Shape.LEVELLED
            for size_class in suspect.classes
        }
        history = self._history
        for kind, classes in CLASSES_OF.items():
            for size_class in (history.class_blocks.keys() & set(classes)) - explained:
                blocks = floats(history.class_blocks[size_class])
                trend = self._by_level(blocks, blocks)
                if trend.shape != Shape.GROWING:
                    continue
                live = (
                    blocks if kind in ("fd", "thread") else floats(history.class_bytes[size_class])
                )
                each = float(live[-1] / blocks[-1]) if blocks[-1] else 0.0
                scaled = replace(
                    trend, rate=trend.rate * each, low=trend.low * each, high=trend.high * each
                )
                yield Suspect(kind, scaled, (), live, trend.rate, frozenset([size_class]))

    def suspects(self) -> list[Suspect]:
        found, thin = [], []
        for site in self._recording.sites:
            last_moved = self._at[site.levels.checkpoint[-1]] if site.levels.checkpoint else 0
            if last_moved <= START_UP_SHARE * self._at[-1]:
                continue
            suspect = self._suspect([site], self._start)
            found.append(suspect)
            events = len(set(site.survivors.iteration))
            is_thin = events < CONVINCING_EVENTS or suspect.trend.shape == Shape.UNCLEAR
            if suspect.trend.shape < Shape.GROWING and is_thin and events:
                thin.append(site)
        # One leak can be spread over many stacks: by recursion, by many callers of one
        # function, or by a free list that any line may have filled.
        keys: list[Callable[[Site], Hashable]] = [
            lambda site: route_of(self._recording, site)[-1:],
            lambda site: site.stack[-1] if site.stack else None,
            lambda site: max(site.survivors.size_class, default=None),
        ]
        for key in keys:
            pooled = list(self._pooled(thin, key))
            taken = {site.id for suspect in pooled for site in suspect.sites}
            thin = [site for site in thin if site.id not in taken]
            found = [each for each in found if each.sites[0].id not in taken] + pooled
        found = [suspect for suspect in found if suspect.trend.shape > Shape.FLAT]
        # A leak of mixed sizes leaves some of its classes without a sample.
        margins: dict[Kind, float] = defaultdict(float)
        for suspect in found:
            if suspect.trend.shape == Shape.GROWING and not suspect.trend.in_steps:
                margins[suspect.kind] += suspect.trend.high - suspect.trend.low
        unseen = [each for each in self._by_counters(found) if each.trend.rate > margins[each.kind]]
        return [*found, *unseen]


def find_suspects(recording: Recording) -> list[Suspect]:
    return _Judge(recording).suspects() if len(recording.history.iteration) > 2 else []
