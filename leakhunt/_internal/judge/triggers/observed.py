"""Gives a leak's trigger from its recording: a search's, or else what its survivors show."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...model.domains import Kind
from ...model.recording import Recording, Site
from ...model.trigger import Trigger
from ...model.units import format_amount
from ...privacy.routes import OTHER_ROUTES
from ..shapes.series import is_recycled, may_be_recycled
from ..thresholds import Observed, Span
from .wording import leak_verb, listed

_ITERATIONS_SHOWN = 5
_ITERATIONS_KEPT = 20


def _amount_of(site: Site) -> float:
    return float(np.dot(site.survivors.amount, site.survivors.weight))


def _by_labels(recording: Recording, kind: Kind, sites: Sequence[Site]) -> Trigger | None:
    """Go by the sites that lie inside requests. A server makes some objects before it routes."""
    amounts: Counter[str] = Counter()
    strikes: Counter[str] = Counter()
    for site in telling_sites(kind, sites):
        if 2 * sum(each.amount for each in site.routes.values()) > _amount_of(site):
            for route, share in site.routes.items():
                amounts[route] += share.amount
                strikes[route] = max(strikes[route], share.requests)
    # The latest requests of any route may have left something that is yet to be released.
    requests, stray_count = (
        recording.route_requests,
        Observed.STRAY_SHARE * max([0, *strikes.values()]),
    )
    routes = [
        route
        for route, _ in amounts.most_common()
        if strikes[route]
        >= max(Observed.LEAST_STRIKES, min(stray_count, requests.get(route, 0) / 2))
    ]
    total = sum(map(_amount_of, sites))
    if not routes or sum(amounts[each] for each in routes) < Observed.LEAST_LABELLED_SHARE * total:
        return None
    served = f"the {len(requests):,} routes that had requests"
    if OTHER_ROUTES in routes:
        text = f"Only {len(requests) - 1} routes can be told apart, and some of the others leak."
    elif len(requests) == 1:
        text = f"{routes[0]} leaks. No other route had requests."
    elif len(routes) >= len(requests):
        text = f"All of {served} leak."
    else:
        text = f"Of {served}, only {listed(routes)} {leak_verb(routes)}."
    if len(routes) == 1 < len(requests) and (count := requests.get(routes[0])):
        amount = format_amount(kind, total / count)
        text += f" It loses about {amount} for each of its {count:,} requests."
    return Trigger(routes=routes, basis="labels", is_complete=False, text=text)


def _cycle_of(births: NDArray[np.int64], span: int) -> tuple[int, list[int]] | None:
    """Return the shortest cycle in which the births keep to some places, and those places."""
    best: tuple[int, list[int]] | None = None
    for length in range(2, min(Observed.LONGEST_CYCLE, span // Observed.LEAST_CYCLES) + 1):
        counts = np.bincount(births % length, minlength=length)
        places = np.flatnonzero(counts)
        share = len(places) / length
        if share >= (len(best[1]) / best[0] if best else 1) or counts[places].min() < 2:
            continue
        if len(places) > Observed.MOST_PLACES:
            continue
        # The chance that births would miss the other places, among those that the best allows.
        allowed = round(length * len(best[1]) / best[0]) if best else length
        choices = math.log(math.comb(allowed, min(allowed, len(places))))
        if choices + len(births) * math.log(len(places) / allowed) < math.log(Observed.MOST_CHANCE):
            best = length, places.tolist()
    return best


def _by_iterations(recording: Recording, sites: list[Site]) -> Trigger | None:
    end = recording.history.iteration[-1]
    first = max(recording.warmup_iterations or 0, int(Span.START_UP_SHARE * end))
    born, is_whole, most_blocks = [], True, 0.0
    # An array has one survivor, which says little, and a young block may yet be released.
    for site in (each for each in sites if len(each.survivors.iteration) >= Observed.LEAST_STRIKES):
        last = end - 1 - site.oldest_death_iterations
        born += [each for each in site.survivors.iteration if first <= each < last]
        is_whole = is_whole and max(site.survivors.weight) == 1
        most_blocks = max(most_blocks, sum(site.survivors.weight))
    births = np.unique(np.array(born, np.int64))
    if len(births) < Observed.LEAST_STRIKES:
        return None
    span = int(np.ptp(births)) + 1
    examples = ", ".join(map(str, births[:_ITERATIONS_SHOWN]))
    if cycle := _cycle_of(births, span):
        places = listed(list(map(str, cycle[1]))).replace(" and ", " or ")
        leaks = "leaks" if is_whole else "was seen to leak"
        text = f"It {leaks} only where i % {cycle[0]} is {places}, such as {examples}."
    elif is_whole and len(births) < Observed.MOST_TELLING_SHARE * span:
        text = f"It leaks in about 1 iteration of {span / len(births):,.0f}, such as {examples}."
    elif max(most_blocks, len(births)) < Observed.MOST_TELLING_SHARE * span:
        text = f"It leaks in only some iterations, such as {examples}."
    else:
        return None
    return Trigger(
        iterations=births[:_ITERATIONS_KEPT].tolist(),
        basis="iterations",
        is_complete=is_whole,
        text=text,
    )


def telling_sites(kind: Kind, sites: Sequence[Site]) -> list[Site]:
    """Return the sites whose births are the leak's. A free list's blocks are born elsewhere."""
    own = [each for each in sites if each.kind == kind]
    if not is_recycled(own):
        return own
    return [each for each in own if not (is_recycled([each]) or may_be_recycled(each))]


def trigger_of(recording: Recording, kind: Kind, sites: Sequence[Site]) -> Trigger | None:
    if searched := Counter(each.trigger for each in sites if each.trigger is not None):
        return recording.triggers[searched.most_common(1)[0][0]].trigger
    if recording.route_requests:
        return _by_labels(recording, kind, sites)
    if recording.counted_by == "loop":  # a mark's number is not its task's, where tasks overlap
        return _by_iterations(recording, telling_sites(kind, sites))
    return None
