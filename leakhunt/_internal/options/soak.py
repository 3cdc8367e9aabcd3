"""What a soak is asked to do, and what it tells its caller while it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.stopping import MOST_SECONDS, Stopper
from leakhunt._internal.model.recording import Run
from leakhunt._internal.paths import AGENT_FOLDER

if TYPE_CHECKING:
    from leakhunt._internal.workloads.traffic.client import Traffic

DEFAULT_STALL_SECONDS = 600.0
MOST_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """Those that apply alike to a scenario and to a command."""

    inputs: tuple[Path, ...] = ()  # files of requests
    allocators: tuple[str, ...] = ()
    iterations: int | None = None
    duration_seconds: float | None = None
    warmup_iterations: int | None = None
    memory_limit_bytes: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    out: Path | None = None
    keeps_private: bool = False

    @property
    def has_length(self) -> bool:
        return bool(self.iterations or self.duration_seconds)


def check_length(options: SharedOptions) -> None:
    if options.iterations and options.duration_seconds:
        raise UsageError("Give either --iterations or --duration, not both.")
    if options.iterations is not None and not 0 < options.iterations < 2**53:
        raise UsageError(f"--iterations is {options.iterations}. Give a length such as 10000.")
    if options.iterations and (options.warmup_iterations or 0) >= options.iterations:
        raise UsageError("--warmup leaves nothing to judge: --iterations includes it. Raise that.")


@dataclass(frozen=True, kw_only=True)
class SoakOptions(SharedOptions):
    scenario: str
    # For its PARAMS. With any but None, `sys.exit("why")` in its setup means wrong input.
    parameters: Mapping[str, str] | None = None
    python: str | None = None
    threads: int = 1
    stall_seconds: float = DEFAULT_STALL_SECONDS
    repeat: int = 1
    tracemalloc: bool = False
    memray: bool = False
    check_finite: bool = False


@dataclass(frozen=True, kw_only=True)
class RunOptions(SharedOptions):
    command: tuple[str, ...]
    traffic: "Traffic | None" = None
    ready_seconds: float = 300.0
    stall_seconds: float | None = None
    logs_output: bool = False  # into the run folder, in place of our own streams
    new_stopper: Callable[[], Stopper] | None = None  # for a run that ends once it can decide

    @property
    def is_endless(self) -> bool:
        return not (self.has_length or self.new_stopper)


@dataclass(frozen=True, kw_only=True)
class Harness:
    """What runs the loop in the target. By default, the agent loads a scenario."""

    agent_module: str = "session"
    orders: Mapping[str, object] = field(default_factory=dict)
    command: list[str] | None = None  # repeats the soak, where `leakhunt soak` cannot
    modules: tuple[str, ...] = ()  # a test runner's, whose own records are not the test's leaks
    unset_variables: tuple[str, ...] = ()
    # For a soak with no given length:
    new_stopper: Callable[[], Stopper] = Stopper
    most_seconds: float = MOST_SECONDS

    @property
    def hidden_paths(self) -> list[str]:
        """Frames with one of these in their path are left out of a failure's stack."""
        runner = [f"/{name[:-1]}/" for name in self.modules if name.endswith(".")]
        return [str(AGENT_FOLDER), "<frozen importlib", *runner]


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

    def on_snapshot(self, snapshot: Run) -> None:
        """What was just saved of the processes under one allocator. A slow listener gets fewer."""
