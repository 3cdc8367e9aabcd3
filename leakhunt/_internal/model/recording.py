"""What is stored of a run. These types are the format of the run folder.

Stored folders must open in every later release: add fields with defaults, and never rename,
remove or reinterpret one. Amounts are bytes unless a name says otherwise; for descriptors and
threads they are counts.
"""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from .domains import Kind
from .launch import Launch, Status
from .launch import Mode as Mode
from .series import Series
from .trigger import FoundTrigger

FORMAT = 2

# What an iteration is: a turn of the agent's loop, a mark of the program's, a request that this
# process accepted, any request to its tree, an iteration of the scenario whose child this process
# is, or a tick of the clock.
CountedBy = Literal["loop", "marks", "own-requests", "all-requests", "scenario", "clock"]
# What a recording is of: the process that leakhunt started, another of its tree, a program that
# the probe was not in, a process as it was just before it wound down, or a root with no tables.
Role = Literal["root", "member", "unprobed", "before-exit", "placeholder"]

# Whether the probe's hook into a pool can be trusted. It stays out of an unknown build.
PoolState = Literal["unproven", "proven", "unknown", "disproved"]

# Marks a field that counts iterations, or is a rate by them. Where the clock counted, it holds
# ticks, which mean nothing to a user, so it is published as null.
_T = TypeVar("_T")
BY_ITERATION = "by iteration"
ByIteration = Annotated[_T, BY_ITERATION]
_Derived = TypeVar("_Derived", bound=Struct)


def derive(to: type[_Derived], source: Struct, /, **fields: Any) -> _Derived:
    """Make a struct from `fields`, and from the source's other fields that have the same names."""
    shared = set(to.__struct_fields__) & set(source.__struct_fields__)
    return to(**({name: getattr(source, name) for name in shared} | fields))


class Frame(Struct, frozen=True):
    """Only a native frame has a library. One without a symbol is named `library+offset`."""

    function: str
    file: str | None = None
    line: int | None = None
    library: str | None = None
    offset: int | None = None  # of the function's start, in the library
    build_id: str | None = None
    inlined: bool = False
    own: bool = False  # in the user's code, not in an installed package


# The whole stack of all that a JVM allocates for itself.
JVM_ITSELF = Frame("HotSpot", library="libjvm.so")
# These allocate on a program's behalf, so their caller is the one to blame.
PLUMBING_LIBRARIES = ("libc.so", "libstdc++", "ld-linux", "libjvm.so")


class Levels(Struct, omit_defaults=True):
    """A site's weighted amounts, at those checkpoints where they moved."""

    checkpoint: list[int] = []
    live: list[int] = []
    blocks: list[int] = []
    floor: list[int] = []  # the least since the checkpoint before; elsewhere it equals `live`
    high_iteration: list[int] = []  # when `live` last passed its highest value


class Survivors(Struct, omit_defaults=True):
    """A site's samples that were live at the end, oldest first."""

    iteration: list[int] = []  # -1 before the loop
    amount: list[int] = []  # as asked for
    weight: list[int | float] = []  # how many allocations each stands for
    size_class: list[int] = []


class CacheShare(Struct, omit_defaults=True):
    """A cache that states a bound, as it was when some of a site's blocks were found in it."""

    holder: list[str]  # the references that lead to it
    room_factor: Annotated[float, Meta(ge=1)]  # its capacity over its size
    entry_blocks: int = 0  # of those examined, how many belong to its keys, values and links
    own_blocks: int = 0  # and how many to its own containers, such as a dict's table
    # The share of its entries that samples stand for. The others came outside the measurement.
    sampled_share: Annotated[float, Meta(gt=0)] = 1.0
    own_bytes: int = 0  # in all of its own containers
    own_full_bytes: int = 0  # the same when it is full, by estimate
    is_linked: bool = False  # its entries refer to one another


