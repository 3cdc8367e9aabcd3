"""The verdict in a sentence, and what to do next."""

import os

from leakhunt._internal.model.axis import axis_of
from leakhunt._internal.model.names import (
    NAMELESS,
    function_in_library,
    short_function,
    short_library,
)
from leakhunt._internal.model.recording import Frame, Kind
from leakhunt._internal.model.result import Finding, Growth, PeakHolder, Place, RunResult
from leakhunt._internal.model.units import format_amount, format_size

KIND_NAMES: dict[Kind, str] = {
    "native": "native memory",
    "python": "Python objects",
    "mmap": "memory mappings",
    "fd": "file descriptors",
    "thread": "threads",
    "gpu": "device memory",
}


def short_place(place: Place) -> str:
    return f"{os.path.basename(place.file)}:{place.line}"


def culprit(stack: list[Frame]) -> str | None:
    """The innermost native function that is not just a container or the C library."""
    for frame in reversed(stack):
        if frame.library is None:
            return None
        is_plumbing = frame.library.startswith(("libc.so", "libstdc++", "ld-linux", "libjvm.so"))
        is_plumbing |= frame.function == NAMELESS
        if is_plumbing or short_function(frame).startswith(("std::", "__gnu_cxx::", "alloc::")):
            continue
        is_named = not frame.function.startswith(f"{frame.library}+")
        return function_in_library(frame) if is_named else short_library(frame.library)
    return None


def where(found: Finding | Growth | PeakHolder) -> str:
    """Such as ` at app.py:12`, or nothing."""
    if found.kind == "gpu":
        return " on the GPU"
    if found.place:
        return f" at {short_place(found.place)}"
    return f" in {culprit(found.stack)}" if culprit(found.stack) else ""


def holder_name(finding: Finding) -> str:
    """The chain as an expression, as far as it is one: `app.CACHE.entries`."""
    root, *links = (step.rpartition(" (")[0] for step in finding.holder)
    if all(link.startswith((".", "[")) for link in links):
        return root + "".join(links)
    return f"something inside {root}"


def _advise_on_python(finding: Finding) -> str:
    if finding.retention == "garbage":
        return (
            "These objects are in reference cycles, and the garbage collector is off. "
            "Break the cycles, or call gc.collect() from time to time."
        )
    if finding.holder:
        added = f", which grows at {short_place(finding.kept_at)}" if finding.kept_at else ""
        return (
            f"They are kept by {holder_name(finding)}{added}. Remove them when they are done with, "
            "or bound it, as with deque(maxlen=...) or lru_cache(maxsize=...)."
        )
    if finding.retention == "lost":
        return (
            "Nothing refers to them: an extension that was given them, or made them, is missing "
            "a Py_DECREF or a free. Upgrade the package that this line calls or passes them to, "
            "or report it with this stack."
        )
    if finding.retention == "held":
        return (
            "They are held from inside an object written in C. Look at what this line adds to, "
            "or for a registry in the extension that it calls, and for the call that empties it."
        )
    return "Find what keeps the objects made on this line, and release them."


def advise_on_finding(finding: Finding) -> str:
    if not finding.sites:
        return (
            "The exact counters rose steadily, but no stack was caught. Soak for longer; if there "
            "is still none, the call goes past the probe's hooks."
        )
    if finding.kind == "python":
        return _advise_on_python(finding)
    if finding.kind == "fd":
        return "Close what is opened here on every path, errors included: in Python, use `with`."
    if finding.kind == "thread":
        return "Let the threads started here end, and join them, or reuse a pool of fixed size."
    maker = culprit(finding.stack) or "this line"
    release = "munmap" if finding.kind == "mmap" else "free or delete"
    if finding.retention == "held":
        return (
            f"The memory is still referenced: {maker} keeps adding to something that is never "
            "pruned. Bound it, or recreate the object that owns it from time to time."
        )
    return (
        f"Memory from {maker} is missing its {release}. If that code is not yours, look for a "
        "close or release call that you owe it; then upgrade, or report it with this stack."
    )


def summarise(run: RunResult) -> tuple[str, str]:
    """The summary, and the next step."""
    axis = axis_of(run)
    looked = axis.length(run.iterations)
    if run.verdict == "leak":
        top = run.findings[0]
        rate = axis.amount(top.kind, top.per_iteration)
        noun = "" if top.kind in ("fd", "thread") else f" of {KIND_NAMES[top.kind]}"
        more = f", and {len(run.findings) - 1} more" if len(run.findings) > 1 else ""
        return f"Leaks {rate}{noun} {axis.period}{where(top)}{more}.", top.advice
    if run.verdict == "fragmentation":
        return (
            f"Nothing leaks, but the allocator holds {format_size(run.fragmentation_bytes)} that "
            "the program has freed.",
            " ".join(
                [*run.suggestions[:1], "To measure each cure, add --allocator all --repeat 3."]
            ),
        )
    if run.verdict == "inconclusive":
        advice = f"Soak for {axis.length(run.settle_iterations or 0)} to settle it."
        if not run.undecided:
            return f"A run of {looked} is too short to judge.", advice
        first = run.undecided[0]
        if first.kind == "mmap" and not first.sites:
            advice += (
                " If you use Arrow, ARROW_DEFAULT_MEMORY_POOL=system lets the probe see inside."
            )
        amount = format_amount(first.kind, first.amount)
        return f"Too early to say: {amount}{where(first)} {first.reason}.", advice
    if run.verdict == "bounded":
        first = run.levelled[0]
        return (
            f"No leak in {looked}. {format_amount(first.kind, first.amount)}{where(first)} "
            f"{first.reason}.",
            "Nothing to fix, if you can afford that much. Leave room for it in the memory limit.",
        )
    rarest = max(1, int(run.rarest_visible_every_iterations or 0))
    every = axis.length(rarest) if axis.is_clock else f"{rarest:,}"
    return (
        f"No leak in {looked}: one block lost in every {every} would have shown.",
        "If production still grows, soak for longer, with its real inputs and its error paths.",
    )
