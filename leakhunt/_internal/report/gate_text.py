"""What every report of a gate or of a plan shares."""

import itertools
from collections import Counter

from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.judge.identity import is_same_leak
from leakhunt._internal.model.result import (
    Cell,
    Check,
    Finding,
    Gate,
    Result,
    Verdict,
    verdict_rank,
)
from leakhunt._internal.model.units import format_size
from leakhunt._internal.report.facts import Table

STATUS_WORDS: dict[int, str] = dict.fromkeys(ExitStatus, "error") | {
    ExitStatus.DONE: "passed",
    ExitStatus.FAILED_GATE: "failed",
    ExitStatus.INCONCLUSIVE: "inconclusive",
    ExitStatus.INTERRUPTED: "interrupted",
}


def gate_word(gate: Gate) -> str:
    outcomes = {check.outcome for check in gate.checks}
    gravest_first = ("error", "failed", "inconclusive")
    return next((each for each in gravest_first if each in outcomes), "passed")


def cell_word(result: Result, cell: Cell) -> str:
    """Where a plan was soaked and not gated, it is the verdict."""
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
    """A plan's grid speaks for the checks that simply passed."""
    assert result.gate is not None
    return [
        check
        for check in result.gate.checks
        if not result.cells or check.outcome != "passed" or check.findings or check.name == "fixed"
    ]


def leaks_to_fix(result: Result) -> list[Finding]:
    """Those that fail its gate, if it has one. Each once, though several runs found it."""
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
    """What the grid cannot show, and no gate's check has said."""
    remarks = [
        ("Error", f"{cell.name}, {cell.allocator}: {cell.error}")
        for cell in result.cells
        if cell.error and not result.gate and cell.exit_status != ExitStatus.INTERRUPTED
    ]
    if count := sum(any(result.runs[at].contended for at in cell.runs) for cell in result.cells):
        share = f"{count} of {len(result.cells)} cells"
        remarks.append(("Note", f"Timings were taken under contention in {share}."))
    return remarks


def grid(result: Result) -> tuple[list[str], dict[str, list[Cell | None]]]:
    """A plan's allocators, and each scenario's cell under each of them."""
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
