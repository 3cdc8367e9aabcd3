"""A gate's checks as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from leakhunt._internal.judge.tree.commands import process_label
from leakhunt._internal.model.result import Check, Result, RunResult
from leakhunt._internal.privacy.quotes import quoted_lines
from leakhunt._internal.report.facts import title_of
from leakhunt._internal.report.text import frame_label, plain
from leakhunt._internal.report.tree import tree_lines

# An inconclusive gate is not green, and CI systems draw a skipped test as if it were.
_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}


def _message(check: Check) -> str:
    return f"{check.process}: {check.message}" if check.process else check.message


def _case_name(check: Check, runs: list[RunResult]) -> str:
    """Without a pid, which would make it a new test in each run."""
    process = next((run.name for run in runs if process_label(run) == check.process), "")
    subject = ", ".join(filter(None, (check.allocator, process)))
    return f"{check.name} [{subject}]" if subject else check.name


def _seconds(runs: list[RunResult]) -> float:
    """Add up the trees, each of whose processes ran side by side."""
    trees: dict[tuple[str, int], float] = {}
    for run in runs:
        trees[run.allocator, run.tree] = max(run.seconds, trees.get((run.allocator, run.tree), 0))
    return sum(trees.values())


def _evidence(check: Check, runs: list[RunResult]) -> str:
    lines = [_message(check)]
    for finding in check.findings:
        lines += ["", *(f"  {frame_label(frame)}" for frame in finding.stack), finding.advice]
    for run in runs if check.name == "workload" else ():
        if run.failure and run.allocator == check.allocator:
            lines += ["", *quoted_lines(run.failure)]
    return "\n".join(map(plain, lines))


def _suite(scenario: str, checks: list[Check], runs: list[RunResult]) -> ElementTree.Element:
    outcomes = [_ELEMENTS.get(check.outcome) for check in checks]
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


def render_junit(result: Result) -> str:
    """A suite for each scenario."""
    assert result.gate is not None
    suites = ElementTree.Element("testsuites")
    for name in dict.fromkeys(check.scenario for check in result.gate.checks):
        checks = [check for check in result.gate.checks if check.scenario == name]
        own = [result.runs[at] for cell in result.cells if cell.name == name for at in cell.runs]
        title = name or (result.scenario if result.is_of_scenario else title_of(result))
        suites.append(_suite(title, checks, own if result.cells else result.runs))
    if lines := [line for each in result.commands for line in tree_lines(result, each.tree)]:
        for suite in suites:
            ElementTree.SubElement(suite, "system-out").text = "\n".join(map(plain, lines))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
