"""Builds the parts that terminal summaries share, and captures a summary as text or HTML."""

import io
import os
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..model.names import short_function
from ..model.recording import Frame
from ..model.result import Finding
from .text import frame_position, plain, shortened

COLOURS = {
    "leak": "red",
    "failed": "red",
    "error": "red",
    "fragmentation": "yellow",
    "inconclusive": "yellow",
    "warning": "yellow",
    "bounded": "green",
    "clean": "green",
    "passed": "green",
}
_CALLERS_SHOWN = 2
_CALLEES_SHOWN = 6
_LONGEST_FUNCTION = 90
_COLUMNS = 100
_FRAGMENT = '<pre style="line-height: 1.3; white-space: pre-wrap">{code}</pre>'


def literal(content: str, style: str = "") -> Text:
    """Wrap text so that rich does not take `[red]` in a name for markup."""
    return Text(plain(content), style)


def badge(word: str, label: str | None = None) -> Text:
    """Return a coloured word. Only that span is styled, so text that is appended stays plain."""
    return Text.assemble((f" {(label or word).upper()} ", f"bold reverse {COLOURS[word]}"))


def borderless_table(*headings: str) -> Table:
    return Table(*headings, box=None, padding=(0, 0, 0, 2), header_style="dim")


def fact_rows(*rows: tuple[str, RenderableType | None]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=10)
    table.add_column(overflow="fold")
    for label, content in rows:
        if content:
            table.add_row(label, literal(content) if isinstance(content, str) else content)
    return Padding(table, (0, 0, 0, 2), expand=False)


def _frame_line(frame: Frame) -> Text:
    name = shortened(short_function(frame), _LONGEST_FUNCTION)
    position = literal(f"  {frame_position(frame)}", "dim")
    return literal(name, "cyan" if frame.library else "") + position


def stack_lines(finding: Finding) -> RenderableType | None:
    stack, place = finding.stack, finding.place
    own = max((at for at, frame in enumerate(stack) if frame.own and frame.line), default=-1)
    lines = [_frame_line(frame) for frame in stack[: max(own, 0)] if frame.own][-_CALLERS_SHOWN:]
    if place:
        shown = os.path.relpath(place.file)
        shown = os.path.basename(place.file) if shown.startswith("..") else shown
        lines.append(literal(f"{shown}:{place.line}", "bold") + literal(f" in {place.function}"))
        if place.source:
            lines.append(literal(f"    {place.source}", "bold yellow"))
    callees = [_frame_line(frame) for frame in stack[own + 1 :]]
    if (hidden := len(callees) - _CALLEES_SHOWN) > 1:
        callees[2 : 2 + hidden] = [Text(f"… {hidden} more frames", "dim")]
    return Group(*lines, *callees) if lines or callees else None


def print_tidily(console: Console, parts: Iterable[RenderableType]) -> None:
    """Print without the spaces that pad a table's lines, which wrap badly in a narrow window."""
    for line in console.render_lines(Group(*parts), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _recorded(parts: Iterable[RenderableType]) -> Console:
    console = Console(
        file=io.StringIO(), width=_COLUMNS, record=True, highlight=False, force_jupyter=False
    )
    print_tidily(console, parts)
    return console


def printed_text(parts: Iterable[RenderableType]) -> str:
    return _recorded(parts).export_text()


def printed_html(parts: Iterable[RenderableType]) -> str:
    """Capture a summary as HTML with no script, since an untrusted notebook would drop one."""
    return _recorded(parts).export_html(code_format=_FRAGMENT, inline_styles=True)
