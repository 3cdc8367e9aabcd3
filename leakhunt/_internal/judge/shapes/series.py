"""Gives a recording's numbers as arrays, and the terms in which the shape rules answer."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from leakhunt._internal.judge.thresholds import Span
from leakhunt._internal.model.domains import CLASSES_OF, Kind, is_bytes
from leakhunt._internal.model.recording import Frame, History, Inspection, Recording, Site
from leakhunt._internal.model.result import Figure, Opinion, Place

Floats = NDArray[np.float64]


# Student's t at 97.5%, by degrees of freedom; the last serves for any more.
_T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20)
# The user's own lines in a stack, outermost first.
Route = tuple[tuple[str | None, int | None], ...]


class Shape(IntEnum):
    """How a series grew. Where two rules differ, the greater shape stands."""

    FLAT = 0
    LEVELLED = 1
    SLOWING = 2
    UNCLEAR = 3
    GROWING = 4


@dataclass(frozen=True)
class Trend:
    shape: Shape
    rate: float = 0.0  # per iteration, at present
    low: float = 0.0
    high: float = 0.0
    since: float = 0.0  # the iterations between which it grew
    until: float = 0.0
    measured_from: float = 0.0  # where the stretch that gives the rate begins
    in_steps: bool = False  # a few blocks that are replaced by larger ones
    step_factor: float = 1.0  # each step's height over the one before
    opinions: tuple[Opinion, ...] = ()  # the first decided the shape

    def because(self, rule: str, text: str, *figures: Figure) -> "Trend":
        """Record which rule gave this trend its shape, and on which figures."""
        opinion = Opinion(rule, "shape", self.shape.name.lower(), text, figures=list(figures))
        return replace(self, opinions=(opinion, *self.opinions))

    def at_most(self, shape: Shape, rule: str, text: str, *figures: Figure) -> "Trend":
        """Overrule a graver shape with this one."""
        if self.shape <= shape:
            return self
        return replace(self, shape=shape).because(rule, text, *figures)

    def scaled(self, factor: float) -> "Trend":
        return replace(
            self, rate=self.rate * factor, low=self.low * factor, high=self.high * factor
        )


FLAT = Trend(Shape.FLAT)


def gravest(trends: Sequence[Trend]) -> Trend:
    """Return the first of the gravest trends, with the others' opinions after its own."""
    chosen = max(trends, key=lambda each: each.shape)
    others = (opinion for each in trends if each is not chosen for opinion in each.opinions)
    return replace(chosen, opinions=(*chosen.opinions, *others))


def share_of(name: str, share: float, threshold: float | None = None) -> Figure:
    return Figure(name, share, threshold, "share")


def batch_edges(start: float, end: float) -> Floats:
    return np.unique(np.round(np.linspace(start, end, Span.BATCHES + 1)))


def margin_of_mean(rates: Floats) -> float:
    """Return half the 95% interval of batches' rates. It suits regular and random leaks."""
    if len(rates) < 2:
        return float(np.abs(rates).sum())
    quantile = _T_QUANTILES[min(len(rates) - 1, len(_T_QUANTILES)) - 1]
    return quantile * float(rates.std(ddof=1)) / float(np.sqrt(len(rates)))


@dataclass(frozen=True)
class Suspect:
    """Something that grew. If it has no sites, only the exact counters saw it."""

    kind: Kind
    trend: Trend
    sites: tuple[Site, ...]
    live: Floats  # at each checkpoint
    blocks_per_iteration: float
    classes: frozenset[int]
    is_fixed_table: bool = False  # it may still be filling, but it has an end
    is_array: bool = False  # of a type that grows only when Python code replaces it

    @property
    def inspections(self) -> list[Inspection]:
        return [site.inspection for site in self.sites if site.inspection]

    def at_most(self, shape: Shape, rule: str, text: str, *figures: Figure) -> "Suspect":
        return replace(self, trend=self.trend.at_most(shape, rule, text, *figures))


def floats(values: Sequence[float]) -> Floats:
    return np.array(values, dtype=np.float64)


def class_total(history: History, counts: dict[int, list[int]], classes: Iterable[int]) -> Floats:
    total = np.zeros(len(history.iteration))
    for size_class in classes:
        if size_class in counts:
            total += counts[size_class]
    return total


def exact_total(history: History, kind: Kind) -> Floats:
    """Return the exact counters' bytes, or their number of descriptors or threads."""
    counts = history.class_bytes if is_bytes(kind) else history.class_blocks
    return class_total(history, counts, CLASSES_OF[kind])


def stack_of(recording: Recording, site: Site) -> list[Frame]:
    retraced = site.inspection.retraced_stack if site.inspection else []
    return [recording.frames[index] for index in retraced or site.stack]


def stage_of(site: Site) -> str | None:
    retraced = site.inspection and site.inspection.retraced_stack
    return site.inspection.retraced_stage if site.inspection and retraced else site.stage


def is_recycled(sites: Iterable[Site]) -> bool:
    """Say whether the blocks come from a free list, so that age and stack prove little."""
    return any(site.inspection.is_recycled for site in sites if site.inspection)


def route_of(recording: Recording, site: Site) -> Route:
    """Return the user's lines in a stack, or else its Python lines, or its outermost function."""
    stack = stack_of(recording, site)
    own = tuple((frame.file or frame.function, frame.line) for frame in stack if frame.own)
    python = tuple((frame.file, frame.line) for frame in stack if frame.library is None)
    return own or python or tuple((frame.function, None) for frame in stack[:1])


def place_in(recording: Recording, stack: list[Frame]) -> Place | None:
    for frame in reversed(stack):
        if frame.own and frame.file and frame.line:
            source = recording.sources.get(frame.file, {}).get(frame.line)
            return Place(frame.file, frame.line, frame.function, source and source.strip())
    return None


class SiteSeries:
    def __init__(self, sites: Sequence[Site], checkpoints: int) -> None:
        self.sites = sites
        self.kind = sites[0].kind
        self._checkpoints = checkpoints
        self.born = floats([at for site in sites for at in site.survivors.iteration])
        self.weight = floats([each for site in sites for each in site.survivors.weight])
        self.amount = floats([each for site in sites for each in site.survivors.amount])
        self.oldest_death = max(site.oldest_death_iterations for site in sites)

    @functools.cached_property
    def levels(self) -> tuple[Floats, Floats, Floats]:
        """Return, by checkpoint, the live amount, its blocks, and its floor since the last."""
        live, blocks, floor = np.zeros((3, self._checkpoints))
        for site in self.sites:
            levels = site.levels
            latest = np.searchsorted(levels.checkpoint, np.arange(self._checkpoints), "right")
            site_live = floats([0, *levels.live])[latest]
            live += site_live
            blocks += floats([0, *levels.blocks])[latest]
            site_live[levels.checkpoint] = levels.floor
            floor += site_live
        return live, blocks, floor

    def steps(self, at: Floats) -> tuple[Floats, Floats]:
        """Return the iteration at which the level reached each new high, and that level."""
        live = self.levels[0]
        exact = np.full(self._checkpoints, -1.0)
        for site in self.sites:
            index = site.levels.checkpoint
            exact[index] = np.maximum(exact[index], site.levels.high_iteration)
        risen = 1 + np.flatnonzero(live[1:] > np.maximum.accumulate(live)[:-1])
        return np.where(exact[risen] >= at[risen - 1], exact[risen], at[risen]), live[risen]

    def classes_since(self, iteration: float) -> set[int]:
        return {
            size_class
            for site in self.sites
            for at, size_class in zip(
                site.survivors.iteration, site.survivors.size_class, strict=True
            )
            if at >= iteration
        }
