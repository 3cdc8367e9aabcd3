"""Something that grew, and how one site, or several taken together, is judged."""

from dataclasses import dataclass, replace

import numpy as np

from leakhunt.analysis._by_age import judge_by_age
from leakhunt.analysis._by_level import judge_by_level
from leakhunt.analysis._by_size import judge_by_size
from leakhunt.analysis._by_steps import judge_by_steps
from leakhunt.analysis._by_work import judge_by_work
from leakhunt.analysis._series import Series, class_total, exact_total, floats
from leakhunt.analysis._trend import FLAT, Floats, Shape, Trend
from leakhunt.record._recording import DESCRIPTOR_CLASS, Kind, Recording, Site

# A survivor counts as kept once it is this much older than any block that its site released.
_KEPT_AGE_FACTOR = 1.25
# Where blocks live longer than this share of the run, too little is left to judge by age.
_LONGEST_LIFE_SHARE = 0.5
# A staircase is a few blocks. Many, that happen to rise together, are judged by their size.
_MOST_STAIRCASE_BLOCKS = 64
# The exact counters overrule a site if they surely show less than this much of its growth.
_LEAST_CONFIRMED_SHARE = 0.35
# A full cache drifts a little as its entries are replaced by longer ones.
_LEAST_GAINED_SHARE = 0.05
_MOST_WOBBLE_FACTOR = 2
_LEAST_WINDOW_SAMPLES = 4
_LEAST_TELLING_WINDOWS = 8
_DESCRIPTOR_HEADROOM = 8


@dataclass(frozen=True)
class Suspect:
    """With no sites, only the exact counters saw it."""

    kind: Kind
    trend: Trend
    sites: tuple[Site, ...]
    live: Floats  # at each checkpoint
    blocks_per_iteration: float
    classes: frozenset[int]
    is_fixed_table: bool = False  # it may still be filling, but it has an end


def _is_surely_level(at: Floats, counter: Floats, claimed_rate: float) -> bool:
    """Whether neither its floor nor its peaks moved, where the claim is large enough to show."""
    (first_at, _, last_at), (first, _, last) = np.array_split(at, 3), np.array_split(counter, 3)
    claimed = claimed_rate * float(last_at.mean() - first_at.mean())
    moved = max(abs(last.min() - first.min()), abs(last.max() - first.max()))
    return bool(
        moved < _LEAST_CONFIRMED_SHARE * claimed and np.ptp(last) < _MOST_WOBBLE_FACTOR * claimed
    )


def _stands_still_in_most_windows(at: Floats, counter: Floats, series: Series) -> bool:
    """Window by window, so that a step from something else in the class does not confirm it."""
    samples = np.histogram(series.born + 0.5, at)[0]
    claimed = np.histogram(series.born + 0.5, at, weights=series.weight)[0]
    telling = (samples >= _LEAST_WINDOW_SAMPLES) & (not series.oldest_death)
    still = np.abs(np.diff(counter)) < _LEAST_CONFIRMED_SHARE * claimed
    return bool(telling.sum() >= _LEAST_TELLING_WINDOWS and still[telling].mean() > 0.5)


def _is_recycled(series: Series) -> bool:
    """A free list passes a block from object to object, so its age proves nothing by itself."""
    found = [site.inspection for site in series.sites if site.inspection]
    return any(each.is_recycled for each in found)


def _floor_rose(at: Floats, counter: Floats, claimed_rate: float) -> bool:
    (first_at, _, last_at), (first, _, last) = np.array_split(at, 3), np.array_split(counter, 3)
    claimed = claimed_rate * float(last_at.mean() - first_at.mean())
    return bool(last.min() - first.min() >= _LEAST_CONFIRMED_SHARE * claimed)


