"""Writes tables for a spreadsheet: a row for each stack, or for each checkpoint."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...judge.shapes.series import place_in
from ...model.launch import Launch
from ..processes import Process, tree_timeline_of
from ..profile import Profile
from ..text import full_label, plain
from ..timeline import PART_NAMES, source_columns, timeline_of, watch_columns

Cell = str | float | None
Columns = Mapping[str, Sequence[Cell]]

_FORMULA_STARTS = ("=", "+", "-", "@")
_STACK_COLUMNS = (
    *("process", "pid", "finding", "kind", "unit", "growth", "growth_per_iteration"),
    *("live_at_end", "live_at_peak", "stage", "threads", "types", "file", "line", "function"),
    *("allocated_in", "library", "stack", "growth_per_hour", "allocator"),
)
_TIMELINE_COLUMNS = (
    *("iteration", "seconds", "rss", *PART_NAMES),
    *("descriptors", "threads", "cpu_cores"),
)


def _inert(cell: Cell) -> Cell:
    """Put an apostrophe before a name such as `=1+1`, which a spreadsheet would otherwise run."""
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
        rate, hourly = (
            float(f"{row.per_iteration * each:.6g}") for each in (1, process.iterations_per_hour)
        )
        yield [
            *(process.label, process.recording.pid, row.finding, row.kind, row.unit),
            *(row.amount("growth"), None if process.axis.is_clock else rate, row.end, row.peak),
            row.stage,
            ", ".join(row.site.threads) if row.site else None,
            ", ".join(inspection.types) if inspection else None,
            *((place.file, place.line, place.function) if place else (None, None, None)),
            row.stack[-1].function,
            row.stack[-1].library,
            " > ".join(map(full_label, row.stack)),
            *(hourly, process.result.allocator),
        ]


def render_stacks_csv(profiles: list[Profile]) -> str:
    return _table([_STACK_COLUMNS, *(row for each in profiles for row in _stack_rows(each))])


def _process_columns(process: Process) -> Columns:
    if process.recording.watch:
        return watch_columns(process.recording)
    timeline = timeline_of(process.recording)
    if timeline is None:
        return {"seconds": []}
    return {
        **({} if process.axis.is_clock else {"iteration": timeline.iteration}),
        "seconds": timeline.seconds,
        "rss": timeline.rss,
        **timeline.parts,
        "descriptors": timeline.descriptors,
        "threads": timeline.threads,
        "cpu_cores": timeline.cpu_cores,
        **{f"{name}_mean_seconds": each for name, each in timeline.stage_mean_seconds.items()},
        **{f"{name}_share_of_time": each for name, each in timeline.stage_shares.items()},
        **{f"{kind}_{name}": each for kind, name, each in source_columns(process.recording)},
    }


def render_timeline_csv(processes: list[Process], launches: list[Launch]) -> str:
    """Write each process's rows, and each tree's with no pid. Cells that do not apply are empty."""
    subjects: list[tuple[str, int | None, Columns]] = [
        (each.label, each.recording.pid, _process_columns(each)) for each in processes
    ]
    subjects += [
        (f"all processes, {each.allocator}", None, tree_timeline_of(each)) for each in launches
    ]
    names = dict.fromkeys([*_TIMELINE_COLUMNS, *(name for *_, each in subjects for name in each)])
    rows: list[Iterable[Cell]] = [["process", "pid", *names]]
    for label, pid, columns in subjects:
        blank = [None] * len(columns["seconds"])
        cells = zip(*(columns.get(name, blank) for name in names), strict=True)
        rows += [(label, pid, *values) for values in cells]
    return _table(rows)
