"""Draws a comparison on a terminal, as a page, or as a fragment for a notebook."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from ..judge.advice import where
from ..judge.comparison import amount_text, direction_of, is_leak, is_timing, title_of
from ..model.axis import axis_of
from ..model.comparison import Comparison, Metric, Side
from ..model.units import format_number
from ..privacy.quotes import quoted_lines
from .facts import Facts, present
from .html import templates
from .screen import badge, borderless_table, fact_rows, literal

HEADINGS = ("", "BASE", "NEW", "Change", "Interval", "Reading")
_PACKAGES_SHOWN = 6
_FINDINGS_SHOWN = 3

_STYLES = {"worse": "bold red", "better": "bold green", "noisy": "yellow"}


def _level(metric: Metric, amount: float | None, share: float | None) -> str:
    if amount is None:
        return ""
    if not share or share == 1:
        return amount_text(metric, amount)
    return f"{amount_text(metric, amount)} ({f'{share:.0%}' if share >= 0.01 else '<1%'})"


def _change(metric: Metric, amount: float) -> str:
    if is_leak(metric) or not metric.base:
        return ("+" if amount > 0 else "") + amount_text(metric, amount)
    share = amount / metric.base
    return f"{share:+.1%}" if abs(share) < 1 else f"{share:+,.0%}"


def _reading(metric: Metric) -> str:
    if metric.outcome == "unmatched":
        return f"only in {'NEW' if metric.base is None else 'BASE'}"
    if metric.outcome == "noisy":
        return "too noisy" if metric.may_be_worse else "too noisy, but no worse"
    if metric.outcome != "same":
        return direction_of(metric)
    margin = metric.margin or 0
    if not is_timing(metric) or not metric.base or margin >= metric.base:
        return f"same within {amount_text(metric, margin)}"
    return f"same within {round(100 * margin / metric.base, 1):g}%"


def rows_of(result: Comparison) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each metric's outcome, and its cells under HEADINGS."""
    for each in result.metrics:
        change = interval = ""
        if each.base is not None and each.new is not None and (each.base or each.new):
            change = _change(each, each.new - each.base)
        if each.interval and any(each.interval):
            interval = " to ".join(_change(each, end) for end in each.interval)
        base, new = _level(each, each.base, each.base_share), _level(each, each.new, each.new_share)
        yield each.outcome, (title_of(each), base, new, change, interval, _reading(each))


def named_sides(result: Comparison) -> list[tuple[str, Side]]:
    return [("BASE", result.base), ("NEW", result.new)]


def side_text(side: Side) -> str:
    parts = [side.source, f"Python {side.python_version}", side.allocator]
    parts += [f"{side.threads} threads"] if (side.threads or 1) > 1 else []
    parts += map("=".join, (*side.environment.items(), *side.parameters.items()))
    return ", ".join(parts)


def _packages_text(result: Comparison) -> str:
    """List the packages that differ. Changed versions come first, as the likelier cause."""
    base, new = result.base.packages, result.new.packages
    names = sorted(base | new, key=lambda name: (name not in base or name not in new, name))
    shown = [f"{name} {base.get(name, 'none')} → {new.get(name, 'none')}" for name in names]
    hidden = len(shown) - _PACKAGES_SHOWN
    return ", ".join(shown[:_PACKAGES_SHOWN]) + (f", and {hidden} more" if hidden > 0 else "")


def _method_text(result: Comparison) -> str:
    counts = len(result.base.processes), len(result.new.processes)
    if not result.metrics:
        return ""
    if (timing := result.timing) is None:
        return f"Saved processes: {counts[0]} of BASE and {counts[1]} of NEW"
    cores = f"core {timing.cores[0]}" if len(timing.cores) == 1 else f"{len(timing.cores)} cores"
    return (
        f"{counts[0]} pairs of fresh processes, "
        f"{'taking turns' if timing.together else 'one at a time'} on {cores}; each timed for "
        f"{timing.timed_iterations:,} iterations, after {timing.warmup_iterations:,} of warm-up"
    )


def facts_of(result: Comparison) -> Facts:
    """Return the facts that are shown under the table, with remedies first."""
    remedies: dict[str, list[str]] = {}
    for metric in result.metrics:
        if metric.remedy:
            remedies.setdefault(metric.remedy, []).append(title_of(metric))
    facts = [("Too noisy", f"{', '.join(titles)}: {text}") for text, titles in remedies.items()]
    for name, side in named_sides(result):
        for leak in side.findings[:_FINDINGS_SHOWN]:
            rate = axis_of(leak).rate(leak.kind, leak.per_iteration)
            facts.append(("Leak", f"{name} leaks {rate}{where(leak)}; see {side.run}"))
    facts += [(name, side_text(side)) for name, side in named_sides(result)]
    facts += [("Packages", _packages_text(result)), ("Method", _method_text(result))]
    facts += [("Note", note) for note in result.notes]
    return present(*facts)


def headline(result: Comparison) -> tuple[str, str]:
    """Return the badge's word, and the outcome of a gate whose colour it takes."""
    if result.base.failure or result.new.failure:
        return "error", "error"
    return result.verdict, "failed" if result.verdict == "regression" else result.verdict


def comparison_screen(result: Comparison) -> Iterator[RenderableType]:
    word, tone = headline(result)
    yield badge(tone, word) + literal(f" {result.summary}", "bold")
    for _, side in named_sides(result):
        for line in quoted_lines(side.failure) if side.failure else ():
            yield literal(f"  {line}")
    if result.metrics:
        table = borderless_table()
        for heading in HEADINGS:
            is_figure = heading not in (HEADINGS[0], HEADINGS[-1])
            table.add_column(heading, justify="right" if is_figure else "left", overflow="fold")
        for outcome, (*figures, reading) in rows_of(result):
            table.add_row(*map(Text, figures), Text(reading, _STYLES.get(outcome, "")))
        yield from (Text(), table)
    yield from (Text(), fact_rows(*facts_of(result)))


def _render(name: str, result: Comparison) -> str:
    template = templates().get_template(name)
    functions = {each.__name__: each for each in (headline, named_sides, rows_of, facts_of)}
    return template.render(functions, result=result, headings=HEADINGS, number=format_number)


def render_comparison_fragment(result: Comparison) -> str:
    """Return HTML for a notebook. Its styles are scoped, and it inherits the notebook's colours."""
    return _render("comparison.html", result)


def render_comparison_page(result: Comparison) -> str:
    return _render("comparison_page.html", result)
