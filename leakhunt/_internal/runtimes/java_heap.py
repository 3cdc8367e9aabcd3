"""Judges a JVM's heap: by its sampled objects, held against what outlives each full collection."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ..judge.ledger import judge_total
from ..judge.limits import set_time_to_limit
from ..judge.plateaus import growth_of
from ..judge.shapes.by_level import judge_by_level
from ..judge.shapes.rates import corrected_by
from ..judge.shapes.series import SiteSeries, Suspect, place_in, stack_of
from ..judge.shapes.trend import Floats, Shape, Trend, floats, share_of
from ..judge.thresholds import Counters, Findings, Plateau, Span
from ..model.recording import History, Recording
from ..model.result import Finding, RunResult
from .java_frames import NEW

_ON_HEAP = "is still growing on the Java heap, after full collections"
_HEAP_DUMP = "To see what holds the objects, take a heap dump (jcmd PID GC.heap_dump FILE)."
_ADVICE = (
    "These objects survived full garbage collections, so the program still refers to them. Look "
    "for a static map or list, a listener or a ThreadLocal that they are added to. Remove each "
    "one when you no longer need it, or limit the collection's size, as "
    "LinkedHashMap.removeEldestEntry does. If they are meant to expire, soak for longer than that "
    f"takes. {_HEAP_DUMP}"
)
_UNSAMPLED = (
    "The heap's objects were not sampled, so they have no line. That needs Java 11.0.23, 17.0.11, "
    "21.0.3 or later, and no other tool that samples the heap."
)
_CLASSES_SHOWN = 8
_MOST_CORRECTION = 1.3  # a larger difference is not the sampling's


def collection_checkpoints(history: History) -> list[int]:
    """Return the first checkpoint after each forced collection."""
    indexes: list[int] = (1 + np.flatnonzero(np.diff(history.jvm_collections) > 0)).tolist()
    return indexes


def live_objects(history: History) -> Floats:
    """Interpolate the Java heap's live bytes, which are known only at collections."""
    at, collected = floats(history.iteration), collection_checkpoints(history)
    if not collected:
        return 0 * at
    return np.interp(at, at[collected], floats(history.jvm_live)[collected])


def _heap_growth(recording: Recording) -> Suspect | None:
    found = judge_total(
        recording, "java", live_objects(recording.history), Plateau.NEGLIGIBLE_BYTES
    )
    return found if found and found.trend.shape > Shape.LEVELLED else None


def _is_denied(recording: Recording, suspect: Suspect) -> bool:
    """Say whether the heap's total leaves no room for it.

    A collector that runs beside the program, such as ZGC, counts new garbage in that total. So
    only its lowest reading before and its highest after are compared.
    """
    history, trend = recording.history, suspect.trend
    live, is_later = live_objects(history), floats(history.iteration) > trend.measured_from
    claimed = trend.rate * (history.iteration[-1] - trend.measured_from)
    room = live[is_later].max(initial=0) - live[~is_later].min(initial=live[0])
    return history.jvm_live[-1] >= 0 and bool(room < Counters.LEAST_CONFIRMED_SHARE * claimed)


def _exact_trend(recording: Recording) -> Trend | None:
    """Return the total's trend from one collection to the next, if it rises steadily."""
    collected = collection_checkpoints(recording.history)
    if len(collected) < Span.LEAST_CHECKPOINTS:
        return None
    at = floats(recording.history.iteration)[collected]
    live = live_objects(recording.history)[collected]
    trend = judge_by_level(at, live, live)
    is_steady = trend.shape == Shape.GROWING and not trend.in_steps
    return trend if is_steady and trend.high < _MOST_CORRECTION * trend.low else None


def _by_total(recording: Recording, trend: Trend) -> list[Suspect]:
    """Let the total prove a leak that is too thinly sampled, as it is among much garbage."""
    gains = _gained_bytes(recording, trend.measured_from)
    gain = trend.rate * (recording.history.iteration[-1] - trend.measured_from)
    if not gains or gains.total() < Counters.LEAST_CONFIRMED_SHARE * gain:
        return []
    sites = tuple(recording.sites[index] for index, _ in gains.most_common())
    text = "Its samples are few, but explain a steady rise of the heap's total."
    live, stack = live_objects(recording.history), tuple(stack_of(recording, sites[0]))
    return [Suspect("java", trend.because("counters", text), live, sites=sites, stack=stack)]


