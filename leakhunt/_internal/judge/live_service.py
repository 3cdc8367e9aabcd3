"""Doubts growth in a live service that has an innocent explanation.

Nothing collects its garbage, its traffic comes and goes, and the probe may not have seen its older
blocks being made. Each rule here can only withhold an alarm, and says why.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from ..model.axis import TICKS_PER_SECOND, axis_of
from ..model.domains import DOMAINS, is_bytes
from ..model.recording import Recording, Site
from ..model.result import Figure
from .causes import is_lost
from .findings import iterations_per_second
from .shapes.checks import floor_rose
from .shapes.series import Route, SiteSeries, Suspect, class_total, route_of, stack_of
from .shapes.trend import Shape, floats, share_of
from .thresholds import Age, Findings, Service, Steps, Stopping

# What follows an amount and a place, for growth that one of these rules left open.
REASONS = {
    "uncollected": "is garbage in reference cycles, which awaits a full collection",
    "turnover": "is growing, but may only be replacing memory that was allocated earlier",
    "traffic": "has risen, but its blocks are released in time, so it may follow the traffic",
    "untested": "is growing, but may be garbage, since no full collection has run",
    "usual": "is growing towards the level at which it stayed in another worker",
    "stopped": "was growing, and has stopped for now",
    "slight": "is growing, but too briefly or too little so far for an alarm",
}


def _is_garbage(site: Site) -> bool:
    born = sum(each >= 0 for each in site.survivors.iteration)
    return site.garbage_samples >= max(Service.LEAST_GARBAGE_SAMPLES, Service.GARBAGE_SHARE * born)


def _garbage_objects_by_line(recording: Recording) -> Counter[Route]:
    objects: Counter[Route] = Counter()
    for site in filter(_is_garbage, recording.sites):
        objects[route_of(stack_of(recording, site))] += sum(site.levels.blocks[-1:])
    return objects


def _if_garbage(recording: Recording, suspect: Suspect, objects: Counter[Route]) -> Suspect:
    """Only objects can be examined. The buffers that they own are made on the same line."""
    garbage = sum(
        site.levels.live[-1]
        for site in suspect.sites
        if _is_garbage(site)
        or objects[route_of(stack_of(recording, site))]
        > Service.LEAST_OBJECTS_PER_BUFFER * site.levels.blocks[-1]
    )
    share = garbage / max(1, sum(site.levels.live[-1] for site in suspect.sites))
    if share <= Service.GARBAGE_SHARE:
        return suspect
    text = "Its objects are in reference cycles that nothing else refers to."
    figure = share_of("share that is garbage", share, Service.GARBAGE_SHARE)
    return suspect.at_most(Shape.UNCLEAR, "uncollected", text, figure)


def _if_replacing(recording: Recording, suspect: Suspect) -> Suspect:
    """Blocks that take the place of unsampled ones look like a leak, but no total rises."""
    history, trend, series = recording.history, suspect.trend, SiteSeries(suspect.sites)
    if not suspect.sites and suspect.kind in ("native", "python"):
        text = "Only the counters rose, and they may have missed releases that no hook saw."
        return suspect.at_most(Shape.UNCLEAR, "unsampled", text)
    is_exempt = suspect.kind == "thread" or not DOMAINS[suspect.kind].has_counters
    if is_exempt or not suspect.sites or trend.in_steps or is_lost(suspect):
        return suspect
    classes = series.classes_since(trend.measured_from)
    blocks = class_total(history, history.class_blocks, classes)
    amount = class_total(history, history.class_bytes, classes)
    if history.began_late and suspect.kind == "mmap":
        amount, blocks = amount - history.unknown_mapped_bytes, 0 * blocks
    elif history.began_late and any(site.pool for site in suspect.sites):
        amount, blocks = 0 * amount, blocks - history.unknown_pool_blocks
    at = floats(history.iteration)
    grew = at >= min(trend.measured_from, at[-3])
    claims = (blocks, suspect.blocks_per_iteration), (amount, trend.rate)
    if any(rate and floor_rose(at[grew], counter[grew], rate) for counter, rate in claims):
        return suspect
    text = "The exact count of such blocks has not risen with it."
    return suspect.at_most(Shape.UNCLEAR, "turnover", text)


def _if_following_traffic(recording: Recording, suspect: Suspect) -> Suspect:
    """What is released in time rises with each day's traffic, so its level alone proves nothing."""
    is_by_age = any(
        each.rule in ("age", "work") and each.conclusion == "growing"
        for each in suspect.trend.opinions
    )
    if is_by_age or recording.history.seconds[-1] >= Service.CYCLES_SECONDS:
        return suspect
    # One buffer that keeps being enlarged has no ages to go by.
    is_buffer = sum(it.levels.blocks[-1] for it in suspect.sites) <= Steps.MOST_STAIRCASE_BLOCKS
    earlier_high = sum(site.earlier_high for site in suspect.sites)
    is_record = suspect.live[-1] > earlier_high
    if is_record and (suspect.trend.in_steps or (is_buffer and is_bytes(suspect.kind))):
        return suspect
    if suspect.kind in ("fd", "thread") and not suspect.sites:
        return suspect
    text = "Its level rose, but its blocks do not stay for ever."
    return suspect.at_most(Shape.UNCLEAR, "traffic", text)


