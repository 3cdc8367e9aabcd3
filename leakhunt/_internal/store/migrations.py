"""Brings what earlier releases stored up to today's format, in memory."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct, field
from msgspec.structs import astuple

from ..model.launch import Launch, Mode
from ..model.recording import FORMAT, Recording, Run, Watch, derive
from ..model.result import CommandResult, Result, RunResult
from ..model.series import MEMORY, WATCHED_SERIES, Series


class _Track(Struct):
    seconds: list[int | float] = []
    levels: dict[str, list[int | None]] = {}
    floors: dict[str, list[int | None]] = {}
    gained: dict[str, list[str]] = {}


class _Watch(Watch):
    thread: _Track = field(default_factory=_Track, name="threads")
    mmap: _Track = field(default_factory=_Track, name="mappings")
    fd: _Track = field(default_factory=_Track, name="descriptors")
    totals: _Track = field(default_factory=_Track)
    resident: _Track = field(default_factory=_Track)
    mapped_bytes: _Track = field(default_factory=_Track)


class _GpuHistory(Struct):
    # Each has its iteration, memory, floor and utilisation.
    readings: list[tuple[int, int | None, int | None, float | None]] = []
    peak: int | None = None
    devices: list[str] = []
    unknown: str | None = None


class RecordingOfFormat1(Recording):
    """Format 1 had one type of series for `attach`, and another for the GPU."""

    watch: _Watch | None = None
    gpu: _GpuHistory | None = None


def _with_series(old: RecordingOfFormat1) -> Recording:
    recording = derive(Recording, old)
    if old.watch:
        recording.watch = derive(Watch, old.watch)
        for name in WATCHED_SERIES:
            at, levels, floors, names = astuple(getattr(old.watch, name))
            recording.series[name] = Series("seconds", at, levels, floors, names=names)
    if gpu := old.gpu:
        at, memory, floor, busy = list(map(list, zip(*gpu.readings, strict=True))) or [[]] * 4
        axis: Final = "ticks" if old.counted_by == "clock" else "iterations"
        columns = {MEMORY: memory}, {MEMORY: floor}, {"utilisation": busy}, {MEMORY: gpu.devices}
        recording.series["gpu"] = Series(axis, at, *columns, gpu.peak, gpu.unknown)
    return recording


def _state_modes(
    processes: Sequence[Recording | RunResult], trees: Sequence[Launch | CommandResult]
) -> None:
    """Format 1 stated no mode. A scenario had no name, and each allocator had one tree."""
    numbers = {each.allocator: number for number, each in enumerate(trees)}
    for number, tree in enumerate(trees):
        tree.tree = number
    for number, process in enumerate(processes):
        is_watched = process.watch if isinstance(process, Recording) else process.watched
        mode: Mode = "attached" if is_watched else "command" if process.name else "scenario"
        process.mode, process.tree = mode, numbers.get(process.allocator, len(trees) + number)


def upgrade_run(run: Run) -> Run:
    if run.manifest.format == 1:
        run.recordings = [
            _with_series(each) if isinstance(each, RecordingOfFormat1) else each
            for each in run.recordings
        ]
        _state_modes(run.recordings, run.manifest.launches)
        for launch in run.manifest.launches:
            launch.is_assembled = True  # its workers were averaged before they were stored
            launch.mode = run.recordings[0].mode
        run.manifest.format = FORMAT
    return run


def upgrade_result(result: Result) -> Result:
    """A result's format did not change when modes came, so an old one is known by its defaults."""
    if all(each.mode == "scenario" and each.tree == 0 for each in result.runs):
        _state_modes(result.runs, result.commands)
    return result