def review_objects(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Keep only the Java sites that surely leak. The heap's total speaks for all the others.

    Servers and the JDK keep a little for each connection or task until a timer clears it. So growth
    that does not pass through the user's code counts only if it is notable.
    """
    half = recording.history.iteration[-1] / 2
    leaks = [
        each
        for each in suspects
        if each.kind == "java" and each.trend.shape == Shape.GROWING
        if each.trend.rate * half >= Plateau.NEGLIGIBLE_BYTES or any(it.own for it in each.stack)
        if not _is_denied(recording, each)
    ]
    if total := _exact_trend(recording):
        share = total.rate / (sum(each.trend.rate for each in leaks) or np.inf)
        # The JVM samples large objects a little too seldom.
        if 1 / _MOST_CORRECTION < share < _MOST_CORRECTION:
            text = "Its samples give a rough rate, which the heap's total corrects."
            figure = share_of("gain of the total, of what the samples claim", share)
            leaks = [replace(it, trend=corrected_by(it.trend, share, text, figure)) for it in leaks]
        elif share * Counters.LEAST_CONFIRMED_SHARE > 1 or not leaks:
            leaks = (_by_total(recording, total) if _heap_growth(recording) else []) or leaks
    return [each for each in suspects if each.kind != "java"] + leaks


def _gained_bytes(recording: Recording, since: float, ids: set[int] | None = None) -> Counter[int]:
    gains: Counter[int] = Counter()
    for index, site in enumerate(recording.sites):
        if site.kind == "java" and (ids is None or site.id in ids):
            series = SiteSeries([site])
            gains[index] = int((series.weight * series.amount)[series.born >= since].sum())
    return +gains


def _name_classes(recording: Recording, finding: Finding) -> None:
    by_class: Counter[str] = Counter()
    for index, gain in _gained_bytes(recording, finding.since_iteration, {*finding.sites}).items():
        for frame in stack_of(recording, recording.sites[index])[-1:]:
            by_class[frame.function.removeprefix(NEW)] += gain
    shares = (
        (name, gain / by_class.total()) for name, gain in by_class.most_common(_CLASSES_SHOWN)
    )
    finding.types = {name: round(it, 3) for name, it in shares if it >= Findings.LEAST_TYPE_SHARE}
    finding.retention, finding.advice, finding.threads = "held", _ADVICE, []


def describe_heap(recording: Recording, run: RunResult) -> None:
    """Name the classes that leak. With none, leave open any growth of the total."""
    leaks = [each for each in run.findings if each.kind == "java"]
    for finding in (each for it in leaks for each in (it, *it.parts)):
        _name_classes(recording, finding)
    history = recording.history
    if leaks and (limit := sum(history.jvm_most_live[-1:])) > 0:
        seconds = max(0, limit - history.jvm_live[-1]) / leaks[0].per_hour * 3600
        if seconds < (leaks[0].seconds_to_limit or np.inf):
            set_time_to_limit(run, leaks[0], limit, seconds)
    if leaks or not run.rarest_visible_every_iterations or not (heap := _heap_growth(recording)):
        return
    growth = growth_of("java", np.ptp(heap.live), heap.trend, _ON_HEAP)
    for index, gain in _gained_bytes(recording, run.iterations / 2).most_common(1):
        if gain >= Counters.LEAST_CONFIRMED_SHARE * np.ptp(heap.live[len(heap.live) // 2 :]):
            growth.stack = stack_of(recording, recording.sites[index])
            growth.place = place_in(recording, growth.stack)
    run.undecided.insert(0, growth)
    is_sampled = any(site.kind == "java" for site in recording.sites)
    run.notes += [_UNSAMPLED] * (not is_sampled)


def advise_on_undecided(run: RunResult) -> None:
    if run.verdict == "inconclusive" and run.undecided and _ON_HEAP in run.undecided[0].reason:
        run.advice += f" {_HEAP_DUMP}"
