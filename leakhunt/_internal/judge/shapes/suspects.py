"""Finds all that grew: site by site, then in groups of sites, then by exact size classes."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ...model.domains import CLASSES_OF, Kind, is_bytes
from ...model.recording import Recording, Site
from ..caches import check_capacities, is_cached
from ..runtime import Runtime, own_memory_of
from ..thresholds import Age, Causes, Counters, Sites, Span
from .checks import check_by_repetition
from .quiet import bursts_of, is_young, notable, start_up_of
from .rates import correct_rates
from .series import SiteSeries, Suspect, class_total, fastest_first, largest_of, route_of, stack_of
from .sites import SiteJudge
from .trend import Rises, Shape, Trend, floats, share_of


def _with_relatives(judge: SiteJudge, suspect: Suspect, singles: list[Suspect]) -> Suspect:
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
    """Say whether it left most of their bytes at once. A pool that doubles leaves only half."""
    series = SiteSeries([site])
    steps = np.bincount(
        np.unique(series.born, return_inverse=True)[1], series.weight * series.amount
    )
    return bool(steps.max(initial=0) > Causes.MOST * sum(each.levels.live[-1] for each in sites))


def _only_turns_over(judge: SiteJudge, site: Site) -> bool:
    """Say whether none of its blocks is older than some that it has released."""
    last = judge.at[-1] - 1  # what the last iteration left has outlived nothing
    oldest = last - min(site.survivors.iteration, default=last)
    return bool(oldest <= site.oldest_death_iterations)


def _pooled(
    judge: SiteJudge, found: list[Suspect], crowded: list[Site], key: Callable[[Site], Hashable]
) -> Iterator[Suspect]:
    groups: dict[Hashable, list[Site]] = defaultdict(list)
    for single in filter(_is_thin, found):
        groups[single.kind, key(single.shown_site)] += single.sites
    # The sites that were set apart from a crowd include its newest. Without the rest, they would
    # make a fading cache look like a leak that began late, and a steady leak like one that surges.
    for site in _not_in(found, crowded):
        if (group := (site.kind, key(site))) in groups:
            groups[group].append(site)
    start = max(judge.start, Span.START_UP_SHARE * judge.at[-1])
    for sites in groups.values():
        # One that outweighs all the rest, such as a model that was loaded late, is its own matter.
        # One that only turns its blocks over would be named for what the others keep.
        while len(sites) > 1 and (
            _outweighs_the_rest(largest_of(sites), sites)
            or _only_turns_over(judge, largest_of(sites))
        ):
            sites.remove(largest_of(sites))
        if len(sites) > 1:
            suspect = judge.suspect(sites, start)
            # Unrelated stragglers, a few of them large, give a rate that may as well be none.
            is_sure = suspect.trend.shape == Shape.GROWING and suspect.trend.low > 0
            if is_sure and judge.is_confirmed(suspect):
                yield suspect


def _strays(judge: SiteJudge, found: list[Suspect]) -> Iterator[Suspect]:
    """Yield the sum of the sites that each left too little to matter, if together they do."""
    groups: dict[Kind, list[Site]] = defaultdict(list)
    start = start_up_of(judge.recording)
    for each in filter(_is_thin, found):
        (site,) = each.sites
        is_slight = each.trend.shape == Shape.LEVELLED and each.live[-1] < notable(each.kind)
        if is_slight and site.oldest_death_iterations < start:
            groups[each.kind].append(site)
    for kind, sites in groups.items():
        series = SiteSeries(sites, len(judge.at))
        at, event = np.unique(series.born, return_inverse=True)
        amount = np.bincount(event, series.amount).astype(float)
        # Any program strews a few small blocks over many lines, but not descriptors or threads.
        # More than a few are worth a wait, in which a leak leaves enough to prove itself.
        are_many = len(bursts_of(at[at > start])) >= Age.DOUBTFUL_EVENTS
        are_kept = not is_bytes(kind) or (are_many and is_young(judge.recording))
        rises = Rises(at, amount, judge.at[-1] - series.oldest_death, are_kept)
        trend = judge.if_quiet(series, Trend(Shape.LEVELLED, until=at[-1], rises=rises))
        if len(sites) > 1 and trend.quiet_from:
            ordered = fastest_first(sites, trend.measured_from)
            stack = tuple(stack_of(judge.recording, ordered[0]))
            classes = frozenset(series.classes_since(start))
            yield Suspect(kind, trend, series.levels[0], 0.0, classes, ordered, stack)


def _replacing(found: list[Suspect], groups: list[Suspect]) -> list[Suspect]:
    """Put groups in place of their members, so that each site is in one suspect only."""
    kept: list[Suspect] = []
    taken: set[int] = set()
    for suspect in (*groups, *found):
        if taken.isdisjoint(ids := [site.id for site in suspect.sites]):
            kept.append(suspect)
            taken.update(ids)
    return kept


def _not_in(found: list[Suspect], sites: list[Site]) -> list[Site]:
    taken = {site.id for each in found for site in each.sites}
    return [site for site in sites if site.id not in taken]


def _is_rare(site: Site) -> bool:
    return 0 < len(set(site.survivors.iteration)) < Sites.THIN_EVENTS_FACTOR * Age.CONVINCING_EVENTS


def _is_thin(suspect: Suspect) -> bool:
    is_open = _is_rare(suspect.sites[0]) or suspect.trend.shape == Shape.UNCLEAR
    # A cache's steady filling would lend its shape to any stragglers that were pooled with it.
    is_alone = len(suspect.sites) == 1 and not is_cached(suspect)
    return is_alone and suspect.trend.shape < Shape.GROWING and is_open


def _by_its_classes(judge: SiteJudge, suspect: Suspect) -> Suspect:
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


def _apart_from_crowds(
    recording: Recording, sites: list[Site]
) -> tuple[list[Site], list[list[Site]]]:
    """Return the sites to judge one by one, and groups of the rest.

    One line that runs a compiler has thousands of sites. Only those with the most survivors, the
    most bytes or the latest survivors could be a finding of their own.
    """
    by_line: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites if len(sites) > 2 * Sites.MOST_JUDGED_ALONE else ():
        by_line[site.kind, site.pool, route_of(stack_of(recording, site))].append(site)
    start, crowds = start_up_of(recording), defaultdict(list)
    ranks: list[Callable[[Site], int]] = [
        lambda site: sum(born > start for born in site.survivors.iteration),
        lambda site: site.levels.live[-1],
        lambda site: max(site.survivors.iteration, default=-1),
    ]
    for line, on_line in by_line.items():
        if len(on_line) > 2 * Sites.MOST_JUDGED_ALONE:
            leading = (heapq.nlargest(Sites.MOST_JUDGED_ALONE, on_line, key) for key in ranks)
            alone = {site.id for each in leading for site in each}
            for site in (each for each in on_line if each.id not in alone):
                is_kept = site.oldest_death_iterations < start
                crowds[line, is_kept, bool(site.levels.live[-1])].append(site)
    crowded = {site.id for crowd in crowds.values() for site in crowd}
    return [site for site in sites if site.id not in crowded], list(crowds.values())


def _by_sites(judge: SiteJudge) -> list[Suspect]:
    moving = [
        site
        for site in judge.recording.sites
        if site.levels.checkpoint
        and judge.at[site.levels.checkpoint[-1]] > Span.START_UP_SHARE * judge.at[-1]
        and not (judge.own and site.id in judge.own.sites)
    ]
    alone, crowds = _apart_from_crowds(judge.recording, moving)
    found = [judge.suspect([site], judge.start) for site in alone]
    growing = [each for each in found if each.trend.shape == Shape.GROWING]
    families = [_with_relatives(judge, each, found) for each in growing]
    found = _replacing(found, sorted(families, key=lambda each: -len(each.sites)))
    # One leak can be spread over many stacks: by recursion, by many callers of one function,
    # by a free list that any line may have filled, or by one container that many lines fill.
    recording, start_up = judge.recording, start_up_of(judge.recording)
    keys: list[Callable[[Site], Hashable]] = [
        lambda site: route_of(stack_of(recording, site))[-1:],
        lambda site: tuple(site.stack[-1:]),
        lambda site: max(site.survivors.size_class, default=None),
        lambda site: site.oldest_death_iterations < start_up,
    ]
    crowded = [
        site
        for site in chain.from_iterable(crowds)
        if site.oldest_death_iterations < start_up and _is_rare(site)
    ]
    for key in keys:
        found = _replacing(found, list(_pooled(judge, found, crowded, key)))
    found = _replacing(found, list(_strays(judge, found)))
    left_over = [_not_in(found, crowd) for crowd in crowds]
    found += [judge.suspect(crowd, max(judge.start, start_up)) for crowd in left_over if crowd]
    grown = Counter(at for it in found if it.trend.shape > Shape.LEVELLED for at in it.classes)
    found = [
        _by_its_classes(judge, each) if all(grown[at] == 1 for at in each.classes) else each
        for each in found
    ]
    return [each for each in found if each.trend.shape > Shape.FLAT]


def _by_classes(judge: SiteJudge, kind: Kind, known: list[Suspect]) -> Iterator[Suspect]:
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
    judge = SiteJudge(recording, own_memory_of(recording, runtimes))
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
    kinds = [kind for kind in CLASSES_OF if not (kind == "native" and judge.own)]
    found = correct_rates(recording.history, found, kinds)
    return [check_by_repetition(recording, each) for each in found]
