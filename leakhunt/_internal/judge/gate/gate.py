"""Passes or fails a result against budgets, and says when a gate has seen enough."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from ...errors import ExitStatus
from ...model.result import Check, CommandResult, Gate, Latency, Place, Result, RunResult
from ...model.units import format_amount, format_duration, format_size
from ..advice import where
from ..outputs import output_checks
from ..rules import is_blind, needs_more_time
from ..stopping import LEAKED_TWICE, LOST, Stopper
from ..thresholds import Timing
from ..tree.commands import process_label, tree_levels, with_children_joined
from .budgets import Budgets, Rule
from .leak_checks import check_leaks

# The stage that a command's driver times.
REQUEST_STAGE = "request"
_NOT_SEEN = (
    "No use of an NVIDIA GPU was seen. Check that nvidia-smi works, and that the model did not "
    "fall back to the CPU."
)
__all__ = ["Budgets", "apply_gate", "gravest_status", "run_exit_status", "unused_rules"]

_GRAVEST_FIRST = (
    ExitStatus.INTERRUPTED,
    ExitStatus.INTERNAL,
    ExitStatus.USAGE,
    ExitStatus.WORKLOAD_FAILED,
    ExitStatus.FAILED_GATE,
    ExitStatus.INCONCLUSIVE,
    ExitStatus.DONE,
)
_STATUS_OF = {"failed": ExitStatus.FAILED_GATE, "inconclusive": ExitStatus.INCONCLUSIVE}


def _check_ceiling(
    run: RunResult | CommandResult,
    name: str,
    sentence: str,
    show: Callable[[float], str],
    measured: float,
    allowed: float,
) -> Check:
    return Check(
        allocator=run.allocator,
        name=name,
        outcome="failed" if measured > allowed else "passed",
        message=f"{sentence} {show(measured)}; {show(allowed)} allowed.",
        allowed=allowed,
        measured=measured,
    )


def _check_latency(
    run: RunResult | CommandResult, latencies: list[Latency], stage: str, allowed: float
) -> Check:
    name, stages = f"p99-{stage}", {each.stage: each for each in latencies}
    if (latency := stages.get(stage)) is None:
        timed = f" Choose from {', '.join(stages)}." if stages else ""
        message = f"No stage named {stage} was timed, so its budget cannot be checked.{timed}"
        return Check(allocator=run.allocator, name=name, outcome="error", message=message)
    sentence = f"The p99 of {stage} is"
    check = _check_ceiling(run, name, sentence, format_duration, latency.p99_seconds, allowed)
    if latency.count < Timing.LEAST_TIMED_ITERATIONS:
        check.outcome = "inconclusive"
        check.message += f" Only {latency.count} iterations were timed: soak for longer."
    elif (
        latency.traced_densely
        and allowed < latency.p99_seconds < Timing.MOST_TRACING_FACTOR * allowed
    ):
        check.outcome = "inconclusive"
        check.message += (
            " leakhunt was taking many stacks to trace a suspected leak, which may have slowed it "
            "that much. Soak for longer."
        )
    elif latency.contended:  # that only ever slows it, so a pass stands
        check.message += " It was timed while other soaks ran on the machine."
        if check.outcome == "failed":
            check.outcome = "inconclusive"
            check.message += " Run it with --jobs 1."
    return check


def _check_caches(
    runs: list[RunResult], peak: float, steady: float, budgets: Budgets
) -> Iterator[Check]:
    """Fail a tree whose caches, once full, would take it past a budget of memory or its limit."""
    caches = [
        (max(0, each.full_amount - each.amount), each)
        for run in runs
        for each in run.levelled
        if each.full_amount
    ]
    if not (to_come := sum(amount for amount, _ in caches)):
        return
    _, largest = max(caches, key=lambda each: each[0])
    for name, level, allowed in (
        ("the budget for steady memory", steady, budgets.steady_rss_bytes),
        ("the budget for the peak", peak, budgets.peak_rss_bytes),
        ("the memory limit", steady, runs[0].memory_limit),
    ):
        if allowed is not None and level + to_come > allowed:
            yield Check(
                allocator=runs[0].allocator,
                name="cache",
                outcome="failed",
                message=f"{format_size(largest.amount)}{where(largest)} {largest.reason}. With its "
                f"caches full it would take {format_size(level + to_come)}, and {name} is "
                f"{format_size(allowed)}. Make the cache smaller, or allow it more.",
                allowed=allowed,
                measured=level + to_come,
                place=largest.place,
            )
            return


def _check_levels(run: RunResult, budgets: Budgets, is_alone: bool) -> Iterator[Check]:
    """Check peaks and latencies. The memory of a tree is checked as a whole, and not here."""
    if is_alone and (allowed := budgets.peak_rss_bytes) is not None:
        check = _check_ceiling(run, "peak", "RSS peaked at", format_size, run.peak_rss, allowed)
        if check.outcome == "failed" and run.peak and run.peak.holders:
            holder = run.peak.holders[0]
            amount = format_amount(holder.kind, holder.amount)
            check.message += f" The largest part, {amount}, was allocated{where(holder)}."
            check.place = holder.place
        yield check
    if is_alone:
        yield from _check_caches([run], run.peak_rss, run.steady_rss, budgets)
    count, steady_bytes = "{:,.0f}".format, budgets.steady_rss_bytes if is_alone else None
    for name, sentence, show, measured, allowed in (
        ("steady", "RSS settled at", format_size, run.steady_rss, steady_bytes),
        ("peak-fds", "Open descriptors reached", count, run.peak_descriptors, budgets.descriptors),
        ("peak-threads", "Threads reached", count, run.peak_threads, budgets.threads),
    ):
        if allowed is not None and run.iterations:
            yield _check_ceiling(run, name, sentence, show, measured, allowed)
    timed = {each.stage for each in run.latency}
    for stage, allowed in budgets.p99_seconds.items() if run.status == "completed" else ():
        if stage in timed or run.mode == "scenario":  # only a scenario must have every stage
            yield _check_latency(run, run.latency, stage, allowed)


def check_command(
    command: CommandResult, runs: list[RunResult], budgets: Budgets
) -> Iterator[Check]:
    peak, steady = tree_levels(command, runs)
    for name, verb, measured, allowed in (
        ("peak", "peaked", peak, budgets.peak_rss_bytes),
        ("steady", "settled", steady, budgets.steady_rss_bytes),
    ):
        if allowed is not None:
            sentence = f"Its processes together {verb} at"
            yield _check_ceiling(command, name, sentence, format_size, measured, allowed)
    yield from _check_caches(runs, peak, steady, budgets)
    remark = partial(Check, allocator=command.allocator)
    yield from (remark(name="command", outcome="warning", message=note) for note in command.notes)
    is_clock = any(run.counted_by == "clock" and (run.findings or run.undecided) for run in runs)
    if is_clock and budgets.leak_bytes_per_iteration:
        message = "Its iterations are unknown, so give --max-leak by the hour, such as 10MiB/h."
        yield remark(name="leak", outcome="warning", message=message)
    latencies = [each for run in runs for each in run.latency]
    marked = {each.stage for each in latencies}
    if requests := command.requests:
        latencies.append(
            Latency(
                stage=REQUEST_STAGE,
                count=requests.sent,
                mean_seconds=0.0,
                p50_seconds=requests.p50_seconds,
                p99_seconds=requests.p99_seconds,
                traced_densely=False,
            )
        )
        if failed := sum(requests.failures.values()):
            message = f"{failed:,} of {requests.sent:,} requests failed."
            yield remark(name="requests", outcome="warning", message=message, measured=failed)
    for stage, allowed in budgets.p99_seconds.items() if command.status == "completed" else ():
        if stage not in marked and runs[0].mode != "scenario":
            yield _check_latency(command, latencies, stage, allowed)


def _check_gpu(
    subject: RunResult | CommandResult, runs: list[RunResult], allowed: float | None
) -> Iterator[Check]:
    """Check GPU memory. A command's processes share their devices, so they share the budget."""
    uses = [run.gpu for run in runs if run.gpu]
    unknown = next((use.unknown for use in uses if use.unknown), None)
    peaks, sentence = [use.peak for use in uses], "GPU memory peaked at"
    if isinstance(subject, CommandResult):
        peaks.append(subject.peak_gpu)
        sentence = "Its processes' GPU memory together peaked at"
    peak = max(filter(None, peaks), default=None)
    remark = partial(Check, allocator=subject.allocator, name="gpu", allowed=allowed)
    if allowed is None:
        if unknown:
            message = f"GPU memory is unknown, so a leak of it might not show. {unknown}"
            yield remark(outcome="warning", message=message)
    elif peak is None or (unknown and peak <= allowed):
        message = f"GPU memory is unknown, so its budget cannot be checked. {unknown or _NOT_SEEN}"
        yield remark(outcome="inconclusive", message=message)
    else:
        yield _check_ceiling(subject, "gpu", sentence, format_size, peak, allowed)


