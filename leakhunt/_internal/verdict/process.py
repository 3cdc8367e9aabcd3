"""Judges one process, with the runtimes that are in it."""

from collections.abc import Iterator

import numpy as np

from ..judge.advice import cures_for_slack
from ..judge.causes import find_causes
from ..judge.findings import describe_causes, iterations_per_second
from ..judge.latency import stage_latencies
from ..judge.memory import add_resident_growth, describe_peak, split_rss
from ..judge.outputs import fail_if_only_errors
from ..judge.plateaus import add_plateaus
from ..judge.rules import Evidence, apply_rules, decide
from ..judge.runtime import Runtime, own_memory_of
from ..judge.shapes.checks import iterations_to_trust
from ..judge.shapes.series import Suspect, exact_total
from ..judge.shapes.suspects import find_suspects
from ..judge.shapes.trend import Shape, floats, steady_level
from ..judge.thresholds import Sensitivity, Span
from ..judge.totals import add_series_growth, describe_gpu
from ..judge.tree.commands import Tree
from ..judge.tree.overlay import length_of
from ..judge.tree.roster import least_iterations
from ..judge.watched import describe_watched
from ..model.domains import DOMAINS, is_bytes
from ..model.recording import Recording, derive
from ..model.result import Memory, RunResult
from ..runtimes.registry import runtimes_in


def _detect_warmup(recording: Recording) -> int:
    """Return when the heaps had made most of their start-up rise, steady growth aside."""
    history = recording.history
    at = floats(history.iteration)
    live = exact_total(history, "native") + exact_total(history, "python")
    late_rate = (live[-1] - np.interp(at[-1] / 2, at, live)) / max(1, at[-1] / 2)
    rise = (live - live[0] - max(0, late_rate) * at)[at <= Span.START_UP_SHARE * at[-1]]
    return int(at[np.argmax(rise >= Span.WARM_SHARE * rise.max())]) if len(rise) else 0


def _seconds_to_limit(recording: Recording, run: RunResult) -> float | None:
    leaking = {each.kind for each in run.findings}
    # A pool's bytes are already counted if the memory that it lies in leaks too.
    counted = [
        it for it in leaking if DOMAINS[it].is_resident and DOMAINS[it].lies_in not in leaking
    ]
    leaked = sum(each.per_iteration for each in run.findings if each.kind in counted)
    if not leaked or not run.memory_limit:
        return None
    if is_bytes(first := run.findings[0].kind) and not DOMAINS[first].is_resident:
        return None  # the limit is the host's, and would be read as that of the first leak
    return max(0, run.memory_limit - run.rss) / (leaked * iterations_per_second(recording))


def worth_inspecting(recording: Recording) -> list[Suspect]:
    """Return the suspects whose holders are worth a search, the most urgent first."""
    runtimes = runtimes_in(recording)
    suspects = sorted(find_suspects(recording, runtimes), key=lambda each: -each.trend.rate)
    for runtime in runtimes:
        if runtime.choose_to_inspect:
            return runtime.choose_to_inspect(recording, suspects)
    growing = [each for each in suspects if each.trend.shape == Shape.GROWING or each.cache]
    undecided = {site for growth in judge(recording).undecided for site in growth.sites}
    return growing + [
        each
        for each in suspects
        if each not in growing and any(site.id in undecided for site in each.sites)
    ]


def _describe_growth(recording: Recording, runtimes: list[Runtime], run: RunResult) -> None:
    """Sort all that grew into findings, levelled growth and undecided growth."""
    for runtime in runtimes:
        recording = runtime.trim(recording)
    suspects = find_suspects(recording, runtimes)
    suspects = [each for each in suspects if not any(site.is_garbage for site in each.sites)]
    for runtime in runtimes:
        suspects = runtime.review(recording, suspects, run.notes) if runtime.review else suspects
    causes = find_causes(recording, suspects)
    run.findings = describe_causes(recording, causes)
    settle_iterations = add_plateaus(recording, suspects, causes, run)
    add_resident_growth(recording.history, own_memory_of(recording, runtimes), run)
    for growth in run.levelled:
        if growth.kind == "mmap":  # a pool reserves far more than it touches
            growth.amount = min(growth.amount, run.rss)
    add_series_growth(recording, run)  # last, since its advice names the leaks that have stacks
    run.seconds_to_limit = _seconds_to_limit(recording, run)
    judged = run.iterations - (recording.warmup_iterations or 0)
    run.rarest_visible_every_iterations = judged / Sensitivity.SURELY_SEEN_BLOCKS
    run.smallest_visible_per_iteration = (
        Sensitivity.SMALLEST_BLOCK_BYTES * Sensitivity.SURELY_SEEN_BLOCKS / judged
    )
    if run.undecided and not run.findings and not run.fragmentation_bytes:
        longer = settle_iterations or Sensitivity.LONGER_FACTOR * run.iterations
        run.settle_iterations = max(longer, iterations_to_trust(recording))


def _limit_notes(recording: Recording) -> Iterator[str]:
    if recording.is_contended:
        yield "Other soaks ran on this machine meanwhile, so it may have been slower than alone."
    for kind, series in recording.series.items():
        if series.unknown and kind != "gpu":  # the result has a field for the GPU's
            yield f"A leak of {DOMAINS[kind].name} might not show. {series.unknown}"
    if recording.samples_dropped:
        yield (
            f"The probe's tables were full: {recording.samples_dropped:,} samples were dropped. "
            "The counters are still exact, but a site's rate may be too low."
        )
    if recording.stacks_dropped:
        yield (
            f"The probe met more new stacks than it had room for: {recording.stacks_dropped:,} "
            "samples lost theirs. They are still counted, but a leak among them has no line."
        )


def _describe_probed(recording: Recording, runtimes: list[Runtime], run: RunResult) -> None:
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
        _describe_growth(recording, runtimes, run)
    run.notes += _limit_notes(recording)
    run.suggestions = list(cures_for_slack(recording)) if run.fragmentation_bytes else []
    fail_if_only_errors(run)


def judge(recording: Recording, tree: Tree | None = None) -> RunResult:
    """Describe what was recorded, and then let the rules give the verdict."""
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
        _describe_probed(recording, runtimes, run)
    for runtime in runtimes:
        runtime.describe(recording, run)
    unread_heap = next((each.unread_heap for each in runtimes if each.unread_heap), None)
    apply_rules(Evidence(recording, run, tree, unread_heap))
    for runtime in runtimes:
        runtime.amend(run)
    return run
