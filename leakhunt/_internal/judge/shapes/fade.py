"""Decides whether growth that is slowing has slowed enough to be cleared."""

import numpy as np

from ...model.domains import is_bytes
from ...model.recording import Recording
from ...model.result import Figure
from ..thresholds import Plateau, Quiet, Sensitivity
from .quiet import start_up_of
from .series import Suspect
from .trend import Floats, Shape, Trend, share_of


def _bend(recording: Recording, suspect: Suspect, at: Floats | None = None) -> float:
    """Return the present rate over the mean since start-up: 1 for a leak, 0 for a full cache."""
    start, iterations = start_up_of(recording), recording.history.iteration
    grown = suspect.live[-1] - np.interp(start, iterations if at is None else at, suspect.live)
    return float(suspect.trend.rate * (iterations[-1] - start) / grown) if grown > 0 else 0.0


def judge_fade(recording: Recording, suspect: Suspect, at: Floats | None = None) -> Trend:
    """Call slowing growth levelled if twice the run would add little to it.

    `at` says when its levels were read, if that was not at the checkpoints.
    """
    if suspect.trend.shape != Shape.SLOWING:
        return suspect.trend
    bend, added = (
        _bend(recording, suspect, at),
        suspect.trend.rate * recording.history.iteration[-1],
    )
    is_count = not is_bytes(suspect.kind)
    negligible = Quiet.NOTABLE_RESOURCES if is_count else Plateau.NEGLIGIBLE_BYTES
    most_bend = Plateau.BENT_SHARE if added < negligible else Plateau.SETTLED_SHARE
    figures = (
        share_of("present pace, of its mean", bend, most_bend),
        Figure("what twice the run would add", added, negligible, "" if is_count else "bytes"),
    )
    if bend < most_bend:
        return suspect.trend.at_most(Shape.LEVELLED, "fade", "It has nearly stopped.", *figures)
    return suspect.trend.because("fade", "It has not yet slowed enough to be cleared.", *figures)


def settling_length(recording: Recording, suspect: Suspect) -> float:
    """Estimate the length that would settle it, taking a fade for a cache of random keys."""
    iterations = recording.history.iteration[-1]
    least, most = Plateau.SETTLE_FACTORS
    if suspect.trend.shape != Shape.SLOWING:
        return max(suspect.trend.quiet_from, Sensitivity.LONGER_FACTOR * iterations)
    filled = np.geomspace(0.01, 10, 200)  # the run's length, in units of the cache's size
    bends = filled / np.expm1(filled)
    bend = _bend(recording, suspect)
    now, settled = np.interp([-bend, -Plateau.SETTLED_SHARE / 2], -bends, filled)
    return iterations * float(np.clip(settled / now, least, most))
