"""What a soak is asked to do, and what it tells its caller while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_STALL_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class SoakOptions:
    scenario: str
    allocators: tuple[str, ...] = ()
    iterations: int | None = None
    duration_seconds: float | None = None
    warmup_iterations: int | None = None
    python: str | None = None
    threads: int = 1
    memory_limit_bytes: int | None = None
    stall_seconds: float = DEFAULT_STALL_SECONDS
    repeat: int = 1
    tracemalloc: bool = False
    memray: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    out: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Progress:
    allocator: str
    activity: str
    iterations: int
    done_share: float | None  # none where the length is not known
    seconds_left: float | None
    rss_bytes: int
    native_bytes: int
    python_bytes: int


class Listener:
    """Hears of a soak as it goes. This one ignores it all."""

    def on_progress(self, progress: Progress) -> None:
        pass

    def on_remark(self, text: str) -> None:
        pass
