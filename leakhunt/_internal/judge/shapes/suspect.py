"""Something that grew, and how one site, or several taken together, is judged."""

from dataclasses import dataclass, replace

import numpy as np

from leakhunt._internal.judge.shapes.by_age import judge_by_age
from leakhunt._internal.judge.shapes.by_counters import check_by_counters
from leakhunt._internal.judge.shapes.by_level import judge_by_level
from leakhunt._internal.judge.shapes.by_size import judge_by_size
from leakhunt._internal.judge.shapes.by_steps import judge_by_steps
from leakhunt._internal.judge.shapes.by_work import judge_by_work
from leakhunt._internal.judge.shapes.series import Series, floats
from leakhunt._internal.judge.shapes.trend import FLAT, Floats, Shape, Trend
from leakhunt._internal.model.recording import DESCRIPTOR_CLASS, Kind, Recording, Site

# A survivor counts as kept once it is this much older than any block that its site released.
_KEPT_AGE_FACTOR = 1.25
# Where blocks live longer than this share of the run, too little is left to judge by age.
_LONGEST_LIFE_SHARE = 0.5
# A staircase is a few blocks. Many, that happen to rise together, are judged by their size.
_MOST_STAIRCASE_BLOCKS = 64
# A full cache drifts a little as its entries are replaced by longer ones.
_LEAST_GAINED_SHARE = 0.05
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


class Judge:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.at = floats(recording.history.iteration)
        self.start = float(recording.warmup_iterations or 0)
        self._judged = slice(min(int(self.at.searchsorted(self.start)), len(self.at) - 2), None)

    def by_level(self, live: Floats, floor: Floats, sampling_error: float = 0.0) -> Trend:
        at, live, floor = (each[self._judged] for each in (self.at, live, floor))
        return judge_by_level(at, live, floor, sampling_error)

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
                steps = judge_by_steps(step_at[step_at >= start], height[step_at >= start], end)
                # A brief block that is sampled ever more thinly weighs more each time it is caught.
                is_glimpsed = series.weight.max(initial=0) > 1 and not all(
                    live[self.at > steps.since]
                )
                trends.append(FLAT if is_glimpsed else steps)
            if series.oldest_death:
                trends.append(
                    judge_by_size(*(each[self._judged] for each in (self.at, live, blocks)))
                )
        if series.oldest_death:
            variance = (series.weight * (series.weight - 1) * np.square(series.amount)).sum()
            level = self.by_level(live, floor, float(np.sqrt(variance)))
            is_drift = level.rate * (end - level.measured_from) < _LEAST_GAINED_SHARE * live[-1]
            shape = min(level.shape, Shape.LEVELLED) if is_drift else level.shape
            trends.append(replace(level, shape=shape) if level.shape == Shape.GROWING else level)
        # Among equals the first stands: where blocks come and go, their ages say the least.
        return max([*trends, by_age], key=lambda each: each.shape)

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
            trend = check_by_counters(self.recording.history, series, trend, blocks_per_iteration)
        classes = frozenset(series.classes_since(trend.measured_from))
        return Suspect(series.kind, trend, tuple(sites), live, blocks_per_iteration, classes)
