"""Draws a bisect's answer on a terminal, or as a page."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

from markupsafe import Markup
from rich.console import Group, RenderableType
from rich.text import Text

from ..judge.advice import where
from ..judge.identity import native_origin
from ..model.axis import axis_of
from ..model.bisection import NEVER_CHOSEN, Bisection, Boundary, Trial
from ..model.names import short_function
from ..model.result import Finding
from ..model.units import format_size
from ..store.folder import REPORT
from .facts import Facts, present
from .html import page_files, templates
from .screen import badge, borderless_table, fact_rows, literal, stack_lines
from .text import held_by_text, rate_text, shortened

# Each status and outcome is coloured like this outcome of a gate.
_TONES = {
    "found": "passed",
    "range": "warning",
    "unconfirmed": "error",
    "interrupted": "warning",
    "good": "passed",
    "bad": "failed",
}
_STYLES = {"good": "green", "bad": "red"}
_LONGEST_REASON = 160
_REASON_LINES_SHOWN = 20


@dataclass(frozen=True)
class _Row:
    versions: str
    outcome: str
    text: str
    is_at_boundary: bool
    link: str | None


def _leak_text(finding: Finding) -> str:
    rate = axis_of(finding).rate(finding.kind, finding.per_iteration)
    origin = (native_origin(finding.stack) or finding.stack[-1:])[:1]
    inner = [frame for frame in origin if finding.place and not frame.own]
    return f"{rate}{where(finding)}" + "".join(f", from {short_function(frame)}" for frame in inner)


def trial_text(trial: Trial, max_peak: float | None) -> str:
    """Say in one line what a release's soak showed, or why the release was skipped."""
    if trial.outcome not in ("good", "bad"):
        return shortened(" ".join(trial.reason.split()), _LONGEST_REASON)
    if max_peak is not None:
        return f"Peak {format_size(trial.peak_rss or 0)}"
    if trial.finding:
        return _leak_text(trial.finding)
    if trial.other_findings:
        return f"Only another leak: {_leak_text(trial.other_findings[0])}"
    return f"No leak in {trial.iterations:,} iterations"


def _listed(versions: list[str], most_named: int = 4) -> str:
    if len(versions) <= most_named:
        return ", ".join(versions)
    return f"{versions[0]} to {versions[-1]} ({len(versions)})"


def _rows(result: Bisection) -> Iterator[_Row]:
    """Yield a row for each release. Neighbours that were skipped for one reason share a row."""
    sides = (result.boundary.good, result.boundary.bad) if result.boundary else ()
    listed = [each for each in result.trials if each.outcome != "pre-release"]
    for _, group in itertools.groupby(listed, lambda it: (it.outcome, it.reason, it.run)):
        trials = list(group)
        first = trials[0]
        yield _Row(
            _listed([each.version for each in trials], most_named=1),
            first.outcome,
            trial_text(first, result.max_peak),
            first.version in sides,
            quote(f"{first.run}/{REPORT}") if first.run else None,
        )


def _between_text(result: Bisection, boundary: Boundary) -> str | None:
    outcomes = {each.version: each.outcome for each in result.trials}
    by_outcome: dict[str, list[str]] = {}
    for version in boundary.untried:
        by_outcome.setdefault(outcomes.get(version, "not tried yet"), []).append(version)
    if not by_outcome:
        return None
    listed = "; ".join(f"{_listed(each)}: {outcome}" for outcome, each in by_outcome.items())
    is_academic = all(outcome in NEVER_CHOSEN for outcome in by_outcome)
    caveat = ", but installers skip those unless they are asked for by name" if is_academic else ""
    return f"{listed}. The change may have been made in one of these{caveat}."


def _moved_text(boundary: Boundary) -> str | None:
    moves = "; ".join(
        f"{each.package} is {each.good or 'absent'} with {boundary.good} "
        f"and {each.bad or 'absent'} with {boundary.bad}"
        for each in boundary.moved
    )
    return f"{moves}. The cause may be there: bisect that package next." if moves else None


def _answer_facts(result: Bisection) -> Facts:
    early = [each.version for each in result.trials if each.outcome == "pre-release"]
    facts: list[tuple[str, str | None]] = []
    if boundary := result.boundary:
        is_fix = result.seeks == "fix"
        sides = (
            f"{boundary.bad} is the last bad release, and {boundary.good} the first good one."
            if is_fix
            else f"{boundary.good} is the last good release, and {boundary.bad} the first bad one."
        )
        facts += [
            ("Left out", f"Pre-releases: {_listed(early)}" if early else None),
            ("Boundary", None if result.status == "interrupted" else sides),
            ("Between", _between_text(result, boundary)),
            ("Also moved", _moved_text(boundary)),
        ]
    facts += [("Note", note) for note in result.notes]
    facts += [("Pin", result.boundary.pin)] if result.boundary else []
    return present(*facts)


def _finding(result: Bisection) -> Finding | None:
    return result.trial(result.boundary.bad).finding if result.boundary else None


def _failed_end(result: Bisection) -> str | None:
    """Return in full why the good or the bad release failed, if the table cuts that short."""
    ends = [each for each in result.trials if each.version in (result.good, result.bad)]
    return next((each.reason for each in ends if len(each.reason) > _LONGEST_REASON), None)


def bisection_screen(result: Bisection) -> Iterator[RenderableType]:
    yield badge(_TONES[result.status], result.status) + literal(f" {result.summary}", "bold")
    yield Text()
    if finding := _finding(result):
        yield fact_rows(
            ("Rate", rate_text(finding)),
            ("Where", stack_lines(finding)),
            ("Held by", held_by_text(finding)),
        )
        yield Text()
    table = borderless_table("Release", "Outcome")
    table.add_column(overflow="fold")
    for row in _rows(result):
        table.add_row(
            literal(row.versions, "bold" if row.is_at_boundary else ""),
            Text(row.outcome, _STYLES.get(row.outcome, "yellow")),
            literal(row.text),
        )
    if table.rows:
        yield table
    if reason := _failed_end(result):
        yield Text()
        yield Group(*(literal(f"  {line}") for line in reason.splitlines()[-_REASON_LINES_SHOWN:]))
    if facts := _answer_facts(result):
        yield Text()
        yield fact_rows(*facts)


def render_bisection_html(result: Bisection) -> str:
    template = templates().get_template("bisection.html")
    return template.render(
        result=result,
        tones=_TONES,
        rows=list(_rows(result)),
        answer_facts=_answer_facts(result),
        finding=_finding(result),
        failed_end=_failed_end(result),
        style=Markup(page_files(("page/verdict.css", "page/page.css", "page/charts.css"))),
    )