def _if_filling_as_usual(suspect: Suspect) -> Suspect:
    """A new worker fills its caches as those before it did."""
    usual = Service.USUAL_LEVEL_FACTOR * sum(site.usual_level for site in suspect.sites)
    if not usual or suspect.live[-1] > usual:
        return suspect
    text = "In another process of this service, the same stack stopped at a higher level."
    return suspect.at_most(Shape.UNCLEAR, "usual", text)


def _if_stopped(recording: Recording, suspect: Suspect) -> Suspect:
    """A long span would go on naming a leak for days after its end, or name it a second time."""
    born = np.unique(SiteSeries(suspect.sites).born)
    gaps = np.diff(born[born >= suspect.trend.since])
    if suspect.trend.in_steps or len(gaps) < Age.CONVINCING_EVENTS:
        return suspect
    silence = recording.history.iteration[-1] - born[-1]
    longest = max(Service.SILENCE_FACTOR * gaps.max(), Service.LEAST_SECONDS * TICKS_PER_SECOND)
    if silence <= longest:
        return suspect
    text = "It has kept nothing for far longer than any pause in its growth."
    figure = axis_of(recording).figure("time since it last kept a block", silence, longest)
    return suspect.at_most(Shape.UNCLEAR, "stopped", text, figure)


def least_gain_bytes(seconds: float) -> float:
    """Return how much growth of this length must have gained. Slower growth has to last longer."""
    return float(Service.LEAST_GAIN_BYTES * np.cbrt(max(1, seconds / Service.LEAST_SECONDS)))


def _alarms(recording: Recording, suspects: list[Suspect]) -> Callable[[Suspect], Suspect]:
    """A monitor looks thousands of times a day, so only lasting and notable growth is an alarm."""
    pace = iterations_per_second(recording) if recording.history.iteration[-1] else TICKS_PER_SECOND
    # What was growing when its process was killed or recycled cannot be waited for.
    is_cut_short = recording.was_killed or recording.was_recycled
    least_seconds = Stopping.LEAST_SECONDS if is_cut_short else Service.LEAST_SECONDS

    def seconds_of(suspect: Suspect) -> float:
        end = recording.history.iteration[-1] if suspect.trend.in_steps else suspect.trend.until
        return (end - suspect.trend.since) / pace

    def share_of_least(suspect: Suspect) -> float:
        unit_bytes = 1 if is_bytes(suspect.kind) else Service.BYTES_PER_RESOURCE
        gain = unit_bytes * suspect.trend.rate * pace * (seconds := seconds_of(suspect))
        is_lasting = suspect.trend.shape == Shape.GROWING and seconds >= least_seconds
        return is_lasting * gain / least_gain_bytes(seconds)

    total = sum(map(share_of_least, suspects))

    def review(suspect: Suspect) -> Suspect:
        if total >= 1 and share_of_least(suspect) >= Findings.LEAST_MENTIONED_SHARE:
            return suspect
        return suspect.at_most(
            Shape.UNCLEAR,
            "slight",
            "It has not yet grown for long enough, or by enough, for an alarm.",
            Figure("length of its growth", seconds_of(suspect), least_seconds, "seconds"),
            share_of("gain of all lasting growth, of the least for an alarm", total, 1),
        )

    return review


def _if_filling_free_lists(suspects: list[Suspect]) -> list[Suspect]:
    """Only a full collection empties Python's free lists, so a little growth may be theirs."""
    growing = [it for it in suspects if it.trend.shape == Shape.GROWING and is_bytes(it.kind)]
    gain = sum(it.trend.rate * (it.trend.until - it.trend.since) for it in growing)
    if gain >= Service.LEAST_GAIN_BYTES:
        return suspects
    text = "Python's free lists, which only a full collection empties, can gain this much."
    figure = Figure("gain of all growth", gain, Service.LEAST_GAIN_BYTES, "bytes")
    return [
        each.at_most(Shape.UNCLEAR, "slight", text, figure) if each.kind == "python" else each
        for each in suspects
    ]


def review_growth(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    if not recording.is_live_service:
        return suspects
    objects, is_monitored = _garbage_objects_by_line(recording), recording.is_monitored

    def review(suspect: Suspect) -> Suspect:
        suspect = _if_garbage(recording, suspect, objects)
        if suspect.trend.shape == Shape.GROWING:
            suspect = _if_replacing(recording, suspect)
        if suspect.trend.shape == Shape.GROWING and is_monitored:
            suspect = _if_stopped(recording, _if_filling_as_usual(suspect))
            suspect = _if_following_traffic(recording, suspect)
        return suspect

    reviewed = list(map(review, suspects))
    if is_monitored:
        return list(map(_alarms(recording, reviewed), reviewed))
    return _if_filling_free_lists(reviewed)
