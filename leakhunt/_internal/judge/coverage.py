"""Finds work that a pass would need, and that the run did not cover."""

from collections.abc import Iterator
from typing import NamedTuple

from ..model.axis import axis_of
from ..model.recording import Recording, Work
from ..model.result import Figure, RunResult
from .plateaus import round_up
from .thresholds import Age, Idle, Span
from .tree.commands import Tree, allocations_of, is_idle
from .tree.roster import least_iterations


class Gap(NamedTuple):
    rule: str
    text: str
    advice: str
    figure: Figure


def _too_short(recording: Recording, run: RunResult) -> Gap:
    axis = axis_of(run)
    judged = max(0, run.iterations - (recording.warmup_iterations or 0))
    length = axis.figure("length after warm-up", judged, least_iterations(recording))
    if run.mode != "child":
        text = f"A run of {axis.length(run.iterations)} is too short to judge."
        advice = f"Soak for {axis.length(run.settle_iterations or 0)} to settle it."
        return Gap("too-short", text, advice, length)
    text = f"This child was measured for only {axis.length(run.iterations)}, too few to judge."
    advice = "A child is measured once it has started up, so soak for longer, or give no length."
    return Gap("too-short", text, advice, length)


def _has_too_few_failures(work: Work) -> bool:
    """Say whether a leak on the path of errors could have gone unseen, beyond start-up's errors."""
    is_over = work.last_failed is not None and work.last_failed <= Span.START_UP_SHARE * work.done
    return 0 < work.failed < min(work.done, Age.CONVINCING_EVENTS) and not is_over


def _gaps_in(work: Work) -> Iterator[Gap]:
    if work.done < work.cycle:
        sent = work.inputs * work.done // work.cycle
        yield Gap(
            "inputs",
            f"Only {sent:,} of the {work.inputs:,} inputs were sent, so the rest could leak.",
            f"Give --iterations {round_up(2 * work.cycle)}, or fewer inputs.",
            Figure("inputs sent", sent, work.inputs),
        )
    if _has_too_few_failures(work):
        needed = round_up(work.done * Age.CONVINCING_EVENTS / work.failed)
        yield Gap(
            "failures",
            f"Only {work.failed} of {work.done:,} requests failed, too few to tell whether "
            "failures leak.",
            f"Add more inputs that fail, remove those that do, or give --iterations {needed}.",
            Figure("requests that failed", work.failed, Age.CONVINCING_EVENTS),
        )
    if work.most_in_flight < work.concurrency:
        yield Gap(
            "concurrency",
            f"At most {work.most_in_flight} ran at once, of the {work.concurrency} asked for.",
            "Soak for longer, so that every thread gets its turn.",
            Figure("most in flight", work.most_in_flight, work.concurrency),
        )


def find_gaps(recording: Recording, run: RunResult, tree: Tree | None) -> Iterator[Gap]:
    if run.smallest_visible_per_iteration is None:
        yield _too_short(recording, run)
    yield from _gaps_in(recording.work) if recording.work else ()
    if tree and is_idle(tree.recordings):
        most = max(map(allocations_of, tree.recordings), default=0)
        yield Gap(
            "idle",
            "It did next to nothing after it had started, so no leak could show.",
            "Give it work, as with --url, or a --duration that reaches its work.",
            Figure("allocations of the busiest process", most, Idle.LEAST_ALLOCATIONS),
        )


def covered_text(work: Work | None) -> str:
    """Say what a pass covered, in sentences that each begin with a space."""
    if not work:
        return ""
    text = f" All {work.inputs:,} inputs were sent." if work.inputs > 1 else ""
    if work.failed >= Age.CONVINCING_EVENTS:
        text += f" That includes {work.failed:,} requests that failed."
    return text
