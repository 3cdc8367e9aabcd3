"""Decides whether growth that shows no trend has stopped, or is only between two rises.

One rule serves sites, totals and series alike. Silence is held against the gaps seen so far, since
a rare leak is silent nearly all of the time.
"""

import math
from dataclasses import replace

import numpy as np

from ...model.axis import axis_of
from ...model.domains import Kind, is_bytes
from ...model.recording import Recording
from ...model.result import Figure
from ..thresholds import Age, Quiet, Sensitivity, Span, Stopping
from .trend import Floats, Rises, Shape, Trend

RULE = "quiet"


def notable(kind: Kind) -> float:
    return Quiet.NOTABLE_BYTES if is_bytes(kind) else Quiet.NOTABLE_RESOURCES


def start_up_of(recording: Recording) -> float:
    """Return the iteration up to which growth is start-up's, and is not reported."""
    at = recording.history.iteration
    # Among many processes, one may wait long for a core before its first checkpoint.
    return max(at[0], recording.warmup_iterations or Span.START_UP_SHARE * at[-1])


def bursts_of(at: Floats) -> Floats:
    """Return when each burst began if the events come in bursts, or else the events."""
    gaps = np.diff(at)
    if len(gaps) < 2:
        return at
    long = gaps > gaps.max() / Age.BURST_GAP_FACTOR
    is_brief = gaps[~long].sum() <= Age.MOST_BURST_TIME_SHARE * gaps.sum()
    if not is_brief or long.mean() > Age.MOST_BURST_START_SHARE:
        return at
    return np.concatenate([at[:1], at[1:][long]])


def _round_of(recording: Recording) -> float:
    """Return how many of this process's iterations it takes to send every input once."""
    work = recording.work
    return work.cycle * recording.history.iteration[-1] / work.done if work and work.done else 0.0


def cycle_of(recording: Recording) -> float:
    """Return after how many iterations the same inputs come again, or 0 if workers share them."""
    return 0.0 if recording.workers > 1 else _round_of(recording)


def _silence_needed(recording: Recording, at: Floats, earlier_rises: int, end: float) -> float:
    # Growth that followed from some inputs has stopped only once they have been sent again.
    one_round = _round_of(recording)
    is_one_step = at[-1] - at[0] <= Span.LEAST_QUIET_SHARE * end
    if is_one_step and not recording.is_open_ended:
        return one_round  # it is far more often a lazy start than a leak; the bound allows for it
    # The wait for the first rise is a gap too.
    gaps = np.diff(at, prepend=0 if recording.is_open_ended else at[0])
    needs = [Quiet.SILENCE_FACTOR * gaps.max(), Span.LEAST_QUIET_SHARE * end, one_round]
    if recording.is_open_ended and (strikes := bursts_of(np.append(0, at))[1:]).size > 1:
        # A steady leak's n strikes all fall in the first part x of a run with a chance of x ** n.
        count = (earlier_rises + len(at)) / (at >= strikes[-1]).sum()
        needs.append(at[-1] * (Quiet.MOST_CHANCE ** (-1 / max(Quiet.LEAST_STRIKES, count)) - 1))
    return float(max(needs))


def is_young(recording: Recording) -> bool:
    """Say whether leakhunt chooses the length, and can still afford to wait on a slight sign."""
    history = recording.history
    first_looks = min(
        history.seconds[-1] / Stopping.LEAST_SECONDS,
        history.iteration[-1] / Stopping.LEAST_ITERATIONS,
    )
    return recording.is_open_ended and first_looks < Quiet.YOUNG_FIRST_LOOKS


def _recurs(recording: Recording, at: Floats, may_be_recycled: bool) -> bool:
    """Say whether rises are too many for the stragglers that any clean program has."""
    # One burst is most often a lazy start. It matters if there is time to wait, or inputs to blame.
    is_wary = recording.is_open_ended or cycle_of(recording) > 1
    if (len(at) if is_wary else len(bursts_of(np.append(0, at))) - 1) >= Age.DOUBTFUL_EVENTS:
        return True
    # A leak that struck twice before the first look soon has that many, so the wait is limited.
    return is_young(recording) and len(at) >= Quiet.LEAST_STRIKES and not may_be_recycled


def _that_matter(recording: Recording, kind: Kind, rises: Rises) -> Floats:
    """Return the times of the rises after start-up, less the slightest, which the bound covers."""
    is_late = rises.at > start_up_of(recording)
    at, amount = rises.at[is_late], rises.amount[is_late]
    if rises.are_kept and _recurs(recording, at, rises.may_be_recycled):
        return at  # what keeps leaving something behind matters, however little that is
    if amount.sum() < notable(kind):
        return at[:0]
    slightest_first = np.lexsort((-at, amount))
    is_slight = np.cumsum(amount[slightest_first]) < min(notable(kind), amount.sum() / 4)
    return np.sort(at[slightest_first[~is_slight]])


def check_quiet(recording: Recording, kind: Kind, trend: Trend) -> Trend:
    """Leave growth open until it has been quiet for long enough."""
    if trend.shape != Shape.LEVELLED or not (rises := trend.rises):
        return trend
    at = _that_matter(recording, kind, rises)
    # Noise may set a last record, which must not be given as the end of the growth.
    if len(rises.at) and trend.until > (1 - Span.LEAST_QUIET_SHARE) * rises.end:
        trend = replace(trend, until=min(trend.until, float((at if len(at) else rises.at)[-1])))
    if not len(at):
        return trend
    start, end = start_up_of(recording), rises.end
    needed = _silence_needed(recording, at, int((rises.at <= start).sum()), end)
    figures = (
        Figure("times that it grew after start-up", len(at)),
        axis_of(recording).figure("silence since the last", end - at[-1], needed),
    )
    if end - at[-1] >= needed:
        return trend.because(RULE, "It has been quiet for long enough.", *figures)
    amounts = rises.amount[rises.at > start]
    rate = float(amounts.sum() / max(1, end - start))
    high = rate + Sensitivity.EXPECTED_STRIKES * float(amounts.max() / max(1, end - start))
    waiting = replace(trend, shape=Shape.UNCLEAR, rate=rate, high=high, measured_from=start)
    waiting = replace(waiting, until=float(at[-1]), quiet_from=math.ceil(at[-1] + needed))
    return waiting.because(RULE, "It has not been quiet for long enough to be over.", *figures)
