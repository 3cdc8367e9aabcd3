"""Corrects the rate that a leak's samples give, by what the exact total gained.

Where sizes vary widely, a few large blocks decide the rate, and sampling catches or misses them by
chance. The total has every one of them, but also whatever else was allocated. Each of the two is
trusted in inverse proportion to its variance.
"""

from dataclasses import replace

import numpy as np

from ...model.domains import is_bytes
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


def correct_rate(history: History, suspect: Suspect, suspects: list[Suspect]) -> Suspect:
    """`suspects` is all that grew, whose gains are taken out of the total."""
    trend = suspect.trend
    if trend.shape != Shape.GROWING or trend.in_steps or not is_bytes(suspect.kind):
        return suspect
    at = floats(history.iteration)
    first = max(0, int(at.searchsorted(trend.measured_from, "right")) - 1)
    claimed = trend.rate * float(at[-1] - at[first])
    if not claimed or not (variance := SiteSeries(suspect.sites).sampling_variance(at[first])):
        return suspect
    others = [each for each in suspects if each.kind == suspect.kind and each is not suspect]
    total = exact_total(history, suspect.kind)[first:] / _rounding_factor(history, suspect)
    rest = total - sum(each.live[first:] for each in others)
    share = float(rest[-1] - rest[0]) / claimed
    if not Counters.LEAST_CONFIRMED_SHARE < share < 1 / Counters.LEAST_CONFIRMED_SHARE:
        return suspect  # chance does not explain so large a difference, so something else does
    wobble = float((np.maximum.accumulate(rest) - rest).max())
    noise = wobble**2 + (Counters.ROUNDING_ERROR_SHARE * float(np.ptp(total))) ** 2
    noise += sum(SiteSeries(each.sites).sampling_variance(at[first]) for each in others)
    factor = 1 + (share - 1) * variance / (variance + noise)
    if abs(factor - 1) <= Counters.ROUNDING_ERROR_SHARE:
        return suspect
    text = "Its samples give a rough rate, which the exact total corrects."
    figure = share_of("gain of the total, of what the samples claim", share)
    return replace(suspect, trend=corrected_by(trend, factor, text, figure))
