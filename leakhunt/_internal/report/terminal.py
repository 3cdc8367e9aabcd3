"""Lays out the summary that a soak ends on, and the reasons that `report --explain` gives."""

from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from ..judge.advice import where
from ..judge.outputs import gravest_output_checks, output_label
from ..judge.rules import is_led_by_leak
from ..judge.tree.commands import gravity, process_label
from ..model.axis import axis_of
from ..model.domains import DOMAINS
from ..model.recording import Failure
from ..model.result import Figure, Finding, Growth, Opinion, Result, RunResult, Spread, Verdict
from ..model.units import format_amount, format_duration, format_number, format_size
from ..privacy.quotes import quoted_lines
from ..runtimes.registry import runtime_facts
from . import facts
from .allocators import allocator_columns
from .processes import command_facts, process_table, route_table, verdict_text
from .screen import COLOURS, badge, borderless_table, fact_rows, literal, stack_lines
from .text import findings_shown, held_by_text, limit_text, rate_text, top_leak_text
from .timeline import gpu_text, watch_facts

_NOTABLE_PAUSE_SECONDS = 0.02
_FINDINGS_SHOWN = 3
_GROWTHS_SHOWN = 3

_FORMATS: dict[str, Callable[[float], str]] = {
    "bytes": format_size,
    "seconds": format_duration,
    "iterations": lambda count: f"{count:,.0f} iterations",
    "share": lambda share: f"{format_number(round(100 * share, 1) + 0)}%",
}
_PRECEDENCE = (
    "Each rule below gives an opinion, and the most serious one decides. The order is leak, "
    "fragmentation, inconclusive, bounded, clean."
)


def _finding(finding: Finding, run: RunResult) -> RenderableType:
    late = finding.since_iteration > 0.1 * run.iterations
    since = f", steadily since {axis_of(run).moment(finding.since_iteration)}" if late else ""
    is_off_loop = finding.kind == "thread" or not finding.place
    return fact_rows(
        ("Leak", None if len(run.findings) == 1 else DOMAINS[finding.kind].name),
        ("Rate", rate_text(finding) + since),
        ("Limit", limit_text(run, finding)),
        ("Stage", finding.stage),
        ("Thread", ", ".join(finding.threads) if is_off_loop else None),
        ("Where", stack_lines(finding)),
        ("Trigger", facts.trigger_text(finding)),
        ("Types", facts.types_text(finding)),
        ("Target", ", ".join(finding.targets)),
        ("Held by", held_by_text(finding)),
        ("Next", finding.advice),
    )


def _growths(growths: list[Growth]) -> RenderableType | None:
    lines = [literal(facts.growth_text(each)) for each in growths[:_GROWTHS_SHOWN]]
    return Group(*lines) if lines else None


def _peak(run: RunResult) -> RenderableType | None:
    peak = run.peak
    if peak is None or not facts.peak_stands_out(run):
        return None
    lines = [literal(facts.peak_text(run))]
    for holder in peak.holders[:2]:
        source = holder.place.source if holder.place else None
        amount = literal(f"{facts.peak_holder_text(holder)}  ")
        lines.append(amount + literal(source or "", "yellow"))
    return Group(*lines)


