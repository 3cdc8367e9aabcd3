"""Defines a gate's budgets, and its rules in LeakSanitizer's syntax that name known leaks."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...errors import UsageError
from ...model.names import short_function, short_path
from ...model.recording import Frame
from ...model.result import RunResult

# Each is tried on every frame of every leak.
MOST_RULES = 10_000
# A `#` with no space before it belongs to a name, such as a C++ lambda's.
_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Rule:
    pattern: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"leak:{self.pattern}"

    def _names(self, frame: Frame) -> Iterator[str]:
        yield from (frame.function, short_function(frame), frame.library or "")
        if frame.file:
            # Else `leak:acme` would excuse all of a checkout in `acme-demo/`.
            is_whole = frame.library or "/" in self.pattern
            yield frame.file if is_whole else short_path(frame.file)
            yield os.path.basename(frame.file)

    def matches(self, stack: Sequence[Frame]) -> bool:
        """Match any part of a function, file or library, unless `^` or `$` anchors the pattern."""
        body = self.pattern.removeprefix("^").removesuffix("$")
        wanted = re.compile(
            "^" * self.pattern.startswith("^")
            + ".*".join(map(re.escape, body.split("*")))
            + "$" * self.pattern.endswith("$")
        )
        return any(name and wanted.search(name) for frame in stack for name in self._names(frame))


def parse_rules(text: str, file: str) -> list[Rule]:
    rules: list[Rule] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not (content := _COMMENT.sub("", line).strip()):
            continue
        kind, _, pattern = (part.strip() for part in content.partition(":"))
        if kind.lower() != "leak" or not pattern.strip("^$"):
            raise UsageError(
                f"{file}:{number}: {content[:80]!r} is not a rule. Write `leak:` and part of the "
                "name of a function, file or library, such as leak:libfoo.so."
            )
        if len(rules) == MOST_RULES:
            raise UsageError(
                f"{file}:{number}: There are more than {MOST_RULES:,} rules. Join some with *, "
                "or excuse what is known with --baseline."
            )
        rules.append(Rule(pattern, file, number))
    return rules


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
