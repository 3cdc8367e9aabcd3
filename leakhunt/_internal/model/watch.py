"""What `attach` stores of a process that it saw from outside. Part of format 1."""

from msgspec import Struct, field

# Groups of mappings whose number follows the heap or the imports, and so proves nothing.
ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS = "anonymous memory", "libraries"


class Track(Struct, omit_defaults=True):
    """Levels by group. Each track is read as often as its cost allows, so has its own times."""

    seconds: list[float] = []  # since the process was first read
    levels: dict[str, list[int]] = {}
    floors: dict[str, list[int]] = {}  # the least since the reading before
    gained: dict[str, list[str]] = {}  # the names in each group that multiplied most


class Running(Struct):
    """How often py-spy found one stack running."""

    stack: list[int]  # indexes of the recording's frames, outermost first
    while_growing: int = 0
    while_level: int = 0


class Watch(Struct, omit_defaults=True):
    totals: Track = field(default_factory=Track)  # the kernel's own counters of bytes
    resident: Track = field(default_factory=Track)  # bytes by kind of mapping
    mappings: Track = field(default_factory=Track)
    mapped_bytes: Track = field(default_factory=Track)
    descriptors: Track = field(default_factory=Track)
    threads: Track = field(default_factory=Track)
    running: list[Running] = []
    growing_seconds: int = 0  # of those that py-spy sampled
    level_seconds: int = 0
    memray_seconds: int = 0  # what it found is in the recording's sites


def counts_of(watch: Watch) -> dict[str, Track]:
    return {"descriptors": watch.descriptors, "threads": watch.threads, "mappings": watch.mappings}


def tracks_of(watch: Watch) -> list[Track]:
    return [watch.totals, watch.resident, watch.mapped_bytes, *counts_of(watch).values()]
