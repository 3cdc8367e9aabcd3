"""The options of a comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import UsageError
from ..judge.thresholds import Comparing
from ..model.units import parse_percentage
from . import settings as types
from .requirements import REQUIREMENTS, overridden
from .settings import COUNT, DURATION, SWITCH, Folder, ValueType, option
from .soak import DEFAULT_STALL_SECONDS, ITERATIONS, THREADS, StorageOptions

_MOST_PAIRS = 1000


def _read_allocator(value: object, folder: Folder) -> str:
    allocator, *others = types.ALLOCATORS.read(value, folder)
    if others:
        raise UsageError("Each side of a comparison has one allocator. Give one name.")
    return str(allocator)


def _parse_margin(text: str) -> float:
    if not 0 < (margin := parse_percentage(text)) <= 1:
        raise UsageError(f"{text!r} is out of range. Give more than 0%, up to 100%.")
    return margin


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one side is run. Each has a flag for both sides, and one for each side alone."""

    python: str | None = option(types.PROGRAM, "The interpreter")
    allocator: str | None = option(
        ValueType("NAME", _read_allocator), "The allocator, a tuning or a library"
    )
    threads: int | None = option(THREADS, "The threads that run iterations")
    environment: Mapping[str, str] = option(types.VARIABLES, "Set a variable", key="env")
    parameters: Mapping[str, str] | None = option(
        types.PARAMETERS, "Set one of the scenario's PARAMS", key="param"
    )
    # These override the ones that the scenario declares.
    requirements: tuple[str, ...] = option(
        REQUIREMENTS, "Build an environment with this, such as numpy==2.3.2", flags=("--with",)
    )

    def over(self, shared: "Settings") -> "Settings":
        return Settings(
            python=self.python or shared.python,
            allocator=self.allocator or shared.allocator,
            threads=self.threads or shared.threads,
            environment={**shared.environment, **self.environment},
            parameters={**(shared.parameters or {}), **(self.parameters or {})} or None,
            requirements=overridden(shared.requirements, self.requirements),
        )


@dataclass(frozen=True, kw_only=True)
class CompareOptions(StorageOptions):
    base: str  # a scenario, or a saved run
    new: str | None = None  # None compares `base` with itself, under other settings
    settings: Settings = field(default_factory=Settings)  # of both sides
    base_settings: Settings = field(default_factory=Settings)
    new_settings: Settings = field(default_factory=Settings)
    margin: float | None = option(  # as a share: 0.05 is 5%
        types.one("PERCENT", _parse_margin),
        "A change of speed or RSS up to this counts as none. Default: 5%.",
    )
    pairs: int | None = option(
        types.count(Comparing.LEAST_PROCESSES, _MOST_PAIRS),
        "Time this many pairs of processes. Default: 6 to 16, as needed.",
    )
    iterations: int | None = option(ITERATIONS, "The length of each process, warm-up included.")
    warmup_iterations: int | None = option(
        COUNT, "Do not time this many iterations at the start.", key="warmup"
    )
    cores: int | None = option(COUNT, "Pin both sides to this many cores. Default: as needed.")
    one_at_a_time: bool = option(
        SWITCH,
        "Never run both sides at once, as when they need the same port or GPU. It is noisier.",
    )
    stall_seconds: float = option(
        DURATION,
        "Stop if setup or one turn takes this long. Default: 10m.",
        key="stall_timeout",
        default=DEFAULT_STALL_SECONDS,
    )

    def sides(self) -> dict[str, tuple[str, Settings]]:
        return {
            "base": (self.base, self.base_settings.over(self.settings)),
            "new": (self.new or self.base, self.new_settings.over(self.settings)),
        }

    def check(self) -> None:
        sides = self.sides()
        if self.new is None and sides["base"] == sides["new"]:
            raise UsageError(
                f"There is nothing to compare {self.base} with. Give NEW, or what differs, "
                "such as --new-allocator jemalloc, --new-param NAME=VALUE or --new-python PATH."
            )
        if self.iterations and (self.warmup_iterations or 0) >= self.iterations:
            raise UsageError(
                "--warmup leaves nothing to time: --iterations includes it. Raise that."
            )
