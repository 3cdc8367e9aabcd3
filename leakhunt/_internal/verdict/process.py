"""Judges one process, with the runtimes that are in it."""

from collections.abc import Iterator

import numpy as np

from ..judge.advice import cures_for_slack
from ..judge.causes import find_causes
from ..judge.findings import describe_causes, gravity, iterations_per_second
from ..judge.garbage import advise_on_garbage
from ..judge.identity import identity_of
from ..judge.idle import before_idle_ending, may_have_been_starting
from ..judge.latency import stage_latencies
from ..judge.ledger import Ledger
from ..judge.limits import add_times_to_limits
from ..judge.live_service import review_growth
from ..judge.memory import add_resident_growth, filled_pages, split_rss
from ..judge.outputs import fail_if_only_errors
from ..judge.peak import describe_peak
from ..judge.plateaus import add_plateaus, length_to_settle, round_up
from ..judge.remedies import apply_remedies, join_scattered
from ..judge.rules import Evidence, apply_rules, decide
from ..judge.runtime import Runtime, own_memory_of, remedies_of
from ..judge.shapes.checks import iterations_to_trust
from ..judge.shapes.series import Suspect, exact_total, native_heap
from ..judge.shapes.suspects import find_suspects
from ..judge.shapes.trend import Shape, floats, steady_level
from ..judge.thresholds import Sensitivity, Span
from ..judge.totals import add_series_growth, describe_gpu
from ..judge.tree.commands import Tree
from ..judge.tree.overlay import length_of
from ..judge.tree.roster import least_iterations
from ..judge.watched import describe_watched
from ..model.axis import axis_of
from ..model.domains import DOMAINS
from ..model.recording import Recording, derive
from ..model.result import Finding, Growth, Memory, RunResult, verdict_rank
from ..model.units import format_duration
from ..runtimes.registry import runtimes_in


def _detect_warmup(recording: Recording) -> int:
    """Return when the heaps had made most of their start-up rise, steady growth aside."""
    history = recording.history
    at = floats(history.iteration)
    live = native_heap(history) + exact_total(history, "python")
    late_rate = (live[-1] - np.interp(at[-1] / 2, at, live)) / max(1, at[-1] / 2)
    rise = (live - live[0] - max(0, late_rate) * at)[at <= Span.START_UP_SHARE * at[-1]]
    return int(at[np.argmax(rise >= Span.WARM_SHARE * rise.max())]) if len(rise) else 0


def _busy_part(recording: Recording, tree: Tree | None) -> Recording | None:
    if recording.is_monitored:  # its longer spans reach back to when there was work
        return None
    return before_idle_ending(recording, tree.recordings if tree else [recording])


def worth_inspecting(recording: Recording) -> list[Suspect]:
    """Return the suspects whose holders are worth a search, the most urgent first."""
    runtimes = runtimes_in(recording)
    parts = filter(None, (recording, _busy_part(recording, None)))
    suspects = [each for part in parts for each in find_suspects(part, runtimes)]
    suspects.sort(key=lambda each: -each.trend.rate)
    for runtime in runtimes:
        if runtime.choose_to_inspect:
            return runtime.choose_to_inspect(recording, suspects)
    growing = [each for each in suspects if each.trend.shape == Shape.GROWING or each.cache]
    unsure = [
        each for each in suspects if each.trend.shape > Shape.LEVELLED and each not in growing
    ]
    run = judge(recording) if unsure else None
    reported: list[Finding | Growth] = [*run.findings, *run.undecided] if run else []
    sites = {site for each in reported for site in each.sites}
    urgent = growing + [each for each in unsure if any(site.id in sites for site in each.sites)]
    # Slight growth is not reported beside a leak, but will be if that turns out to be a cache.
    return urgent and urgent + [each for each in unsure if each not in urgent]


def _describe_growth(
    recording: Recording, runtimes: list[Runtime], run: RunResult, may_be_start_up: bool
) -> None:
    """Sort all that grew into findings, levelled and undecided growth, and bound the rest."""
    for runtime in runtimes:
        recording = runtime.trim(recording)
    own, suspects = own_memory_of(recording, runtimes), find_suspects(recording, runtimes)
    found = suspects.copy()
    suspects = [each for each in suspects if not any(site.is_garbage for site in each.sites)]
    for runtime in runtimes:
        suspects = runtime.review(recording, suspects, run.notes) if runtime.review else suspects
    suspects = review_growth(recording, suspects)
    if may_be_start_up:
        text = "It grew for as long as there was work, but all of that may have been start-up."
        suspects = [each.at_most(Shape.UNCLEAR, "idle", text) for each in suspects]
    causes = join_scattered(recording, find_causes(recording, suspects), remedies_of(runtimes))
    run.findings = describe_causes(recording, causes)
    judged = add_plateaus(recording, suspects, causes, run)
    judged += [each for cause in causes for each in (*cause.members, *cause.absorbed)]
    kept = {each.sites[0].id if each.sites else each.classes for each in suspects}
    judged += [it for it in found if (it.sites[0].id if it.sites else it.classes) not in kept]
    ledger = Ledger(recording, own, judged)
    add_plateaus(recording, list(ledger.unexplained()), [], run)
    add_resident_growth(recording, own, run)
    add_series_growth(recording, run)  # last, since its advice names the leaks that have stacks
    run.undecided.sort(key=gravity, reverse=True)
    add_times_to_limits(recording, run)
    ledger.state_bound(run, suspects, filled_pages(recording.history, own))
    per_hour = iterations_per_second(recording) * 3600
    run.smallest_visible_per_hour = (run.smallest_visible_per_iteration or 0) * per_hour


