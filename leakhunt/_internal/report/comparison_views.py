"""Draws a comparison on a terminal, as a page, or as a fragment for a notebook."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from leakhunt._internal.model.comparison import Comparison
from leakhunt._internal.model.units import format_number
from leakhunt._internal.privacy.quotes import quoted_lines
from leakhunt._internal.report import comparison as text
from leakhunt._internal.report.comparison import HEADINGS, facts_of, headline, named_sides, rows_of
from leakhunt._internal.report.html import templates
from leakhunt._internal.report.screen import badge, fact_rows, print_tidily
from leakhunt._internal.report.text import plain

_STYLES = {"worse": "bold red", "better": "bold green", "noisy": "yellow"}


def _screen(result: Comparison) -> Iterator[RenderableType]:
    word, tone = headline(result)
    yield badge(tone, word) + Text(f" {plain(result.summary)}", "bold")
    for _, side in named_sides(result):
        for line in quoted_lines(side.failure) if side.failure else ():
            yield Text(f"  {plain(line)}")
    if result.metrics:
        table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
        for heading in HEADINGS:
            is_figure = heading not in (HEADINGS[0], HEADINGS[-1])
            table.add_column(heading, justify="right" if is_figure else "left", overflow="fold")
        for row in rows_of(result):
            *figures, reading = row.cells
            table.add_row(*map(Text, figures), Text(reading, _STYLES.get(row.outcome, "")))
        yield from (Text(), table)
    yield from (Text(), fact_rows([*facts_of(result)]))


def print_comparison(console: Console, result: Comparison) -> None:
    print_tidily(console, _screen(result))


def _render(name: str, result: Comparison) -> str:
    return templates().get_template(name).render(result=result, text=text, number=format_number)


def render_comparison_fragment(result: Comparison) -> str:
    """Its styles reach nothing outside it, and it takes its colours from what surrounds it."""
    return _render("comparison.html", result)


def render_comparison_page(result: Comparison) -> str:
    return _render("comparison_page.html", result)
