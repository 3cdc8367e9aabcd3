"""Judges one process."""

import numpy as np

from leakhunt._internal.judge.advice import summarise
from leakhunt._internal.judge.blind_spots import heed_blind_spots
from leakhunt._internal.judge.causes import find_causes
from leakhunt._internal.judge.findings import describe_causes, iterations_per_second
from leakhunt._internal.judge.gpu import add_gpu_growth, describe_gpu
from leakhunt._internal.judge.latency import stage_latencies
from leakhunt._internal.judge.memory import (
    describe_peak,
    fragmentation_bytes,
    split_rss,
    unseen_growth,
)
from leakhunt._internal.judge.outputs import judge_outputs
from leakhunt._internal.judge.plateaus import find_plateaus
from leakhunt._internal.judge.shapes.checks import iterations_to_trust
from leakhunt._internal.judge.shapes.series import exact_total, floats
from leakhunt._internal.judge.shapes.suspects import find_suspects
from leakhunt._internal.judge.suggestions import suggest
from leakhunt._internal.judge.thresholds import Rss, Sensitivity, Span
from leakhunt._internal.judge.tree.roster import least_iterations
from leakhunt._internal.judge.watched import judge_watched
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.result import RunResult
from leakhunt._internal.runtimes.dask import set_dask_aside
from leakhunt._internal.runtimes.jvm import (
    as_of_last_collection,
    describe_jvm,
    expected_slack_bytes,
    review_for_jvm,
)
from leakhunt._internal.runtimes.pytest import is_harness_own


def _detect_warmup(recording: Recording) -> int:
    """When the heaps had made nine tenths of their rise during start-up, steady growth aside."""
    history = recording.history
    at = floats(history.iteration)
    live = exact_total(history, "native") + exact_total(history, "python")
    late_rate = (live[-1] - np.interp(at[-1] / 2, at, live)) / max(1, at[-1] / 2)
    rise = (live - live[0] - max(0, late_rate) * at)[at <= Span.START_UP_SHARE * at[-1]]
    return int(at[np.argmax(rise >= Span.WARM_SHARE * rise.max())]) if len(rise) else 0


def _seconds_to_limit(recording: Recording, run: RunResult) -> float | None:
    leaked = sum(each.per_iteration for each in run.findings if each.kind not in ("fd", "thread"))
    if not leaked or not run.memory_limit:
        return None
    return max(0, run.memory_limit - run.rss) / (leaked * iterations_per_second(recording))


def _judge_growth(recording: Recording, run: RunResult) -> None:
    suspects = [
        each
        for each in find_suspects(recording)
        if not is_harness_own(recording, each) and not any(site.is_garbage for site in each.sites)
    ]
    suspects = review_for_jvm(recording, suspects)
    suspects, notes = set_dask_aside(recording, suspects)
    run.notes += notes
    causes = find_causes(recording, suspects)
    plateaus = find_plateaus(recording, suspects, causes)
    parts = split_rss(recording.history)
    run.findings = describe_causes(recording, causes)
    run.levelled, run.undecided = plateaus.levelled, plateaus.undecided
    run.fragmentation_bytes = fragmentation_bytes(
        recording.history, parts, expected_slack_bytes(recording)
    )
    unseen = None if run.findings or run.undecided else unseen_growth(recording.history, parts)
    if run.findings and (beside := unseen_growth(recording.history, parts)):
        leaked = sum(each.per_iteration for each in run.findings)
        is_explained = any(each.kind in ("mmap", "thread") for each in run.findings)
        if not is_explained and beside.per_iteration > Rss.UNSEEN_BESIDE_LEAK_FACTOR * leaked:
            unseen = beside
    if unseen and unseen.per_iteration:
        run.undecided.append(unseen)
    elif unseen and not any(each.kind == "mmap" for each in run.levelled):
        run.levelled.append(unseen)
    for growth in run.levelled:
        if growth.kind == "mmap":  # a pool reserves far more than it touches
            growth.amount = min(growth.amount, run.rss)
    run.seconds_to_limit = _seconds_to_limit(recording, run)
    add_gpu_growth(recording, run)  # after all that speaks of the host's memory alone
    judged = run.iterations - (recording.warmup_iterations or 0)
    run.rarest_visible_every_iterations = judged / Sensitivity.SURELY_SEEN_BLOCKS
    run.smallest_visible_per_iteration = (
        Sensitivity.SMALLEST_BLOCK_BYTES * Sensitivity.SURELY_SEEN_BLOCKS / judged
    )
    if run.findings:
        run.verdict = "leak"
    elif run.fragmentation_bytes:
        run.verdict = "fragmentation"
    elif run.undecided:
        run.settle_iterations = max(
            plateaus.settle_iterations or Sensitivity.LONGER_FACTOR * run.iterations,
            iterations_to_trust(recording),
        )
    else:
        run.verdict = "bounded" if run.levelled else "clean"


def judge(recording: Recording) -> RunResult:
    history = recording.history
    run = RunResult(
        allocator=recording.allocator,
        pid=recording.pid,
        status=recording.status or "interrupted",
        iterations=history.iteration[-1] if history.iteration else 0,
        verdict="inconclusive",
        peak_rss=recording.peak.rss,
        findings=[],
        counted_by=recording.counted_by,
        mode=recording.mode,
        root_pid=recording.root_pid,
        name=recording.name,
        command=recording.command,
        parent_pid=recording.parent_pid,
        workers=recording.workers,
        pss=recording.pss,
        peak=describe_peak(recording),
        gpu=describe_gpu(recording.gpu),
        stop_reason=recording.stop_reason or "it is still running, or leakhunt was killed",
        memory_limit=recording.memory_limit,
        latency=stage_latencies(recording),
        contended=recording.is_contended,
        tracemalloc=recording.tracemalloc,
        holder_search=recording.holder_search,
        failure=recording.failure,
        notes=list(recording.notes),
    )
    if recording.watch is not None:
        return judge_watched(recording, recording.watch, run)
    if history.iteration:
        run.seconds, run.rss = history.seconds[-1], history.rss[-1]
        late = floats(history.iteration) >= Span.STEADY_FROM_SHARE * run.iterations
        run.steady_rss = int(np.median(floats(history.rss)[late]))
        run.peak_descriptors = int(exact_total(history, "fd").max())
        run.peak_threads = int(exact_total(history, "thread").max())
        run.memory = split_rss(history).at_end()
        run.warmup_iterations = recording.warmup_iterations or _detect_warmup(recording)
    warmup = recording.warmup_iterations or 0
    if (
        run.iterations - warmup < least_iterations(recording)
        or len(history.iteration) < Span.LEAST_CHECKPOINTS
    ):
        run.settle_iterations = warmup + Sensitivity.ADVISED_ITERATIONS
    else:
        _judge_growth(as_of_last_collection(recording), run)
    if recording.is_contended:
        run.notes.append(
            "Other soaks ran on this machine meanwhile, so it may have been slower than alone."
        )
    run.suggestions = suggest(recording, run)
    run.summary, run.advice = summarise(run)
    heed_blind_spots(recording, run)
    describe_jvm(recording, run)
    judge_outputs(recording, run)
    return run