def gravest_status(statuses: Iterable[int]) -> ExitStatus:
    return min(map(ExitStatus, statuses), key=_GRAVEST_FIRST.index, default=ExitStatus.DONE)


def run_exit_status(runs: list[RunResult]) -> ExitStatus:
    statuses = {run.status for run in runs}
    if "interrupted" in statuses:
        return ExitStatus.INTERRUPTED
    return ExitStatus.DONE if statuses == {"completed"} else ExitStatus.WORKLOAD_FAILED


def _check_run(
    run: RunResult, leaking: RunResult | None, budgets: Budgets, is_alone: bool
) -> Iterator[Check]:
    """Check one process. A child's leaks are not its own check, but part of its scenario's."""
    allocator = run.allocator
    if run.status != "completed":
        message = f"The soak ended early ({run.status}): {run.stop_reason}."
        yield Check(allocator=allocator, name="workload", outcome="error", message=message)
    yield from check_leaks(leaking, budgets) if leaking else ()
    yield from _check_levels(run, budgets, is_alone)
    if run.fragmentation_bytes:
        message = f"The allocator holds {format_size(run.fragmentation_bytes)} that was freed."
        yield Check(allocator=allocator, name="fragmentation", outcome="warning", message=message)
    if run.contended and run.findings and budgets.leak_bytes_per_hour is not None:
        message = (
            "Other soaks may have slowed it, and it would leak more in an hour if it ran alone."
        )
        yield Check(allocator=allocator, name="contention", outcome="warning", message=message)
    yield from output_checks(run)


