"""Tables for a spreadsheet: a row for each stack, or for each checkpoint."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from leakhunt.analysis._series import place_in
from leakhunt.report._gpu import gpu_timeline_of
from leakhunt.report._names import full_label
from leakhunt.report._processes import Process
from leakhunt.report._profile import Profile
from leakhunt.report._text import plain
from leakhunt.report._timeline import PART_NAMES, timeline_of

Cell = str | float | None

_FORMULA_STARTS = ("=", "+", "-", "@")
_STACK_COLUMNS = (
    *("process", "pid", "finding", "kind", "unit", "growth", "growth_per_iteration"),
    *("live_at_end", "live_at_peak", "stage", "threads", "types", "file", "line", "function"),
    *("allocated_in", "library", "stack"),
)


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run a name such as `=1+1`; after an apostrophe it is text."""
    if not isinstance(cell, str):
        return cell
    text = plain(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _table(rows: Iterable[Iterable[Cell]]) -> str:
    output = io.StringIO()
    # All text is quoted, since where the separator is `;` a name could otherwise start a cell.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, row) for row in rows)
    return output.getvalue()


def _stack_rows(profile: Profile) -> Iterator[list[Cell]]:
    process = profile.process
    for row in sorted(profile.rows, key=lambda each: (-each.growth, -each.end, -each.peak)):
        place = place_in(process.recording, row.stack)
        inspection = row.site.inspection if row.site else None
        yield [
            *(process.label, process.recording.pid, row.finding, row.kind, row.unit),
            *(row.amount("growth"), float(f"{row.per_iteration:.6g}"), row.end, row.peak),
            row.stage,
            ", ".join(row.site.threads) if row.site else None,
            ", ".join(inspection.types) if inspection else None,
            *((place.file, place.line, place.function) if place else (None, None, None)),
            row.stack[-1].function,
            row.stack[-1].library,
            " > ".join(map(full_label, row.stack)),
        ]


def render_stacks_csv(profiles: list[Profile]) -> str:
    return _table([_STACK_COLUMNS, *(row for each in profiles for row in _stack_rows(each))])


def render_timeline_csv(processes: list[Process]) -> str:
    stages = list({name: 0 for each in processes for name in each.recording.history.stage_seconds})
    has_gpu = any(each.recording.gpu for each in processes)
    rows: list[Iterable[Cell]] = [
        [
            *("process", "pid", "iteration", "seconds", "rss", *PART_NAMES),
            *("descriptors", "threads", "cpu_cores", *(f"{name}_mean_seconds" for name in stages)),
            *("gpu_memory", "gpu_utilisation") * has_gpu,
        ]
    ]
    for process in processes:
        if timeline := timeline_of(process.recording.history):
            blank: list[float | None] = [None] * len(timeline.iteration)
            columns: list[Sequence[Cell]] = [timeline.iteration, timeline.seconds, timeline.rss]
            columns += [*timeline.parts.values(), timeline.descriptors, timeline.threads]
            columns += [timeline.cpu_cores]
            columns += [timeline.stage_mean_seconds.get(stage, blank) for stage in stages]
            gpu = gpu_timeline_of(process.recording)
            columns += [gpu.memory, gpu.utilisation] if gpu else [blank, blank] * has_gpu
            name = process.label, process.recording.pid
            rows += [(*name, *values) for values in zip(*columns, strict=True)]
    return _table(rows)
