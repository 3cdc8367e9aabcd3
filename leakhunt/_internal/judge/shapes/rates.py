"""Corrects the rate that a leak's samples give, by what the exact total gained.

Where sizes vary widely, a few large blocks decide the rate, and sampling catches or misses them by
chance. The total has every one of them, but also whatever else was allocated. Each of the two is
trusted in inverse proportion to its variance.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...model.domains import Kind, is_bytes
from ...model.recording import History
from ...model.result import Figure
from ..thresholds import Counters
from .series import SiteSeries, Suspect, exact_total
from .trend import Shape, Trend, floats, share_of


def _rounding_factor(history: History, suspect: Suspect) -> float:
    """Return the bytes that the allocator gave for each byte that was asked for."""
    asked = given = 0.0
    for survivors in (site.survivors for site in suspect.sites):
        classes = survivors.size_class
        for amount, weight, size_class in zip(
            survivors.amount, survivors.weight, classes, strict=True
        ):
            if blocks := history.class_blocks.get(size_class, [0])[-1]:
                asked += weight * amount
                given += weight * history.class_bytes[size_class][-1] / blocks
    return max(1.0, given / asked) if asked else 1.0


def corrected_by(trend: Trend, factor: float, text: str, figure: Figure) -> Trend:
    corrected = trend.scaled(factor).because("counters", text, figure)
    return replace(
        corrected,
        # The interval only widens, since the samples alone gave a valid one.
        low=min(trend.low, corrected.low),
        high=max(trend.high, corrected.high),
        opinions=(*trend.opinions, corrected.opinions[0]),  # the first must still be the shape's
    )


class _Together:
    """All that grew of one kind."""

    def __init__(self, history: History, kind: Kind, suspects: list[Suspect]) -> None:
        of_kind = [each for each in suspects if each.kind == kind]
        self.exact_total = exact_total(history, kind)
        self.live = sum((each.live for each in of_kind), 0 * self.exact_total)
        self.series = SiteSeries([site for each in of_kind for site in each.sites])


def correct_rates(
    history: History, suspects: list[Suspect], kinds: Collection[Kind]
) -> list[Suspect]:
    """Correct those of these kinds. What the others gained is taken out of the total."""
    present = {each.kind for each in suspects}.intersection(kinds)
    together = {kind: _Together(history, kind, suspects) for kind in present}
    return [
        _correct_rate(history, each, together[each.kind]) if each.kind in together else each
        for each in suspects
    ]


def _correct_rate(history: History, suspect: Suspect, together: _Together) -> Suspect:
    trend = suspect.trend
    if trend.shape != Shape.GROWING or trend.in_steps or not is_bytes(suspect.kind):
        return suspect
    at = floats(history.iteration)
    first = max(0, int(at.searchsorted(trend.measured_from, "right")) - 1)
    claimed = trend.rate * float(at[-1] - at[first])
    if not claimed or not (variance := SiteSeries(suspect.sites).sampling_variance(at[first])):
        return suspect
    total = together.exact_total[first:] / _rounding_factor(history, suspect)
    rest = total - (together.live - suspect.live)[first:]
    share = float(rest[-1] - rest[0]) / claimed
    if not Counters.LEAST_CONFIRMED_SHARE < share < 1 / Counters.LEAST_CONFIRMED_SHARE:
        return suspect  # chance does not explain so large a difference, so something else does
    wobble = float((np.maximum.accumulate(rest) - rest).max())
    noise = wobble**2 + (Counters.ROUNDING_ERROR_SHARE * float(np.ptp(total))) ** 2
    noise += max(0.0, together.series.sampling_variance(at[first]) - variance)
    factor = 1 + (share - 1) * variance / (variance + noise)
    if abs(factor - 1) <= Counters.ROUNDING_ERROR_SHARE:
        return suspect
    text = "Its samples give a rough rate, which the exact total corrects."
    figure = share_of("gain of the total, of what the samples claim", share)
    return replace(suspect, trend=corrected_by(trend, factor, text, figure))
