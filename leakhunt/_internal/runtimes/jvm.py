"""Describes a JVM: whose frames are whose, its own memory, its garbage, and advice for Java."""

import numpy as np

from ..judge.causes import is_lost
from ..judge.ledger import judge_total
from ..judge.memory import split_rss
from ..judge.plateaus import growth_of
from ..judge.runtime import OwnMemory, Runtime
from ..judge.shapes.series import SiteSeries, Suspect, exact_total, first_checkpoints, stack_of
from ..judge.shapes.trend import Floats, Shape, floats
from ..judge.thresholds import Plateau, Rss
from ..model.domains import Kind
from ..model.names import function_in_library
from ..model.recording import JVM_ITSELF, Frame, History, Recording, Site
from ..model.result import Figure, Finding, Jvm, RunResult
from ..model.units import MIB, format_size

# If the last collection came earlier than this, too little of the run lies before it.
_LEAST_COLLECTED_SHARE = 0.6
_LEAST_CHECKPOINTS = 3
# A site holds garbage if less than this share of its peak outlives a collection.
_MOST_SURVIVING_SHARE = 0.5
# A pool starts a thread for each task until it is full: 100 in Spark, 200 in Tomcat and Jetty.
_LARGEST_USUAL_POOL_THREADS = 256
_POOL_METHODS = ("ThreadPoolExecutor.addWorker", "ForkJoinPool.createWorker", "Pool.startThread")
_DIRECT_BUFFER = "java.nio.DirectByteBuffer.<init>"
_JDK_FRAMES = 12  # the JDK method that allocates is among the innermost
# The JIT and the class loaders add less than this as they warm up.
_LEAST_LATE_GAIN_BYTES = 4 * MIB

# A frame that was never named: its class was unloaded, or the process ended first.
UNNAMED_FRAME = Frame("Java code")
_JDKS_OWN = ("java.", "javax.", "jdk.", "sun.", "com.sun.", UNNAMED_FRAME.function)
# These only carry a call, and their names differ from run to run.
_CALL_MACHINERY = ("$$Lambda", "java/lang/invoke/", "jdk/internal/reflect/")

# By the start of a Java method's name: the first that is on the stack applies.
_JDK_ADVICE = {
    "sun.nio.ch.Util.getTemporaryDirectBuffer": (
        "The JDK keeps these buffers for each thread that does I/O on a heap buffer. Use fewer "
        "threads, or set -Djdk.nio.maxCachedBufferSize=262144."
    ),
    _DIRECT_BUFFER: (
        "These direct buffers outlived full collections, so the program keeps them. Drop them, or "
        "close their owner, such as an NDArray or its NDManager. To see what refers to them, take "
        "a heap dump (jcmd PID GC.heap_dump FILE)."
    ),
    "jdk.internal.misc.Unsafe.": (
        "This memory is from Unsafe, and no collection freed it. Call freeMemory, or close or "
        "release what owns it, such as an Arena or a ByteBuf, on every path."
    ),
    "java.util.zip.": (
        "These outlived full collections. Call end() on each Inflater and Deflater, and close "
        "each compressed stream, with try-with-resources."
    ),
    "sun.nio.ch.FileChannelImpl.map": (
        "A mapping lasts as long as its MappedByteBuffer, and these outlived full collections. "
        "Drop them, or map the file once."
    ),
}
_RESOURCE_ADVICE: dict[Kind, str] = {
    "fd": "Close what is opened here on every path, errors included: use try-with-resources.",
    "thread": "Let the threads started here end, or share one executor and shut it down.",
}
_ON_HEAP = "is still growing on the Java heap, after full collections"
_HEAP_DUMP = "To see what holds the objects, take a heap dump (jcmd PID GC.heap_dump FILE)."
_UNCOLLECTED = (
    "No full collection could be forced late in the run, so memory that is kept is not told from "
    "garbage. Soak for longer, with a collector that collects."
)
_NO_COUNTERS = (
    "This JVM keeps no performance counters, as under -XX:-UsePerfData, so its metaspace is "
    "counted with the Java heap, and growth of either would not be noticed."
)


