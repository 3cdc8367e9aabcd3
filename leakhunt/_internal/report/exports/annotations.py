"""A gate's checks as GitHub's workflow commands, which mark lines of a pull request."""

from collections.abc import Iterator
from pathlib import Path

from leakhunt._internal.model.result import Check, Finding, Gate
from leakhunt._internal.report.gate_text import check_text
from leakhunt._internal.report.text import plain

_LEVELS = {"failed": "error", "error": "error", "inconclusive": "error", "warning": "warning"}
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def _position(lines: list[tuple[str, int]], workspace: Path) -> dict[str, str]:
    """The first of the lines that is in the repository."""
    for file, line in lines:
        # The name may come from someone else's run, and be none that a file can have.
        if "\0" not in file and (path := Path(file).resolve()).is_relative_to(workspace):
            return {"file": str(path.relative_to(workspace)), "line": str(line)}
    return {}


def _own_lines(finding: Finding) -> list[tuple[str, int]]:
    frames = reversed(finding.stack)
    return [(each.file, each.line) for each in frames if each.own and each.file and each.line]


def _marks(check: Check, workspace: Path) -> Iterator[tuple[dict[str, str], str]]:
    for finding in check.findings:
        yield _position(_own_lines(finding), workspace), finding.advice
    if not check.findings:
        lines = [(check.place.file, check.place.line)] if check.place else []
        yield _position(lines, workspace), ""


def render_annotations(gate: Gate, workspace: Path) -> str:
    # GitHub shows ten of a level for a step, so a line is marked once, not once an allocator.
    commands: dict[object, str] = {}
    for check in gate.checks:
        if (level := _LEVELS.get(check.outcome)) is None:
            continue
        for position, advice in _marks(check, workspace.resolve()):
            properties = position | {"title": f"leakhunt: {check.name} ({check.outcome})"}
            head = ",".join(
                f"{name}={plain(value).translate(_IN_PROPERTY)}"
                for name, value in properties.items()
            )
            text = "\n".join(map(plain, filter(None, (check_text(check), advice))))
            commands.setdefault(
                head if position else (head, text),
                f"::{level} {head}::{text.translate(_IN_MESSAGE)}\n",
            )
    return "".join(commands.values())
