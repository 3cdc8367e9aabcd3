"""Prints the rule behind each verdict and finding, with its figures, for `report --explain`."""

from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.text import Text

from leakhunt._internal.judge.advice import KIND_NAMES, where
from leakhunt._internal.judge.tree.commands import process_label
from leakhunt._internal.model.axis import axis_of
from leakhunt._internal.model.result import (
    Figure,
    Finding,
    Growth,
    Opinion,
    Result,
    RunResult,
    Verdict,
)
from leakhunt._internal.model.units import (
    format_amount,
    format_duration,
    format_number,
    format_size,
)
from leakhunt._internal.report.screen import badge, fact_rows, literal, print_tidily

_FORMATS: dict[str, Callable[[float], str]] = {
    "bytes": format_size,
    "seconds": format_duration,
    "iterations": lambda count: f"{count:,.0f} iterations",
    "share": lambda share: f"{format_number(round(100 * share, 1) + 0)}%",
}
_PRECEDENCE = "The gravest opinion decides: leak, fragmentation, inconclusive, bounded, then clean."


def _figure_line(figure: Figure) -> Text:
    show = _FORMATS.get(figure.unit, format_number)
    threshold = "" if figure.threshold is None else f" (threshold {show(figure.threshold)})"
    return literal(f"  {figure.name}: {show(figure.value)}") + literal(threshold, "dim")


def _opinion_rows(opinions: list[Opinion]) -> RenderableType:
    rows: list[tuple[str, RenderableType | None]] = []
    for each in opinions:
        heading = literal(f'{each.conclusion}, by the rule "{each.rule}". ', "bold") + literal(
            each.text
        )
        rows.append(
            ("Also" if rows else "Decided", Group(heading, *map(_figure_line, each.figures)))
        )
    return fact_rows(rows)


def _explain_growth(title: str, found: Finding | Growth) -> Iterator[RenderableType]:
    heading = literal(f"  {title}{where(found)} ({KIND_NAMES[found.kind]})", "bold")
    yield from ("", heading, _opinion_rows(found.opinions))


def _explain_process(run: RunResult) -> Iterator[RenderableType]:
    yield _opinion_rows(run.opinions)
    for leak in run.findings:
        yield from _explain_growth(
            f"Leak: {axis_of(run).rate(leak.kind, leak.per_iteration)}", leak
        )
    for label, growths in (("Undecided", run.undecided), ("Levelled", run.levelled)):
        for each in growths:
            yield from _explain_growth(f"{label}: {format_amount(each.kind, each.amount)}", each)


def _heading(verdict: Verdict, title: str) -> RenderableType:
    return Group("", badge(verdict) + literal(f" {title}", "bold"))


def _explain(result: Result) -> Iterator[RenderableType]:
    yield literal(f"The verdict is {result.verdict}. {_PRECEDENCE}")
    cells = {at: cell for cell in result.cells for at in cell.runs}
    for at, run in enumerate(result.runs):
        cell = cells.get(at)
        name = cell.name if cell else process_label(run) or result.scenario
        yield _heading(run.verdict, name if run.watched else f"{name}, under {run.allocator}")
        if cell and not run.opinions:
            yield literal(f"  An older release kept no reasons. Use --explain on {cell.folder}.")
        else:
            yield from _explain_process(run)
    for cell in (each for each in result.cells if not each.runs):
        yield _heading("inconclusive", f"{cell.name}, under {cell.allocator}")
        yield literal("  It was not soaked.")


def print_explanation(console: Console, result: Result) -> None:
    print_tidily(console, _explain(result))
