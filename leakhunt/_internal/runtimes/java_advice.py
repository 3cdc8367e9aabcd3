"""Advises, in Java's terms, on the native memory and resources that the JDK and JNI code leak."""

from ..model.domains import Kind
from ..model.names import function_in_library
from ..model.recording import JVM_ITSELF, Frame
from ..model.result import Finding

DIRECT_BUFFER = "java.nio.DirectByteBuffer.<init>"
_JDK_FRAMES = 12  # the JDK method that allocates is among the innermost

# By the start of a Java method's name: the first that is on the stack applies.
_JDK_ADVICE = {
    "sun.nio.ch.Util.getTemporaryDirectBuffer": (
        "The JDK keeps these buffers for each thread that does I/O on a heap buffer. Use fewer "
        "threads, or set -Djdk.nio.maxCachedBufferSize=262144."
    ),
    DIRECT_BUFFER: (
        "These direct buffers survived full garbage collections, so the program still refers to "
        "them. Drop them, or close their owner, such as an NDArray or its NDManager. To see what "
        "refers to them, take a heap dump (jcmd PID GC.heap_dump FILE)."
    ),
    "jdk.internal.misc.Unsafe.": (
        "This memory is from Unsafe, and no collection freed it. Call freeMemory, or close or "
        "release what owns it, such as an Arena or a ByteBuf, also after an error."
    ),
    "java.util.zip.": (
        "These survived full garbage collections. Call end() on each Inflater and Deflater, and "
        "close each compressed stream, with try-with-resources."
    ),
    "sun.nio.ch.FileChannelImpl.map": (
        "A mapping lasts as long as its MappedByteBuffer, and these survived full garbage "
        "collections. Drop them, or map the file once."
    ),
}
_RESOURCE_ADVICE: dict[Kind, str] = {
    "fd": "Close what this line opens, also after an error. Use try-with-resources.",
    "thread": "Make the threads that this line starts finish, or share one executor.",
}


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
            f"Memory from {source} is still referenced, and survived full garbage collections. "
            "Close the Java object that owns it, or prune what the library adds it to."
        )
    return (
        f"Memory from {source} is never freed. If that code is not yours, check whether it expects "
        "you to call close(). If it does not, upgrade it, or send this stack to its maintainers."
    )


def _jni_source(finding: Finding) -> str:
    names = [function_in_library(frame) for frame in _jni_entry(finding.stack) if frame]
    return "".join([*names[:1], *(f" ({name})" for name in names[1:])])


def _jdk_method(finding: Finding) -> str | None:
    inner = [frame.function for frame in finding.stack[-_JDK_FRAMES:]]
    return next((it for it in _JDK_ADVICE if any(name.startswith(it) for name in inner)), None)


def advise_in_java(finding: Finding) -> None:
    """Put the advice on what a native method leaked in Java's terms."""
    if finding.kind in ("shm", "java") or not (source := _jni_source(finding)):
        return
    method = _jdk_method(finding)
    if finding.kind in _RESOURCE_ADVICE:
        finding.advice = _RESOURCE_ADVICE[finding.kind]
    else:
        finding.advice = _JDK_ADVICE[method] if method else _advise_on_jni(finding, source)
    if method == DIRECT_BUFFER:
        finding.retention, finding.pointers_from = "held", ["the Java heap"]


def source_text(finding: Finding) -> str:
    """Return a space and a sentence that says where native memory comes from, or nothing."""
    if finding.cause or finding.kind not in ("native", "mmap") or not _jni_source(finding):
        return ""
    if method := _jdk_method(finding):
        return " The program keeps direct buffers." * (method == DIRECT_BUFFER)
    return f" It comes from {_jni_source(finding)}."
