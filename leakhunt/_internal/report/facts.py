"""Words the facts and tables of a run, a gate or a plan, before any report marks them up."""

import itertools
import re
import shlex
import textwrap
from collections import Counter
from dataclasses import dataclass

from ..errors import ExitStatus
from ..judge.advice import where
from ..judge.identity import is_same_leak
from ..model.axis import axis_of
from ..model.domains import DOMAINS, Unit
from ..model.names import short_library, short_path
from ..model.recording import Frame, Manifest, Recording
from ..model.result import (
    Cell,
    Check,
    Finding,
    Gate,
    Growth,
    PeakHolder,
    Place,
    Result,
    RunResult,
    Verdict,
    verdict_rank,
)
from ..model.units import MIB, format_amount, format_duration, format_size
from .text import held_by_text, plain, shortened

Facts = list[tuple[str, str]]

_CONTEXT_LINES = 3
_TYPES_SHOWN = 4
_LONGEST_TITLE = 72
_NOTABLE_PEAK_FACTOR = 1.25
_NOTABLE_PEAK_BYTES = 32 * MIB

STATUS_WORDS: dict[int, str] = dict.fromkeys(ExitStatus, "error") | {
    ExitStatus.DONE: "passed",
    ExitStatus.FAILED_GATE: "failed",
    ExitStatus.INCONCLUSIVE: "inconclusive",
    ExitStatus.INTERRUPTED: "interrupted",
}


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]


def present(*facts: tuple[str, str | None]) -> Facts:
    """Return the facts that have a value."""
    return [(name, value) for name, value in facts if value]


def title_of(result: Result) -> str:
    """Return a scenario's name, or a command shortened to one line and without folders."""
    if result.is_of_scenario:
        return short_path(result.scenario)
    line = " ".join(re.sub(r"(?<!\S)/\S*/(?=\S)", "", result.scenario).split())
    return shortened(line, _LONGEST_TITLE)


def source_context(recording: Recording, place: Place) -> list[tuple[int, str]]:
    """Return the numbered lines around a place, without common indentation or blank ends."""
    known = recording.sources.get(place.file, {})
    if place.line not in known:
        return [(place.line, place.source)] if place.source else []
    first = last = place.line
    while first - 1 in known and place.line - first < _CONTEXT_LINES:
        first -= 1
    while known.get(last + 1, "").strip() and last - place.line < _CONTEXT_LINES:
        last += 1
    while first < place.line and not known[first].strip():
        first += 1
    lines = [plain(known[number].expandtabs(4)) for number in range(first, last + 1)]
    return list(enumerate(textwrap.dedent("\n".join(lines)).split("\n"), start=first))


def callees(stack: list[Frame]) -> list[Frame]:
    """Return the frames that the user's innermost line called."""
    return stack[1 + max((at for at, frame in enumerate(stack) if frame.own), default=-1) :]


def types_text(finding: Finding) -> str:
    types = list(finding.types.items())[:_TYPES_SHOWN]
    return ", ".join(f"{name} ({part:.0%})" for name, part in types)


def growth_text(growth: Growth) -> str:
    return f"{format_amount(growth.kind, growth.amount)}{where(growth)} {growth.reason}"


def trigger_text(finding: Finding) -> str | None:
    return finding.trigger.text if finding.trigger else None


def finding_facts(finding: Finding) -> Facts:
    return present(
        ("Trigger", trigger_text(finding)),
        ("Stage", finding.stage),
        ("Thread", ", ".join(finding.threads)),
        ("Types", types_text(finding)),
        ("Pool", finding.pool),
        ("Target", ", ".join(finding.targets)),
        ("Held by", held_by_text(finding)),
    )


def first_leak_of_each_unit(run: RunResult) -> list[Finding]:
    """Return the largest leak of memory, of descriptors and of threads. None may hide another."""
    firsts: dict[Unit, Finding] = {}
    for leak in run.findings:
        firsts.setdefault(DOMAINS[leak.kind].unit, leak)
    return list(firsts.values())


