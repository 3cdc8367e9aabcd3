"""The result of a bisect, as `result.json` and `--json` give it. Fields are only ever added."""

from typing import Literal

from msgspec import Struct

from .result import Finding

Side = Literal["good", "bad"]
Skip = Literal["yanked", "pre-release", "uninstallable", "failed", "inconclusive"]
# No installer picks these by itself, so they are nobody's upgrade.
NEVER_CHOSEN: tuple[Skip, ...] = ("yanked", "pre-release")


class Trial(Struct, kw_only=True):
    """What became of one release."""

    version: str
    outcome: Side | Skip
    reason: str = ""  # why it was skipped
    finding: Finding | None = None  # the leak that is followed, as it is in this release
    other_findings: list[Finding] = []
    iterations: int | None = None
    peak_rss: int | None = None
    packages: dict[str, str] = {}  # the others in its environment
    run: str | None = None  # its run folder, from the bisect's


class Move(Struct, kw_only=True):
    """Another package that differs across the boundary. None where it is not installed."""

    package: str
    good: str | None
    bad: str | None


class Boundary(Struct, kw_only=True):
    """The closest two releases that differ."""

    good: str
    bad: str
    release: str  # the newer of them: it brought the fault, or fixed it
    untried: list[str]  # between them, so that the change may be in any of these
    moved: list[Move]
    pin: str


class Bisection(Struct, kw_only=True):
    format: int
    status: Literal["found", "range", "unconfirmed", "interrupted"]
    exit_status: int
    scenario: str
    package: str
    good: str
    bad: str
    seeks: Literal["regression", "fix"]
    max_peak: float | None = None
    summary: str = ""
    boundary: Boundary | None = None  # none until both ends are confirmed
    trials: list[Trial] = []  # the oldest release first
    notes: list[str] = []

    def trial(self, version: str) -> Trial:
        return next(each for each in self.trials if each.version == version)
