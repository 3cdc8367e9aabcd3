"""Exports a gate's checks for CI systems: as GitHub's annotations, or as JUnit XML."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from ...judge.tree.commands import process_label
from ...model.result import Check, Finding, Gate, Result, RunResult
from ...privacy.quotes import quoted_lines
from ..facts import check_text, growth_text, title_of, trigger_text
from ..processes import tree_lines
from ..text import frame_label, plain

_ANNOTATION_LEVELS = {
    "failed": "error",
    "error": "error",
    "inconclusive": "error",
    "warning": "warning",
}
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})

# An inconclusive gate is not green, and CI systems draw a skipped test as if it were.
_JUNIT_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}


def _position(lines: list[tuple[str, int]], workspace: Path) -> dict[str, str]:
    """Return the first of the lines that is in the repository, as an annotation's properties."""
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
        if (level := _ANNOTATION_LEVELS.get(check.outcome)) is None:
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


def _message(check: Check) -> str:
    return f"{check.process}: {check.message}" if check.process else check.message


def _case_name(check: Check, runs: list[RunResult]) -> str:
    """Name a test case. A pid is left out, since it would make a new test of each run."""
    process = next((run.name for run in runs if process_label(run) == check.process), "")
    subject = ", ".join(filter(None, (check.allocator, process)))
    return f"{check.name} [{subject}]" if subject else check.name


def _seconds(runs: list[RunResult]) -> float:
    """Add up the trees' durations. The processes within one tree ran side by side."""
    trees: dict[tuple[str, int], float] = {}
    for run in runs:
        trees[run.allocator, run.tree] = max(run.seconds, trees.get((run.allocator, run.tree), 0))
    return sum(trees.values())


def _evidence(check: Check, runs: list[RunResult]) -> str:
    lines = [_message(check)]
    for finding in check.findings:
        lines += ["", *(f"  {frame_label(frame)}" for frame in finding.stack)]
        lines += filter(None, (trigger_text(finding), finding.advice))
    for run in runs if check.name == "workload" else ():
        if run.failure and run.allocator == check.allocator:
            lines += ["", *quoted_lines(run.failure)]
    return "\n".join(map(plain, lines))


def _suite(scenario: str, checks: list[Check], runs: list[RunResult]) -> ElementTree.Element:
    outcomes = [_JUNIT_ELEMENTS.get(check.outcome) for check in checks]
    suite = ElementTree.Element(
        "testsuite",
        name=plain(f"leakhunt {scenario}"),
        tests=str(len(outcomes)),
        failures=str(outcomes.count("failure")),
        errors=str(outcomes.count("error")),
        time=f"{_seconds(runs):.3f}",
    )
    seen: Counter[str] = Counter()
    for check, element in zip(checks, outcomes, strict=True):
        name = _case_name(check, runs)
        seen[name] += 1
        # GitLab shows only one of the cases that share a name.
        name += f" #{seen[name]}" if seen[name] > 1 else ""
        case = ElementTree.SubElement(
            suite, "testcase", classname=plain(scenario), name=plain(name)
        )
        details = {"message": plain(_message(check)), "type": check.outcome} if element else {}
        ElementTree.SubElement(case, element or "system-out", details).text = _evidence(check, runs)
    return suite


def _remarks(run: RunResult) -> list[str]:
    """Return all that the terminal says of a process besides its leaks and its measurements."""
    subject = ", ".join(filter(None, (run.allocator, process_label(run))))
    growths = (*run.undecided, *run.levelled)
    remarks = [
        run.summary,
        *(f"{growth_text(it)}." for it in growths),
        *run.suggestions,
        *run.notes,
    ]
    return [f"{subject}: {each}" for each in remarks]


def render_junit(result: Result) -> str:
    """Write a test suite for each scenario, with a case for each check."""
    assert result.gate is not None
    suites = ElementTree.Element("testsuites")
    for name in dict.fromkeys(check.scenario for check in result.gate.checks):
        checks = [check for check in result.gate.checks if check.scenario == name]
        own = [result.runs[at] for cell in result.cells if cell.name == name for at in cell.runs]
        title = name or (result.scenario if result.is_of_scenario else title_of(result))
        runs = own if result.cells else result.runs
        suites.append(suite := _suite(title, checks, runs))
        lines = [line for each in result.commands for line in tree_lines(result, each.tree)]
        if lines := [*lines, *(line for run in runs for line in _remarks(run))]:
            ElementTree.SubElement(suite, "system-out").text = "\n".join(map(plain, lines))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