def ending_of(result: Result, run: RunResult) -> RunResult:
    """Return the process that holds this run's failure, if any. Only one of a tree's does."""
    failed = (each for each in result.runs_in(run.tree) if each.failure)
    return run if result.is_alone(run) else next(failed, run)


def _moment_text(result: RunResult, stage: str | None, iteration: int | None) -> str:
    moment = "" if iteration is None else f", at {axis_of(result).moment(iteration)}"
    return f" in {stage}{moment}" if stage else moment


def failure_text(result: RunResult) -> str | None:
    """Say in one sentence why a run did not complete."""
    if result.status in ("completed", "running"):
        return None
    text = result.stop_reason or result.status
    if failure := result.failure:
        text += _moment_text(result, failure.stage, failure.iteration)
    return f"{text[:1].upper()}{text[1:]}."


def peak_text(result: RunResult) -> str:
    moment = _moment_text(result, peak.stage, peak.iteration) if (peak := result.peak) else ""
    return format_size(result.peak_rss) + moment


def peak_holder_text(holder: PeakHolder) -> str:
    """Return a phrase such as `80 MiB of memory mappings in libjvm.so`."""
    libraries = [each.library for each in holder.stack if each.library]
    place = where(holder) or "".join(f" in {short_library(each)}" for each in libraries[-1:])
    return f"{format_amount(holder.kind, holder.amount)} of {DOMAINS[holder.kind].name}{place}"


def peak_stands_out(result: RunResult) -> bool:
    """Say whether the peak is well above the final RSS, and so deserves its own section."""
    has_holders = bool(result.peak and result.peak.holders)
    return has_holders and result.peak_rss > max(
        _NOTABLE_PEAK_FACTOR * result.rss, result.rss + _NOTABLE_PEAK_BYTES
    )


def counted_noun(result: RunResult) -> str:
    return "requests" if "requests" in result.counted_by else "iterations"


def search_text(result: RunResult) -> str | None:
    if not (search := result.holder_search) or not search.added_bytes:
        return None
    cost = f"{format_size(search.added_bytes)} for {format_duration(search.seconds)}"
    return f"The search for holders added {cost}, which is not counted in the peak"


def pauses_text(result: RunResult, least_seconds: float = 0.0) -> str | None:
    if not (pauses := result.pauses) or not pauses.count or pauses.longest_seconds < least_seconds:
        return None
    longest, total = format_duration(pauses.longest_seconds), format_duration(pauses.seconds)
    work = "leakhunt's checkpoints and garbage collections"
    return f"{work} took {total} in all; the longest took {longest}"


def extent_text(result: RunResult) -> str:
    seconds = format_duration(result.seconds)
    lives = f", in each of {result.workers} lives" if result.workers > 1 else ""
    if axis_of(result).is_clock:
        return seconds + lives
    return f"{result.iterations:,} {counted_noun(result)} in {seconds}{lives}"


def environment_facts(manifest: Manifest, recording: Recording) -> Facts:
    library = f" ({recording.allocator_library})" if recording.allocator_library else ""
    settings = " ".join(f"{name}={value}" for name, value in recording.allocator_settings.items())
    packages = sorted(recording.packages.items(), key=lambda each: each[0].lower())
    return present(
        ("Command", shlex.join(recording.command)),
        ("Python", recording.python_version),
        ("Packages", ", ".join(f"{name} {version}" for name, version in packages)),
        ("Allocator", recording.allocator + library),
        ("Settings", settings),
        ("Memory limit", format_size(limit) if (limit := recording.memory_limit) else None),
        *((name.capitalize(), value) for name, value in manifest.machine.items()),
        ("Recorded", f"{manifest.started_at}, by leakhunt {manifest.version}"),
    )


def latency_table(result: RunResult) -> Table:
    rows = []
    for each in result.latency:
        caveats = " (slowed by tracing)" * each.traced_densely
        caveats += " (while other soaks ran)" * each.contended
        durations = each.mean_seconds, each.p50_seconds, each.p99_seconds
        slowest = format_duration(each.max_seconds) if each.max_seconds else ""
        rows.append([each.stage + caveats, *map(format_duration, durations), slowest])
    return Table(["Stage", "Mean", "p50", "p99", "Slowest"], rows)


