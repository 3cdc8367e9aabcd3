"""Counts a recording by the requests that its framework served, where it was made by the clock.

The probe keeps to the clock under another's traffic, since a leak need not wait for a request. It
notes the count of requests at each checkpoint, and moments between two are placed in proportion.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from ..model.recording import History, Levels, Recording, Site
from ..model.series import Series
from .shapes.series import SiteSeries
from .thresholds import Span


class _Recount:
    def __init__(self, history: History) -> None:
        self._ticks = np.array(history.iteration)
        self._requests = np.array(history.routed_requests) - history.routed_requests[0]
        # Of the checkpoints between which no request came, the last stands for all.
        self.kept = np.flatnonzero(np.diff(self._requests, append=np.inf))

    def moments(self, ticks: Sequence[float]) -> list[int]:
        """Return the request that was being served at each tick, or -1 before the first."""
        counts = np.interp(np.add(ticks, 0.5), self._ticks, self._requests)
        return [int(each) - 1 for each in np.ceil(counts)]

    def history(self, history: History) -> History:
        def thinned(column: Any) -> Any:
            if isinstance(column, dict):
                return {key: thinned(each) for key, each in column.items()}
            return column and [column[at] for at in self.kept]

        columns = {name: thinned(column) for name, column in asdict(history).items()}
        # The pace is that of the load, and not of the rest after it.
        columns["seconds"][-1] = history.seconds[int(self._requests.argmax())]
        for name in ("seconds", "cpu_seconds"):
            columns[name] = [each - columns[name][0] for each in columns[name]]
        return History(**columns | {"iteration": self._requests[self.kept].tolist()})

    def _levels(self, levels: Levels) -> Levels:
        rows: dict[int, tuple[int, int, int, int]] = {}
        checkpoints = self.kept.searchsorted(levels.checkpoint).tolist()
        highs = self.moments(levels.high_iteration)
        columns = checkpoints, levels.live, levels.blocks, levels.floor, highs
        for checkpoint, live, blocks, floor, high in zip(*columns, strict=True):
            least = min(floor, rows[checkpoint][2]) if checkpoint in rows else floor
            rows[checkpoint] = live, blocks, least, high
        return Levels(list(rows), *map(list, zip(*rows.values(), strict=True)))

    def site(self, site: Site) -> Site:
        # The age is that of the busiest stretch of its length, and so never too low.
        later = np.interp(self._ticks + site.oldest_death_iterations, self._ticks, self._requests)
        return replace(
            site,
            levels=self._levels(site.levels),
            survivors=replace(site.survivors, iteration=self.moments(site.survivors.iteration)),
            oldest_death_iterations=int(np.ceil((later - self._requests).max())),
        )

    def series(self, series: Series) -> Series:
        at = np.add(self.moments(series.at), 1)
        kept = np.flatnonzero(np.diff(at, append=np.inf))
        return replace(series.select(kept.tolist()), axis="iterations", at=at[kept].tolist())


def share_grown_without_requests(recording: Recording, site_ids: Collection[int]) -> float:
    """Return the share of these sites' growth, since the first request, that came between them."""
    requests = recording.history.routed_requests
    sites = [each for each in recording.sites if each.id in site_ids]
    gains = np.diff(SiteSeries(sites, len(requests)).levels[0])
    has_begun, is_idle = np.array(requests[1:]) > requests[0], np.diff(requests) == 0
    return float(gains[has_begun & is_idle].sum() / max(1.0, gains[has_begun].sum()))


def counted_by_requests(recording: Recording) -> Recording | None:
    """Return None unless the clock counted, and requests came in enough of its windows."""
    if recording.counted_by != "clock" or not recording.history.routed_requests:
        return None
    recount, peak = _Recount(recording.history), recording.peak
    if len(recount.kept) < Span.BATCHES:
        return None
    peak_iteration, warmup_end = recount.moments(
        [peak.iteration or -1, recording.warmup_iterations or 0]
    )
    return replace(
        recording,
        counted_by="own-requests",
        history=recount.history(recording.history),
        sites=[recount.site(each) for each in recording.sites],
        series={kind: recount.series(each) for kind, each in recording.series.items()},
        peak=replace(peak, iteration=peak_iteration if peak_iteration >= 0 else None),
        warmup_iterations=recording.warmup_iterations and warmup_end + 1,
    )
