"""The result of a comparison, as `result.json` and `--json` give it. Fields are only ever added."""

from typing import Literal

from msgspec import Struct

from .launch import Status
from .recording import Failure
from .result import Finding, Latency

MetricName = Literal[
    "latency", "throughput", "steady_rss", "peak_rss", "leak", "fd_leak", "thread_leak"
]
# A stage that only one side has is `unmatched`.
Change = Literal["worse", "better", "same", "noisy", "unmatched"]


class Figures(Struct, kw_only=True):
    """What one process measured."""

    iterations: int
    iterations_per_second: float
    latency: list[Latency]
    steady_rss: int
    peak_rss: int
    waited_seconds: float = 0.0  # for a core that other programs had; left out of the timings


class Side(Struct, kw_only=True):
    source: str  # the scenario, or the saved run
    allocator: str
    python_version: str
    threads: int | None = None  # none for a saved run
    environment: dict[str, str] = {}  # what was asked for, without secrets
    parameters: dict[str, str] = {}  # likewise
    packages: dict[str, str] = {}  # those in which the other side differs
    processes: list[Figures] = []  # in a comparison of scenarios, the nth of each side are a pair
    run: str | None = None  # the run folder that the leak rate is from
    findings: list[Finding] = []
    status: Status = "completed"
    failure: Failure | None = None


class Metric(Struct, kw_only=True):
    """Amounts are seconds, iterations a second, bytes, or what leaks in an iteration."""

    name: MetricName
    stage: str | None = None
    base: float | None
    new: float | None
    outcome: Change
    interval: tuple[float, float] | None = None  # of new less base; none with too little to go on
    margin: float | None = None  # a change up to this much counts as none
    may_be_worse: bool = False  # a regression is found, or cannot be ruled out
    remedy: str = ""  # for `noisy`
    base_share: float | None = None  # a stage's share of the time of all stages
    new_share: float | None = None


class Timing(Struct, kw_only=True):
    """How every timed process was run."""

    cores: list[int]
    warmup_iterations: int
    timed_iterations: int
    turn_iterations: int
    together: bool  # the two of a pair were alive at once, and took turns
    waits_left_out: bool  # time for which other programs had the core


class Comparison(Struct, kw_only=True):
    format: int
    verdict: Literal["regression", "inconclusive", "passed"]
    exit_status: int
    summary: str
    base: Side
    new: Side
    metrics: list[Metric]
    timing: Timing | None = None  # none for saved runs
    notes: list[str] = []
    folder: str | None = None  # where result.json and report.html were left
