"""Gives the columns in which every report compares allocators."""

from collections.abc import Callable
from typing import NamedTuple

from ..model.result import Result, Spread
from ..model.units import format_duration, format_number, format_size
from .facts import Table

ALLOCATOR_TABLE_KEY = (
    "Anonymous memory decides the winner. It is the steady memory without the pages of files, "
    "which the kernel drops as it likes. Slack is what the allocator holds beyond live blocks. "
    "CPU time is for one iteration or request."
)


class Column(NamedTuple):
    heading: str
    show: Callable[[float], str]
    spreads: dict[str, Spread]  # by allocator


def allocator_columns(result: Result, left_out: tuple[str, ...] = ()) -> list[Column]:
    """Return the columns that were measured. A command has a speed only if it was sent requests."""
    memory = "PSS" if result.commands else "RSS"
    fields = (
        ("steady_anonymous", "Anonymous", format_size),
        ("steady_rss", f"Steady {memory}", format_size),
        ("peak_rss", f"Peak {memory}", format_size),
        ("slack", "Slack", format_size),
        ("cpu_seconds", "CPU time", format_duration),
        ("iterations_per_second", "Per second", format_number),
        ("p99_seconds", "p99", format_duration),
    )
    rows = result.allocators.rows if result.allocators else []
    columns = []
    for field, heading, show in fields:
        spreads = {row.allocator: getattr(row, field) for row in rows}
        is_measured = all(spreads.values()) and any(each.high for each in spreads.values())
        if is_measured and field not in left_out:
            columns.append(Column(heading, show, spreads))
    return columns


def _median_and_range(spread: Spread, show: Callable[[float], str]) -> str:
    low, high = show(spread.low), show(spread.high)
    return show(spread.median) + (f" ({low} to {high})" if low != high else "")


def allocator_table(result: Result) -> Table:
    assert result.allocators is not None
    columns = allocator_columns(result)
    rows = [
        [row.allocator, str(row.repeats)]
        + [_median_and_range(each.spreads[row.allocator], each.show) for each in columns]
        for row in result.allocators.rows
    ]
    return Table(["Allocator", "Runs", *(each.heading for each in columns)], rows)
