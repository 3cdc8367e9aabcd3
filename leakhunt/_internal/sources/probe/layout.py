"""The probe's shared memory and journal records. This mirrors allocators/probe/shared.h."""

from enum import IntEnum

import numpy as np

from leakhunt._internal.model.recording import THREAD_CLASS, CountedBy, Kind

LAYOUT_VERSION = 4

KINDS: tuple[Kind, ...] = ("native", "python", "mmap", "fd", "thread")
COUNTERS: tuple[CountedBy | None, ...] = (None, "clock", "all-requests", "own-requests", "marks")
CLASS_COUNT = THREAD_CLASS + 1
LATENCY_STEPS_PER_OCTAVE = 32
PYTHON_FRAME_BIT = 1 << 63
MODULE_SHIFT = 48
JVMS_OWN_FRAME = PYTHON_FRAME_BIT

_STAGE_CAPACITY = 64


class Record(IntEnum):
    SERVER = 1
    MODULE = 2
    PYTHON_FRAME = 3
    SITE = 4
    SITE_LEVEL = 5
    CHECKPOINT = 6
    COMMAND = 7
    PYTHON_VERSION = 8
    STAGE = 9
    JAVA_FRAME = 10
    SYMBOL = 11


class Order(IntEnum):
    CARRY_ON = 0
    FINISH = 1
    INSPECT = 2
    RELEASE = 3


class Phase(IntEnum):
    RUNNING = 0
    MEASURED = 1
    RELEASED = 2


def _fields(type_code: str, names: str) -> list[tuple[str, str]]:
    return [(name, type_code) for name in names.split()]


_COUNT = np.dtype(_fields("i8", "blocks bytes"))
_HEADER = np.dtype(
    _fields(
        "i8",
        "layout_version probe_bytes stop_requested started stage slots_used samples_used "
        "sites_used samples_taken samples_dropped peak_rss peak_iteration peak_stage peak_serial "
        "journal_broken released_bytes released_large_bytes parent_pid is_forked hooks_python "
        "lost_python_hooks is_collector_off has_own_malloc counted_by began_ns phase is_exiting "
        "order wants_farewell stacks_dropped late_samples_dropped has_unread_python_heap",
    )
)
SAMPLE = np.dtype(
    _fields("i8", "address bytes iteration")
    + _fields("u4", "site weight next thread_id")
    + _fields("u2", "size_class flags window caller")
)
_SITE = np.dtype(
    _fields(
        "i8",
        "hash live live_blocks floor high high_iteration touched_iteration oldest_death "
        "reported_live collected live_at_peak",
    )
    + _fields("u4", "peak_serial samples next_changed run_left run_pick")
    + _fields("u1", "changed domain stage halvings")
)
BOARD = np.dtype(_fields("i8", "is_driven requests port allowed supervisor_pid"))
SHARED = np.dtype(
    [
        ("header", _HEADER),
        ("totals", _COUNT, (CLASS_COUNT,)),
        ("slots", _COUNT, (256, 384)),
        ("latency", "i8", (2, _STAGE_CAPACITY, 40 * LATENCY_STEPS_PER_OCTAVE)),
        ("sites", _SITE, (48 << 10,)),
        ("samples", SAMPLE, (1 << 17,)),
    ]
)
CHECKPOINT = np.dtype(
    [
        *_fields(
            "i8",
            "iteration time_ns cpu_ns rss_anonymous rss_files rss_shared rss_high pymalloc_bytes "
            "mappings_resident stacks_resident allocator_held dense allocations",
        ),
        ("jvm", _fields("i8", "data code shared metaspace live collections")),
        ("stage_ns", "i8", (_STAGE_CAPACITY,)),
        ("totals", _COUNT, (CLASS_COUNT,)),
    ]
)
