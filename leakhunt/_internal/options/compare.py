"""What a comparison is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.comparison.metrics import LEAST_PROCESSES
from leakhunt._internal.options.requirements import overridden
from leakhunt._internal.options.soak import DEFAULT_STALL_SECONDS, MOST_THREADS

_MOST_PAIRS = 1000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a side is run. What is left out is as for a soak."""

    python: str | None = None
    allocator: str | None = None
    threads: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, str] | None = None
    requirements: tuple[str, ...] = ()  # over those that the scenario declares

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
class CompareOptions:
    base: str  # a scenario, or a saved run
    new: str | None = None  # none: the same again, under its own settings
    settings: Settings = Settings()  # of both sides
    base_settings: Settings = Settings()
    new_settings: Settings = Settings()
    margin: float | None = None  # as a share: 0.05 is 5%
    pairs: int | None = None
    iterations: int | None = None  # of each process, warm-up included
    warmup_iterations: int | None = None
    cores: int | None = None
    one_at_a_time: bool = False
    stall_seconds: float = DEFAULT_STALL_SECONDS
    out: Path | None = None
    keeps_private: bool = False

    def sides(self) -> dict[str, tuple[str, Settings]]:
        return {
            "base": (self.base, self.base_settings.over(self.settings)),
            "new": (self.new or self.base, self.new_settings.over(self.settings)),
        }

    def check(self) -> None:
        for prefix, settings in (
            ("", self.settings),
            ("base-", self.base_settings),
            ("new-", self.new_settings),
        ):
            if settings.threads is not None and not 1 <= settings.threads <= MOST_THREADS:
                raise UsageError(
                    f"--{prefix}threads is {settings.threads}. Give 1 to {MOST_THREADS}."
                )
        sides = self.sides()
        if self.new is None and sides["base"] == sides["new"]:
            raise UsageError(
                f"There is nothing to compare {self.base} with. Give NEW, or what differs, "
                "such as --new-allocator jemalloc, --new-param NAME=VALUE or --new-python PATH."
            )
        if self.margin is not None and not 0 < self.margin <= 1:
            raise UsageError(f"--margin is {self.margin:.0%}. Give more than 0%, up to 100%.")
        if self.pairs is not None and not LEAST_PROCESSES <= self.pairs <= _MOST_PAIRS:
            raise UsageError(f"--pairs is {self.pairs}. Give {LEAST_PROCESSES} to {_MOST_PAIRS}.")
        if self.iterations is not None and not 0 < self.iterations < 2**53:
            raise UsageError(f"--iterations is {self.iterations}. Give a length such as 10000.")
        if self.iterations and (self.warmup_iterations or 0) >= self.iterations:
            raise UsageError(
                "--warmup leaves nothing to time: --iterations includes it. Raise that."
            )
