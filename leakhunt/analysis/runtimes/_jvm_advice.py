"""What a JVM's result says beyond any other's: its own areas, and what to change in Java."""

import numpy as np

from leakhunt.analysis.runtimes._jvm import (
    collection_checkpoints,
    is_jvm,
    jvm_areas,
    jvms_own_heap,
    was_collected_late,
)
from leakhunt.analysis.shapes._by_level import lasting
from leakhunt.analysis.shapes._series import Series, floats, stack_of
from leakhunt.analysis.shapes._trend import Floats
from leakhunt.record._names import function_in_library
from leakhunt.record._recording import JVM_ITSELF, Frame, History, Kind, Recording
from leakhunt.record._result import Finding, Jvm, RunResult
from leakhunt.record._units import MIB, format_size

_DIRECT_BUFFER = "java.nio.DirectByteBuffer.<init>"
_NOTABLE_GARBAGE_BYTES = MIB
# An area still grows if it gained this much, and this share, over the second half of the run...
_LEAST_LATE_GAIN_BYTES = 4 * MIB
_LEAST_LATE_GAIN_SHARE = 0.1
# ...and its last quarter added at least this share of that.
_LEAST_LAST_QUARTER_SHARE = 0.25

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
_UNCOLLECTED = (
    "No full collection could be forced late in the run, so memory that is kept is not told from "
    "garbage. Soak for longer, with a collector that collects."
)
_NO_COUNTERS = (
    "This JVM keeps no performance counters, as under -XX:-UsePerfData, so its metaspace is "
    "counted with the Java heap, and growth of either would not be noticed."
)


def _jni_entry(stack: list[Frame]) -> tuple[Frame | None, Frame | None]:
    """The Java method that is native, and the function that it is bound to."""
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
    """Gives it advice in Java's terms. Returns a sentence for the summary, or nothing."""
    method, function = _jni_entry(finding.stack)
    if not method and not function:
        return ""
    if finding.kind in _RESOURCE_ADVICE:
        finding.advice = _RESOURCE_ADVICE[finding.kind]
        return ""
    for start, advice in _JDK_ADVICE.items():
        if any(frame.function.startswith(start) for frame in finding.stack[-12:]):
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
    """The bytes that outlived the last collection, and the most that any one freed."""
    history = recording.history
    collected = np.array(collection_checkpoints(history), dtype=int)
    sites = [
        site
        for site in recording.sites
        if site.kind == "native"
        and any(frame.function == _DIRECT_BUFFER for frame in stack_of(recording, site))
    ]
    if not len(collected) or not sites:
        return 0 if len(collected) else None, 0
    series = Series(sites, len(history.iteration))
    is_older = series.born < history.iteration[collected[-1] - 1]
    live, _, floor = series.levels
    kept = (series.amount * series.weight)[is_older].sum()
    return int(kept), int((live[collected - 1] - floor[collected]).max())


def _late_gain(history: History, levels: Floats) -> float:
    """Over the second half of the run; 0 unless it is notable, and still going on."""
    at = floats(history.iteration)
    half, three_quarters, last = np.interp(
        at[-1] * np.array([0.5, 0.75, 1]), at, lasting(levels, levels)
    )
    gain = float(last - half)
    is_notable = gain >= max(_LEAST_LATE_GAIN_BYTES, _LEAST_LATE_GAIN_SHARE * last)
    is_steady = (
        min(three_quarters - half, last - three_quarters) >= _LEAST_LAST_QUARTER_SHARE * gain
    )
    return gain if is_notable and is_steady else 0.0


def _live_objects(history: History) -> Floats:
    """Drawn through the collections, at which alone it is known."""
    at, collected = floats(history.iteration), collection_checkpoints(history)
    if not collected:
        return 0 * at
    return np.interp(at, at[collected], floats(history.jvm_live)[collected])


def _growth_notes(recording: Recording) -> list[str]:
    history = recording.history
    areas = [
        (
            _live_objects(history),
            "The Java heap still grows after full collections, by {} in the second half of the "
            "run. That is no native leak. To see what holds the objects, take a heap dump "
            "(jcmd PID GC.heap_dump FILE).",
        ),
        (
            floats(history.jvm_metaspace),
            "Metaspace still grows, by {} in the second half of the run. If that outlasts "
            "warm-up, look for classes that are generated, or class loaders that are kept.",
        ),
        (
            jvms_own_heap(recording),
            "What the JVM allocates for itself still grows, by {} in the second half of the run. "
            "If that outlasts warm-up, break it down with -XX:NativeMemoryTracking=summary.",
        ),
    ]
    gains = [(_late_gain(history, levels), text) for levels, text in areas]
    return [text.format(format_size(gain)) for gain, text in gains if gain]


def _measure(recording: Recording) -> Jvm:
    history = recording.history
    areas = {name: int(each[-1]) for name, each in jvm_areas(history).items()}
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


def describe_jvm(recording: Recording, run: RunResult) -> None:
    if not is_jvm(recording.history):
        return
    run.jvm = jvm = _measure(recording)
    for finding in run.findings:
        for part in finding.parts:
            _explain(part)
        sentence = _explain(finding)
        if finding is run.findings[0]:
            run.summary, run.advice = run.summary + sentence, finding.advice
    if run.verdict == "inconclusive" and run.undecided and run.undecided[0].kind == "thread":
        run.advice += " A pool of threads looks like a leak until it is full."
    if jvm.direct_buffers_collected >= _NOTABLE_GARBAGE_BYTES:
        suggestion = (
            f"Up to {format_size(jvm.direct_buffers_collected)} of direct buffers were not kept, "
            "and only awaited a collection. leakhunt forces some; without them more can pile up. "
            "Reuse the buffers, or cap them with -XX:MaxDirectMemorySize."
        )
        run.suggestions.append(suggestion)
        if run.verdict in ("clean", "bounded"):
            run.advice = suggestion
    run.notes += _growth_notes(recording)
    run.notes += [_UNCOLLECTED] * (not was_collected_late(recording.history))
    run.notes += [_NO_COUNTERS] * (jvm.metaspace is None)
