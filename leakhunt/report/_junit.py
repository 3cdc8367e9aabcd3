"""A gate's checks as JUnit XML."""

from xml.etree import ElementTree

from leakhunt.record._result import Result
from leakhunt.report._text import frame_label, plain

# An inconclusive gate is not green, and CI systems draw a skipped test as if it were.
_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}


def render_junit(result: Result) -> str:
    assert result.gate is not None
    outcomes = [_ELEMENTS.get(check.outcome) for check in result.gate.checks]
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name=plain(f"leakhunt {result.scenario}"),
        tests=str(len(outcomes)),
        failures=str(outcomes.count("failure")),
        errors=str(outcomes.count("error")),
        time=f"{sum(run.seconds for run in result.runs):.3f}",
    )
    for check, element in zip(result.gate.checks, outcomes, strict=True):
        name = plain(f"{check.name} [{check.allocator}]")
        case = ElementTree.SubElement(
            suite, "testcase", classname=plain(result.scenario), name=name
        )
        if element is None:
            ElementTree.SubElement(case, "system-out").text = plain(check.message)
            continue
        lines = [check.message]
        for run in result.runs:
            if (
                run.allocator == check.allocator
                and check.outcome == "failed"
                and check.name != "peak"
            ):
                for finding in run.findings:
                    lines += [
                        "",
                        *(f"  {frame_label(frame)}" for frame in finding.stack),
                        finding.advice,
                    ]
        problem = ElementTree.SubElement(
            case, element, message=plain(check.message), type=check.outcome
        )
        problem.text = "\n".join(map(plain, lines))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