def _measurements(run: RunResult) -> RenderableType:
    memory = None
    if parts := run.memory:
        python = f"Python heap {format_size(parts.python_heap)}, " * bool(parts.python_heap)
        memory = (
            f"RSS {format_size(run.rss)} (peak {format_size(run.peak_rss)}): "
            f"native heap {format_size(parts.native_heap)}, {python}"
            f"freed but kept by the allocator {format_size(parts.allocator_slack)}"
        )
    latency = [
        literal(
            f"{each.stage:<11}  p50 {format_duration(each.p50_seconds):>7}  "
            f"p99 {format_duration(each.p99_seconds):>7}"
        )
        + Text("  slowed by tracing" if each.traced_densely else "", "dim")
        + Text("  while other soaks ran" if each.contended else "", "dim")
        for each in run.latency
    ]
    traced = [
        literal(f"{format_size(each.per_iteration)} an iteration at {each.file}:{each.line}")
        for each in (run.tracemalloc or [])[:_GROWTHS_SHOWN]
    ]
    return fact_rows(
        (
            "Undecided",
            _growths([it for it in run.undecided if facts.growth_text(it) not in run.summary]),
        ),
        (
            "Levelled",
            _growths([it for it in run.levelled if facts.growth_text(it) not in run.summary]),
        ),
        ("Traced", None if run.tracemalloc is None else Group(*traced or [Text("no growth")])),
        *watch_facts(run),
        ("Memory", memory),
        ("GPU", gpu_text(run.gpu)),
        *runtime_facts(run),
        ("Peak", _peak(run)),
        *(("Try", each) for each in run.suggestions if each not in run.advice),
        ("Latency", Group(*latency) if latency else None),
        ("Pauses", facts.pauses_text(run, _NOTABLE_PAUSE_SECONDS)),
        ("Search", facts.search_text(run)),
        ("Measured", f"{facts.extent_text(run)}; {run.stop_reason}" if run.iterations else None),
        *(("Note", note) for note in run.notes),
    )


def _failure(run: RunResult, failure: Failure) -> Iterator[RenderableType]:
    reason = literal(f" {facts.failure_text(run)}") + literal(f" ({run.allocator})", "dim")
    yield badge("error", run.status) + reason
    for line in quoted_lines(failure) if failure.details else ():
        yield literal(f"  {line}")
    if failure.message.startswith("ModuleNotFoundError"):
        yield Text("  If it is installed in another environment, choose that one with --python.")
    yield Text()


def _with_spread(spread: Spread, show: Callable[[float], str]) -> Text:
    reach = (spread.high - spread.low) / 2 / spread.median if spread.median else 0
    return Text(show(spread.median)) + Text(f" ±{reach:.0%}" if reach else "", "dim")


def _allocator_table(result: Result) -> Iterator[RenderableType]:
    choice = result.allocators
    has_leaks = result.verdict == "leak"
    # A terminal has no room for every column, and still less beside a leak's rate and line.
    left_out = ("steady_rss", "p99_seconds", *("peak_rss", "slack") * has_leaks)
    columns = allocator_columns(result, left_out)
    headings = ["Allocator", "Verdict", *["Leak"] * has_leaks, *(each.heading for each in columns)]
    table = borderless_table(*headings)
    for name in dict.fromkeys(run.allocator for run in result.runs):
        run = min((run for run in result.runs if run.allocator == name), key=gravity)
        cells = [literal(name, "bold" if choice and choice.winner == name else "")]
        cells.append(Text(verdict_text(run), COLOURS[run.verdict]))
        cells += [literal(top_leak_text(run))] * has_leaks
        cells += [_with_spread(it.spreads[name], it.show) for it in columns if name in it.spreads]
        table.add_row(*cells)
    yield table
    if choice:
        yield Text()
        yield Padding(literal(choice.summary, "bold"), (0, 0, 0, 2))
        lines = (("Dockerfile", choice.dockerfile), ("systemd", choice.systemd))
        yield fact_rows(*((label, Group(*map(literal, each))) for label, each in lines if each))


def _gate(result: Result) -> Iterator[RenderableType]:
    assert result.gate is not None
    for check in facts.notable_checks(result):
        outcome = Text(f"  {check.outcome:<13}", COLOURS[check.outcome])
        yield outcome + literal(facts.check_text(check))
    word = facts.gate_word(result.gate)
    yield badge(word, f"gate {word}") + Text(f" {facts.tally(result)}" if result.cells else "")


def _plan(result: Result) -> Iterator[RenderableType]:
    for leak in facts.leaks_to_fix(result)[:_FINDINGS_SHOWN]:
        yield badge("leak") + literal(f" {rate_text(leak)}", "bold")
        yield fact_rows(
            ("Where", stack_lines(leak)),
            ("Trigger", facts.trigger_text(leak)),
            ("Held by", held_by_text(leak)),
            ("Next", leak.advice),
        )
        yield Text()
    yield _verdict_table(facts.grid_table(result))
    if remarks := facts.plan_remarks(result):
        yield Text()
        yield fact_rows(*remarks)