class Inspection(Struct, omit_defaults=True):
    """What was learnt, after the measurement, about some of a growing site's survivors."""

    examined: int = 0
    # Of those, how many have a pointer to them anywhere in memory; none if it could not be read.
    pointed_at: int | None = None
    pointed_from_globals: int = 0
    pointers_from: dict[str, int] = {}  # by library or block
    owning_sites: dict[int, int] = {}  # how many, by estimate, each site's blocks point at
    types: dict[str, int] = {}  # of the Python objects that the blocks are, or belong to
    owners: int = 0  # how many distinct objects those are
    reachable: int = 0  # blocks whose object Python code can reach
    in_garbage: int = 0  # blocks in cycles that a disabled collector would have freed
    holder: list[str] = []  # the references that lead to what holds most of them
    is_cut_short: bool = False  # no holder was found, but the search did not see every object
    # If that is a cache with a capacity, that over its present size. Only in older recordings.
    room_factor: float = 0.0
    caches: list[CacheShare] = []
    uncached: int = 0  # beside those, blocks that are surely lost or held by something else
    are_uncached_young: bool = False  # none of those is among the older half of its blocks
    # If the blocks hang at scattered places from one block that is older than they, its slots.
    table_slots: int = 0
    live_bytes: int = 0  # the site's at the time, since the run may have gone on; 0 if unknown
    # What each block keeps alive inside an arena or pool, on average, and those arenas' sites.
    arena_bytes: float = 0.0
    arena_sites: list[int] = []
    is_recycled: bool = False  # they come from a free list, so the site may be a bystander's
    retraced_stack: list[int] = []  # their true origin, if tracemalloc then found it
    retraced_stage: str | None = None


class Keeper(Struct, omit_defaults=True):
    """What Python objects lead to a site's blocks through native memory, and alone keep them."""

    share: float = 0.0  # of the blocks, by estimate
    holder: list[str] = []  # empty if pointers were followed, and none led to them
    is_lone: bool = False  # they are inside one long-lived object, and not one for each entry


class HolderSearch(Struct):
    """What the search for holders cost the process. No peak or level includes it."""

    added_bytes: int  # at its highest, with copies of pages that were shared since a fork
    seconds: float
    # Why it left something undone: too little room under a memory limit, or its own bound on
    # memory or on time.
    stopped_by: Literal["room", "memory", "time"] | None = None


class Pauses(Struct):
    """The checkpoints and forced garbage collections that could hold the program up in mid-run."""

    count: int
    seconds: float  # in all
    longest_seconds: float


class RouteShare(Struct):
    """The survivors of one site that were made for requests to one route."""

    amount: int
    requests: int  # that they were made for


class Site(Struct, omit_defaults=True):
    """One distinct stack in one stage."""

    id: int
    kind: Kind
    stage: str | None
    stack: list[int]  # indexes of frames, outermost first
    levels: Levels = field(default_factory=Levels)
    survivors: Survivors = field(default_factory=Survivors)
    oldest_death_iterations: int = 0  # the greatest age at which a sample was released
    live_at_peak: int = 0
    collected: int = 0  # garbage that leakhunt's own collections released
    threads: dict[str, int] = {}  # survivors by the thread that allocated them, or that they are
    thread_ids: list[int] = []
    targets: dict[str, int] = {}  # survivors by what they are open on, or map
    inspection: Inspection | None = None
    keeper: Keeper | None = None  # none where that is not known
    pool: str | None = None  # that its blocks lie in
    grows_pool: str | None = None  # whose own memory they are
    is_garbage: bool = False  # a collection after the recording's end released its survivors
    garbage_samples: int = 0  # survivors that only a cycle keeps, which awaits the collector
    earlier_high: int = 0  # its highest level before the recording's span
    usual_level: int = 0  # what the same stack was seen to stay within, in another process
    routes: dict[str, RouteShare] = {}  # where a framework told the probe of them
    trigger: int | None = None  # an index of the recording's triggers


