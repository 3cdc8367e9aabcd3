"""Describes a JVM: its own memory, its garbage, and the areas that it keeps resident."""

import numpy as np

from ..judge.causes import is_lost
from ..judge.ledger import judge_total
from ..judge.memory import split_rss
from ..judge.plateaus import growth_of
from ..judge.runtime import OwnMemory, Runtime
from ..judge.shapes.series import (
    SiteSeries,
    Suspect,
    first_checkpoints,
    native_heap,
    stack_of,
)
from ..judge.shapes.trend import Floats, Shape, floats
from ..judge.thresholds import Plateau, Rss
from ..model.recording import JVM_ITSELF, History, Recording, Site
from ..model.result import Figure, Jvm, RunResult
from ..model.units import MIB, format_size
from .java_advice import DIRECT_BUFFER, advise_in_java, source_text
from .java_frames import find_dependencies, is_known_dependency
from .java_heap import (
    advise_on_undecided,
    collection_checkpoints,
    describe_heap,
    live_objects,
    review_objects,
)

# If the last collection came earlier than this, too little of the run lies before it.
_LEAST_COLLECTED_SHARE = 0.6
_LEAST_CHECKPOINTS = 3
# A site holds garbage if less than this share of its peak outlives a collection.
_MOST_SURVIVING_SHARE = 0.5
# A pool starts a thread for each task until it is full: 100 in Spark, 200 in Tomcat and Jetty.
_LARGEST_USUAL_POOL_THREADS = 256
_POOL_METHODS = ("ThreadPoolExecutor.addWorker", "ForkJoinPool.createWorker", "Pool.startThread")
# The JIT and the class loaders add less than this as they warm up.
_LEAST_LATE_GAIN_BYTES = 4 * MIB

_UNCOLLECTED = (
    "No full collection could be forced late in the run, so leakhunt cannot tell what the program "
    "keeps from garbage. Soak for longer, and do not use the Epsilon collector."
)
_NO_COUNTERS = (
    "This JVM keeps no performance counters, as under -XX:-UsePerfData, so its metaspace is "
    "counted with the Java heap, and growth of either would not be noticed. Run it without that "
    "flag."
)


def _areas(history: History) -> dict[str, Floats]:
    """Return each area's resident bytes by checkpoint. Unknown metaspace counts as heap."""
    data = floats(history.jvm_data_resident)
    metaspace = np.clip(history.jvm_metaspace, 0, data)
    return {
        "java_heap": data - metaspace + floats(history.jvm_shared_resident),
        "metaspace": metaspace,
        "code_cache": floats(history.jvm_code_resident),
    }


def _own_sites(recording: Recording) -> list[Site]:
    frames = recording.frames
    return [site for site in recording.sites if [frames[at] for at in site.stack] == [JVM_ITSELF]]


def _own_heap(recording: Recording) -> Floats:
    """Estimate what the JVM itself has from malloc at each checkpoint."""
    own = [site for site in _own_sites(recording) if site.kind == "native"]
    return SiteSeries(own, len(recording.history.iteration)).levels[0]


def _was_collected_late(history: History) -> bool:
    last = max(collection_checkpoints(history), default=0)
    return (
        last + 1 >= _LEAST_CHECKPOINTS
        and history.iteration[last] >= _LEAST_COLLECTED_SHARE * history.iteration[-1]
    )


def _as_of_last_collection(recording: Recording) -> Recording:
    """Cut the recording at the last collection, since later blocks may be garbage."""
    if not _was_collected_late(recording.history):
        return recording
    return first_checkpoints(recording, collection_checkpoints(recording.history)[-1] + 1)


