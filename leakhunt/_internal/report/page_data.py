"""Gathers the numbers that the page's scripts draw. All processes share one table of stacks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ..model.domains import DOMAINS, is_bytes
from ..model.recording import Frame, Recording
from .profile import Profile, Row
from .text import (
    frame_kind,
    full_label,
    language_of,
    library_of,
    matching_key,
    plain,
    short_label,
    source_of,
)
from .timeline import runtime_bands, source_charts, timeline_of, watch_charts

_NO_PARENT = -1


class StackTable:
    """Stacks as a tree of callers, so that a common beginning is stored once."""

    def __init__(self) -> None:
        self.frames: list[dict[str, Any]] = []
        self._frame_numbers: dict[tuple[Frame, str], int] = {}
        self._match_numbers: dict[Hashable, int] = {}
        self._nodes: dict[tuple[int, int], int] = {}
        self._by_identity: dict[tuple[int, int], int] = {}

    def _frame_number(self, recording: Recording, frame: Frame) -> int:
        source = source_of(recording, frame)
        if (frame, source) not in self._frame_numbers:
            self._frame_numbers[frame, source] = len(self.frames)
            key = matching_key(recording, frame)
            described = {
                "label": full_label(frame),
                "short": short if (short := short_label(frame)) != full_label(frame) else "",
                "kind": frame_kind(frame),
                "language": language_of(frame),
                "library": plain(library_of(frame) or ""),
                "source": plain(source),
                "match": self._match_numbers.setdefault(key, len(self._match_numbers)),
            }
            self.frames.append({name: each for name, each in described.items() if each != ""})
        return self._frame_numbers[frame, source]

    def add(self, recording: Recording, stack: list[Frame]) -> int:
        node, owner = _NO_PARENT, id(recording)
        for frame in stack:
            # Hashing a frame's fields would be most of the time that a large report takes.
            number = self._by_identity.get((owner, id(frame)))
            if number is None:
                number = self._by_identity[owner, id(frame)] = self._frame_number(recording, frame)
            node = self._nodes.setdefault((node, number), len(self._nodes))
        return node

    def data(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            # Mostly 1, which is shorter than the caller's own number.
            "callerDistance": [node - parent for (parent, _), node in self._nodes.items()],
            "frame": [frame for _, frame in self._nodes],
        }


def _survivors_by_window(row: Row, iterations: list[int]) -> list[int]:
    """Return flattened pairs: the checkpoint that ends a window, and its surviving amount."""
    if row.site is None:
        return []
    amounts: dict[int, int] = defaultdict(int)
    survivors = row.site.survivors
    for born, amount, weight in zip(
        survivors.iteration, survivors.amount, survivors.weight, strict=True
    ):
        if born >= 0:
            amounts[min(bisect_right(iterations, born), len(iterations) - 1)] += round(
                amount * weight
            )
    return [number for pair in amounts.items() for number in pair]


def _rows(profile: Profile, stacks: StackTable) -> dict[str, list[Any]]:
    recording, rows = profile.process.recording, profile.rows
    return {
        "stack": [stacks.add(recording, row.stack) for row in rows],
        "kind": [row.kind for row in rows],
        "stage": [plain(row.stage or "") for row in rows],
        "threads": [
            [(plain(name), count) for name, count in row.site.threads.items()] if row.site else []
            for row in rows
        ],
        "growth": [float(f"{row.growth:.6g}") or 0 for row in rows],
        "rate": [float(f"{row.per_iteration:.6g}") or 0 for row in rows],
        "end": [row.end for row in rows],
        "peak": [row.peak for row in rows],
        "windows": [_survivors_by_window(row, recording.history.iteration) for row in rows],
    }


def process_data(profile: Profile, label: str, stacks: StackTable) -> dict[str, Any]:
    recording, result = profile.process.recording, profile.process.result
    timeline = timeline_of(recording)
    stages = timeline.stage_mean_seconds | timeline.stage_shares if timeline else {}
    # Shared memory need not be in RSS, and has a chart of its own.
    leaks = [it for it in result.findings if DOMAINS[it.kind].is_resident and it.kind != "shm"]
    # Python objects have native buffers, and the top of the native band is that of both heaps.
    leaked_part = "mappings" if any(each.kind == "mmap" for each in leaks) else "native_heap"
    return {
        "label": plain(label),
        "countedBy": result.counted_by,
        "isClock": profile.process.axis.is_clock,
        "iterationsPerHour": profile.process.iterations_per_hour,
        "hasLeak": bool(result.findings),
        # Memory is what gets a service killed, so the flamegraph opens on it if any leaks.
        "unit": "bytes" if any(is_bytes(each.kind) for each in result.findings) else profile.unit,
        "firstView": profile.first_view,
        "warmupIterations": result.warmup_iterations,
        "memoryLimit": result.memory_limit,
        "peakRss": result.peak_rss,
        "descriptorLimit": recording.descriptor_limit,
        "leakedPart": leaked_part if leaks else None,
        "leaks": [(each.since_iteration, each.per_iteration) for each in leaks],
        "timeline": timeline and replace(timeline, stage_mean_seconds={}, stage_shares={}),
        "sourceCharts": [] if recording.watch else list(source_charts(recording)),
        # As pairs, since JavaScript reorders the keys of an object that look like numbers.
        "stageSeries": [(plain(name), values) for name, values in stages.items()],
        "runtimeBands": runtime_bands(recording),
        "watch": watch_charts(recording) if recording.watch else None,
        "rows": _rows(profile, stacks),
    }
