"""A copy of the probe's tables, which change as the process goes on.

Most copies are thrown away unread, so each part is worked out only when it is asked for.
"""

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...model.recording import Histogram, Peak
from .history import ThinnedHistory
from .journal import Journal
from .layout import STRUCTS
from .process import Tables, live_among


def _blank(struct: str, count: int = 0) -> NDArray[np.void]:
    return np.zeros(count, STRUCTS[struct])


@dataclass(frozen=True)
class Reading:
    history: ThinnedHistory = field(default_factory=ThinnedHistory)
    samples: NDArray[np.void] = field(default_factory=lambda: _blank("sample"))
    sites: NDArray[np.void] = field(default_factory=lambda: _blank("site"))
    header: np.void = field(default_factory=lambda: _blank("header", 1)[0])
    peak: Peak = field(default_factory=Peak)
    latency_thin: dict[str, Histogram] = field(default_factory=dict)
    latency_dense: dict[str, Histogram] = field(default_factory=dict)
    route_requests: dict[int, int] = field(default_factory=dict)

    @classmethod
    def take(cls, tables: Tables, journal: Journal) -> "Reading":
        samples, sites, header = tables.copy_samples(), tables.copy_sites(), tables.copy_header()
        iteration, stage = int(header["peak_iteration"]), journal.stages.get(header["peak_stage"])
        return cls(
            journal.history.copy(),
            samples,
            sites,
            header,
            Peak(int(header["peak_rss"]), iteration if iteration >= 0 else None, stage),
            tables.latency(journal.stages, dense=False),
            tables.latency(journal.stages, dense=True),
            tables.route_requests(),
        )

    @functools.cached_property
    def samples_by_site(self) -> dict[int, NDArray[np.void]]:
        """The live samples of each site, oldest first."""
        samples = live_among(self.samples)
        # Those born since the last checkpoint are in no reading of the counters.
        counted = np.flatnonzero(samples["iteration"] < self.history.iterations)
        order = np.lexsort((samples["iteration"][counted], samples["site"][counted]))
        samples = samples[counted[order]]
        sites, starts = np.unique(samples["site"], return_index=True)
        spans = itertools.pairwise([*starts.tolist(), len(samples)])
        return {site: samples[a:b] for site, (a, b) in zip(sites.tolist(), spans, strict=True)}

    def _by_site(self, amounts: NDArray[np.int64]) -> dict[int, int]:
        places = np.flatnonzero(amounts)
        return dict(zip(self.sites["id"][places].tolist(), amounts[places].tolist(), strict=True))

    @functools.cached_property
    def oldest_deaths(self) -> dict[int, int]:
        return self._by_site(self.sites["oldest_death"])

    @functools.cached_property
    def collected(self) -> dict[int, int]:
        """The bytes that the probe's garbage collections have released so far, by site."""
        return self._by_site(self.sites["collected"])

    @functools.cached_property
    def live_at_peak(self) -> dict[int, int]:
        is_saved = self.sites["peak_serial"] == self.header["peak_serial"]
        return self._by_site(np.where(is_saved, self.sites["live_at_peak"], self.sites["live"]))
