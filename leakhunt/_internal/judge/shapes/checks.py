"""Checks growth that a shape rule found against other evidence, which can overrule it."""

from collections.abc import Iterable

import numpy as np

from ...model.axis import counts_for_itself
from ...model.domains import is_bytes
from ...model.recording import History, Recording
from ...model.result import Figure
from ..thresholds import Counters, Sites
from .series import SiteSeries, Suspect, class_total, exact_total, is_recycled, stack_of
from .trend import FLAT, Floats, Shape, Trend, floats


def _thirds(at: Floats, counter: Floats, claimed_rate: float) -> tuple[Floats, Floats, float]:
    """Return the counter's first and last thirds, and the gain that is claimed between them."""
    (first_at, _, last_at), (first, _, last) = np.array_split(at, 3), np.array_split(counter, 3)
    return first, last, claimed_rate * float(last_at.mean() - first_at.mean())


def _is_surely_level(at: Floats, counter: Floats, claimed_rate: float) -> bool:
    """Say whether neither floor nor peaks moved, though the claimed gain would show."""
    first, last, claimed = _thirds(at, counter, claimed_rate)
    moved = max(abs(last.min() - first.min()), abs(last.max() - first.max()))
    return bool(
        moved < Counters.LEAST_CONFIRMED_SHARE * claimed
        and np.ptp(last) < Counters.MOST_WOBBLE_FACTOR * claimed
    )


def floor_rose(at: Floats, counter: Floats, claimed_rate: float) -> bool:
    first, last, claimed = _thirds(at, counter, claimed_rate)
    return bool(last.min() - first.min() >= Counters.LEAST_CONFIRMED_SHARE * claimed)


def _stands_still_in_most_windows(at: Floats, counter: Floats, series: SiteSeries) -> bool:
    """Check each window apart, so that an unrelated step confirms nothing."""
    samples = np.histogram(series.born + 0.5, at)[0]
    claimed = np.histogram(series.born + 0.5, at, weights=series.weight)[0]
    telling = (samples >= Counters.LEAST_WINDOW_SAMPLES) & (not series.oldest_death)
    still = np.abs(np.diff(counter)) < Counters.LEAST_CONFIRMED_SHARE * claimed
    is_enough = telling.sum() >= Counters.LEAST_TELLING_WINDOWS
    return bool(is_enough and still[telling].mean() > Counters.STILL_SHARE)


def check_by_counters(
    history: History, series: SiteSeries, trend: Trend, blocks_per_iteration: float, is_shared: bool
) -> Trend:
    """Overrule growth that the exact counters deny, as when a pool moves between sites.

    `is_shared` says that a runtime uses the heap too, so that a fall in its total means nothing.
    """
    every_at = floats(history.iteration)
    stretch = (every_at >= trend.measured_from) & (every_at <= trend.until)
    if series.kind == "thread" or trend.in_steps or stretch.sum() < Counters.LEAST_CHECKPOINTS:
        return trend
    at = every_at[stretch]
    classes = series.classes_since(trend.measured_from)
    blocks = class_total(history, history.class_blocks, classes)[stretch]
    total = exact_total(history, series.kind)[stretch]
    # A few large blocks are lost in the count of a busy class of small ones, but not in its bytes.
    have_bytes_risen = floor_rose(
        at, class_total(history, history.class_bytes, classes)[stretch], trend.rate
    )
    # Where the probe came late, the release of older blocks can cancel a leak in any counter.
    if history.began_late and (not series.oldest_death or have_bytes_risen):
        return trend
    if (
        (_is_surely_level(at, blocks, blocks_per_iteration) and not have_bytes_risen)
        or _is_surely_level(at, total, trend.rate)
        or _stands_still_in_most_windows(at, blocks, series)
        or (is_recycled(series.sites) and not floor_rose(at, blocks, blocks_per_iteration))
    ):
        # Where its own blocks come and go, it is a cache that has filled.
        full = Trend(Shape.LEVELLED, until=trend.measured_from, opinions=trend.opinions)
        least = Counters.LEAST_CONFIRMED_SHARE * blocks_per_iteration * float(np.ptp(at))
        gain = Figure("blocks gained in its size classes", blocks[-1] - blocks[0], least)
        text = "The exact counters do not show the growth that its samples claim."
        return full.because("counters", text, gain) if series.oldest_death else FLAT
    # While the heap as a whole surely shrinks, this may be what is taking the other's place.
    first, _, last = np.array_split(total, 3)
    least_fall = Counters.LEAST_CONFIRMED_SHARE * trend.rate * np.ptp(at)
    if is_shared or last.max() >= first.min() - least_fall:
        return trend
    fall = Figure("fall of the total", first.min() - last.max(), least_fall)
    text = "The exact total is shrinking, so this may only be taking the place of something else."
    return trend.at_most(Shape.UNCLEAR, "counters", text, fall)


