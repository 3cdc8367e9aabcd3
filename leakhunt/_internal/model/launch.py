"""What is stored of a whole command under one allocator. Part of format 1, like the recording."""

from typing import Literal

from msgspec import Struct

Status = Literal["completed", "interrupted", "failed", "crashed", "stalled", "over-limit"]


class CgroupReading(Struct):
    """The OOM killer goes by the charge, less the page cache that can be given back."""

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


class Requests(Struct):
    url: str  # only its safe parts, unless the user asked to keep private values
    sent: int = 0
    failures: dict[str, int] = {}  # by status or error
    per_second: float = 0.0
    p50_seconds: float = 0.0
    p99_seconds: float = 0.0

    @property
    def have_all_failed(self) -> bool:
        return sum(self.failures.values()) == self.sent


class Launch(Struct):
    allocator: str
    pid: int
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