def java_frame(signature: str, method: str, file: str, line: int) -> tuple[Frame, ...]:
    """Make a frame from a signature such as `Lcom/acme/Server;`. A native method has no line."""
    path = signature[1:-1]
    if any(part in path for part in _CALL_MACHINERY):
        return ()
    function = f"{path.replace('/', '.')}.{method}"
    if not (file and line):
        return (Frame(function),)
    package, slash, _ = path.rpartition("/")
    return (Frame(function, package + slash + file, line),)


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


def _collection_checkpoints(history: History) -> list[int]:
    """Return the first checkpoint after each forced collection."""
    indexes: list[int] = (1 + np.flatnonzero(np.diff(history.jvm_collections) > 0)).tolist()
    return indexes


def _was_collected_late(history: History) -> bool:
    last = max(_collection_checkpoints(history), default=0)
    return (
        last + 1 >= _LEAST_CHECKPOINTS
        and history.iteration[last] >= _LEAST_COLLECTED_SHARE * history.iteration[-1]
    )


def _as_of_last_collection(recording: Recording) -> Recording:
    """Cut the recording at the last collection, since later blocks may be garbage."""
    if not _was_collected_late(recording.history):
        return recording
    return first_checkpoints(recording, _collection_checkpoints(recording.history)[-1] + 1)


def _is_garbage(history: History, suspect: Suspect) -> bool:
    has_trend = suspect.trend.shape > Shape.LEVELLED and not suspect.trend.quiet_from
    if has_trend or not suspect.sites or suspect.kind == "thread":
        return False
    collected = _collection_checkpoints(history)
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
        _was_collected_late(recording.history) or suspect.kind == "python" or is_lost(suspect)
    ):
        return suspect.at_most(Shape.UNCLEAR, "jvm", "With no late collection, it may be garbage.")
    return suspect


def _review(recording: Recording, suspects: list[Suspect], notes: list[str]) -> list[Suspect]:
    if _was_collected_late(recording.history):
        suspects = [each for each in suspects if not _is_garbage(recording.history, each)]
    return [_doubted(recording, each) for each in suspects]


def _own_memory(recording: Recording) -> OwnMemory:
    history, own = recording.history, _own_heap(recording)
    late = floats(history.iteration) >= history.iteration[-1] / 2
    programs = (exact_total(history, "native") - own)[late]
    return OwnMemory(
        sites=frozenset(site.id for site in _own_sites(recording)),
        mapped=floats(history.jvm_data_resident) + floats(history.jvm_code_resident),
        # Slack is expected where garbage comes and goes, and where the JIT has freed its own.
        slack_bytes=float(np.ptp(programs) + own.max() - np.median(own[late])),
        managed=_live_objects(history),
    )


def _jni_entry(stack: list[Frame]) -> tuple[Frame | None, Frame | None]:
    """Return the Java method that is native, and the function that it is bound to."""
    at = next((at for at, frame in enumerate(stack) if frame.library), len(stack))
    is_method = at > 0 and stack[at - 1].line is None
    is_function = at < len(stack) and stack[at].library != JVM_ITSELF.library
    if not is_method and not (is_function and stack[at].function.startswith("Java_")):
        return None, None
    return stack[at - 1] if is_method else None, stack[at] if is_function else None


def _advise_on_jni(finding: Finding, source: str) -> str:
    if finding.stack[-1].library == JVM_ITSELF.library:
        return (
            f"The JVM allocated this for {source}, which never gave it back. Pair NewGlobalRef "
            "with DeleteGlobalRef, and GetStringUTFChars and each Get...ArrayElements with its "
            "Release."
        )
    if finding.retention == "held":
        return (
            f"Memory from {source} is still referenced, and outlived full collections. Close the "
            "Java object that owns it, or prune what the library adds it to."
        )
    return (
        f"Memory from {source} is never freed. If that code is not yours, look for a close() that "
        "you owe it; then upgrade, or report it with this stack."
    )


