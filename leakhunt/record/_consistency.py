"""Checks what types alone cannot, so that a damaged recording is refused and never misjudged."""

from itertools import pairwise

from msgspec.structs import asdict, astuple

from leakhunt.record._recording import Recording, Site
from leakhunt.record._watch import Track, tracks_of


def _within(indexes: list[int], count: int) -> bool:
    return not indexes or (min(indexes) >= 0 and max(indexes) < count)


def _site_is_whole(site: Site, checkpoints: int, frames: int) -> bool:
    retraced = site.inspection.retraced_stack if site.inspection else []
    return (
        len({len(column) for column in astuple(site.levels)}) == 1
        and len({len(column) for column in astuple(site.survivors)}) == 1
        and _within(site.levels.checkpoint, checkpoints)
        and _within(site.stack + retraced, frames)
        and min(site.survivors.weight, default=1) > 0
    )


def _track_is_whole(track: Track) -> bool:
    columns = [*track.levels.values(), *track.floors.values()]
    return (
        track.levels.keys() == track.floors.keys()
        and all(len(column) == len(track.seconds) for column in columns)
        and all(earlier < later for earlier, later in pairwise([-1, *track.seconds]))
    )


def find_inconsistency(recording: Recording) -> str | None:
    history = recording.history
    checkpoints = len(history.iteration)
    for name, column in asdict(history).items():
        is_optional = name == "allocations" or (
            name.startswith("jvm_") and not history.jvm_code_resident
        )
        for series in column.values() if isinstance(column, dict) else [column]:
            if len(series) != checkpoints and (series or not is_optional):
                return "the history's columns differ in length"
    if any(later <= earlier for earlier, later in pairwise([-1, *history.iteration])):
        return "the checkpoints are out of order"
    gpu_readings = recording.gpu.readings if recording.gpu else []
    if any(later.iteration <= earlier.iteration for earlier, later in pairwise(gpu_readings)):
        return "the GPU's readings are out of order"
    for site in recording.sites:
        if not _site_is_whole(site, checkpoints, len(recording.frames)):
            return f"site {site.id} refers to what is not there"
    for histogram in (*recording.latency_thin.values(), *recording.latency_dense.values()):
        if len(histogram.count) != len(histogram.nanoseconds):
            return "a latency histogram's columns differ in length"
    if watch := recording.watch:
        stacks = [at for each in watch.running for at in each.stack]
        if not all(map(_track_is_whole, tracks_of(watch))):
            return "the readings differ in length, or are out of order"
        if not _within(stacks, len(recording.frames)):
            return "a sample refers to what is not there"
    return None
