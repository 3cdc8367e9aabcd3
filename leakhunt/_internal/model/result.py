"""The result of a run, as `result.json` and `--json` give it. Fields are only ever added."""

from typing import Literal, get_args

from msgspec import Struct

from .domains import Kind
from .launch import CgroupReading, Requests, Status
from .recording import (
    ByIteration,
    CountedBy,
    Failure,
    Finiteness,
    Frame,
    HolderSearch,
    Mode,
    Pauses,
    Replies,
    TracedGrowth,
)
from .trigger import Trigger

RESULT_FORMAT = 1

# In order of precedence: the first that applies is the verdict.
Verdict = Literal["leak", "fragmentation", "inconclusive", "bounded", "clean"]


def verdict_rank(verdict: Verdict) -> int:
    """Rank a verdict, the gravest lowest."""
    return get_args(Verdict).index(verdict)


Retention = Literal["held", "lost", "garbage"]


class Place(Struct, frozen=True):
    """A line of the user's own code."""

    file: str
    line: int
    function: str
    source: str | None


class Figure(Struct):
    """A number that a rule went by. Its name is for people, and may change in any release."""

    name: str
    value: float
    threshold: float | None = None  # what the value was held against
    unit: str = ""  # `bytes`, `iterations`, `seconds` or `share`; empty for a count or a factor

    def __post_init__(self) -> None:
        # The judge's array scalars cannot be encoded.
        self.value = float(self.value)
        self.threshold = None if self.threshold is None else float(self.threshold)


class Opinion(Struct):
    """What one rule concluded, and why. Rules and their names may change in any release."""

    rule: str
    about: str  # `growth`, `slack`, `coverage` or `sight` of a process; `shape` of what grew
    conclusion: str  # a verdict, or a shape
    text: str
    advice: str = ""
    figures: list[Figure] = []


class Finding(Struct, kw_only=True):
    """One leak. Rates are bytes that the program asked for, or descriptors, or threads."""

    kind: Kind
    per_iteration: ByIteration[float]
    interval: ByIteration[tuple[float, float]]
    per_hour: float
    stage: str | None
    stack: list[Frame]
    place: Place | None = None
    kept_at: Place | None = None  # where the holder grows, if that is another line
    since_iteration: ByIteration[int] = 0
    counted_by: CountedBy = "loop"
    hourly_interval: tuple[float, float] | None = None
    retention: Retention | None = None  # none where it was not examined, or is unclear
    types: dict[str, float] = {}  # Python types or Java classes, with each one's share of the rate
    holder: list[str] = []  # the chain of references, from a module or a frame
    pointers_from: list[str] = []  # the libraries or blocks that point at the memory
    targets: list[str] = []  # of descriptors and mappings
    threads: list[str] = []
    advice: str = ""
    sites: list[int] = []  # in the recording
    parts: list["Finding"] = []  # where it joins several functions' leaks, or several holders'
    opinions: list[Opinion] = []  # on its largest part; the first decided
    limit: int | None = None  # of memory, descriptors or threads, whichever it uses up
    seconds_to_limit: float | None = None  # together with the other leaks that count against it
    trigger: Trigger | None = None  # none where it is not known
    pool: str | None = None  # the private pool that most of it lies in
    # Of a leak of Python objects, the share of the rate that is native memory which they keep.
    native_share: float = 0.0
    cause: str | None = None  # a framework's usual fault, if it is recognised as one
    identity: str = ""  # the same in every process that runs the same code


class Growth(Struct, kw_only=True):
    """Something that grew, and is not called a leak."""

    kind: Kind
    amount: int  # live at the end, or on the plateau
    until_iteration: ByIteration[int]
    per_iteration: ByIteration[float]  # at the end
    stage: str | None
    stack: list[Frame]
    place: Place | None = None
    reason: str = ""
    sites: list[int] = []
    opinions: list[Opinion] = []  # on its largest part; the first decided
    holder: list[str] = []  # as a finding's
    full_amount: int | None = None  # of a cache with a stated bound, by estimate


