"""Follows one source of memory in one probed process, and makes a series of its readings."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..model.domains import Kind
from ..model.recording import CountedBy
from ..model.series import MEMORY, Series
from ..pacing import Pace
from .probe.layout import Phase
from .probe.process import Tables
from .procfs import Region
from .thinning import thin

_MOST_READINGS = 400
_COST_RATIO = 20
# A peak can hide between any two readings, so a few that fail change nothing.
MOST_FAILED_SHARE = 0.05


@dataclass(frozen=True)
class Sample:
    amount: int | None
    problem: str | None = None  # why the amount is None
    names: Sequence[str] = ()  # of where the memory is, such as devices
    shares: Mapping[str, float | None] = field(default_factory=dict)


class Source(Protocol):
    """Reads one process's total of one kind of memory, from outside the process."""

    kind: Kind

    def read(self) -> Sample | None:
        """Return None if there is nothing new. This is called often, and must not block."""

    def conclude(self, series: Series, regions: Sequence[Region]) -> Series | None:
        """Return the series to store, or None if the process did not use this memory."""
        return series if series.peak or series.unknown else None


class Trail:
    def __init__(self, source: Source, tables: Tables) -> None:
        self.amount: int | None = None  # as last read
        self._source = source
        self._tables = tables
        self._pace = Pace(0, _COST_RATIO)
        self._series = Series("iterations", levels={MEMORY: []}, floors={MEMORY: []})
        self._counted_by = self._taken = self._failed = 0
        self._problem: str | None = None

    def follow(self) -> None:
        if not self._pace.is_due:
            return
        with self._pace.working():
            sample = self._source.read()
        # The phase is read second, since a sample must not show what teardown has freed.
        if sample and self._tables.header("phase") < Phase.MEASURED:
            self._add(sample)

    def _add(self, sample: Sample) -> None:
        if (counted_by := self._tables.header("counted_by")) != self._counted_by:
            self._counted_by = counted_by
            self._series = self._series.select([])  # the count has begun again, by a better measure
        series, self.amount = self._series, sample.amount
        self._taken += 1
        if sample.amount is None:
            self._failed, self._problem = self._failed + 1, sample.problem
        else:
            series.peak = max(series.peak or 0, sample.amount)
        series.unknown = self._problem if self._failed > MOST_FAILED_SHARE * self._taken else None
        series.names = {MEMORY: list(dict.fromkeys([*series.names.get(MEMORY, ()), *sample.names]))}
        for name in {*series.shares, *sample.shares}:
            series.shares.setdefault(name, [None] * len(series.at)).append(sample.shares.get(name))
        series.at.append(self._tables.header("started"))
        series.levels[MEMORY].append(sample.amount)
        series.floors[MEMORY].append(sample.amount)
        thin(series, _MOST_READINGS)

    def series(self, end: int, counted_by: CountedBy, regions: Sequence[Region]) -> Series | None:
        """Return a copy of the series, up to the checkpoint at `end`."""
        series = self._series.select(range(bisect.bisect_left(self._series.at, end)))
        series.axis = "ticks" if counted_by == "clock" else "iterations"
        return self._source.conclude(series, regions)
