"""Finds work that a pass would need, and that the run did not cover."""

from collections.abc import Iterator
from typing import NamedTuple

from ..model.axis import axis_of, counts_for_itself
from ..model.recording import Failures, Recording, Work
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
    is_worker = recording.role == "member" and counts_for_itself(recording.counted_by)
    if run.mode == "command" and is_worker and recording.has_ended:
        text = f"Its workers end after about {axis.length(run.iterations)}, too soon to judge."
        advice = (
            "Let each worker live longer, for example by turning off gunicorn's --max-requests "
            "for the soak."
        )
        return Gap("too-short", text, advice, length)
    if run.mode != "child":
        text = f"A run of {axis.length(run.iterations)} is too short to judge."
        verb = "Measure" if recording.is_live_service else "Soak"
        advice = f"{verb} for {axis.length(run.settle_iterations or 0)} to settle it."
        return Gap("too-short", text, advice, length)
    text = f"This child was measured for only {axis.length(run.iterations)}, too few to judge."
    advice = "A child is measured once it has started up, so soak for longer, or give no length."
    return Gap("too-short", text, advice, length)


def _rarest_failures(work: Work, has_recycling: bool) -> Failures | None:
    """Return a way of failing that came too seldom for a leak on its path to show."""
    rare = [
        each
        for each in work.failures
        if each.count < min(work.done, Age.CONVINCING_EVENTS)
        and (each.last is None or each.last > Span.START_UP_SHARE * work.done)
        # A worker that is replaced drops a connection now and then, which is no path of its code.
        and (each.had_reply or not has_recycling)
    ]
    return min(rare, key=lambda each: each.count, default=None)


def _gaps_in(work: Work, warmup: int | None, has_recycling: bool) -> Iterator[Gap]:
    # What an input leaves during start-up is not reported, so it must be sent again afterwards.
    start_up = warmup or int(Span.START_UP_SHARE * work.done)
    if work.cycle > 1 and work.done - start_up < work.cycle:
        if work.done < work.cycle:
            counted, when = work.done, ""
        else:
            counted, when = max(0, work.done - start_up), " after start-up"
        sent = work.inputs * counted // work.cycle
        yield Gap(
            "inputs",
            f"Only {sent:,} of the {work.inputs:,} inputs were sent{when}, so the rest could leak.",
            f"Give --iterations {round_up(2 * work.cycle + (warmup or 0))}, or fewer inputs.",
            Figure("inputs sent", sent, work.inputs),
        )
    if rare := _rarest_failures(work, has_recycling):
        needed = round_up(work.done * Age.CONVINCING_EVENTS / rare.count)
        way = f" with {rare.way}" if rare.way else ""
        yield Gap(
            "failures",
            f"Only {rare.count} of {work.done:,} requests failed{way}, too few to tell whether "
            "that path leaks.",
            "Add more inputs that fail in that way, remove the ones that fail, or give "
            f"--iterations {needed}.",
            Figure("requests that failed so", rare.count, Age.CONVINCING_EVENTS),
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
    if recording.work:
        has_recycling = bool(tree and any(it.ended_count for it in tree.launch.families.values()))
        yield from _gaps_in(recording.work, recording.warmup_iterations, has_recycling)
    if tree and is_idle(tree.recordings):
        most = max(map(allocations_of, tree.recordings), default=0)
        yield Gap(
            "idle",
            "The program was nearly idle after it had started, so no leak could show.",
            "Look again when it has traffic."
            if recording.is_live_service
            else "Send it requests with --url, or give a --duration that lasts until it is at "
            "work.",
            Figure("allocations of the busiest process", most, Idle.LEAST_ALLOCATIONS),
        )


def covered_text(work: Work | None, run: RunResult) -> str:
    """Say what a pass covered, in sentences that each begin with a space."""
    if not work:
        return ""
    text = f" All {work.inputs:,} inputs were sent." if work.inputs > 1 else ""
    failed = sum(each.count for each in work.failures)
    # A worker sees only its share of the requests.
    if (
        work.done > (1 + Span.START_UP_SHARE) * run.iterations + work.concurrency
        and "requests" in run.counted_by
    ):
        return (
            f" All the workers together were sent {work.done:,} requests, of which {failed:,} "
            f"failed.{text}"
        )
    return text + f" {failed:,} requests failed." * (failed > 1)
