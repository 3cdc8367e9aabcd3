"""Explains RSS: its parts at each checkpoint, its peak, and growth that no live block explains."""

from dataclasses import replace

import numpy as np

from ..model.domains import PYTHON_SMALL_CLASSES
from ..model.recording import History, Recording
from ..model.result import Figure, Finding, Growth, RunResult
from ..model.units import format_size
from .ledger import judge_total
from .plateaus import growth_of
from .runtime import OwnMemory
from .shapes.by_level import judge_by_level
from .shapes.quiet import check_quiet, notable
from .shapes.series import (
    class_total,
    exact_total,
    native_heap,
)
from .shapes.trend import Floats, Shape, floats, steady_level
from .thresholds import Counters, Plateau, Rss, Span

IN_OWN_MAPPINGS = "inside a library's own mappings"


def split_rss(history: History) -> dict[str, Floats]:
    """Return each field of `Memory` at each checkpoint. They add up to RSS."""
    anonymous = floats(history.rss_anonymous)
    left = anonymous.copy()

    def claim(wanted: Floats) -> Floats:
        """Grant a part no more than is left, since a live block may never have become resident."""
        granted: Floats = np.clip(wanted, 0, left)
        left[:] -= granted
        return granted

    python, native = exact_total(history, "python"), native_heap(history)
    small_objects = class_total(history, history.class_bytes, PYTHON_SMALL_CLASSES)
    parts = {
        "stacks": claim(floats(history.stacks_resident)),
        "mappings": claim(floats(history.mappings_resident)),
        "python_heap": claim(python),
        "native_heap": claim(native),
        "files": floats(history.rss) - anonymous,
    }
    slack = claim(floats(history.pymalloc_pools) - small_objects)
    held = floats(history.allocator_held)
    # Without the allocator's own figure, whatever appeared after the first reading is its.
    beyond_live = np.where(held >= 0, held - native - (python - small_objects), left - left[0])
    if history.began_late:  # it holds older blocks too, and older mappings may be filling
        beyond_live = np.where(held >= 0, beyond_live - beyond_live[0], 0)
    slack += claim(beyond_live)
    # Reading the figure can be slow, so it may be stale. What the next reading explains is slack.
    fresh = np.union1d(np.flatnonzero(np.diff(held)) + 1, [0, len(held) - 1])
    following = fresh[fresh.searchsorted(np.arange(len(held)))]
    slack += claim(np.minimum(left - left[following], held[following] - held))
    return parts | {"allocator_slack": slack, "unexplained": left}


def _fragmentation_bytes(history: History, parts: dict[str, Floats], expected_bytes: float) -> int:
    """Return the slack that the allocator gained if it is far too much, or else 0."""
    slack = parts["allocator_slack"]
    gained = steady_level(history.iteration, slack) - float(slack[0]) - expected_bytes
    live = steady_level(history.iteration, parts["python_heap"] + parts["native_heap"])
    least = max(Rss.LEAST_FRAGMENTATION_BYTES, Rss.LEAST_FRAGMENTATION_SHARE * live)
    return int(gained) if gained >= least else 0


def pooled_bytes(history: History, own: OwnMemory | None) -> Floats:
    """Return what is resident in the mappings that libraries keep as private pools."""
    return np.maximum(0, floats(history.mappings_resident) - (own.mapped if own else 0))


def filled_pages(history: History, own: OwnMemory | None) -> list[Floats]:
    """Return what is resident in pools, and in heap blocks that were reserved and not touched."""
    reserved = native_heap(history) + exact_total(history, "python")
    parts = split_rss(history)
    untouched = reserved - parts["native_heap"] - parts["python_heap"]
    return [pooled_bytes(history, own), -untouched]


def _unseen_growth(recording: Recording, parts: dict[str, Floats], pooled: Floats) -> Growth | None:
    """Return RSS that rose where the probe sees no blocks, with a rate of 0 if it stopped."""
    at = floats(recording.history.iteration)

    def gain(series: Floats) -> float:
        return float(series[-1] - np.interp(Span.START_UP_SHARE * at[-1], at, series))

    unseen = pooled + parts["unexplained"]
    least = max(Rss.LEAST_UNSEEN_GROWTH_BYTES, gain(parts["allocator_slack"]))
    if gain(unseen) >= least:
        # These three are told apart only now and then, so only their sum is smooth.
        together = unseen + parts["allocator_slack"]
        trend = check_quiet(recording, "mmap", judge_by_level(at, together, together))
    elif in_pools := judge_total(recording, "mmap", pooled, least := Plateau.NEGLIGIBLE_BYTES):
        unseen, trend = pooled, in_pools.trend
    else:
        return None
    where = "outside every heap and mapping that the probe can see"
    if 2 * gain(pooled) > gain(unseen):
        where = IN_OWN_MAPPINGS
    is_open = trend.shape > Shape.LEVELLED and trend.rate > 0
    shape, rate = (Shape.UNCLEAR, trend.rate) if is_open else (Shape.LEVELLED, 0.0)
    trend = replace(trend, shape=shape, rate=rate).because(
        "resident",
        "RSS rose where the probe sees no blocks. RSS alone never proves a leak.",
        Figure("gain after start-up", gain(unseen), least, "bytes"),
    )
    course = "is still growing" if is_open else "levelled off"
    return growth_of("mmap", gain(unseen), trend, f"{course} {where}")


def _is_explained(unseen: Growth, run: RunResult) -> bool:
    """Say whether growth of RSS outside the probe's sight may follow from what was found."""
    others: list[Finding | Growth] = [*run.findings, *run.undecided]
    others += [each for each in run.levelled if each.full_amount]
    most = Rss.UNSEEN_BESIDE_LEAK_FACTOR * sum(each.per_iteration for each in others)
    maps_memory = any(each.kind in ("mmap", "thread") for each in others)
    return bool(others) and (maps_memory or unseen.per_iteration <= most)


def _leave_out_untouched(history: History, slack_bytes: float, run: RunResult) -> None:
    """Count no more of what has stopped than can be resident. A pool reserves far more."""
    for growth in run.levelled.copy():
        # It may have filled what the allocator already held.
        most = max(history.rss) - history.rss[0] + (slack_bytes if growth.kind != "mmap" else 0)
        is_touched = growth.amount <= most * Counters.MOST_WOBBLE_FACTOR or not growth.sites
        if is_touched or growth.kind not in ("native", "python", "mmap") or growth.full_amount:
            continue
        growth.reason += (
            f", and is only the part that is in use of {format_size(growth.amount)} that was "
            "reserved"
        )
        growth.amount = int(most)
        if most < notable(growth.kind):
            run.levelled.remove(growth)


def add_resident_growth(recording: Recording, own: OwnMemory | None, run: RunResult) -> None:
    """Add to the run the slack and the other growth of RSS that live blocks do not explain."""
    history = recording.history
    parts = split_rss(history)
    run.fragmentation_bytes = _fragmentation_bytes(history, parts, own.slack_bytes if own else 0)
    _leave_out_untouched(history, float(parts["allocator_slack"][0]), run)
    unseen = _unseen_growth(recording, parts, pooled_bytes(history, own))
    if not unseen or _is_explained(unseen, run):
        return
    if unseen.per_iteration:
        run.undecided.append(unseen)
    elif not any(each.kind == "mmap" for each in run.levelled):
        run.levelled.append(unseen)
