"""Plays weeks of a service's life to the monitor's own history, judge and log, with no process.

The probe is a stand-in: each line's blocks are scripted, and sampled at random.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leakhunt._internal.model.axis import TICKS_PER_SECOND
from leakhunt._internal.model.launch import LoggedLeak
from leakhunt._internal.model.recording import Frame, Levels, Recording, Site, Survivors
from leakhunt._internal.model.units import KIB, MIB
from leakhunt._internal.session.monitored import choose_surplus
from leakhunt._internal.session.verdicts import LeakLog, SpanVerdicts
from leakhunt._internal.sources.probe.history import Level, ThinnedHistory
from leakhunt._internal.sources.probe.layout import STRUCTS

HOUR, DAY = 3600, 86400
_WINDOW_SECONDS = 2
_MOST_SURVIVORS = 1000
_SIZE_CLASS = 4
# The probe samples next to nothing until the totals have risen by this much.
_UNTRACED_BYTES = 128 * KIB

Seconds = NDArray[np.float64]


@dataclass
class Line:
    """The blocks of one line of code, in the order of their births."""

    name: str
    born: Seconds
    died: Seconds
    size_bytes: int
    untraced_blocks: int = 0
    is_garbage: bool = False


def requests(days: float, generator: np.random.Generator) -> Seconds:
    """Return the times of requests, of which there are twenty times as many by day as by night."""
    times = np.sort(generator.uniform(0, days * DAY, int(days * DAY / 2)))
    share = 0.525 - 0.475 * np.cos(2 * np.pi * (times / DAY + generator.uniform()))
    return times[generator.uniform(size=len(times)) < share]


def innocent_lines(days: float, generator: np.random.Generator) -> list[Line]:
    times = requests(days, generator)
    collections = np.append(times[::5000], np.inf)
    reloads = np.arange(0, days * DAY, 7 * HOUR)
    layers = (reloads[:, None] + np.linspace(0, 40, 100)).ravel()
    return [
        Line("open_session", times, times + HOUR / 2, 32 * KIB),
        Line("answer", times, times + generator.exponential(2, len(times)), MIB),
        Line(
            "make_cycle",
            times,
            collections[collections.searchsorted(times, "right")],
            8 * KIB,
            is_garbage=True,
        ),
        Line("load_model", layers, np.repeat(reloads, 100) + 7 * HOUR + 41, MIB),
    ]


def leak(bytes_per_second: float, began: float, ended: float, size_bytes: int = 2 * KIB) -> Line:
    born = np.arange(began, ended, size_bytes / bytes_per_second)
    return Line("leak", born, born + np.inf, size_bytes, _UNTRACED_BYTES // size_bytes)


def _live_blocks(born: Seconds, died: Seconds, windows: int) -> NDArray[np.int32]:
    def count(times: Seconds) -> NDArray[np.intp]:
        at = np.minimum(np.ceil(times / _WINDOW_SECONDS), windows).astype(int)
        return np.bincount(at, minlength=windows + 1)[:windows]

    return np.cumsum(count(born) - count(died), dtype=np.int32)


class _Probe:
    def __init__(self, lines: list[Line], seconds: float, generator: np.random.Generator) -> None:
        windows = int(seconds / _WINDOW_SECONDS) + 1
        self.history, self._lines, self._window = ThinnedHistory(), lines, 0
        self.history.choose_surplus = choose_surplus
        self._total_blocks = [_live_blocks(it.born, it.died, windows) for it in lines]
        self._blocks = [
            _live_blocks(it.born[it.untraced_blocks :], it.died[it.untraced_blocks :], windows)
            for it in lines
        ]
        self._highs = [np.maximum.accumulate(each) for each in self._blocks]
        self._lots = [generator.uniform(size=len(each.born)) for each in lines]

    def close_window(self, seconds: float) -> None:
        first, self._window = self._window, int(seconds / _WINDOW_SECONDS)
        window, ticks = self._window, _WINDOW_SECONDS * TICKS_PER_SECOND
        row, levels = np.zeros(1, STRUCTS["checkpoint"])[0], {}
        for number, line in enumerate(self._lines):
            blocks, highs, size = self._blocks[number], self._highs[number], line.size_bytes
            live, floor = int(blocks[window]), int(blocks[first : window + 1].min())
            high_at = int(highs.searchsorted(highs[window])) * ticks - 1
            levels[number] = Level(live * size, live, floor * size, high_at)
            total = int(self._total_blocks[number][window])
            row["totals"]["blocks"][_SIZE_CLASS] += total
            row["totals"]["bytes"][_SIZE_CLASS] += total * size
        row["iteration"] = window * ticks
        row["time_ns"] = row["cpu_ns"] = window * _WINDOW_SECONDS * 10**9
        row["rss_anonymous"] = row["allocator_held"] = row["totals"]["bytes"][_SIZE_CLASS]
        self.history.add(row, levels)

    def _site(self, number: int, levels: Levels) -> Site:
        line, now = self._lines[number], self._window * _WINDOW_SECONDS
        made = slice(line.untraced_blocks, line.born.searchsorted(now, "right"))
        born, died, lots = line.born[made], line.died[made], self._lots[number][made]
        is_live = died > now
        weight = 1 << int(is_live.sum() // _MOST_SURVIVORS).bit_length()
        kept = born[is_live & (lots * weight < 1)]
        return Site(
            id=number,
            kind="native",
            stage="step",
            stack=[number],
            levels=levels,
            survivors=Survivors(
                iteration=(kept * TICKS_PER_SECOND).astype(int).tolist(),
                amount=[line.size_bytes] * len(kept),
                weight=[weight] * len(kept),
                size_class=[_SIZE_CLASS] * len(kept),
            ),
            oldest_death_iterations=int((died - born)[~is_live].max(initial=0) * TICKS_PER_SECOND),
            garbage_samples=len(kept) * line.is_garbage,
        )

    def recording(self) -> Recording:
        return Recording(
            allocator="system",
            pid=1,
            mode="command",
            counted_by="clock",
            is_live_service=True,
            history=self.history.to_record({}, {}),
            frames=[
                Frame(line.name, "app.py", number, own=True)
                for number, line in enumerate(self._lines, 1)
            ],
            sites=list(itertools.starmap(self._site, self.history.site_levels().items())),
        )


def _window_ends(last_look: float, look: float) -> Iterator[float]:
    """Leave out the windows that the history would have folded together by the time of the look."""
    age = look - last_look
    while age > 0:
        age -= max(_WINDOW_SECONDS, age / 40)
        yield look - max(0, age)


@dataclass
class Life:
    leaks: list[LoggedLeak]
    checkpoints: int
    kept: list[Recording]  # what the monitor's folder would hold at the end


def monitor(lines: list[Line], looks: list[float], generator: np.random.Generator) -> Life:
    """Judge one process at each of these ages, in seconds."""
    probe, verdicts = _Probe(lines, looks[-1], generator), SpanVerdicts()
    leaks: list[LoggedLeak] = []
    log = LeakLog(leaks)
    probe.close_window(0)
    for last_look, look in itertools.pairwise([0, *looks]):
        for seconds in _window_ends(last_look, look):
            probe.close_window(seconds)
        verdicts.look(probe.recording(), is_thorough=True)
        log.update(verdicts.answer(), look)
    return Life(leaks, len(probe.history.checkpoints), [it.recording for it in verdicts.answer()])
