"""Declares each kind of thing that can leak. Every table of kinds is derived from `DOMAINS`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Kind = Literal["native", "python", "mmap", "fd", "thread", "shm", "java", "gpu"]
Unit = Literal["bytes", "descriptors", "threads"]

# Size classes, as the probe numbers them.
CLASSES_PER_DOUBLING = 4  # from 1 KiB up
NATIVE_CLASSES = range(192)
PYTHON_LARGE_CLASSES = range(192, 384)
PYTHON_SMALL_CLASSES = range(384, 416)
ANONYMOUS_MAPPING_CLASS, FILE_MAPPING_CLASS, DESCRIPTOR_CLASS, THREAD_CLASS = range(416, 420)
SHM_CLASS, JAVA_CLASS = 420, 421
POOL_CLASSES = range(422, 614)  # blocks inside pools, which lie in blocks or mappings of the pool's
# Groups of mappings whose number follows the heap or the imports, and so proves nothing.
ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS = "anonymous memory", "libraries"
_LEAST_LEAKED_COUNT = 20  # A pool or a burst of connections easily adds fewer.


class Domain(Struct, frozen=True):
    kind: Kind
    name: str  # as in "a leak of native memory"
    unit: Unit = "bytes"
    is_resident: bool = True  # its bytes count against the host's memory limit
    lies_in: Kind | None = None  # the domain whose bytes include its own, as a heap does a pool's
    classes: Sequence[int] = ()  # the probe's, if the probe takes its stacks
    has_counters: bool = True  # the probe also counts each of those classes exactly
    is_managed: bool = False  # objects on a collected heap, whose holders are not known
    has_addresses: bool = False  # its samples are blocks, whose holders can be searched for
    # The rest applies where only a series of totals is known, with no stacks.
    is_counted: bool = False  # the series is an exact count, so any steady rise is a leak
    least_growth: int = 1  # less is noise, in the unit of the series
    excused_groups: tuple[str, ...] = ()  # these may rise without a leak
    sizes_in: str = ""  # the series that has the bytes of what is counted
    place: str = ""  # stands in for a line of code
    reader: str = "its source"  # what gives the totals
    remedy: str = ""
    chart_titles: dict[str, str] = {}  # by column


_DECLARED = (
    Domain("native", "native memory", classes=(*NATIVE_CLASSES, *POOL_CLASSES), has_addresses=True),
    Domain(
        "python",
        "Python objects",
        classes=range(NATIVE_CLASSES.stop, ANONYMOUS_MAPPING_CLASS),
        has_addresses=True,
    ),
    Domain(
        "mmap",
        "memory mappings",
        classes=range(ANONYMOUS_MAPPING_CLASS, FILE_MAPPING_CLASS + 1),
        has_addresses=True,
        is_counted=True,
        least_growth=_LEAST_LEAKED_COUNT,
        excused_groups=(ANONYMOUS_MAPPINGS, LIBRARY_MAPPINGS),
        sizes_in="mapped_bytes",
        remedy="Unmap each one when you no longer need it.",
    ),
    Domain(
        "fd",
        "file descriptors",
        "descriptors",
        is_resident=False,
        classes=range(DESCRIPTOR_CLASS, DESCRIPTOR_CLASS + 1),
        is_counted=True,
        least_growth=_LEAST_LEAKED_COUNT,
        remedy="Close each one when you no longer need it, also after an error.",
    ),
    Domain(
        "thread",
        "threads",
        "threads",
        is_resident=False,
        classes=range(THREAD_CLASS, THREAD_CLASS + 1),
        is_counted=True,
        least_growth=_LEAST_LEAKED_COUNT,
        remedy="Make them finish and join them, or reuse a pool of fixed size.",
    ),
    Domain("shm", "shared memory", classes=range(SHM_CLASS, SHM_CLASS + 1)),
    Domain("java", "Java objects", classes=(JAVA_CLASS,), has_counters=False, is_managed=True),
    Domain(
        "gpu",
        "device memory",
        is_resident=False,
        place="on the GPU",
        reader="the driver",
        chart_titles={"memory": "GPU memory", "utilisation": "GPU utilisation, by all processes"},
    ),
)
DOMAINS: dict[str, Domain] = {each.kind: each for each in _DECLARED}
# The kinds that have stacks.
CLASSES_OF = {each.kind: each.classes for each in _DECLARED if each.classes}


def is_bytes(kind: Kind) -> bool:
    return DOMAINS[kind].unit == "bytes"


def kinds_in(unit: Unit) -> tuple[Kind, ...]:
    return tuple(each.kind for each in DOMAINS.values() if each.unit == unit)