def is_confirmed(history: History, series: SiteSeries, trend: Trend) -> bool:
    """Say whether the floor of its size classes rose as much as a few samples claim."""
    at = floats(history.iteration)
    counts = history.class_bytes if is_bytes(series.kind) else history.class_blocks
    first = max(0, int(at.searchsorted(trend.measured_from, "right")) - 1)
    after = min(len(at) - 1, int(at.searchsorted(trend.until, "right")))

    def gain_of(classes: Iterable[int]) -> float:
        counter = class_total(history, counts, classes)
        return float(counter[after:].min() - counter[first : max(after, first + 1)].min())

    classes = series.classes_since(0)
    gain = gain_of(classes)
    if trend.quiet_from:  # a wait costs little, so an unrelated fall in one class must not end it
        gain = max(gain, sum(max(0.0, gain_of([each])) for each in classes))
    claimed = trend.rate * (at[-1] - at[first])
    # A pool reserves far more than it uses, and is judged by what is resident in it.
    is_reserve = series.kind == "mmap" and trend.quiet_from and claimed > max(history.rss)
    return bool(gain >= Counters.LEAST_CONFIRMED_SHARE * claimed and not is_reserve)


def _is_scattered(recording: Recording, suspect: Suspect) -> bool:
    """Say whether it is only a sum, which no one stack or line of the user's accounts for."""
    if len(suspect.sites) == 1:
        return False
    stacks = [stack_of(recording, site) for site in suspect.sites]
    lines = {next((frame for frame in reversed(stack) if frame.own), None) for stack in stacks}
    bodies = {frame.file for stack in stacks for frame in stack if frame.function == "<module>"}
    return len(lines) != 1 or None in lines or len(bodies) > Sites.MOST_MODULE_BODIES


def iterations_to_trust(recording: Recording) -> int:
    """Return the length from which scattered growth counts: 0 if the work is repeated."""
    history = recording.history
    if counts_for_itself(recording.counted_by) or recording.workers > 1 or not history.seconds[-1]:
        return 0
    return round(history.iteration[-1] * Sites.LEAST_SCATTERED_SECONDS / history.seconds[-1])


def check_by_repetition(recording: Recording, suspect: Suspect) -> Suspect:
    """Doubt weak signs of growth in a process that is not known to repeat its work.

    It may be importing, or moving from one job to another. Each thing that it does for the first
    time leaves a little behind, and for a while that adds up to a steady rise.
    """
    trend = suspect.trend
    if (
        counts_for_itself(recording.counted_by)
        or trend.shape != Shape.GROWING
        or trend.in_steps
        or suspect.kind not in ("native", "python")
    ):
        return suspect
    if trend.low <= 0:
        text = "Its process is not known to repeat its work, and its rate may be zero."
        return suspect.at_most(Shape.UNCLEAR, "repetition", text)
    is_young = recording.history.iteration[-1] < iterations_to_trust(recording)
    if not (is_young and _is_scattered(recording, suspect)):
        return suspect
    age = Figure("length", recording.history.seconds[-1], Sites.LEAST_SCATTERED_SECONDS, "seconds")
    text = "It is scattered over many lines of a young process, which may still be starting."
    return suspect.at_most(Shape.UNCLEAR, "repetition", text, age)
