"""A comparison as a page, or as a fragment for a notebook. Neither has a script."""

from leakhunt.record._comparison import Comparison
from leakhunt.record._units import format_number
from leakhunt.report import _comparison_text as text
from leakhunt.report._html import templates


def _render(name: str, result: Comparison) -> str:
    return templates().get_template(name).render(result=result, text=text, number=format_number)


def render_comparison_fragment(result: Comparison) -> str:
    """Its styles reach nothing outside it, and it takes its colours from what surrounds it."""
    return _render("comparison.html", result)


def render_comparison_page(result: Comparison) -> str:
    return _render("comparison_page.html", result)