def _is_garbage(history: History, suspect: Suspect) -> bool:
    has_trend = suspect.trend.shape > Shape.LEVELLED and not suspect.trend.quiet_from
    if has_trend or not suspect.sites or suspect.kind == "thread":
        return False
    collected = collection_checkpoints(history)
    live, _, floor = SiteSeries(suspect.sites, len(history.iteration)).levels
    surviving = np.median(floor[collected[len(collected) // 2 :]])
    return bool(surviving < _MOST_SURVIVING_SHARE * live[len(live) // 2 :].max())


def _doubted(recording: Recording, suspect: Suspect) -> Suspect:
    """Leave open what may be garbage, or a pool of threads that is filling."""
    if suspect.kind == "thread":
        count = Figure("threads", suspect.live[-1], _LARGEST_USUAL_POOL_THREADS)
        is_pooled = any(frame.function.endswith(_POOL_METHODS) for frame in suspect.stack)
        if is_pooled and count.value <= _LARGEST_USUAL_POOL_THREADS:
            text = "A pool that may be filling started them."
            return suspect.at_most(Shape.UNCLEAR, "jvm", text, count)
    # With no collection, only what nothing points to is surely not waiting for a cleaner.
    elif not (
        _was_collected_late(recording.history)
        or suspect.kind in ("python", "java")
        or is_lost(suspect)
    ):
        text = "With no late collection, it may be garbage."
        return suspect.at_most(
            Shape.UNCLEAR, "untested" if recording.is_live_service else "jvm", text
        )
    return suspect


def _review(recording: Recording, suspects: list[Suspect], notes: list[str]) -> list[Suspect]:
    suspects = review_objects(recording, suspects)
    if _was_collected_late(recording.history):
        suspects = [each for each in suspects if not _is_garbage(recording.history, each)]
    return [_doubted(recording, each) for each in suspects]


def _own_memory(recording: Recording) -> OwnMemory:
    history, own = recording.history, _own_heap(recording)
    late = floats(history.iteration) >= history.iteration[-1] / 2
    programs = (native_heap(history) - own)[late]
    return OwnMemory(
        sites=frozenset(site.id for site in _own_sites(recording)),
        mapped=floats(history.jvm_data_resident) + floats(history.jvm_code_resident),
        # Slack is expected where garbage comes and goes, and where the JIT has freed its own.
        slack_bytes=float(np.ptp(programs) + own.max() - np.median(own[late])),
        managed=live_objects(history),
    )


def _direct_buffers(recording: Recording) -> tuple[int | None, int | None]:
    """Return the bytes that outlived the last collection, and the most that one freed."""
    history = recording.history
    if all(frame.library for frame in recording.frames):
        return None, None  # they are known by their Java frames, and this JVM gave none
    collected = np.array(collection_checkpoints(history), dtype=int)
    sites = [
        site
        for site in recording.sites
        if site.kind == "native"
        and any(frame.function == DIRECT_BUFFER for frame in stack_of(recording, site))
    ]
    if not len(collected):
        return None, 0
    series = SiteSeries(sites, len(history.iteration))
    is_older = series.born < history.iteration[collected[-1] - 1]
    live, _, floor = series.levels
    kept = (series.amount * series.weight)[is_older].sum()
    return int(kept), int((live[collected - 1] - floor[collected]).max())


def _add_own_growth(recording: Recording, run: RunResult) -> None:
    """Note the growth of the JVM's own areas, which warm up for minutes and so prove nothing."""
    history = recording.history

    def growth_in(levels: Floats, least_bytes: float) -> Suspect | None:
        found = judge_total(recording, "mmap", levels, least_bytes)
        return found if found and found.trend.shape > Shape.LEVELLED else None

    for levels, text in (
        (
            floats(history.jvm_metaspace),
            "Metaspace still grows, by {} in the second half of the run. If that outlasts "
            "warm-up, look for classes that are generated, or class loaders that are kept.",
        ),
        (
            _own_heap(recording),
            "What the JVM allocates for itself still grows, by {} in the second half of the run. "
            "If that outlasts warm-up, break it down with -XX:NativeMemoryTracking=summary.",
        ),
    ):
        if growth_in(levels, _LEAST_LATE_GAIN_BYTES):
            run.notes.append(text.format(format_size(levels[-1] - levels[len(levels) // 2])))


def _doubt_uncollected_heap(recording: Recording, run: RunResult) -> None:
    resident = _areas(recording.history)["java_heap"]
    if not run.rarest_visible_every_iterations or any(it.kind == "java" for it in run.undecided):
        return
    found = judge_total(recording, "java", resident, Plateau.NEGLIGIBLE_BYTES)
    if found and found.trend.shape > Shape.LEVELLED:
        reason = "of the Java heap was never collected, and may be kept objects or garbage"
        run.undecided.append(growth_of("java", np.ptp(resident), found.trend, reason))


def _unread_heap(recording: Recording) -> tuple[str, str] | None:
    if not recording.is_live_service or _was_collected_late(recording.history):
        return None
    return (
        "A leak of Java objects would not show, since the JVM has made no recent full collection.",
        "leakhunt forces none in a live service. If the service can afford the pauses, run `jcmd "
        f"{recording.pid} GC.run` every few seconds while leakhunt measures.",
    )


def _measure(recording: Recording) -> Jvm:
    history = recording.history
    areas = {name: int(each[-1]) for name, each in _areas(history).items()}
    live = history.jvm_live[-1]  # it counts whole regions, though they may be untouched
    kept, collected = _direct_buffers(recording)
    return Jvm(
        java_heap=areas["java_heap"],
        metaspace=areas["metaspace"] if history.jvm_metaspace[-1] >= 0 else None,
        code_cache=areas["code_cache"],
        live_objects=min(live, areas["java_heap"]) if live >= 0 else None,
        direct_buffers_kept=kept,
        direct_buffers_collected=collected,
        forced_collections=history.jvm_collections[-1],
    )


def _describe(recording: Recording, run: RunResult) -> None:
    run.jvm = _measure(recording)
    for finding in run.findings:
        for each in (*finding.parts, finding):
            advise_in_java(each)
    describe_heap(recording, run)
    _add_own_growth(recording, run)
    if not _was_collected_late(recording.history):
        run.notes += [_UNCOLLECTED] * (not recording.is_live_service)
        _doubt_uncollected_heap(recording, run)
    # The counter is empty until the first collection, which a live service may not have had.
    run.notes += [_NO_COUNTERS] * (run.jvm.metaspace is None and not recording.is_live_service)


def _amend(run: RunResult) -> None:
    if run.findings:
        run.summary += source_text(run.findings[0])
    advise_on_undecided(run)
    if run.verdict == "inconclusive" and run.undecided and run.undecided[0].kind == "thread":
        run.advice += (
            " A pool of threads looks like a leak until it is full, so soak until it has reached "
            "its size."
        )
    if run.jvm and (garbage := run.jvm.direct_buffers_collected or 0) >= Rss.LEAST_GARBAGE_BYTES:
        run.suggestions.append(
            f"Up to {format_size(garbage)} of direct buffers were not kept, "
            "and only awaited a collection. leakhunt forces some; without them more can pile up. "
            "Reuse the buffers, or cap them with -XX:MaxDirectMemorySize."
        )
        if run.verdict in ("clean", "bounded"):
            run.advice = run.suggestions[-1]


def _known_sizes(run: RunResult) -> Jvm | None:
    """A JVM that seems to have no code cache mapped its areas before the probe came."""
    return run.jvm if run.jvm and run.jvm.code_cache else None


def _figures(run: RunResult) -> list[tuple[str, str, str]]:
    jvm, remark = _known_sizes(run), "resident, garbage included"
    return [("Java heap", format_size(jvm.java_heap), remark)] if jvm else []


def _facts(run: RunResult) -> list[tuple[str, str]]:
    if not (jvm := _known_sizes(run)):
        return []
    sizes = {
        "Java heap": jvm.java_heap,
        "live objects": jvm.live_objects,
        "metaspace": jvm.metaspace,
        "code cache": jvm.code_cache,
        "direct buffers kept": jvm.direct_buffers_kept,
    }
    known = (f"{name} {format_size(size)}" for name, size in sizes.items() if size is not None)
    return [("JVM", ", ".join(known))]


def _bands(history: History) -> dict[str, Floats]:
    """Take the JVM's areas out of the mappings and files in the chart of RSS."""
    areas, parts, shared = _areas(history), split_rss(history), floats(history.jvm_shared_resident)
    mappings = parts["mappings"] + shared - sum(areas.values())
    return areas | {"mappings": mappings, "files": parts["files"] - shared}


RUNTIME = Runtime(
    is_in=lambda recording: bool(recording.history.jvm_code_resident),
    owns=is_known_dependency,
    find_dependencies=find_dependencies,
    unread_heap=_unread_heap,
    trim=_as_of_last_collection,
    own_memory=_own_memory,
    review=_review,
    describe=_describe,
    amend=_amend,
    facts=_facts,
    figures=_figures,
    bands=_bands,
    band_titles={"java_heap": "Java heap", "metaspace": "Metaspace", "code_cache": "Code cache"},
)