def unused_rules(rules: Iterable[Rule], checks: list[Check], runs: list[RunResult]) -> list[Check]:
    """Warn of rules that suppressed nothing, if every soak was judged to its end."""
    if any(run.status != "completed" or run.smallest_visible_per_iteration is None for run in runs):
        return []
    used = {check.rule for check in checks}
    return [
        Check(
            allocator="",
            name="unused-suppression",
            outcome="warning",
            message=f"{rule} ({rule.file}:{rule.line}) suppressed nothing. Remove or correct it.",
            place=Place(rule.file, rule.line, "", str(rule)),
            rule=str(rule),
        )
        for rule in dict.fromkeys(rules)
        if str(rule) not in used
    ]


def apply_gate(result: Result, budgets: Budgets) -> Gate:
    joined, checks = iter(with_children_joined(result.runs)), []
    for run in result.runs:
        leaking = None if run.mode == "child" else next(joined)
        own = _check_run(run, leaking, budgets, result.is_alone(run))
        checks += [replace(each, process=process_label(run) or None) for each in own]
    for command in result.commands:
        checks += check_command(command, result.runs_in(command.tree), budgets)
    for command in result.commands:
        checks += _check_gpu(command, result.runs_in(command.tree), budgets.peak_gpu_bytes)
    for run in filter(result.is_alone, result.runs):
        checks += _check_gpu(run, [run], budgets.peak_gpu_bytes)
    statuses = [run_exit_status(result.runs)]
    statuses += [_STATUS_OF[check.outcome] for check in checks if check.outcome in _STATUS_OF]
    if any(check.outcome == "error" and check.name != "workload" for check in checks):
        statuses.append(ExitStatus.USAGE)
    status = gravest_status(statuses)
    checks += unused_rules(budgets.suppressions, checks, result.runs)
    return Gate(passed=status == ExitStatus.DONE, exit_status=int(status), checks=checks)


class GateStopper(Stopper):
    """Never stops sooner than a soak would, and goes on while the leak checks have no answer."""

    def __init__(self, budgets: Budgets) -> None:
        super().__init__()
        self._budgets = budgets
        self._failures_in_a_row = 0

    def _outcomes(self, run: RunResult) -> set[str]:
        return {check.outcome for check in check_leaks(run, self._budgets)}

    def excuses(self, run: RunResult) -> bool:
        return "failed" not in self._outcomes(run)

    def take_look(self, run: RunResult, seconds: float) -> None:
        super().take_look(run, seconds)
        has_failed = "failed" in self._outcomes(run)
        self._failures_in_a_row = self._failures_in_a_row + 1 if has_failed else 0

    def answer(self, run: RunResult, seconds: float) -> str | None:
        outcomes = self._outcomes(run)
        if "failed" in outcomes:
            # The leak that showed twice may be an excused one. A failure needs its own two looks.
            is_sure = self._failures_in_a_row > 1 and self._has_final_leak(run, seconds)
            return LEAKED_TWICE if is_sure else LOST if self._is_plain_loss(run, seconds) else None
        is_open = "inconclusive" in outcomes and (needs_more_time(run) or not is_blind(run))
        return None if is_open else super().answer(run, seconds)
