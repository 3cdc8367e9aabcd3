"""What a soak or a run is asked to do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.model.traffic import Traffic

DEFAULT_STALL_SECONDS = 600.0
MOST_THREADS = 1024
MOST_REPEATS = 100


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
    traffic: Traffic | None = None
    ready_seconds: float = 300.0
    stall_seconds: float | None = None
    logs_output: bool = False  # into the run folder, in place of our own streams
    new_stopper: Callable[[], Stopper] | None = None  # for a run that ends once it can decide

    @property
    def is_endless(self) -> bool:
        return not (self.has_length or self.new_stopper)


def check_soak_options(options: SoakOptions) -> None:
    check_length(options)
    if not 1 <= options.threads <= MOST_THREADS:
        raise UsageError(f"--threads is {options.threads}. Give 1 to {MOST_THREADS}.")
    if not 1 <= options.repeat <= MOST_REPEATS:
        raise UsageError(f"--repeat is {options.repeat}. Give 1 to {MOST_REPEATS}.")
