"""Judges what the workload gave back: error replies, and numbers that are not finite."""

from msgspec.structs import replace

from ..model.recording import Finiteness, Replies
from ..model.result import Check, RunResult
from ..privacy.quotes import marked_as_quoting

_GRAVEST_FIRST = ("failed", "inconclusive", "warning", "passed")
_LONGEST_QUOTE = 300
_LABELS = {
    ("finite", "failed"): "not finite",
    ("finite", "inconclusive"): "unchecked",
    ("replies", "warning"): "errors",
}


def fail_if_only_errors(run: RunResult) -> None:
    replies = run.replies
    if replies and 0 < replies.count <= replies.errors and run.status == "completed":
        run.status, run.stop_reason = "failed", "every reply was an error"
        run.failure = replies.first_error and replace(replies.first_error, iteration=None)


def _check_replies(allocator: str, replies: Replies) -> Check:
    check = Check(
        allocator=allocator,
        name="replies",
        outcome="passed",
        message=f"None of {replies.count:,} replies was an error.",
        measured=replies.errors,
    )
    if first := replies.first_error:
        quote = first.message[:_LONGEST_QUOTE] + "…" * (len(first.message) > _LONGEST_QUOTE)
        check.outcome = "warning"
        check.message = marked_as_quoting(
            f"Errors in {replies.errors:,} of {replies.count:,} replies. "
            f"The first, at iteration {first.iteration or 0:,}: {quote}"
        )
    return check


def _check_finiteness(allocator: str, finiteness: Finiteness) -> Check:
    check = Check(
        allocator=allocator,
        name="finite",
        outcome="passed",
        message=f"All {finiteness.checked:,} results with floating-point numbers were finite.",
        allowed=0.0,
        measured=finiteness.not_finite,
    )
    if first := finiteness.first:
        check.outcome = "failed"
        check.message = (
            f"At iteration {first.iteration:,}, in {first.stage}, {first.where} is {first.value}. "
            f"Results not finite: {finiteness.not_finite:,} of {finiteness.checked:,}."
        )
    elif not finiteness.checked:
        check.outcome = "inconclusive"
        check.message = (
            "Nothing was checked for NaN, because no result held a floating-point number. Return "
            "the model's output from a stage, or in the reply."
        )
    if finiteness.unreadable:
        check.outcome = "warning" if check.outcome == "passed" else check.outcome
        check.message += f" It could not read {finiteness.unreadable}."
    return check


def output_checks(run: RunResult) -> list[Check]:
    checks = []
    if run.finiteness and run.iterations + run.finiteness.checked:
        checks.append(_check_finiteness(run.allocator, run.finiteness))
    if run.replies and run.replies.count:
        checks.append(_check_replies(run.allocator, run.replies))
    return checks


def output_label(check: Check) -> str:
    return _LABELS.get((check.name, check.outcome), check.name)


def gravest_output_checks(runs: list[RunResult]) -> list[Check]:
    """Return the gravest check of each name, from whichever run found it."""
    checks = [check for run in runs for check in output_checks(run)]
    gravest: dict[str, Check] = {}
    for check in sorted(checks, key=lambda each: _GRAVEST_FIRST.index(each.outcome)):
        gravest.setdefault(check.name, check)
    if len(runs) > 1:
        for check in gravest.values():
            check.message += f" ({check.allocator})"
    return list(gravest.values())
