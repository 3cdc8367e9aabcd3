"""Gives the columns, charts and words for all that was measured over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..judge.memory import split_rss
from ..judge.shapes.series import exact_total
from ..judge.shapes.trend import Floats, floats
from ..judge.totals import total_of, values_at
from ..judge.watched import RESIDENT_NAMES, memory_series, rss_of
from ..model.axis import axis_of
from ..model.domains import DOMAINS
from ..model.recording import Recording
from ..model.result import GpuUse, RunResult
from ..model.series import MEMORY, WATCHED_COUNTS, Series
from ..model.units import format_size
from ..runtimes.registry import RUNTIMES, runtimes_in
from .facts import Facts
from .text import plain

# From the bottom of the stack of RSS to its top.
PART_NAMES = {
    "python_heap": "Python heap",
    "native_heap": "Native heap",
    "allocator_slack": "Allocator slack",
    "mappings": "Mappings",
    "files": "Files",
    "stacks": "Stacks",
    "unexplained": "Unexplained",
}
RUNTIME_PART_NAMES = {name: title for each in RUNTIMES for name, title in each.band_titles.items()}
_GROUPS_DRAWN = 3


@dataclass(frozen=True)
class Timeline:
    """A process's figures by checkpoint. A mean is over the window before, so the first is None."""

    iteration: list[int]  # ticks, where the clock counted
    seconds: list[float]
    rss: list[int]
    parts: dict[str, list[int]]
    descriptors: list[int]
    threads: list[int]
    cpu_cores: list[float | None]
    stage_mean_seconds: dict[str, list[float | None]]  # an iteration
    stage_shares: dict[str, list[float | None]]  # of the time, where iterations are unknown


def whole(values: Floats) -> list[int]:
    return [round(value) for value in values.tolist()]


def _window_means(totals: list[float], over: Floats) -> list[float | None]:
    steps = zip(np.diff(totals).tolist(), np.diff(over).tolist(), strict=True)
    return [None, *(float(f"{rise / run:.4g}") if run > 0 else None for rise, run in steps)]


def runtime_bands(recording: Recording) -> dict[str, list[int]]:
    """Return the bands of RSS that the process's runtimes tell apart."""
    return {
        name: whole(np.maximum(0, levels))
        for runtime in runtimes_in(recording)
        for name, levels in runtime.bands(recording.history).items()
    }


def timeline_of(recording: Recording) -> Timeline | None:
    history, is_clock = recording.history, axis_of(recording).is_clock
    if not history.iteration:
        return None
    parts = split_rss(history)
    over = floats(history.seconds if is_clock else history.iteration)
    stages = {name: _window_means(each, over) for name, each in history.stage_seconds.items()}
    return Timeline(
        iteration=history.iteration,
        seconds=[round(each, 6) for each in history.seconds],
        rss=history.rss,
        parts={name: whole(parts[name]) for name in PART_NAMES},
        descriptors=whole(exact_total(history, "fd")),
        threads=whole(exact_total(history, "thread")),
        cpu_cores=_window_means(history.cpu_seconds, floats(history.seconds)),
        stage_mean_seconds={} if is_clock else stages,
        stage_shares=stages if is_clock else {},
    )


def gpu_text(use: GpuUse | None) -> str | None:
    if use is None:
        return None
    text = "unknown" if use.memory is None else format_size(use.memory)
    if use.peak is not None:
        text += f" (peak {'at least ' * bool(use.unknown)}{format_size(use.peak)})"
    if use.devices:
        busy = "unknown" if use.utilisation is None else f"{use.utilisation:.0%}"
        text += f" on {' and '.join(use.devices)}; utilisation {busy}"
    return f"{text}. {use.unknown}" if use.unknown else text


def source_columns(recording: Recording) -> Iterator[tuple[str, str, list[float | None]]]:
    """Yield the kind and name of each column of a probed process, and its values by checkpoint."""
    if (shared := exact_total(recording.history, "shm")).any():
        yield "shm", MEMORY, [*whole(shared)]
    for kind, series in recording.series.items():
        columns: dict[str, Sequence[Any]] = {**series.levels, **series.shares}
        for name, column in columns.items():
            yield kind, name, values_at(series, column, recording.history.iteration)


def source_charts(recording: Recording) -> Iterator[dict[str, Any]]:
    for kind, name, values in source_columns(recording):
        domain, series = DOMAINS[kind], recording.series.get(kind)
        is_share = series is not None and name in series.shares
        label = domain.chart_titles.get(name) or (name if is_share else domain.name).capitalize()
        scale = "share" if is_share else "bytes" if domain.unit == "bytes" else "count"
        if set(values) - {None}:
            yield {"id": f"{kind}-{name}-chart", "label": label, "scale": scale, "values": values}


def watch_facts(run: RunResult) -> Facts:
    if run.watched is None or not run.rss:
        return []
    kinds = ", ".join(
        f"{name.lower()} {format_size(size)}"
        for kind, name in RESIDENT_NAMES.items()
        if (size := run.watched.resident.get(kind))
    )
    return [
        *(
            ("Lead", each.text + f" ({each.source})" * bool(each.stack))
            for each in run.watched.leads
        ),
        ("Memory", f"RSS {format_size(run.rss)} (peak {format_size(run.peak_rss)}): {kinds}"),
        ("At most", f"descriptors {run.peak_descriptors:,}, threads {run.peak_threads:,}"),
    ]


def _lines(name: str, series: Series) -> Iterator[tuple[str, list[int]]]:
    """Yield the total, and the groups that gained most."""
    yield name.capitalize(), whole(total_of(series))
    levels = {group: whole(total_of(series, [group])) for group in series.levels}
    gained = [group for group, each in levels.items() if each[-1] > each[0]]
    for group in sorted(gained, key=lambda it: levels[it][0] - levels[it][-1])[:_GROUPS_DRAWN]:
        yield plain(group), levels[group]


def watch_charts(recording: Recording) -> dict[str, Any]:
    memory = memory_series(recording)
    bands = [
        (kind, name, memory.levels[kind])
        for kind, name in RESIDENT_NAMES.items()
        if any(memory.levels.get(kind, ()))
    ]
    counts = {name: recording.series[kind] for kind, name in WATCHED_COUNTS.items()}
    return {
        "memory": {"seconds": memory.at, "bands": bands},
        "counts": [
            {"seconds": it.at, "lines": list(_lines(name, it))} for name, it in counts.items()
        ],
    }


def watch_columns(recording: Recording) -> dict[str, Sequence[Any]]:
    """Return an attached process's series, each as it was when the kernel's totals were read."""
    totals, resident = recording.series["totals"], recording.series["resident"]
    columns: dict[str, Sequence[Any]] = {"seconds": totals.at, "rss": whole(rss_of(totals))}
    wanted = [(f"resident_{kind}", resident, [kind]) for kind in resident.levels]
    # The column `mappings` is a part of RSS.
    for kind, name in (WATCHED_COUNTS | {"mmap": "mapping_count"}).items():
        wanted.append((name, recording.series[kind], list(recording.series[kind].levels)))
    for name, series, groups in wanted:
        if series.at:
            columns[name] = whole(np.interp(totals.at, series.at, total_of(series, groups)))
    return columns