class History(Struct, omit_defaults=True):
    """Exact readings at each checkpoint. The first is taken between setup and the loop."""

    iteration: list[int] = []  # how many had been begun
    seconds: list[float] = []  # since the first checkpoint
    cpu_seconds: list[float] = []
    rss: list[int] = []  # without the probe's own memory
    rss_anonymous: list[int] = []
    pymalloc_pools: list[int] = []
    mappings_resident: list[int] = []
    stacks_resident: list[int] = []
    allocator_held: list[int] = []  # by its own statistics; -1 where it has none
    dense: list[bool] = []  # whether stacks were taken densely in the window that ends here
    allocations: list[int] = []  # so far, by estimate; empty in older recordings
    routed_requests: list[int] = []  # so far; empty unless a framework told the probe of any
    stage_seconds: dict[str, list[float]] = {}  # cumulative
    class_blocks: dict[int, list[int]] = {}  # classes that were never used are left out
    class_bytes: dict[int, list[int]] = {}  # as the allocator rounded them
    pool_bytes: dict[str, list[int]] = {}  # in live blocks, by each pool whose hook is trusted
    # These two are empty unless the recording began in a process that was already running. Its
    # totals then hold only what changed since. They give what has been released so far that the
    # probe never saw being made, and that those totals therefore leave out.
    unknown_pool_blocks: list[int] = []
    unknown_mapped_bytes: list[int] = []
    # Empty unless it is a JVM. The first two are its share of `mappings_resident`.
    jvm_data_resident: list[int] = []
    jvm_code_resident: list[int] = []
    jvm_shared_resident: list[int] = []  # ZGC's heap
    jvm_metaspace: list[int] = []  # committed; -1 where it is unknown
    jvm_live: list[int] = []  # on the Java heap, after the last forced collection; or -1
    jvm_most_live: list[int] = []  # what that heap can hold, or -1; empty in older recordings
    jvm_collections: list[int] = []  # full ones that were forced, or in a live service its own

    @property
    def began_late(self) -> bool:
        return bool(self.unknown_pool_blocks)


class Histogram(Struct):
    nanoseconds: list[int] = []  # the middle of each bucket
    count: list[int] = []


class Peak(Struct):
    rss: int = 0
    iteration: int | None = None
    stage: str | None = None


class Failure(Struct):
    message: str
    details: str = ""  # a traceback, or the end of the workload's output
    iteration: ByIteration[int | None] = None
    stage: str | None = None


class Replies(Struct):
    """Those of a DJL model. A batch or a stream counts as one."""

    count: int
    errors: int
    first_error: Failure | None = None


class Failures(Struct, omit_defaults=True):
    """The requests that failed in one way, such as with one status."""

    count: int
    way: str = ""
    last: int | None = None  # its number, where that is known
    had_reply: bool = True


class Work(Struct, omit_defaults=True):
    """The requests or iterations that leakhunt gave to the whole tree."""

    done: int = 0
    inputs: int = 0  # which are sent in turn, again and again
    cycle: int = 0  # how many requests it takes to send each of them once
    failures: list[Failures] = []
    concurrency: int = 1  # as asked for
    most_in_flight: int = 1


class NotFinite(Struct):
    iteration: int
    stage: str
    where: str  # such as `result['scores'][0, 3]`
    value: str  # such as `nan` or `-inf`, which JSON has no number for


class Finiteness(Struct):
    """What `--check-finite` saw. Each stage of each iteration gives one result."""

    checked: int  # results that held floating-point numbers
    not_finite: int
    first: NotFinite | None = None
    unreadable: str | None = None  # a type that raised when it was read


class TracedGrowth(Struct):
    """One line of tracemalloc's snapshot difference."""

    file: str
    line: int
    per_iteration: ByIteration[float]


class Event(Struct):
    seconds: float  # since the launch
    text: str


class Running(Struct):
    """How often py-spy found one stack running."""

    stack: list[int]  # indexes of the recording's frames, outermost first
    while_growing: int = 0
    while_level: int = 0


class Watch(Struct, omit_defaults=True):
    """What py-spy and memray saw of an attached process."""

    running: list[Running] = []
    growing_seconds: int = 0  # of those that py-spy sampled
    level_seconds: int = 0
    memray_seconds: int = 0  # what it found is in the recording's sites


class CodePlaces(Struct, omit_defaults=True):
    """What it takes to tell the user's frames from others."""

    scenario_file: str | None = None
    foreign_folders: list[str] = []  # the standard library's, and leakhunt's
    program: str | None = None  # the executable's name, if it has debug information


