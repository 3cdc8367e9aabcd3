"""What would be printed on a terminal, as plain text or for a notebook."""

import io
from collections.abc import Callable

from rich.console import Console

_COLUMNS = 100
_FRAGMENT = '<pre style="line-height: 1.3; white-space: pre-wrap">{code}</pre>'


def _recorded(print_to: Callable[[Console], None]) -> Console:
    console = Console(
        file=io.StringIO(), width=_COLUMNS, record=True, highlight=False, force_jupyter=False
    )
    print_to(console)
    return console


def printed_text(print_to: Callable[[Console], None]) -> str:
    return _recorded(print_to).export_text()


def printed_html(print_to: Callable[[Console], None]) -> str:
    """It has no script, which a notebook that is not trusted would drop."""
    return _recorded(print_to).export_html(code_format=_FRAGMENT, inline_styles=True)
