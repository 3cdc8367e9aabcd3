"""What a gate allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from leakhunt.analysis.gate._suppressions import Rule
from leakhunt.record._result import RunResult


@dataclass(frozen=True)
class Budgets:
    """With neither budget for leaks, any leak fails. Any other that is absent is not checked."""

    leak_bytes_per_iteration: float | None = None
    peak_rss_bytes: float | None = None
    leak_bytes_per_hour: float | None = None
    steady_rss_bytes: float | None = None
    descriptors: int | None = None
    threads: int | None = None
    peak_gpu_bytes: float | None = None
    p99_seconds: Mapping[str, float] = field(default_factory=dict)  # by stage
    suppressions: tuple[Rule, ...] = ()
    baseline: tuple[RunResult, ...] = ()
