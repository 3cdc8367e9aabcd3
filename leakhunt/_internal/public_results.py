"""The results that the Python API returns. Their fields are those of `result.json`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Frame:
    function: str
    file: str | None
    line: int | None
    library: str | None = None  # none for a Python frame


@dataclass(frozen=True, kw_only=True)
class TriggerInput:
    """A line of one of your files, or an input that a scenario has named."""

    file: str | None
    line: int | None
    name: str | None


@dataclass(frozen=True, kw_only=True)
class Trigger:
    """What sets a leak off."""

    routes: tuple[str, ...]
    inputs: tuple[TriggerInput, ...]  # empty if all of those routes' inputs leak
    on_failure: bool
    is_complete: bool  # if not, others may leak too, and empty `inputs` means unknown
    text: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One leak. Rates are bytes that the program asked for, or descriptors, or threads."""

    kind: str
    per_iteration: float | None  # these two are none where iterations are unknown
    interval: tuple[float, float] | None
    per_hour: float
    stage: str | None
    place: Frame | None  # the innermost line of your own code
    stack: tuple[Frame, ...] = field(repr=False)  # from the outermost frame to the allocation
    holder: tuple[str, ...] = field(repr=False)
    advice: str = field(repr=False)
    trigger: Trigger | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One process, under one allocator."""

    allocator: str
    pid: int
    status: str
    verdict: str
    summary: str
    iterations: int | None
    peak_rss: int
    steady_rss: int
    findings: tuple[Finding, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Check:
    """One question that a gate asked."""

    allocator: str
    name: str
    outcome: str
    message: str
    allowed: float | None
    measured: float | None


@dataclass(frozen=True, kw_only=True)
class Metric:
    """One thing that was compared."""

    name: str
    stage: str | None
    base: float | None
    new: float | None
    outcome: str
    interval: tuple[float, float] | None  # of new minus base


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _Shown:
    verdict: str
    exit_status: int  # as the command would have exited
    folder: Path | None
    _json: str
    _text: Callable[[], str]
    _html: Callable[[], str]

    def to_dict(self) -> dict[str, Any]:
        """Return all that `result.json` holds."""
        content: dict[str, Any] = json.loads(self._json)
        return content

    def __str__(self) -> str:
        return self._text()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.verdict}, exit status {self.exit_status}>"

    def _repr_html_(self) -> str:
        return self._html()


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(_Shown):
    runs: tuple[Run, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Return the findings of every run."""
        return tuple(finding for run in self.runs for finding in run.findings)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GateResult(Result):
    passed: bool
    checks: tuple[Check, ...]

    def __bool__(self) -> bool:
        """Be false unless it passed, so that `assert gate(...)` works."""
        return self.passed


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(_Shown):
    summary: str
    metrics: tuple[Metric, ...]
