"""Writes a bug report in Markdown, ready to paste into an upstream project's tracker."""

import re
import shlex
from collections.abc import Iterable, Iterator

from ..judge.advice import where
from ..judge.outputs import gravest_output_checks, output_label
from ..judge.rules import is_led_by_leak
from ..model.domains import DOMAINS
from ..model.launch import Launch
from ..model.names import short_path
from ..model.recording import Manifest, Recording
from ..model.result import Finding, Place, Result, RunResult
from ..model.units import format_size
from ..privacy.quotes import quoted_lines
from ..runtimes.registry import runtime_facts
from . import facts
from .allocators import allocator_table
from .processes import Process, command_facts, process_table, route_table, tree_table, verdict_text
from .text import CODE_SPAN, findings_shown, full_label, limit_text, plain, rate_text, top_leak_text
from .timeline import PART_NAMES, gpu_text, watch_facts

# A tracker refuses a long report, and nobody reads one.
_FINDINGS_SHOWN = 5
_OTHERS_SHOWN = 5
_FRAMES_SHOWN = 40
_PROCESSES_SHOWN = 20
_CUT_NOTICE = "This summary was cut to fit. The run's `report.html` has all of it."
_NAMES_OF_ADVICE = ("Note", "Suggestion")

# An underscore inside a word is not emphasis, and escaping it would litter every function's name.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKER = re.compile(r"^(\d*)((?<!\d)[-+=]|(?<=\d)[.)](?=\s|$))")
# Trackers make links of these even when they are escaped, and notify whoever is mentioned.
_LINKED_WORD = re.compile(r"(\S*(?:@|://|www\.|#\d)\S*)")


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    padding = " " if "`" in text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def _prose(text: str, in_table: bool = False) -> str:
    pieces = _LINKED_WORD.split(plain(text).strip())
    pieces[::2] = [_MARKUP.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    pieces[1::2] = [_code(word.replace("|", "\\|") if in_table else word) for word in pieces[1::2]]
    return _BLOCK_MARKER.sub(r"\1\\\2", "".join(pieces))


def _advice(text: str) -> str:
    """Escape one of leakhunt's own sentences, in which backticks mark code."""
    pieces = CODE_SPAN.split(text)
    if len(pieces) == 1:
        return _prose(text)
    # `_prose` trims its text, so the spaces beside each span are put back.
    pieces[::2] = [each.replace(each.strip(), _prose(each), 1) for each in pieces[::2]]
    pieces[1::2] = [_code(plain(each)) for each in pieces[1::2]]
    return "".join(pieces)


def _block(lines: Iterable[str], language: str = "text") -> str:
    content = "\n".join(map(plain, lines))
    return f"{_fence(content, 3)}{language}\n{content}\n{_fence(content, 3)}"


def _bullets(pairs: facts.Facts) -> str:
    return "\n".join(
        f"- **{_prose(name)}:** {(_advice if name in _NAMES_OF_ADVICE else _prose)(value)}"
        for name, value in pairs
    )


def _table(table: facts.Table) -> str:
    rows = [[_prose(cell, in_table=True) for cell in row] for row in (table.headings, *table.rows)]
    rows.insert(1, ["---"] * len(table.headings))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _source_in_context(recording: Recording, place: Place | None) -> Iterator[str]:
    if place and (context := facts.source_context(recording, place)):
        yield _prose(f"{short_path(place.file)}, in {place.function}:")
        yield _block(
            f"{'>' if number == place.line else ' '} {number:>4}  {line}".rstrip()
            for number, line in context
        )


def _finding(
    finding: Finding, source: Iterable[str], has_heading: bool, limit: str | None = None
) -> Iterator[str]:
    if has_heading:
        yield "### " + _prose(f"Leak of {DOMAINS[finding.kind].name}{where(finding)}")
    rate = facts.present(("Rate", rate_text(finding)), ("Limit", limit))
    yield _bullets(rate + facts.finding_facts(finding))
    yield from source
    if finding.stack:
        hidden = len(finding.stack) - _FRAMES_SHOWN
        yield "Allocated at (innermost last):"
        yield _block(
            [f"… {hidden} outer frames"] * (hidden > 0)
            + [full_label(frame) for frame in finding.stack[-_FRAMES_SHOWN:]]
        )
    yield f"**Next:** {_advice(finding.advice)}"


def _measurements(result: RunResult) -> Iterator[str]:
    pairs = [("Measured", facts.extent_text(result)), *watch_facts(result)]
    if result.memory:
        parts = ", ".join(
            f"{name} {format_size(getattr(result.memory, part))}"
            for part, name in PART_NAMES.items()
        )
        pairs.append(("RSS at the end", f"{format_size(result.rss)} ({parts})"))
    pairs += runtime_facts(result)
    pairs.append(("Peak RSS", facts.peak_text(result)))
    for holder in result.peak.holders[:_OTHERS_SHOWN] if result.peak else []:
        pairs.append(("At the peak", facts.peak_holder_text(holder)))
    pairs += facts.present(
        ("Pauses", facts.pauses_text(result)),
        ("Search", facts.search_text(result)),
        ("GPU", gpu_text(result.gpu)),
    )
    for name, growths in (("Undecided", result.undecided), ("Levelled off", result.levelled)):
        pairs += [(name, facts.growth_text(each)) for each in growths[:_OTHERS_SHOWN]]
    pairs += [("Suggestion", text) for text in result.suggestions]
    pairs += [("Note", text) for text in result.notes]
    yield "### Measurements"
    yield _bullets(pairs)
    if result.latency:
        yield _table(facts.latency_table(result))


def _trees(result: Result, launches: list[Launch]) -> Iterator[str]:
    for command in result.commands:
        under = f" under {command.allocator}" if len(result.commands) > 1 else ""
        yield f"### {_prose(f'Processes{under}')}"
        table = process_table(result, command.tree)
        if (hidden := len(table.rows) - _PROCESSES_SHOWN) > 0:
            leaking_first = sorted(table.rows, key=lambda row: not row[-1])
            yield _table(facts.Table(table.headings, leaking_first[:_PROCESSES_SHOWN]))
            yield f"{hidden} more are left out."
        else:
            yield _table(table)
        if routes := route_table(command):
            yield _table(routes)
        if pairs := command_facts(command):
            yield _bullets(pairs)
        for launch in launches:
            if launch.tree == command.tree and len(launch.readings) > 1:
                yield _table(tree_table(launch))


def _verdicts_by_allocator(processes: list[Process]) -> str:
    rows = []
    for each in processes:
        leak = top_leak_text(each.result)
        rows.append([each.label, verdict_text(each.result), leak, format_size(each.result.rss)])
    return _table(facts.Table(["Allocator", "Verdict", "Leak", "RSS"], rows))


def _allocators(processes: list[Process], result: Result) -> Iterator[str]:
    yield "### Under each allocator"
    if not result.commands:
        yield _verdicts_by_allocator(processes)
    if choice := result.allocators:
        yield _table(allocator_table(result))
        yield _prose(choice.summary)
        if choice.dockerfile:
            yield _block(choice.dockerfile, "dockerfile")
        if choice.systemd:
            yield _block(choice.systemd, "ini")


def _sections(
    manifest: Manifest, result: Result, processes: list[Process], shown: Process
) -> Iterator[str]:
    recording, judged = shown.recording, shown.result
    ending = facts.ending_of(result, judged)
    failure = facts.failure_text(ending)
    was_measured = bool(judged.iterations) or not failure
    yield f"## {_prose(judged.summary if was_measured else failure or '')}"
    if judged.mode != "scenario":
        yield _prose(f"In {shown.label}, of {facts.title_of(result)}")
    if failure and was_measured:
        yield f"**{ending.status.capitalize()}:** {_prose(failure)}"
    for check in gravest_output_checks(result.runs):
        yield f"**{output_label(check).capitalize()}:** {_prose(check.message)}"
    if ending.failure:
        yield _block(quoted_lines(ending.failure))
    for finding in (leaks := findings_shown(judged, _FINDINGS_SHOWN)):
        source = _source_in_context(recording, finding.place)
        yield from _finding(finding, source, len(leaks) > 1, limit_text(judged, finding))
    if (hidden := len(judged.findings) - len(leaks)) > 0:
        yield f"{hidden} smaller leaks are left out."
    if was_measured:
        if not is_led_by_leak(judged):
            yield f"**Next:** {_advice(judged.advice)}"
        if judged.rss:
            yield from _measurements(judged)
        elif judged.notes:
            yield _bullets([("Note", text) for text in judged.notes])
    yield from _trees(result, manifest.launches)
    if result.allocators or (len(processes) > 1 and not result.commands):
        yield from _allocators(processes, result)
    if result.gate:
        yield f"### Gate: {'passed' if result.gate.passed else 'not passed'}"
        yield _bullets([(each.outcome, facts.check_text(each)) for each in result.gate.checks])
    if manifest.command:
        yield "### To reproduce"
        yield _block([shlex.join(manifest.command)], "sh")
    yield "### Environment"
    yield _bullets(facts.environment_facts(manifest, recording))


def render_markdown(
    manifest: Manifest, result: Result, processes: list[Process], shown: Process
) -> str:
    return "\n\n".join(_sections(manifest, result, processes, shown)) + "\n"


def _summary_sections(result: Result) -> Iterator[str]:
    title = result.scenario if result.is_of_scenario else facts.title_of(result)
    done = f"gate {facts.gate_word(result.gate)}" if result.gate else "soak"
    yield f"## leakhunt {done}: {_prose(title)}"
    if result.cells:
        yield _table(facts.grid_table(result))
    if remarks := facts.plan_remarks(result):
        yield _bullets(remarks)
    if result.gate and (checks := facts.notable_checks(result)):
        yield _bullets([(each.outcome, facts.check_text(each)) for each in checks])
    for finding in facts.leaks_to_fix(result)[:_FINDINGS_SHOWN]:
        line = finding.place and finding.place.source
        yield from _finding(finding, [_block([line], "python")] if line else [], has_heading=True)
    yield from _trees(result, launches=[])


def _fit(section: str, most_bytes: int) -> str:
    """Keep the whole lines that fit. Half a block of code would swallow all that follows it."""
    if len(encoded := section.encode()) <= most_bytes:
        return section
    kept = encoded[:most_bytes].rpartition(b"\n")[0]
    return "" if section.startswith("```") else kept.decode()


def render_gate_summary(result: Result, most_bytes: int | None = None) -> str:
    """Summarise a gate or a plan for a CI job's page. The longest lists are cut to make it fit."""
    sections = list(_summary_sections(result))
    sizes = sorted(len(each.encode()) + len("\n\n") for each in sections)
    if most_bytes is not None and sum(sizes) > most_bytes:
        room = most_bytes - len(_CUT_NOTICE) - len("\n\n")
        # Each section may have an even share of the room that the shorter ones leave.
        share = max((room - sum(sizes[:at])) // (len(sizes) - at) for at in range(len(sizes)))
        if share <= len("\n\n"):
            return ""
        sections = [*(_fit(each, share - len("\n\n")) for each in sections), _CUT_NOTICE]
    return "".join(f"{each}\n\n" for each in sections if each)
