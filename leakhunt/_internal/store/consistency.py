"""Checks what types alone cannot, so that a damaged recording is refused and never misjudged."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, astuple

from ..errors import ExitStatus
from ..model.domains import CLASSES_OF, DOMAINS
from ..model.recording import Manifest, Recording, Site
from ..model.result import Result
from ..model.series import WATCHED_SERIES, Series

# No count, size or time that was measured lies outside these, and arithmetic within them is safe.
_LARGEST, _SMALLEST = 2**60, 1e-100
# Names, and what a user may set as high as they please.
_UNBOUNDED = ("id", "sites", "arena_sites", "offset", "memory_limit", "allowed", "descriptor_limit")
_LARGEST_UNBOUNDED = 1e150
# Many times what is ever stored. Judging and drawing take more than linear time in these.
_MOST_READINGS = 2000
_DEEPEST_STACK = 2000
_INSIDE_CELLS = re.compile(r"cells(/(?!\.\.?(/|$))[^/]+)+")  # with no `.` or `..`
_CLASSES = range(1 + max(map(max, CLASSES_OF.values())))


def _numbers(value: Any, name: str = "") -> Iterator[tuple[str, list[float]]]:
    """Yield every number, by the name of the field that holds it."""
    if isinstance(value, Struct):
        for field, each in asdict(value).items():
            if not isinstance(each, str | None):
                yield from _numbers(each, field)
    elif isinstance(value, dict):
        yield from _numbers(list(value.values()), name)
    elif isinstance(value, int | float):
        yield name, [value]
    elif isinstance(value, list | tuple) and value:
        if isinstance(value[0], int | float):
            yield name, list(value)
        else:
            for each in value:
                yield from _numbers(each, name)


def _out_of_range(stored: Struct) -> str | None:
    for name, numbers in _numbers(stored):
        sizes = [abs(each) for each in numbers if each]
        largest = _LARGEST_UNBOUNDED if name in _UNBOUNDED else _LARGEST
        if sizes and not _SMALLEST < min(sizes) <= max(sizes) < largest:
            return f"a number in `{name}` is out of range"
    return None


def _within(indexes: list[int], count: int) -> bool:
    return not indexes or (min(indexes) >= 0 and max(indexes) < count)


def _site_is_whole(site: Site, checkpoints: int, frames: int) -> bool:
    found = site.inspection
    retraced = found.retraced_stack if found else []
    return (
        len({len(column) for column in astuple(site.levels)}) == 1
        and len({len(column) for column in astuple(site.survivors)}) == 1
        and _within(site.levels.checkpoint, checkpoints)
        and _within(site.stack + retraced, frames)
        and max(len(site.stack), len(retraced)) <= _DEEPEST_STACK
        and site.kind in CLASSES_OF
        and min(site.survivors.weight, default=1) > 0
        and _within(site.survivors.size_class, len(_CLASSES))
        and all(earlier < later for earlier, later in pairwise(site.levels.checkpoint))
        and not (found and found.room_factor and not found.holder)
    )


def _series_is_whole(series: Series, is_attached: bool) -> bool:
    columns = series.columns()
    return (
        series.levels.keys() == series.floors.keys()
        and all(len(column) == len(series.at) for column in columns)
        and all(earlier < later for earlier, later in pairwise([-1, *series.at]))
        and (series.axis == "seconds") == is_attached
        # `attach` stores no reading that failed, and no group without readings.
        and not (is_attached and any(None in each or not each for each in columns[1:]))
    )


def find_manifest_flaw(manifest: Manifest, recordings: list[Recording]) -> str | None:
    launches = {each.tree: each for each in manifest.launches}
    described = {each.tree for each in recordings if each.role != "before-exit"}
    if len(launches) < len(manifest.launches) or not launches.keys() <= described:
        return "a command was run under an allocator of which there is no recording"
    for each in recordings:
        launch = launches.get(each.tree)
        if each.role == "member" and not (launch and each.family in launch.families):
            return f"process {each.pid} is of a family that is not listed"
    return _out_of_range(manifest)


def find_result_flaw(result: Result) -> str | None:
    for cell in result.cells:
        if cell.exit_status not in set(ExitStatus) or not _within(cell.runs, len(result.runs)):
            return f"the cell of {cell.name!r} refers to what is not there"
        if cell.folder is not None and not _INSIDE_CELLS.fullmatch(cell.folder):
            return f"the folder of {cell.name!r} is not inside the plan's"
    if not (result.runs or result.cells):
        return "it has no runs"
    return _out_of_range(result)


def find_inconsistency(recording: Recording) -> str | None:
    if flaw := _out_of_range(recording):
        return flaw
    history = recording.history
    checkpoints = len(history.iteration)
    for name, column in asdict(history).items():
        is_optional = (
            name in ("allocations", "routed_requests", "jvm_most_live")
            or (name.startswith("jvm_") and not history.jvm_code_resident)
            or (name.startswith("unknown_") and not history.began_late)
        )
        for series in column.values() if isinstance(column, dict) else [column]:
            if len(series) != checkpoints and (series or not is_optional):
                return "the history's columns differ in length"
    classes = list(history.class_blocks)
    if history.class_bytes.keys() != set(classes) or not _within(classes, len(_CLASSES)):
        return "the history's size classes are not the probe's"
    if any(later <= earlier for earlier, later in pairwise([-1, *history.iteration])):
        return "the checkpoints are out of order"
    if max([checkpoints, *(len(each.at) for each in recording.series.values())]) > _MOST_READINGS:
        return f"it has over {_MOST_READINGS:,} readings"
    for site in recording.sites:
        if not _site_is_whole(site, checkpoints, len(recording.frames)) or (
            site.trigger is not None and not _within([site.trigger], len(recording.triggers))
        ):
            return f"site {site.id} refers to what is not there"
    for tally in (*recording.latency_thin.values(), *recording.latency_dense.values()):
        if len(tally.count) != len(tally.nanoseconds) or min(tally.count, default=0) < 0:
            return "a latency histogram is not one"
    is_attached, names = recording.mode == "attached", set(recording.series)
    is_known = names == set(WATCHED_SERIES) if is_attached else names <= DOMAINS.keys() - CLASSES_OF
    if is_attached != bool(recording.watch) or not is_known:
        return "its readings are not those of its mode"
    if not all(_series_is_whole(each, is_attached) for each in recording.series.values()):
        return "the readings differ in length, or are out of order"
    if watch := recording.watch:
        stacks = [at for each in watch.running for at in each.stack]
        if recording.counted_by != "clock":
            return "a watch knows of no iterations"
        if not _within(stacks, len(recording.frames)):
            return "a sample refers to what is not there"
    return None
