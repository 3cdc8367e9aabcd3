"""Holds the exact totals against what the stacks explain, and bounds all that is left.

A pass needs every total to balance: over the later half of the run, its growth is either put down
to something that has been judged, or is so small that it goes into the bound which the pass states.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..model.domains import CLASSES_OF, CLASSES_PER_DOUBLING, Kind, is_bytes
from ..model.recording import Recording
from ..model.result import Figure, RunResult
from .caches import rarest_visible_beside
from .runtime import OwnMemory
from .shapes.by_level import judge_by_level, lasting
from .shapes.quiet import check_quiet, notable, start_up_of
from .shapes.series import SiteSeries, Suspect, class_total
from .shapes.trend import Floats, Shape, floats, t_quantile
from .thresholds import Sensitivity, Span


@dataclass(frozen=True)
class _Floors:
    """The least of a total in each batch of the run, which leaves out what requests borrow."""

    at: Floats
    level: Floats

    @classmethod
    def of(cls, recording: Recording, total: Floats) -> "_Floors":
        at = floats(recording.history.iteration)
        first = min(int(at.searchsorted(start_up_of(recording))), len(at) - 1)
        batch = np.minimum(
            (at[first:] - at[first]) * Span.BATCHES // max(1, np.ptp(at[first:])), Span.BATCHES - 1
        )
        members = [first + np.flatnonzero(batch == each) for each in np.unique(batch)]
        lowest = [each[np.argmin(total[each])] for each in members]
        return cls(at[lowest], total[lowest])

    @property
    def late_gain(self) -> float:
        """Return how far the last floor is above all of the first half's, beyond their wobble."""
        wobble = (self.level - lasting(self.level, self.level)).max()
        return float(self.level[-1] - self.level[: -(-len(self.level) // 2)].max() - 2 * wobble)

    @property
    def most_late_rate(self) -> float:
        """Return the upper end of the 95% interval of the slope over the later half."""
        late = slice(max(0, min(len(self.at) // 2, len(self.at) - Span.LEAST_CHECKPOINTS)), None)
        at, level = self.at[late] - self.at[late].mean(), self.level[late] - self.level[late].mean()
        if len(at) < Span.LEAST_CHECKPOINTS:
            return float(np.ptp(level) / max(1, np.ptp(at)))
        slope = at @ level / (at @ at)
        error = np.sqrt(np.square(level - slope * at).sum() / (len(at) - 2) / (at @ at))
        return float(max(0, slope) + t_quantile(len(at) - 2) * error)


def judge_total(recording: Recording, kind: Kind, total: Floats, least: float) -> Suspect | None:
    """Return a total's growth if it gained `least` late in the run. That alone proves no leak."""
    if (gain := _Floors.of(recording, total).late_gain) < least:
        return None
    trend = check_quiet(
        recording, kind, judge_by_level(floats(recording.history.iteration), total, total)
    )
    text = "The exact total rose late in the run, by more than any stack explains."
    figure = Figure("gain in the later half", gain, least, "bytes" * is_bytes(kind))
    if trend.shape == Shape.GROWING:
        return Suspect(kind, trend.at_most(Shape.UNCLEAR, "ledger", text, figure), total)
    return Suspect(kind, trend.because("ledger", text, figure), total)


def _classes_of(suspect: Suspect) -> set[int]:
    """Return its size classes. A buffer also passed through those of its last two doublings."""
    classes = suspect.classes | SiteSeries(suspect.sites).classes_since(0)
    passed = 2 * CLASSES_PER_DOUBLING if suspect.trend.in_steps else 0
    return {each - back for each in classes for back in range(passed + 1)}


class Ledger:
    def __init__(
        self, recording: Recording, own: OwnMemory | None, judged: Iterable[Suspect]
    ) -> None:
        """`judged` is the growth that is reported, whose size classes the totals leave out."""
        self._recording, self._own = recording, own
        self._judged = judged = list(judged)
        # The floors of the later half are held against those of the batches just before it.
        history, recent = recording.history, recording.history.iteration[-1] / 3
        late = [it for it in judged if it.trend.shape > Shape.LEVELLED or it.trend.until > recent]
        explained = {each for it in late for each in _classes_of(it)}
        self._totals = {
            kind: class_total(
                history,
                history.class_bytes if is_bytes(kind) else history.class_blocks,
                set(classes) - explained,
            )
            for kind, classes in CLASSES_OF.items()
            # The counters cannot tell a runtime's own blocks from the program's.
            if not (own and kind == "native")
        }

    def unexplained(self) -> Iterator[Suspect]:
        for kind, total in self._totals.items():
            # Growth of mixed sizes leaves some of its classes without a sample.
            same_kind = [each.trend for each in self._judged if each.kind == kind]
            errors = sum(each.high - each.low for each in same_kind if each.shape > Shape.LEVELLED)
            least = notable(kind) + errors * self._recording.history.iteration[-1] / 2
            if found := judge_total(self._recording, kind, total, least):
                yield found

    def _beside_a_runtime(self) -> list[Floats]:
        """Return the runtime's collected heap, and the program's own blocks as samples tell."""
        if not (own := self._own):
            return []
        judged = own.sites | {site.id for each in self._judged for site in each.sites}
        sites = [it for it in self._recording.sites if it.kind == "native" and it.id not in judged]
        sampled = SiteSeries(sites, len(self._recording.history.iteration)).levels[0]
        return [sampled] if own.managed is None else [sampled, own.managed]

    def state_bound(self, run: RunResult, suspects: list[Suspect], pages: list[Floats]) -> None:
        """Give the run its 95% bounds. `pages` become resident with no block to show for it."""
        recording = self._recording
        end, start = recording.history.iteration[-1], start_up_of(recording)
        totals = [total for kind, total in self._totals.items() if is_bytes(kind)]
        # Each is bounded apart, or a fall in one could hide a rise in another.
        lines = [np.sum(totals, axis=0), *pages, *self._beside_a_runtime()]
        rate = sum(_Floors.of(recording, each).most_late_rate for each in lines)
        rate += sum(each.per_iteration for each in run.levelled if each.full_amount is None)
        # A small leak that strikes seldom may have missed the later half.
        slight = set(suspects).difference(self._judged)
        rises = filter(None, (each.trend.rises for each in slight if is_bytes(each.kind)))
        strikes = (each.amount[each.at > start] for each in rises if each.are_kept)
        largest = max((each.max(initial=0) for each in strikes), default=0)
        strike_bytes = np.clip(largest, Sensitivity.SMALLEST_BLOCK_BYTES, notable("native"))
        rate += Sensitivity.EXPECTED_STRIKES * float(strike_bytes) / max(1, end - start)
        # What grew and stopped could be one strike of a leak that is rarer still.
        stops = [each.until_iteration for each in run.levelled if not each.per_iteration]
        quiet = max(1.0, end - max([start, *stops]))
        run.smallest_visible_per_iteration = rate
        beside_caches = [rarest_visible_beside(each, end) for each in suspects]
        run.rarest_visible_every_iterations = min(
            [quiet / Sensitivity.EXPECTED_STRIKES, *beside_caches]
        )
