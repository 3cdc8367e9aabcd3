"""The readings of a total that has no stacks, such as GPU memory or the number of threads."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

# What `attach` stores. `totals` has the kernel's own counters of bytes, and `resident` has bytes
# by kind of mapping. Leaks are reported in this order.
WATCHED_SERIES = ("thread", "mmap", "fd", "totals", "resident", "mapped_bytes")
WATCHED_COUNTS = {"fd": "descriptors", "thread": "threads", "mmap": "mappings"}
# The one group in the series of a `Source`.
MEMORY = "memory"


class Series(Struct, omit_defaults=True):
    """Each series is read as often as its cost allows, so it has positions of its own.

    In a column, None means unknown, and never zero.
    """

    # Iterations begun, ticks of the probe's clock, or seconds since the process was first read.
    axis: Literal["iterations", "ticks", "seconds"]
    at: list[int | float] = []
    levels: dict[str, list[int | None]] = {}  # by group; the groups add up to the total
    floors: dict[str, list[int | None]] = {}  # the least since the reading before
    shares: dict[str, list[float | None]] = {}  # from 0 to 1; shown, and never judged
    names: dict[str, list[str]] = {}  # of what is in each group, such as files or devices
    peak: int | None = None
    unknown: str | None = None  # why the readings are missing, or have large gaps

    def columns(self) -> list[list[Any]]:
        return [self.at, *self.levels.values(), *self.floors.values(), *self.shares.values()]

    def select(self, indexes: Sequence[int]) -> "Series":
        """Return a copy that has only these readings."""
        tables = {
            table: {
                name: [column[index] for index in indexes]
                for name, column in getattr(self, table).items()
            }
            for table in ("levels", "floors", "shares")
        }
        return replace(self, at=[self.at[index] for index in indexes], **tables)