class Memory(Struct, kw_only=True):
    """The parts of RSS. They add up to it."""

    python_heap: int
    native_heap: int
    allocator_slack: int
    mappings: int
    files: int
    stacks: int
    unexplained: int


class GpuUse(Struct, kw_only=True):
    """None means unknown, and never zero."""

    memory: int | None  # at the end
    peak: int | None
    utilisation: float | None  # the mean over the run
    devices: list[str]
    unknown: str | None


class Jvm(Struct, kw_only=True):
    """The first three are resident. They are in `Memory.mappings`, or for ZGC's heap in `files`."""

    java_heap: int  # with the collector's tables
    metaspace: int | None  # none where it is unknown, and then counted with the heap
    code_cache: int
    live_objects: int | None  # on the Java heap, after the last full collection
    # These two are none where the JVM gives no Java stacks, as Java 8 does not.
    direct_buffers_kept: int | None  # those that outlived it; none if there was no collection
    direct_buffers_collected: int | None  # the most that one collection freed
    forced_collections: int


class Pool(Struct, kw_only=True):
    """A library's private pool, such as ONNX Runtime's arena."""

    name: str
    live_bytes: int | None  # in its blocks at the end; none if they could not be counted


class Latency(Struct, kw_only=True):
    stage: str
    count: int
    mean_seconds: float
    p50_seconds: float
    p99_seconds: float
    traced_densely: bool  # too few iterations ran without dense tracing to use those alone
    contended: bool = False  # other soaks ran on the machine meanwhile
    max_seconds: float | None = None  # the slowest; none only where an older release saved it


class PeakHolder(Struct, kw_only=True):
    """What one line of the program held when RSS was highest."""

    amount: int
    kind: Kind
    stage: str | None
    stack: list[Frame]
    place: Place | None = None


class PeakMoment(Struct, kw_only=True):
    rss: int
    stage: str | None
    iteration: ByIteration[int | None]  # none in setup
    holders: list[PeakHolder]  # the largest first


class Lead(Struct, kw_only=True):
    """Something that `attach` saw, which is worth following up but proves no leak."""

    source: str  # a kind of mapping; `descriptors`, `threads` or `mappings`; `py-spy` or `memray`
    text: str
    amount: int  # bytes, a count, or py-spy's samples
    per_hour: float = 0.0  # where it was still rising
    stack: list[Frame] = []


class Watched(Struct, kw_only=True):
    resident: dict[str, int]  # at the end, by kind of mapping
    leads: list[Lead]


class RunResult(Struct, kw_only=True):
    allocator: str
    pid: int
    status: Status
    iterations: ByIteration[int]
    verdict: Verdict
    peak_rss: int
    findings: list[Finding]
    summary: str = ""
    counted_by: CountedBy = "loop"
    mode: Mode = "scenario"
    tree: int = 0  # the same for processes that ran together, under one allocator
    # Of all but a scenario's own process:
    name: str = ""
    command: list[str] = []
    parent_pid: int | None = None
    workers: int = 1  # more where short-lived workers were judged together; figures are of one
    pss: int | None = None
    watched: Watched | None = None  # by `attach`
    advice: str = ""
    seconds: float = 0.0
    span_from_seconds: float | None = None  # under `monitor`: how much earlier time is left out
    stop_reason: str = ""
    warmup_iterations: ByIteration[int] = 0
    levelled: list[Growth] = []
    undecided: list[Growth] = []
    settle_iterations: ByIteration[int | None] = None  # a length that would settle a doubt
    # With 95% confidence, any leak that was missed is rarer than the first of these, or slower
    # than the other two. They are none unless the run could have cleared the process.
    rarest_visible_every_iterations: ByIteration[float | None] = None
    smallest_visible_per_iteration: ByIteration[float | None] = None
    smallest_visible_per_hour: float | None = None
    fragmentation_bytes: int = 0
    rss: int = 0
    steady_rss: int = 0  # the median over the last quarter of the run
    peak_descriptors: int = 0  # these two are the most at any checkpoint
    peak_threads: int = 0
    peak: PeakMoment | None = None
    suggestions: list[str] = []  # ways to hold less memory, each from evidence in this run
    memory: Memory | None = None
    gpu: GpuUse | None = None  # none where no use of a GPU was seen
    jvm: Jvm | None = None
    pools: list[Pool] = []
    memory_limit: int | None = None
    seconds_to_limit: float | None = None  # the soonest of its findings'
    latency: list[Latency] = []
    contended: bool = False  # as in its latencies; its pace, and so its hourly rates, may be low
    tracemalloc: list[TracedGrowth] | None = None
    holder_search: HolderSearch | None = None  # none if no Python was asked
    pauses: Pauses | None = None  # none without the probe
    failure: Failure | None = None
    replies: Replies | None = None  # of a DJL model
    finiteness: Finiteness | None = None  # with --check-finite
    notes: list[str] = []
    opinions: list[Opinion] = []  # the first decided the verdict