def _explain(finding: Finding) -> str:
    """Set a finding's advice in Java's terms, and return any sentence to add to a summary."""
    method, function = _jni_entry(finding.stack)
    if finding.kind == "shm" or not (method or function):
        return ""
    if finding.kind in _RESOURCE_ADVICE:
        finding.advice = _RESOURCE_ADVICE[finding.kind]
        return ""
    for start, advice in _JDK_ADVICE.items():
        if any(frame.function.startswith(start) for frame in finding.stack[-_JDK_FRAMES:]):
            finding.advice = advice
            if start != _DIRECT_BUFFER:
                return ""
            finding.retention, finding.pointers_from = "held", ["the Java heap"]
            return " The program keeps direct buffers."
    names = [function_in_library(frame) for frame in (function, method) if frame]
    source = names[0] + "".join(f" ({name})" for name in names[1:])
    finding.advice = _advise_on_jni(finding, source)
    return f" It comes from {source}."


def _direct_buffers(recording: Recording) -> tuple[int | None, int]:
    """Return the bytes that outlived the last collection, and the most that one freed."""
    history = recording.history
    collected = np.array(_collection_checkpoints(history), dtype=int)
    sites = [
        site
        for site in recording.sites
        if site.kind == "native"
        and any(frame.function == _DIRECT_BUFFER for frame in stack_of(recording, site))
    ]
    if not len(collected):
        return None, 0
    series = SiteSeries(sites, len(history.iteration))
    is_older = series.born < history.iteration[collected[-1] - 1]
    live, _, floor = series.levels
    kept = (series.amount * series.weight)[is_older].sum()
    return int(kept), int((live[collected - 1] - floor[collected]).max())


def _live_objects(history: History) -> Floats:
    """Interpolate the Java heap's live bytes, which are known only at collections."""
    at, collected = floats(history.iteration), _collection_checkpoints(history)
    if not collected:
        return 0 * at
    return np.interp(at, at[collected], floats(history.jvm_live)[collected])


def _add_own_growth(recording: Recording, run: RunResult) -> None:
    """Hold the Java heap to the ledger. The JVM's other areas warm up for minutes, so get notes."""
    history = recording.history

    def growth_in(levels: Floats, least_bytes: float) -> Suspect | None:
        found = judge_total(recording, "mmap", levels, least_bytes)
        return found if found and found.trend.shape > Shape.LEVELLED else None

    heap = growth_in(_live_objects(history), Plateau.NEGLIGIBLE_BYTES)
    if heap and run.rarest_visible_every_iterations:
        run.undecided.insert(0, growth_of("mmap", np.ptp(heap.live), heap.trend, _ON_HEAP))
        run.notes.append(f"The Java heap still grows, which is no native leak. {_HEAP_DUMP}")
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
            _explain(each)
    _add_own_growth(recording, run)
    run.notes += [_UNCOLLECTED] * (not _was_collected_late(recording.history))
    run.notes += [_NO_COUNTERS] * (run.jvm.metaspace is None)


def _amend(run: RunResult) -> None:
    if run.findings:
        run.summary += _explain(run.findings[0])
    if run.verdict == "inconclusive" and run.undecided and _ON_HEAP in run.undecided[0].reason:
        run.advice = _HEAP_DUMP
    if run.verdict == "inconclusive" and run.undecided and run.undecided[0].kind == "thread":
        run.advice += " A pool of threads looks like a leak until it is full."
    if run.jvm and (garbage := run.jvm.direct_buffers_collected) >= Rss.LEAST_GARBAGE_BYTES:
        run.suggestions.append(
            f"Up to {format_size(garbage)} of direct buffers were not kept, "
            "and only awaited a collection. leakhunt forces some; without them more can pile up. "
            "Reuse the buffers, or cap them with -XX:MaxDirectMemorySize."
        )
        if run.verdict in ("clean", "bounded"):
            run.advice = run.suggestions[-1]


def _figures(run: RunResult) -> list[tuple[str, str, str]]:
    remark = "resident, garbage included"
    return [("Java heap", format_size(run.jvm.java_heap), remark)] if run.jvm else []


def _facts(run: RunResult) -> list[tuple[str, str]]:
    if not (jvm := run.jvm):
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
    owns=lambda frame: frame.function.startswith(_JDKS_OWN),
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
