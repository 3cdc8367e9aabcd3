"""The gate's check of GPU memory. What is not known never passes."""

from collections.abc import Iterator

from leakhunt.record._result import Check, CommandResult, Result, RunResult
from leakhunt.record._units import format_size

_NOT_SEEN = (
    "No use of an NVIDIA GPU was seen. Check that nvidia-smi works, and that the model did not "
    "fall back to the CPU."
)


def _check(
    subject: RunResult | CommandResult, runs: list[RunResult], allowed: float | None
) -> Iterator[Check]:
    uses = [run.gpu for run in runs if run.gpu]
    unknown = next((use.unknown for use in uses if use.unknown), None)
    check = Check(allocator=subject.allocator, name="gpu", outcome="warning", message="")
    if allowed is None:
        if unknown:
            check.message = f"GPU memory is unknown, so a leak of it might not show. {unknown}"
            yield check
        return
    peaks = [use.peak for use in uses]
    sentence = "GPU memory peaked at"
    if isinstance(subject, CommandResult):
        peaks.append(subject.peak_gpu)
        sentence = "Its processes' GPU memory together peaked at"
    check.allowed, peak = allowed, max(filter(None, peaks), default=None)
    if peak is None or (unknown and peak <= allowed):
        check.outcome = "inconclusive"
        check.message = (
            f"GPU memory is unknown, so its budget cannot be checked. {unknown or _NOT_SEEN}"
        )
    else:
        check.outcome, check.measured = "failed" if peak > allowed else "passed", peak
        check.message = f"{sentence} {format_size(peak)}; {format_size(allowed)} allowed."
    yield check


def check_gpu(result: Result, allowed_bytes: float | None) -> Iterator[Check]:
    """A command's processes share their devices, so they are held to the budget together."""
    for command in result.commands:
        runs = [run for run in result.runs if run.allocator == command.allocator]
        yield from _check(command, runs, allowed_bytes)
    for run in result.runs if not result.commands else ():
        yield from _check(run, [run], allowed_bytes)