class Judge:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.at = floats(recording.history.iteration)
        self.start = float(recording.warmup_iterations or 0)
        self._judged = slice(min(int(self.at.searchsorted(self.start)), len(self.at) - 2), None)

    def by_level(self, live: Floats, floor: Floats) -> Trend:
        return judge_by_level(self.at[self._judged], live[self._judged], floor[self._judged])

    def _descriptors_ran_out_at(self) -> float:
        """From then on their leak has stopped for the wrong reason."""
        counts = self.recording.history.class_blocks.get(DESCRIPTOR_CLASS, [])
        limit = (self.recording.descriptor_limit or np.inf) - _DESCRIPTOR_HEADROOM
        full = next((index for index, count in enumerate(counts) if count >= limit), None)
        return float(self.at[full - 1 if full else -1])

    def _shape(self, series: Series, start: float) -> Trend:
        end = self._descriptors_ran_out_at() if series.kind == "fd" else float(self.at[-1])
        unproven = np.ceil(_KEPT_AGE_FACTOR * series.oldest_death) + 1
        by_age = FLAT
        if unproven < _LONGEST_LIFE_SHARE * end:
            by_age = judge_by_age(series.born, series.weight, series.amount, start, end - unproven)
            if by_age.shape in (Shape.SLOWING, Shape.UNCLEAR):
                by_age = judge_by_work(self.recording, series, start, end - unproven) or by_age
        if by_age.shape == Shape.GROWING:
            return by_age
        live, blocks, floor = series.levels
        trends = []
        if series.kind not in ("fd", "thread"):
            # An arena adds ever larger blocks and releases none, so this is asked in any case.
            step_at, height = series.steps(self.at)
            if len(height) and live[-1] == height[-1] and blocks[-1] <= _MOST_STAIRCASE_BLOCKS:
                trends.append(
                    judge_by_steps(step_at[step_at >= start], height[step_at >= start], end)
                )
            if series.oldest_death:
                trends.append(
                    judge_by_size(*(each[self._judged] for each in (self.at, live, blocks)))
                )
        if series.oldest_death:
            level = self.by_level(live, floor)
            is_drift = level.rate * (end - level.measured_from) < _LEAST_GAINED_SHARE * live[-1]
            shape = min(level.shape, Shape.LEVELLED) if is_drift else level.shape
            trends.append(replace(level, shape=shape) if level.shape == Shape.GROWING else level)
        # Among equals the first stands: where blocks come and go, their ages say the least.
        return max([*trends, by_age], key=lambda each: each.shape)

    def _checked_by_counters(
        self, series: Series, trend: Trend, blocks_per_iteration: float
    ) -> Trend:
        """A pool that is being refilled grows at one site as it shrinks at another."""
        stretch = (self.at >= trend.measured_from) & (self.at <= trend.until)
        if series.kind == "thread" or trend.in_steps or stretch.sum() < 6:
            return trend
        at, history = self.at[stretch], self.recording.history
        classes = series.classes_since(trend.measured_from)
        blocks = class_total(history, history.class_blocks, classes)[stretch]
        total = exact_total(history, series.kind)[stretch]
        if (
            _is_surely_level(at, blocks, blocks_per_iteration)
            or _is_surely_level(at, total, trend.rate)
            or _stands_still_in_most_windows(at, blocks, series)
            or (_is_recycled(series) and not _floor_rose(at, blocks, blocks_per_iteration))
        ):
            # Where its own blocks come and go, it is a cache that has filled.
            return Trend(Shape.LEVELLED, until=trend.measured_from) if series.oldest_death else FLAT
        # While the heap as a whole surely shrinks, this may be what is taking the other's place.
        first, _, last = np.array_split(total, 3)
        is_shrinking = last.max() < first.min() - _LEAST_CONFIRMED_SHARE * trend.rate * np.ptp(at)
        is_shrinking &= not history.jvm_code_resident  # a JIT gives back what it compiled with
        return replace(trend, shape=min(trend.shape, Shape.UNCLEAR)) if is_shrinking else trend

    def suspect(self, sites: list[Site], start: float) -> Suspect:
        series = Series(sites, len(self.at))
        trend = self._shape(series, start)
        live, blocks, _ = series.levels
        blocks_per_iteration = 0.0
        if trend.shape > Shape.LEVELLED:
            recent = series.born >= trend.measured_from
            amount = float((series.weight * series.amount)[recent].sum())
            is_many = blocks[-1] > _MOST_STAIRCASE_BLOCKS or not series.oldest_death
            if amount and is_many and not trend.in_steps:
                blocks_per_iteration = trend.rate * float(series.weight[recent].sum()) / amount
            elif not trend.in_steps:
                gained = blocks[-1] - np.interp(trend.measured_from, self.at, blocks)
                blocks_per_iteration = max(0.0, float(gained / (self.at[-1] - trend.measured_from)))
            trend = self._checked_by_counters(series, trend, blocks_per_iteration)
        classes = frozenset(series.classes_since(trend.measured_from))
        return Suspect(series.kind, trend, tuple(sites), live, blocks_per_iteration, classes)
