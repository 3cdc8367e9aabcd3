"""Finds all that grew: site by site, then in groups of sites, then by exact size classes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...model.domains import CLASSES_OF, DESCRIPTOR_CLASS, Kind, is_bytes
from ...model.recording import Recording, Site
from ..caches import check_capacities
from ..runtime import OwnMemory, Runtime, own_memory_of
from ..thresholds import Age, Counters, Level, Quiet, Sites, Span, Steps
from .by_age import judge_by_age, judge_by_work
from .by_level import judge_by_level, judge_by_size, judge_by_steps
from .checks import check_by_counters, check_by_repetition, is_confirmed
from .quiet import check_quiet, cycle_of, start_up_of
from .series import SiteSeries, Suspect, class_total, exact_total, largest_of, stack_of
from .trend import FLAT, Floats, Rises, Shape, Trend, floats, gravest, share_of


def _is_filling(series: SiteSeries, rises: Rises, start_up: float) -> bool:
    """Say whether one buffer keeps being enlarged, more than new largest requests would explain."""
    amounts = rises.amount[rises.at > start_up]
    is_doubling = len(amounts) > 1 and amounts[-1] >= Steps.LEAST_DOUBLING_FACTOR * amounts[-2]
    return len(series.weight) == 1 and (is_doubling or len(amounts) >= Age.DOUBTFUL_EVENTS)


class _SiteJudge:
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
        if not len(height) or live[-1] != height[-1]:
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
        variance = (series.weight * (series.weight - 1) * np.square(series.amount)).sum()
        trend = self.level_of(live, floor, float(np.sqrt(max(0, variance))))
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
        return gravest([self._if_quiet(series, each) for each in (*trends, by_age)])

    def _if_quiet(self, series: SiteSeries, trend: Trend) -> Trend:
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
        live = (
            np.minimum(live, self._totals[series.kind])
            if series.weight.max(initial=1) > 1
            else live
        )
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
            trend = check_by_counters(history, series, trend, blocks_per_iteration, is_shared)
        classes = frozenset(series.classes_since(trend.measured_from))
        stack = tuple(stack_of(self.recording, largest_of(sites)))
        return Suspect(series.kind, trend, live, blocks_per_iteration, classes, tuple(sites), stack)


def _with_relatives(judge: _SiteJudge, suspect: Suspect, singles: list[Suspect]) -> Suspect:
    """Judge as one the sites that fill a cache from one line, since it shifts among them."""
    (site,) = suspect.sites
    least_age = Span.START_UP_SHARE * judge.at[-1]
    if suspect.trend.in_steps or site.oldest_death_iterations < least_age:
        return suspect
    family = [
        other
        for each in singles
        for other in each.sites
        if other.oldest_death_iterations >= least_age
        and not suspect.classes.isdisjoint(other.survivors.size_class)
        and each.route == suspect.route
    ]
    if len(family) < 2:
        return suspect
    together = judge.suspect(family, judge.start)
    # The sum is noisier than its largest part, and must not hide that part's fading.
    largest = judge.suspect([largest_of(family)], judge.start)
    if largest.trend.shape == Shape.SLOWING and 2 * largest.trend.rate > together.trend.rate:
        text = "The largest of the sites that share this line is slowing."
        return together.at_most(Shape.SLOWING, "largest-part", text)
    return together


def _outweighs_the_rest(site: Site, sites: list[Site]) -> bool:
    is_rare = len(set(site.survivors.iteration)) < Age.CLOCKWORK_EVENTS
    return is_rare and 2 * site.levels.live[-1] > sum(each.levels.live[-1] for each in sites)


def _pooled(
    judge: _SiteJudge, found: list[Suspect], key: Callable[[Suspect], Hashable]
) -> Iterator[Suspect]:
    groups: dict[Hashable, list[Site]] = defaultdict(list)
    for single in filter(_is_thin, found):
        groups[single.kind, key(single)] += single.sites
    start = max(judge.start, Span.START_UP_SHARE * judge.at[-1])
    for sites in groups.values():
        # One that outweighs all the rest, such as a model that was loaded late, is its own matter.
        while len(sites) > 1 and _outweighs_the_rest(largest_of(sites), sites):
            sites.remove(largest_of(sites))
        if len(sites) > 1:
            suspect = judge.suspect(sites, start)
            # Unrelated stragglers, a few of them large, give a rate that may as well be none.
            is_sure = suspect.trend.shape == Shape.GROWING and suspect.trend.low > 0
            if is_sure and judge.is_confirmed(suspect):
                yield suspect


def _replacing(found: list[Suspect], groups: list[Suspect]) -> list[Suspect]:
    """Put groups in place of their members, so that each site is in one suspect only."""
    kept: list[Suspect] = []
    taken: set[int] = set()
    for suspect in (*groups, *found):
        if taken.isdisjoint(ids := [site.id for site in suspect.sites]):
            kept.append(suspect)
            taken.update(ids)
    return kept


def _is_thin(suspect: Suspect) -> bool:
    events = len(set(suspect.sites[0].survivors.iteration))
    is_rare = 0 < events < Sites.THIN_EVENTS_FACTOR * Age.CONVINCING_EVENTS
    is_open = is_rare or suspect.trend.shape == Shape.UNCLEAR
    return len(suspect.sites) == 1 and suspect.trend.shape < Shape.GROWING and is_open


def _by_its_classes(judge: _SiteJudge, suspect: Suspect) -> Suspect:
    """Let the exact counters judge a site that has too few samples, if those explain them."""
    series, history = SiteSeries(suspect.sites), judge.recording.history
    is_thin = 0 < len(series.weight) < min(Age.CONVINCING_EVENTS, series.weight.sum())
    if suspect.trend.shape != Shape.UNCLEAR or not is_thin or judge.own:
        return suspect
    blocks = class_total(history, history.class_blocks, series.classes_since(0))
    trend = judge.level_of(blocks, blocks)
    share = series.weight.sum() / max(1, blocks[-1] - blocks[0])
    if trend.shape != Shape.GROWING or min(share, 1 / share) < Counters.LEAST_CONFIRMED_SHARE:
        return suspect
    text = "Its samples are few, but explain a steady rise of the exact counters."
    exact = trend.scaled(float(series.amount.mean())).because(
        "counters",
        text,
        share_of("share of the rise that they explain", share, Counters.LEAST_CONFIRMED_SHARE),
    )
    return replace(suspect, trend=exact, blocks_per_iteration=trend.rate)


def _by_sites(judge: _SiteJudge) -> list[Suspect]:
    found = [
        judge.suspect([site], judge.start)
        for site in judge.recording.sites
        if site.levels.checkpoint
        and judge.at[site.levels.checkpoint[-1]] > Span.START_UP_SHARE * judge.at[-1]
        and not (judge.own and site.id in judge.own.sites)
    ]
    growing = [each for each in found if each.trend.shape == Shape.GROWING]
    families = [_with_relatives(judge, each, found) for each in growing]
    found = _replacing(found, sorted(families, key=lambda each: -len(each.sites)))
    # One leak can be spread over many stacks: by recursion, by many callers of one function,
    # by a free list that any line may have filled, or by one container that many lines fill.
    keys: list[Callable[[Suspect], Hashable]] = [
        lambda single: single.route[-1:],
        lambda single: tuple(single.sites[0].stack[-1:]),
        lambda single: max(single.sites[0].survivors.size_class, default=None),
        lambda single: single.sites[0].oldest_death_iterations < start_up_of(judge.recording),
    ]
    for key in keys:
        found = _replacing(found, list(_pooled(judge, found, key)))
    grown = Counter(at for it in found if it.trend.shape > Shape.LEVELLED for at in it.classes)
    found = [
        _by_its_classes(judge, each) if all(grown[at] == 1 for at in each.classes) else each
        for each in found
    ]
    return [each for each in found if each.trend.shape > Shape.FLAT]


def _by_classes(judge: _SiteJudge, kind: Kind, known: list[Suspect]) -> Iterator[Suspect]:
    """Yield each size class that rises steadily where no sampled site does."""
    history = judge.recording.history
    explained = {size_class for suspect in known for size_class in suspect.classes}
    # A leak of mixed sizes leaves some of its classes without a sample.
    margin = sum(each.trend.high - each.trend.low for each in known if not each.trend.in_steps)
    for size_class in (history.class_blocks.keys() & set(CLASSES_OF[kind])) - explained:
        blocks = floats(history.class_blocks[size_class])
        trend = judge.level_of(blocks, blocks)
        if trend.shape == Shape.LEVELLED:
            trend = judge.check_unsampled(kind, size_class, trend)
        if (trend.shape != Shape.GROWING and not trend.quiet_from) or blocks[-1] <= 0:
            continue
        # glibc may round one request up by a class or two, so replaced blocks drift between them.
        classes = range(
            size_class - Counters.DRIFT_CLASSES, size_class + Counters.DRIFT_CLASSES + 1
        )
        nearby = class_total(history, history.class_blocks, classes)
        gained = nearby[-1] - np.interp(trend.measured_from, judge.at, nearby)
        claimed = trend.rate * (judge.at[-1] - trend.measured_from)
        if kind in ("native", "python") and gained < claimed / 2:
            continue
        live = floats(history.class_bytes[size_class]) if is_bytes(kind) else blocks
        scaled = trend.scaled(float(live[-1] / blocks[-1]))
        if scaled.rate > margin:
            yield Suspect(kind, scaled, live, trend.rate, frozenset([size_class]))


def find_suspects(recording: Recording, runtimes: Sequence[Runtime]) -> list[Suspect]:
    if len(recording.history.iteration) < Span.LEAST_CHECKPOINTS:
        return []
    judge = _SiteJudge(recording, own_memory_of(recording, runtimes))
    arrays = {name for runtime in runtimes for name in runtime.array_types}
    found = [
        replace(each, is_array=any(arrays & found.types.keys() for found in each.inspections))
        for each in _by_sites(judge)
    ]
    found = check_capacities(recording, found)
    for kind in CLASSES_OF:
        if kind == "native" and judge.own:
            continue  # the counters cannot tell the runtime's blocks from the program's
        known = [
            each
            for each in found
            if each.kind == kind and (each.cache or each.trend.shape > Shape.LEVELLED)
        ]
        found += _by_classes(judge, kind, known)
    return [check_by_repetition(recording, each) for each in found]
