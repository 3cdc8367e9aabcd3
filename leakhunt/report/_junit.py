"""A gate's checks as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from leakhunt.record._result import Check, Result, RunResult
from leakhunt.report._text import frame_label, plain

# An inconclusive gate is not green, and CI systems draw a skipped test as if it were.
_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}


def _evidence(check: Check, runs: list[RunResult]) -> str:
    lines = [check.message]
    for finding in check.findings:
        lines += ["", *(f"  {frame_label(frame)}" for frame in finding.stack), finding.advice]
    for run in runs if check.name == "workload" else ():
        if run.failure and run.allocator == check.allocator:
            lines += ["", *(run.failure.details or run.failure.message).splitlines()]
    return "\n".join(map(plain, lines))


def _suite(scenario: str, checks: list[Check], runs: list[RunResult]) -> ElementTree.Element:
    outcomes = [_ELEMENTS.get(check.outcome) for check in checks]
    suite = ElementTree.Element(
        "testsuite",
        name=plain(f"leakhunt {scenario}"),
        tests=str(len(outcomes)),
        failures=str(outcomes.count("failure")),
        errors=str(outcomes.count("error")),
        time=f"{sum(run.seconds for run in runs):.3f}",
    )
    seen: Counter[str] = Counter()
    for check, element in zip(checks, outcomes, strict=True):
        name = f"{check.name} [{check.allocator}]" if check.allocator else check.name
        seen[name] += 1
        # GitLab shows only one of the cases that share a name.
        name += f" #{seen[name]}" if seen[name] > 1 else ""
        case = ElementTree.SubElement(
            suite, "testcase", classname=plain(scenario), name=plain(name)
        )
        details = {"message": plain(check.message), "type": check.outcome} if element else {}
        ElementTree.SubElement(case, element or "system-out", details).text = _evidence(check, runs)
    return suite


def render_junit(result: Result) -> str:
    """A suite for each scenario."""
    assert result.gate is not None
    suites = ElementTree.Element("testsuites")
    for name in dict.fromkeys(check.scenario for check in result.gate.checks):
        checks = [check for check in result.gate.checks if check.scenario == name]
        own = [result.runs[at] for cell in result.cells if cell.name == name for at in cell.runs]
        suites.append(_suite(name or result.scenario, checks, own if result.cells else result.runs))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