def _verdict_table(grid: facts.Table) -> RenderableType:
    """Draw a table in which a cell that begins with a verdict or an outcome takes its colour."""
    table = borderless_table()
    for heading in grid.headings:
        table.add_column(literal(heading), overflow="fold")
    for name, *cells in grid.rows:
        colours = [COLOURS.get(cell.partition(" ")[0].rstrip(","), "") for cell in cells]
        table.add_row(literal(name), *map(literal, cells, colours))
    return table


def result_screen(result: Result) -> Iterator[RenderableType]:
    failures = {run.failure.message: run for run in reversed(result.runs) if run.failure}
    for run in failures.values():
        assert run.failure is not None
        yield from _failure(run, run.failure)
    yield from _plan(result) if result.cells else _soak(result)
    if result.gate:
        yield Text()
        yield from _gate(result)


def _soak(result: Result) -> Iterator[RenderableType]:
    # Only the first process with the gravest verdict is shown in full.
    lead = min(result.runs, key=gravity)
    allocator_count = len({run.allocator for run in result.runs})
    if lead.iterations or not lead.failure:
        is_notable = lead.allocator != "system" or allocator_count > 1
        subject = ", ".join(filter(None, (process_label(lead), lead.allocator * is_notable)))
        under = f" ({subject})" if subject else ""
        yield badge(lead.verdict) + literal(f" {lead.summary}", "bold") + literal(under, "dim")
        for check in gravest_output_checks(result.runs):
            yield badge(check.outcome, output_label(check)) + literal(f" {check.message}")
        yield Text()
        is_said_below = result.allocators and result.allocators.summary == lead.advice
        if not (is_led_by_leak(lead) or lead.failure or is_said_below):
            yield fact_rows(("Next", lead.advice))
            if lead.findings:
                yield Text()
        for finding in (shown := findings_shown(lead, _FINDINGS_SHOWN)):
            yield _finding(finding, lead)
            yield Text()
        if (hidden := len(lead.findings) - len(shown)) > 0:
            yield Text(f"  {hidden} smaller leaks are in the report.\n")
        yield _measurements(lead)
    for command in result.commands:
        if command.tree == lead.tree:
            yield Text()
            yield _verdict_table(process_table(result, lead.tree))
            yield Text()
            if routes := route_table(command):
                yield _verdict_table(routes)
                yield Text()
            yield fact_rows(*command_facts(command))
    if len({run.tree for run in result.runs}) > 1:
        yield Text()
        yield from _allocator_table(result)


def _figure_line(figure: Figure) -> Text:
    show = _FORMATS.get(figure.unit, format_number)
    threshold = "" if figure.threshold is None else f" (threshold {show(figure.threshold)})"
    return literal(f"  {figure.name}: {show(figure.value)}") + literal(threshold, "dim")


def _opinion_rows(opinions: list[Opinion]) -> RenderableType:
    rows: list[tuple[str, RenderableType | None]] = []
    for each in opinions:
        rule = literal(f'{each.conclusion}, by the rule "{each.rule}". ', "bold")
        lines = Group(rule + literal(each.text), *map(_figure_line, each.figures))
        rows.append(("Also" if rows else "Decided", lines))
    return fact_rows(*rows)


def _explain_growth(title: str, found: Finding | Growth) -> Iterator[RenderableType]:
    heading = literal(f"  {title}{where(found)} ({DOMAINS[found.kind].name})", "bold")
    yield from ("", heading, _opinion_rows(found.opinions))


def _explain_process(run: RunResult) -> Iterator[RenderableType]:
    yield _opinion_rows(run.opinions)
    for leak in run.findings:
        rate = axis_of(run).rate(leak.kind, leak.per_iteration)
        yield from _explain_growth(f"Leak: {rate}", leak)
    for label, growths in (("Undecided", run.undecided), ("Levelled", run.levelled)):
        for each in growths:
            yield from _explain_growth(f"{label}: {format_amount(each.kind, each.amount)}", each)


def _heading(verdict: Verdict, title: str) -> RenderableType:
    return Group("", badge(verdict) + literal(f" {title}", "bold"))


def explanation_screen(result: Result) -> Iterator[RenderableType]:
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