class CommandResult(Struct, kw_only=True):
    """The whole tree of a command, or of a scenario that had children, under one allocator."""

    allocator: str
    status: Status
    stop_reason: str
    exit_status: int | None  # the command's own; negative for a signal
    peak_pss: int  # each shared page counted once
    steady_pss: int  # the median over the last quarter of the run
    rss: int  # the same, of the sum over its processes
    cgroup: CgroupReading | None  # at the end. It counts leakhunt too
    requests: Requests | None
    processes_seen: int
    too_brief: dict[str, int]  # how many processes of each name got no verdict
    notes: list[str]
    peak_gpu: int | None = None  # of its processes together; none where unknown
    tree: int = 0


class Spread(Struct):
    """Over the repeats of one allocator."""

    median: float
    low: float
    high: float


class AllocatorRow(Struct, kw_only=True):
    allocator: str
    repeats: int
    steady_rss: Spread
    peak_rss: Spread
    slack: Spread
    iterations_per_second: Spread
    p99_seconds: Spread  # of a whole iteration: the sum over its stages
    # These two are none only in a plan's result that an older release saved.
    steady_anonymous: Spread | None = None  # `steady_rss` without the pages of files
    cpu_seconds: Spread | None = None  # of one iteration, in all processes; 0 where none is counted


class AllocatorChoice(Struct, kw_only=True):
    """Which allocator to deploy. There is a winner only where it leads beyond the noise."""

    rows: list[AllocatorRow]
    summary: str
    winner: str | None = None
    environment: dict[str, str] = {}  # what the winner needs, outside leakhunt
    dockerfile: list[str] = []
    systemd: list[str] = []


class Check(Struct, kw_only=True):
    """One question that the gate asked of one run."""

    allocator: str  # empty where it is about no one run
    name: str
    outcome: Literal["passed", "warning", "failed", "inconclusive", "error"]
    message: str
    allowed: float | None = None
    measured: float | None = None
    findings: list[Finding] = []  # the leaks that it counted, or excused
    place: Place | None = None  # the line that it is about, where that is not a leak's
    rule: str | None = None  # of suppression
    scenario: str | None = None  # its name in a plan
    process: str | None = None  # which of a command's


class Gate(Struct, kw_only=True):
    passed: bool
    exit_status: int
    checks: list[Check]


class Cell(Struct, kw_only=True):
    """One scenario of a plan, under one allocator."""

    name: str
    scenario: str
    allocator: str
    exit_status: int
    folder: str | None  # its run folder, inside the plan's; none if it was not soaked
    runs: list[int]  # positions in the result's runs
    error: str | None = None  # why it was not soaked


class Result(Struct, kw_only=True):
    format: int
    verdict: Verdict
    scenario: str
    runs: list[RunResult]
    allocators: AllocatorChoice | None = None  # where more than one was soaked
    gate: Gate | None = None
    cells: list[Cell] = []  # of a plan, whose path is then the scenario
    commands: list[CommandResult] = []

    def runs_in(self, tree: int) -> list[RunResult]:
        return [each for each in self.runs if each.tree == tree]

    def is_alone(self, run: RunResult) -> bool:
        """Tell whether it is a scenario that had no children."""
        return all(each.tree != run.tree for each in self.commands)

    @property
    def is_of_scenario(self) -> bool:
        return all(each.mode in ("scenario", "child") for each in self.runs)