def _limit_notes(recording: Recording) -> Iterator[str]:
    if recording.span_from_seconds:
        left_out = format_duration(recording.span_from_seconds)
        yield f"This is the latest part of a longer recording, and leaves out its first {left_out}."
    if recording.is_contended:
        yield (
            "Other soaks ran on this machine meanwhile, so this one may have been slowed. Use "
            "--jobs 1 for exact timings."
        )
    for kind, series in recording.series.items():
        if series.unknown and kind != "gpu":  # the result has a field for the GPU's
            yield f"A leak of {DOMAINS[kind].name} might not show. {series.unknown}"
    if recording.samples_dropped:
        yield (
            f"The probe's tables were full: {recording.samples_dropped:,} samples were dropped. "
            "The totals are still exact, but the rate of one line may be too low. Soak with a "
            "smaller cache or batch, so that fewer blocks are live at once."
        )
    if recording.stacks_dropped:
        yield (
            f"The probe had no room for the stacks of {recording.stacks_dropped:,} samples. Their "
            "memory is still counted, but a leak among them has no line. If one lacks its line, "
            "soak fewer routes or inputs at a time."
        )


def _describe_probed(
    recording: Recording, runtimes: list[Runtime], run: RunResult, busy: Recording | None
) -> None:
    if (history := recording.history).iteration:
        run.seconds, run.rss = history.seconds[-1], history.rss[-1]
        run.steady_rss = int(steady_level(history.iteration, history.rss))
        run.peak_descriptors = int(exact_total(history, "fd").max())
        run.peak_threads = int(exact_total(history, "thread").max())
        run.memory = Memory(**{name: int(part[-1]) for name, part in split_rss(history).items()})
        run.warmup_iterations = recording.warmup_iterations or _detect_warmup(recording)
    warmup = recording.warmup_iterations or 0
    has_shape = len(history.iteration) >= Span.LEAST_CHECKPOINTS
    if run.iterations - warmup < least_iterations(recording) or not has_shape:
        run.settle_iterations = warmup + Sensitivity.ADVISED_ITERATIONS
    else:
        _describe_growth(
            busy or recording, runtimes, run, bool(busy and may_have_been_starting(busy))
        )
    run.notes += _limit_notes(recording)
    run.suggestions = list(cures_for_slack(recording)) if run.fragmentation_bytes else []
    run.suggestions += advise_on_garbage(recording)
    fail_if_only_errors(run)


def _advise_in_all_requests(recording: Recording, run: RunResult) -> None:
    """A worker counts only its share of the requests, but --iterations counts all of them."""
    work, is_one_worker = recording.work, run.counted_by == "own-requests" and run.workers == 1
    if work and is_one_worker and run.iterations and (run.settle_iterations or run.undecided):
        factor = max(1, work.done / run.iterations)
        run.settle_iterations = round_up(factor * length_to_settle(run))


def _judge(recording: Recording, tree: Tree | None, busy: Recording | None = None) -> RunResult:
    """Describe what was recorded, or the growth in its `busy` part, and let the rules decide."""
    run = derive(
        RunResult,
        recording,
        status=recording.status or "interrupted",
        stop_reason=recording.stop_reason or "it is still running, or leakhunt was killed",
        iterations=length_of(recording),
        warmup_iterations=0,
        verdict=decide([]),
        findings=[],
        peak_rss=recording.peak.rss,
        peak=describe_peak(recording),
        gpu=describe_gpu(recording.series.get("gpu")),
        latency=stage_latencies(recording),
        contended=recording.is_contended,
        notes=list(recording.notes),
    )
    runtimes = runtimes_in(recording)
    if recording.mode == "attached":
        assert recording.watch is not None
        describe_watched(recording, recording.watch, run)
    else:
        _describe_probed(recording, runtimes, run, busy)
    for runtime in runtimes:
        runtime.describe(recording, run)
    for finding in run.findings:
        apply_remedies(recording, finding, remedies_of(runtimes))
        for each in (finding, *finding.parts):
            each.identity = identity_of(each)
    if run.undecided and not run.findings:
        run.settle_iterations = max(length_to_settle(run), iterations_to_trust(recording))
    _advise_in_all_requests(recording, run)
    unread_heap = next(filter(None, (each.unread_heap(recording) for each in runtimes)), None)
    apply_rules(Evidence(recording, run, tree, unread_heap))
    for runtime in runtimes:
        runtime.amend(run)
    return run


def judge(recording: Recording, tree: Tree | None = None) -> RunResult:
    """Judge a process. If its tree fell idle, also judge it as of then, and take the graver."""
    run = _judge(recording, tree)
    if recording.mode != "command" or not (busy := _busy_part(recording, tree)):
        return run
    while_busy = _judge(recording, tree, busy)
    moment = axis_of(busy).moment(length_of(busy))
    while_busy.notes.append(
        f"The process was nearly idle after {moment}, so only the time before that is judged."
    )
    if while_busy.verdict == "inconclusive":
        while_busy.advice = (
            "Keep it busy until the run ends, for example by sending it requests with --url."
        )
    # A pass can rest only on the part in which there was work.
    return min(while_busy, run, key=lambda it: (verdict_rank(it.verdict), -len(it.findings)))
