"""Gives one site, or several taken together, its shape by each rule in turn."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np

from ...model.domains import (
    CLASSES_OF,
    DESCRIPTOR_CLASS,
    DOMAINS,
    PYTHON_SMALL_CLASSES,
    Kind,
    is_bytes,
)
from ...model.recording import Recording, Site
from ..runtime import OwnMemory
from ..thresholds import Age, Counters, Level, Quiet, Steps
from .by_age import judge_by_age, judge_by_work
from .by_level import judge_by_level, judge_by_size, judge_by_steps
from .checks import check_by_counters, is_confirmed
from .quiet import check_quiet, cycle_of, start_up_of
from .series import SiteSeries, Suspect, exact_total, fastest_first, stack_of
from .trend import FLAT, Floats, Rises, Shape, Trend, floats, gravest, share_of


def _is_filling(series: SiteSeries, rises: Rises, start_up: float) -> bool:
    """Say whether one buffer keeps being enlarged, more than new largest requests would explain."""
    amounts = rises.amount[rises.at > start_up]
    is_doubling = len(amounts) > 1 and amounts[-1] >= Steps.LEAST_DOUBLING_FACTOR * amounts[-2]
    return len(series.weight) == 1 and (is_doubling or len(amounts) >= Age.DOUBTFUL_EVENTS)


class SiteJudge:
    """Judges one site, or several taken together."""

    def __init__(self, recording: Recording, own: OwnMemory | None) -> None:
        self.recording, self.own = recording, own
        self.at = floats(recording.history.iteration)
        self.start = float(recording.warmup_iterations or 0)
        self._totals = {kind: exact_total(recording.history, kind) for kind in CLASSES_OF}
        self._judged = slice(min(int(self.at.searchsorted(self.start)), len(self.at) - 2), None)

    def level_of(self, live: Floats, floor: Floats, sampling_error: float = 0.0) -> Trend:
        at, live, floor = (each[self._judged] for each in (self.at, live, floor))
        return judge_by_level(at, live, floor, sampling_error)

    def _descriptors_ran_out_at(self) -> float:
        """Return when the limit of descriptors stopped their growth, or the end."""
        counts = self.recording.history.class_blocks.get(DESCRIPTOR_CLASS, [])
        limit = (self.recording.descriptor_limit or np.inf) - Counters.DESCRIPTOR_HEADROOM
        full = next((index for index, count in enumerate(counts) if count >= limit), None)
        return float(self.at[full - 1 if full else -1])

    def _by_age(self, series: SiteSeries, start: float, end: float) -> Trend:
        unproven = np.ceil(Age.KEPT_AGE_FACTOR * series.oldest_death) + 1
        if unproven >= Age.LONGEST_LIFE_SHARE * end:
            return FLAT
        trend = judge_by_age(
            series.born,
            series.weight,
            series.amount,
            start,
            end - unproven,
            cycle_of(self.recording),
        )
        if trend.shape in (Shape.SLOWING, Shape.UNCLEAR):
            return judge_by_work(self.recording, series, start, end - unproven) or trend
        return trend

    def _by_steps(self, series: SiteSeries, start: float, end: float) -> Trend:
        """Judge a staircase. It need not release blocks: an arena only adds ever larger ones."""
        live, blocks, _ = series.levels
        if not is_bytes(series.kind) or blocks[-1] > Steps.MOST_STAIRCASE_BLOCKS:
            return FLAT
        step_at, height = series.steps(self.at)
        if not len(height) or not Steps.LEAST_BUFFER_BYTES <= live[-1] == height[-1]:
            return FLAT
        trend = judge_by_steps(step_at[step_at >= start], height[step_at >= start], end)
        # A brief block that is sampled ever more thinly weighs more each time it is caught.
        is_glimpsed = series.weight.max(initial=0) > 1 and not all(live[self.at > trend.since])
        # Many blocks that come and go are a queue or a cache, which the level judges.
        gained_blocks = blocks[-1] - np.interp(trend.since, self.at, blocks)
        is_queue = series.oldest_death and gained_blocks > Steps.SLOPES_NEEDED
        return FLAT if is_glimpsed or is_queue else trend

    def _by_size(self, series: SiteSeries, start: float, end: float) -> Trend:
        if not is_bytes(series.kind) or not series.oldest_death:
            return FLAT
        return judge_by_size(*(each[self._judged] for each in (self.at, *series.levels[:2])))

    def _by_level(self, series: SiteSeries, start: float, end: float) -> Trend:
        if not series.oldest_death:
            return FLAT
        live, _, floor = series.levels
        trend = self.level_of(live, floor, float(np.sqrt(max(0, series.sampling_variance()))))
        if trend.rises and _is_filling(series, trend.rises, start_up_of(self.recording)):
            trend = replace(trend, rises=replace(trend.rises, are_kept=True))
        gain = trend.rate * (end - trend.measured_from)
        if trend.shape != Shape.GROWING or gain >= Level.LEAST_GAINED_SHARE * live[-1]:
            return trend
        gained = share_of("gain, of the level", gain / max(1, live[-1]), Level.LEAST_GAINED_SHARE)
        return trend.at_most(
            Shape.LEVELLED, "drift", "It gained no more than a full cache drifts.", gained
        )

    # Asked unless the ages prove a leak. Among equal answers the first stands, and age's is last.
    _SHAPE_RULES = (_by_steps, _by_size, _by_level)

    def _shape(self, series: SiteSeries, start: float) -> Trend:
        end = self._descriptors_ran_out_at() if series.kind == "fd" else float(self.at[-1])
        if (by_age := self._by_age(series, start, end)).shape == Shape.GROWING:
            return by_age
        trends = [rule(self, series, start, end) for rule in self._SHAPE_RULES]
        return gravest([self.if_quiet(series, each) for each in (*trends, by_age)])

    def if_quiet(self, series: SiteSeries, trend: Trend) -> Trend:
        if trend.rises and series.classes_since(0) <= set(PYTHON_SMALL_CLASSES):
            trend = replace(trend, rises=replace(trend.rises, may_be_recycled=True))
        checked = check_quiet(self.recording, series.kind, trend)
        is_denied = checked.quiet_from and not is_confirmed(self.recording.history, series, checked)
        return trend if is_denied else checked

    def check_unsampled(self, kind: Kind, size_class: int, trend: Trend) -> Trend:
        """Hold a class that only ever rises to the rule of silence, if no sample explains that.

        A rare loss on a busy line is seldom sampled, but the counter has every one.
        """
        start, history = start_up_of(self.recording), self.recording.history
        blocks = floats(history.class_blocks[size_class])[max(0, self.at.searchsorted(start) - 1) :]
        if not trend.rises or np.diff(blocks).min(initial=0) < 0:
            return trend
        if blocks[-1] - blocks[0] - self._sampled_late[size_class] < Quiet.LEAST_STRIKES:
            return trend
        rises = replace(trend.rises, are_kept=True)
        return check_quiet(self.recording, kind, replace(trend, rises=rises))

    @functools.cached_property
    def _sampled_late(self) -> Counter[int]:
        """Count, by size class, the sampled blocks that were left after start-up."""
        start = start_up_of(self.recording)
        return Counter(
            size_class
            for each in (site.survivors for site in self.recording.sites)
            for born, size_class in zip(each.iteration, each.size_class, strict=True)
            if born > start
        )

    def is_confirmed(self, suspect: Suspect) -> bool:
        """Say whether the exact counters rose with it. A runtime's own blocks can hide that."""
        series = SiteSeries(suspect.sites)
        return bool(self.own) or is_confirmed(self.recording.history, series, suspect.trend)

    def suspect(self, sites: list[Site], start: float) -> Suspect:
        series = SiteSeries(sites, len(self.at))
        trend = self._shape(series, start)
        live, blocks, _ = series.levels
        # An estimate from samples may exceed the exact total of which it is a part.
        has_counters = DOMAINS[series.kind].has_counters
        if has_counters and series.weight.max(initial=1) > 1:
            live = np.minimum(live, self._totals[series.kind])
        blocks_per_iteration = 0.0
        if trend.shape > Shape.LEVELLED and not trend.quiet_from:
            recent = series.born >= trend.measured_from
            amount = float((series.weight * series.amount)[recent].sum())
            is_many = blocks[-1] > Steps.MOST_STAIRCASE_BLOCKS or not series.oldest_death
            if amount and is_many and not trend.in_steps:
                blocks_per_iteration = trend.rate * float(series.weight[recent].sum()) / amount
            elif not trend.in_steps:
                gained = blocks[-1] - np.interp(trend.measured_from, self.at, blocks)
                blocks_per_iteration = max(0.0, float(gained / (self.at[-1] - trend.measured_from)))
            history, is_shared = self.recording.history, self.own is not None
            if has_counters:
                trend = check_by_counters(history, series, trend, blocks_per_iteration, is_shared)
        classes = frozenset(series.classes_since(trend.measured_from))
        ordered = fastest_first(sites, trend.measured_from)
        stack = tuple(stack_of(self.recording, ordered[0]))
        return Suspect(series.kind, trend, live, blocks_per_iteration, classes, ordered, stack)
