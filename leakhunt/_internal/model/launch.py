"""What is stored of a whole tree of processes under one allocator, beside their recordings."""

from typing import Literal

from msgspec import Struct

# Only a monitored service is ever given as running.
Status = Literal[
    "completed", "interrupted", "failed", "crashed", "stalled", "over-limit", "running"
]
# How a process came to be measured: it ran a scenario, a scenario started it, it was part of a
# command, or it was already running and was watched from outside.
Mode = Literal["scenario", "child", "command", "attached"]


class CgroupReading(Struct):
    """A cgroup's memory. The OOM killer goes by the charge, less the page cache."""

    charge: int
    limit: int | None
    page_cache: int
    shared_memory: int
    oom_kills: int


class TreeReading(Struct):
    """All of the command's processes at one moment, without the probe's memory."""

    seconds: float  # since the launch
    processes: int
    pss: int  # each shared page counted once
    rss: int
    cgroup: CgroupReading | None = None
    zombies: int = 0  # they have ended, but count against a limit of processes until waited for
    file_pss: int = 0  # the part of `pss` that lies in mappings of files; 0 in older runs


class RouteRequests(Struct):
    route: str  # the method and the path's safe parts, such as `POST /rerank`
    sent: int = 0
    failures: dict[str, int] = {}
    p50_seconds: float = 0.0
    p99_seconds: float = 0.0


class Requests(Struct):
    url: str  # the first, with only its safe parts unless the user asked to keep private values
    sent: int = 0
    failures: dict[str, int] = {}  # by status or error
    per_second: float = 0.0
    p50_seconds: float = 0.0
    p99_seconds: float = 0.0
    routes: list[RouteRequests] = []

    @property
    def have_all_failed(self) -> bool:
        return sum(self.failures.values()) == self.sent


class Family(Struct):
    """Processes that run one command line but for its numbers, and count their iterations alike."""

    name: str
    is_of_workers: bool
    ended_count: int = 0  # not all of these have a recording


class Crash(Struct):
    name: str  # of the processes
    sentence: str
    was_at_work: bool  # it was counting its own requests or marks


class LoggedLeak(Struct):
    """A leak that a monitor has named. Times are in seconds since 1970."""

    identity: str
    text: str
    opened_at: float
    closed_at: float | None = None


class Service(Struct):
    """What tells whether a monitored service, and its judge, are still running."""

    started_at: float  # of its first process, in seconds since 1970
    saved_at: float = 0.0
    leaks: list[LoggedLeak] = []


class Launch(Struct):
    allocator: str
    pid: int
    mode: Mode = "command"  # its root's
    tree: int = 0
    # Whether its recordings are already those to judge, with recycled workers averaged.
    is_assembled: bool = False
    seconds: float = 0.0  # since its work began
    status: Status | None = None  # none while it runs, or if leakhunt was killed
    stop_reason: str = ""
    exit_status: int | None = None  # the command's own; negative for a signal
    peak_pss: int = 0
    peak_gpu: int | None = None
    readings: list[TreeReading] = []
    requests: Requests | None = None
    processes_seen: int = 0
    too_brief: dict[str, int] = {}  # how many processes of each name got no verdict
    notes: list[str] = []
    families: dict[int, Family] = {}
    crashes: list[Crash] = []
    judged_names: list[str] = []  # patterns of the processes that decide; with none, all do
    service: Service | None = None  # under `monitor`
    last_output: str = ""  # of a command that failed, with the stacks of one that stalled

    def end(self, status: Status, reason: str) -> None:
        """Keep the first cause, except that a later failure spoils a completed run."""
        if self.status is None or self.status == "completed" != status:
            self.status, self.stop_reason = status, reason

    @property
    def has_failed(self) -> bool:
        return self.status not in (None, "completed", "interrupted", "running")