class Recording(Struct, omit_defaults=True):
    """All that was recorded of one process, from one exec."""

    allocator: str
    pid: int
    exec_number: int = 0
    status: Status | None = None  # none while it runs, or if leakhunt was killed
    stop_reason: str = ""
    counted_by: CountedBy = "loop"
    mode: Mode = "scenario"
    tree: int = 0  # the number of its launch
    role: Role = "root"
    family: int = 0  # of a member, as its launch numbers them
    has_ended: bool = False  # before the run did
    # Of all but a scenario's own process:
    name: str = ""
    command: list[str] = []
    parent_pid: int | None = None
    workers: int = 1  # more where this is the mean of short-lived workers, each from its birth
    pss: int | None = None
    age_seconds: float = 0.0  # since its start or, for a scenario's child, since the loop's
    is_unseen: bool = False  # the probe was not in it, or could not see all of its heap
    unseen_remedy: str = ""
    watch: Watch | None = None  # by `attach`, which has series in place of a history
    failure: Failure | None = None
    replies: Replies | None = None
    finiteness: Finiteness | None = None
    allocator_library: str = ""
    allocator_preload: str = ""  # what LD_PRELOAD would say in production; empty for glibc
    allocator_package: str = ""  # Debian's
    allocator_settings: dict[str, str] = {}
    python_version: str = ""
    packages: dict[str, str] = {}
    warmup_iterations: int | None = None  # as the user set it
    memory_limit: int | None = None
    descriptor_limit: int | None = None
    thread_limit: int | None = None
    work: Work | None = None  # none where leakhunt gave it none, and in older recordings
    pool_states: dict[str, PoolState] = {}
    route_requests: dict[str, int] = {}  # by the framework's pattern, under another's traffic
    triggers: list[FoundTrigger] = []
    is_open_ended: bool = False  # leakhunt chose the length, and could wait for a rare leak
    collector_enabled: bool = True
    is_live_service: bool = False  # no garbage was collected for leakhunt
    # In a monitor's recording, which is of the latest part of a long one: when that part began.
    span_from_seconds: float | None = None
    was_killed: bool = False  # under a monitor, it ended with no time to say so
    was_recycled: bool = False  # under a monitor, it ended while its service went on
    keeps_private: bool = False  # the user asked for arguments, URLs and keys to be stored whole
    probe_bytes: int = 0
    samples_taken: int = 0
    samples_dropped: int = 0
    late_samples_dropped: int = 0  # those of them that came after start-up
    stacks_dropped: int = 0  # of samples that were kept
    most_collected_bytes: int = 0  # the most garbage that one of leakhunt's collections released
    released_bytes: int = 0  # to malloc, during the loop
    released_large_bytes: int = 0  # of those, in blocks of 128 KiB or more
    peak: Peak = field(default_factory=Peak)
    history: History = field(default_factory=History)
    series: dict[str, Series] = {}  # by kind; a source that it did not use has none
    frames: list[Frame] = []
    code: CodePlaces | None = None  # none where the frames already say whose they are
    sites: list[Site] = []
    sources: dict[str, dict[int, str]] = {}  # the lines around the user's frames
    descriptors: dict[str, int] = {}  # open at the end, by target
    threads: dict[str, int] = {}  # running at the end, by name
    latency_thin: dict[str, Histogram] = {}  # by stage
    latency_dense: dict[str, Histogram] = {}
    tracemalloc: list[TracedGrowth] | None = None
    holder_search: HolderSearch | None = None  # none if no Python was asked
    pauses: Pauses | None = None  # none without the probe
    harness_modules: list[str] = []  # a test runner's, as prefixes of its types' names
    is_contended: bool = False  # other soaks ran on its machine meanwhile
    host: str = ""  # where it ran, if that was a cluster's worker
    notes: list[str] = []  # limits of this recording that its reader should know
    journal: list[Event] = []

    @property
    def is_monitored(self) -> bool:
        return self.span_from_seconds is not None


class Manifest(Struct):
    """`run.json`: what was asked for, and where each process's recording is."""

    format: int
    version: str
    scenario: str
    started_at: str
    command: list[str] = []
    machine: dict[str, str] = {}
    processes: list[str] = []
    launches: list[Launch] = []  # one for each tree; format 1 has none for a scenario


class Run(Struct):
    manifest: Manifest
    recordings: list[Recording]
