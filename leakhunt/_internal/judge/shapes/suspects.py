"""Finds all that grew: site by site, then in groups of sites, then in the exact counters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np

from leakhunt._internal.judge.shapes.by_age import judge_by_age, judge_by_work
from leakhunt._internal.judge.shapes.by_level import (
    judge_by_level,
    judge_by_size,
    judge_by_steps,
    lasting,
)
from leakhunt._internal.judge.shapes.checks import check_by_counters, check_by_repetition
from leakhunt._internal.judge.shapes.series import (
    FLAT,
    Floats,
    Series,
    Shape,
    Suspect,
    Trend,
    class_total,
    exact_total,
    floats,
    route_of,
)
from leakhunt._internal.judge.thresholds import Age, Counters, Level, Sites, Span, Steps
from leakhunt._internal.model.recording import CLASSES_OF, DESCRIPTOR_CLASS, Kind, Recording, Site
from leakhunt._internal.runtimes.jvm import is_jvm, is_jvms_own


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
        limit = (self.recording.descriptor_limit or np.inf) - Counters.DESCRIPTOR_HEADROOM
        full = next((index for index, count in enumerate(counts) if count >= limit), None)
        return float(self.at[full - 1 if full else -1])

    def _shape(self, series: Series, start: float) -> Trend:
        end = self._descriptors_ran_out_at() if series.kind == "fd" else float(self.at[-1])
        unproven = np.ceil(Age.KEPT_AGE_FACTOR * series.oldest_death) + 1
        by_age = FLAT
        if unproven < Age.LONGEST_LIFE_SHARE * end:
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
            if len(height) and live[-1] == height[-1] and blocks[-1] <= Steps.MOST_STAIRCASE_BLOCKS:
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
            is_drift = (
                level.rate * (end - level.measured_from) < Level.LEAST_GAINED_SHARE * live[-1]
            )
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
            is_many = blocks[-1] > Steps.MOST_STAIRCASE_BLOCKS or not series.oldest_death
            if amount and is_many and not trend.in_steps:
                blocks_per_iteration = trend.rate * float(series.weight[recent].sum()) / amount
            elif not trend.in_steps:
                gained = blocks[-1] - np.interp(trend.measured_from, self.at, blocks)
                blocks_per_iteration = max(0.0, float(gained / (self.at[-1] - trend.measured_from)))
            trend = check_by_counters(self.recording.history, series, trend, blocks_per_iteration)
        classes = frozenset(series.classes_since(trend.measured_from))
        return Suspect(series.kind, trend, tuple(sites), live, blocks_per_iteration, classes)


def _with_relatives(judge: Judge, suspect: Suspect, moving: list[Site]) -> Suspect:
    """A cache that two paths fill shifts between them, and only their sum shows its shape."""
    (site,) = suspect.sites
    least_age = Span.START_UP_SHARE * judge.at[-1]
    if suspect.trend.in_steps or site.oldest_death_iterations < least_age:
        return suspect
    route = route_of(judge.recording, site)
    family = [
        other
        for other in moving
        if other.oldest_death_iterations >= least_age
        and not suspect.classes.isdisjoint(other.survivors.size_class)
        and route_of(judge.recording, other) == route
    ]
    if len(family) < 2:
        return suspect
    together = judge.suspect(family, judge.start)
    # The sum is noisier than its largest part, and must not hide that part's fading.
    largest = judge.suspect([max(family, key=lambda each: each.levels.live[-1])], judge.start)
    if largest.trend.shape == Shape.SLOWING and 2 * largest.trend.rate > together.trend.rate:
        return replace(
            together, trend=replace(together.trend, shape=min(together.trend.shape, Shape.SLOWING))
        )
    return together


def _pooled(judge: Judge, thin: list[Site], key: Callable[[Site], Hashable]) -> Iterator[Suspect]:
    groups: dict[Hashable, list[Site]] = defaultdict(list)
    for site in thin:
        groups[site.kind, key(site)].append(site)
    start = max(judge.start, Span.START_UP_SHARE * judge.at[-1])
    for sites in groups.values():
        if len(sites) > 1:
            suspect = judge.suspect(sites, start)
            # Unrelated stragglers, a few of them large, give a rate that may as well be none.
            if suspect.trend.shape == Shape.GROWING and suspect.trend.low > 0:
                yield suspect


def _replacing(found: list[Suspect], groups: list[Suspect]) -> list[Suspect]:
    """Each site stays in one suspect only."""
    kept: list[Suspect] = []
    taken: set[int] = set()
    for suspect in (*groups, *found):
        if taken.isdisjoint(ids := [site.id for site in suspect.sites]):
            kept.append(suspect)
            taken.update(ids)
    return kept


def _is_thin(suspect: Suspect) -> bool:
    events = len(set(suspect.sites[0].survivors.iteration))
    is_open = (
        0 < events < Sites.THIN_EVENTS_FACTOR * Age.CONVINCING_EVENTS
        or suspect.trend.shape == Shape.UNCLEAR
    )
    return len(suspect.sites) == 1 and suspect.trend.shape < Shape.GROWING and is_open


def _fills_a_fixed_table(suspect: Suspect) -> bool:
    """A library's own global array, such as numpy's cache of small buffers, has an end."""
    found = [site.inspection for site in suspect.sites if site.inspection]
    examined = sum(each.examined for each in found)
    in_table = sum(each.pointed_from_globals - each.reachable for each in found)
    is_many = examined >= Sites.LEAST_TABLE_BLOCKS and not suspect.trend.in_steps
    return is_many and in_table >= Sites.TABLE_SHARE * examined


def _in_bounded_caches(suspects: list[Suspect]) -> set[int]:
    """The ids of those that an lru_cache or a deque holds, whose capacity is an end in sight."""
    when_full: dict[str, float] = defaultdict(float)
    members: dict[str, set[int]] = defaultdict(set)
    for suspect in suspects:
        found = [site.inspection for site in suspect.sites if site.inspection]
        if found and all(each.room_factor for each in found):
            cache = found[0].holder[0]
            in_arenas = found[0].arena_bytes * suspect.blocks_per_iteration * suspect.trend.until
            when_full[cache] += (suspect.live[-1] + in_arenas) * found[0].room_factor
            members[cache].add(id(suspect))
    return {
        each
        for cache, ids in members.items()
        if when_full[cache] < Sites.MOST_CACHE_BYTES
        for each in ids
    }


def _by_sites(judge: Judge) -> list[Suspect]:
    recording = judge.recording
    moving = [
        site
        for site in recording.sites
        if site.levels.checkpoint
        and judge.at[site.levels.checkpoint[-1]] > Span.START_UP_SHARE * judge.at[-1]
        and not is_jvms_own(recording, site)
    ]
    found = [judge.suspect([site], judge.start) for site in moving]
    growing = [each for each in found if each.trend.shape == Shape.GROWING]
    families = [_with_relatives(judge, each, moving) for each in growing]
    found = _replacing(found, sorted(families, key=lambda each: -len(each.sites)))
    # One leak can be spread over many stacks: by recursion, by many callers of one function,
    # or by a free list that any line may have filled.
    keys: list[Callable[[Site], Hashable]] = [
        lambda site: route_of(recording, site)[-1:],
        lambda site: site.stack[-1] if site.stack else None,
        lambda site: max(site.survivors.size_class, default=None),
    ]
    for key in keys:
        thin = [each.sites[0] for each in found if _is_thin(each)]
        found = _replacing(found, list(_pooled(judge, thin, key)))
    cached = _in_bounded_caches(found)
    return [
        replace(each, trend=replace(each.trend, shape=Shape.LEVELLED), is_fixed_table=True)
        if _fills_a_fixed_table(each) or id(each) in cached
        else each
        for each in found
        if each.trend.shape > Shape.FLAT
    ]


def _by_classes(judge: Judge, kind: Kind, known: list[Suspect]) -> Iterator[Suspect]:
    """A size class that rises steadily, where no sampled site does."""
    history = judge.recording.history
    explained = {size_class for suspect in known for size_class in suspect.classes}
    # A leak of mixed sizes leaves some of its classes without a sample.
    margin = sum(each.trend.high - each.trend.low for each in known if not each.trend.in_steps)
    for size_class in (history.class_blocks.keys() & set(CLASSES_OF[kind])) - explained:
        blocks = floats(history.class_blocks[size_class])
        trend = judge.by_level(blocks, blocks)
        if trend.shape != Shape.GROWING or blocks[-1] <= 0:
            continue
        # glibc may round one request up by a class or two, so replaced blocks drift between them.
        nearby = class_total(
            history,
            history.class_blocks,
            range(size_class - Counters.DRIFT_CLASSES, size_class + Counters.DRIFT_CLASSES + 1),
        )
        gained = nearby[-1] - np.interp(trend.measured_from, judge.at, nearby)
        if (
            kind in ("native", "python")
            and gained < trend.rate * (judge.at[-1] - trend.measured_from) / 2
        ):
            continue
        live = blocks if kind in ("fd", "thread") else floats(history.class_bytes[size_class])
        each = float(live[-1] / blocks[-1])
        scaled = replace(
            trend, rate=trend.rate * each, low=trend.low * each, high=trend.high * each
        )
        if scaled.rate > margin:
            yield Suspect(kind, scaled, (), live, trend.rate, frozenset([size_class]))


def _by_total(judge: Judge, kind: Kind) -> Iterator[Suspect]:
    """A heap that kept growing by far more than its samples did is never called clean."""
    total = exact_total(judge.recording.history, kind)
    sites = [site for site in judge.recording.sites if site.kind == kind]
    sampled = Series(sites, len(judge.at)).levels[0] if sites else 0 * total
    end = float(judge.at[-1])
    edges = judge.start + (end - judge.start) * np.array([0.5, 0.75, 1])
    gains, seen = (
        np.diff(np.interp(edges, judge.at, lasting(each, each))) for each in (total, sampled)
    )
    if gains.min() > 0 and gains.sum() > max(
        Counters.LEAST_UNSAMPLED_BYTES, Counters.UNSAMPLED_FACTOR * seen.sum()
    ):
        rate = float(gains.sum() / (end - edges[0]))
        yield Suspect(kind, Trend(Shape.UNCLEAR, rate, until=end), (), total, 0.0, frozenset())


def find_suspects(recording: Recording) -> list[Suspect]:
    if len(recording.history.iteration) < Span.LEAST_CHECKPOINTS:
        return []
    judge = Judge(recording)
    found = _by_sites(judge)
    for kind in CLASSES_OF:
        if kind == "native" and is_jvm(recording.history):
            continue  # the counters cannot tell the JIT's blocks from the program's
        known = [
            each
            for each in found
            if each.kind == kind and (each.trend.shape > Shape.LEVELLED or each.is_fixed_table)
        ]
        unseen = list(_by_classes(judge, kind, known))
        is_heap = kind in ("native", "python")
        is_quiet = not any(each.trend.shape == Shape.GROWING for each in (*known, *unseen))
        found += [*unseen, *(_by_total(judge, kind) if is_heap and is_quiet else ())]
    return [check_by_repetition(recording, each) for each in found]
