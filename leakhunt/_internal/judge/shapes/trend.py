"""Defines the terms in which the rules of shape answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ...model.result import Figure, Opinion
from ..thresholds import Span

Floats = NDArray[np.float64]

# Student's t at 97.5%, by degrees of freedom; the last serves for any more.
_T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20)


def floats(values: Sequence[float]) -> Floats:
    return np.array(values, dtype=np.float64)


class Shape(IntEnum):
    """How a series grew. Where two rules differ, the greater shape stands."""

    FLAT = 0
    LEVELLED = 1
    SLOWING = 2
    UNCLEAR = 3
    GROWING = 4


@dataclass(frozen=True)
class Rises:
    """When something grew and by how much, as far as `end`."""

    at: Floats
    amount: Floats
    end: float
    are_kept: bool = False  # nothing of them was given back, so none is noise, however small
    may_be_recycled: bool = False  # free lists scatter such blocks, so a few of them prove nothing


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
    quiet_from: int = 0  # if it only awaits a longer silence, the length that would give one
    rises: Rises | None = None  # of growth that shows no trend, and so may have stopped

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


def steady_level(at: Sequence[float], levels: Sequence[float] | Floats) -> float:
    """Return the median over the last part of a run, or 0 if there are no readings."""
    since = Span.STEADY_FROM_SHARE * at[-1] if at else 0
    late = [level for when, level in zip(at, levels, strict=True) if when >= since]
    return float(np.median(late or [0]))


def batch_edges(start: float, end: float) -> Floats:
    return np.unique(np.round(np.linspace(start, end, Span.BATCHES + 1)))


def t_quantile(degrees_of_freedom: int) -> float:
    return _T_QUANTILES[min(degrees_of_freedom, len(_T_QUANTILES)) - 1]


def margin_of_mean(rates: Floats) -> float:
    """Return half the 95% interval of batches' rates. It suits regular and random leaks."""
    if len(rates) < 2:
        return float(np.abs(rates).sum())
    return t_quantile(len(rates) - 1) * float(rates.std(ddof=1)) / float(np.sqrt(len(rates)))