def gate_word(gate: Gate) -> str:
    outcomes = {check.outcome for check in gate.checks}
    gravest_first = ("error", "failed", "inconclusive")
    return next((each for each in gravest_first if each in outcomes), "passed")


def cell_word(result: Result, cell: Cell) -> str:
    """Return a cell's outcome under the gate, or its verdict if the plan was only soaked."""
    if result.gate or cell.exit_status != ExitStatus.DONE:
        return STATUS_WORDS[cell.exit_status]
    verdicts: list[Verdict] = [result.runs[at].verdict for at in cell.runs]
    return min(verdicts, key=verdict_rank, default="inconclusive")


def tally(result: Result) -> str:
    if not result.gate:
        counts = Counter(cell_word(result, cell) for cell in result.cells)
        return ", ".join(f"{count} {word}" for word, count in counts.most_common()) + "."
    passed = sum(cell.exit_status == ExitStatus.DONE for cell in result.cells)
    return f"{passed} of {len(result.cells)} passed."


def check_text(check: Check) -> str:
    subject = ", ".join(filter(None, (check.scenario, check.allocator, check.process)))
    return f"{subject}: {check.message}" if subject else check.message


def notable_checks(result: Result) -> list[Check]:
    """Return the checks to list. Under a plan, those that simply passed are left to the grid."""
    assert result.gate is not None
    return [
        check
        for check in result.gate.checks
        if not result.cells or check.outcome != "passed" or check.findings or check.name == "fixed"
    ]


def leaks_to_fix(result: Result) -> list[Finding]:
    """Return each distinct leak once. Under a gate, return only those that fail it."""
    if result.gate:
        lists = [check.findings for check in result.gate.checks if check.outcome == "failed"]
    else:
        lists = [run.findings for run in result.runs]
    leaks: list[Finding] = []
    for leak in itertools.chain(*lists):
        if not any(is_same_leak(leak, each, same_code=True) for each in leaks):
            leaks.append(leak)
    return leaks


def plan_remarks(result: Result) -> list[tuple[str, str]]:
    """Return the errors, notes and proof that neither the grid nor a gate's checks show."""
    remarks = [
        ("Error", f"{cell.name}, {cell.allocator}: {cell.error}")
        for cell in result.cells
        if cell.error and not result.gate and cell.exit_status != ExitStatus.INTERRUPTED
    ]
    cleared = [(cell, result.runs[at]) for cell in result.cells for at in cell.runs]
    if cleared := [each for each in cleared if each[1].verdict in ("clean", "bounded")]:
        cell, run = max(cleared, key=lambda each: each[1].smallest_visible_per_hour or 0)
        remarks.append(("Weakest pass", f"{cell.name}, {cell.allocator}: {run.summary}"))
    if count := sum(any(result.runs[at].contended for at in cell.runs) for cell in result.cells):
        share = f"{count} of {len(result.cells)} cells"
        remarks.append(
            (
                "Note",
                f"Other soaks ran at the same time in {share}, so timings may be slow. "
                "Use --jobs 1 for exact ones.",
            )
        )
    return remarks


def grid(result: Result) -> tuple[list[str], dict[str, list[Cell | None]]]:
    """Return a plan's allocators, and each scenario's cell under each of them."""
    cells = {(cell.name, cell.allocator): cell for cell in result.cells}
    allocators = list(dict.fromkeys(cell.allocator for cell in result.cells))
    return allocators, {
        name: [cells.get((name, allocator)) for allocator in allocators] for name, _ in cells
    }


def cell_peak(result: Result, cell: Cell) -> str:
    peak = max((result.runs[at].peak_rss for at in cell.runs), default=0)
    return f"peak {format_size(peak)}" if peak else ""


def grid_table(result: Result) -> Table:
    def text(cell: Cell) -> str:
        return ", ".join(filter(None, (cell_word(result, cell), cell_peak(result, cell))))

    allocators, rows = grid(result)
    return Table(
        ["Scenario", *allocators],
        [[name, *(text(cell) if cell else "" for cell in row)] for name, row in rows.items()],
    )
