"""Names the place of a leak, and advises on leaks and on an allocator's slack."""

import os
from collections.abc import Iterator

from ..model.domains import DOMAINS, Kind
from ..model.names import NAMELESS, function_in_library, is_named, short_function, short_library
from ..model.recording import PLUMBING_LIBRARIES, Frame, Recording
from ..model.result import Finding, Growth, PeakHolder, Place
from .shm_names import DELETED, SYSTEM_V
from .thresholds import Rss

# The setting with which each allocator gives pages back sooner.
_SOONER = {
    "jemalloc": "MALLOC_CONF=background_thread:true,dirty_decay_ms:1000",
    "mimalloc": "MIMALLOC_PURGE_DELAY=0 (in 2.0, MIMALLOC_PAGE_RESET=1)",
    "tcmalloc": "TCMALLOC_RELEASE_RATE=10",
}


def short_place(place: Place) -> str:
    return f"{os.path.basename(place.file)}:{place.line}"


def culprit(stack: list[Frame]) -> str | None:
    """Name the innermost native function that is not a container's or the C library's."""
    for frame in reversed(stack):
        if frame.library is None:
            return None
        is_plumbing = frame.library.startswith(PLUMBING_LIBRARIES) or frame.function == NAMELESS
        if is_plumbing or short_function(frame).startswith(("std::", "__gnu_cxx::", "alloc::")):
            continue
        return function_in_library(frame) if is_named(frame) else short_library(frame.library)
    return None


def where(found: Finding | Growth | PeakHolder) -> str:
    """Return a phrase such as ` at app.py:12`, or an empty string."""
    if place := DOMAINS[found.kind].place:
        return f" {place}"
    if found.place:
        return f" at {short_place(found.place)}"
    return f" in {culprit(found.stack)}" if culprit(found.stack) else ""


def holder_name(finding: Finding | Growth) -> str:
    """Write the holder's chain as an expression, such as `app.CACHE.entries`, if it is one."""
    root, *links = (step.rpartition(" (")[0] for step in finding.holder)
    if all(link.startswith((".", "[")) for link in links):
        return root + "".join(links)
    return f"something inside {root}"


def kept_text(finding: Finding) -> str:
    """Return a sentence that names the holder, and a space. It is empty if there is none."""
    if not finding.holder:
        return ""
    if finding.kind != "python":
        return f"It grows inside {holder_name(finding)}. "
    added = f", which grows at {short_place(finding.kept_at)}" if finding.kept_at else ""
    return f"They are kept by {holder_name(finding)}{added}. "


def _advise_on_python(finding: Finding) -> str:
    if finding.retention == "garbage":
        return (
            "These objects are in reference cycles, and the garbage collector is off. "
            "Break the cycles, or call gc.collect() from time to time."
        )
    if finding.holder:
        return (
            f"{kept_text(finding)}Remove each one when you no longer need it, or limit the "
            "container's size, as deque(maxlen=...) and lru_cache(maxsize=...) do."
        )
    if finding.retention == "lost":
        return (
            "Nothing refers to these objects, so a C extension that made or received them is "
            "missing a Py_DECREF or a free. Upgrade the package that this line calls, or send "
            "this stack to its maintainers."
        )
    if finding.retention == "held":
        return (
            "An object that is written in C holds them. Look at what this line adds to, or for a "
            "registry in the extension that it calls, and for the call that empties it."
        )
    return "Find what keeps the objects made on this line, and release them."


def _advise_on_shm(finding: Finding) -> str:
    target = finding.targets[0] if finding.targets else "*"
    kept = f" They are kept by {holder_name(finding)}." if finding.holder else ""
    if target == SYSTEM_V:
        return (
            "A System V segment stays in memory until it is removed, even after its process ends. "
            "Call shmctl(id, IPC_RMID) for each one made here, and shmdt where it is attached."
        )
    if target.endswith(DELETED):
        return (
            "A memfd or a deleted file in a tmpfs stays in memory while it is open or mapped. "
            f"Close and unmap what is made here, or truncate it if it is one that grows.{kept}"
        )
    if "*" not in target:
        return (
            "This file is in a tmpfs, so all that is written to it stays in memory. Truncate or "
            "rotate it, or put it on a disk."
        )
    if any(frame.file and frame.file.endswith("/shared_memory.py") for frame in finding.stack):
        return (
            "A SharedMemory stays in memory until one process calls its unlink(). close() is not "
            f"enough. Call both when you no longer need it, also after an error.{kept}"
        )
    return (
        "Files in a tmpfs stay in memory until they are deleted, even after their process ends. "
        "Delete the ones that this line makes, also after an error, or put them on a disk. If "
        f"shm_open made them, call shm_unlink.{kept}"
    )


def advise_inside_cache(finding: Finding) -> str:
    return (
        f"They are reached through {holder_name(finding)}, whose bound does not limit them. Look "
        "for something that grows inside its entries, or that keeps them after they are evicted."
    )


def advise_on_handles(kinds: set[Kind]) -> str:
    """Return a sentence to add if descriptors or mappings leak along with shared memory."""
    names = " and ".join(DOMAINS[kind].name for kind in ("fd", "mmap") if kind in kinds)
    return (
        f" Their {names} leak too, and the process may run out of those before it runs out of "
        "memory."
        if names
        else ""
    )


def advise_on_finding(finding: Finding) -> str:
    if not finding.sites:
        return (
            "The count of live allocations rose steadily, but no sample caught one of them, so "
            "the line is unknown. Soak for longer. If there is still no line, the memory comes "
            "from a call that leakhunt cannot hook."
        )
    if finding.kind == "python":
        return _advise_on_python(finding)
    if finding.kind == "shm":
        return _advise_on_shm(finding)
    if finding.kind == "fd":
        return "Close what this line opens, also after an error. In Python, use a `with` statement."
    if finding.kind == "thread":
        return (
            "Make the threads that this line starts finish, and join them, or reuse a pool of "
            "fixed size."
        )
    maker = culprit(finding.stack) or "this line"
    release = "munmap" if finding.kind == "mmap" else "free or delete"
    if finding.retention == "held":
        return (
            f"{kept_text(finding)}The memory is still referenced: {maker} keeps adding to "
            "something that is never emptied. Limit its size, or recreate the object that owns it "
            "from time to time."
        )
    return (
        f"Memory from {maker} is never released with {release}. If that code is not yours, check "
        "whether it expects you to call a close or release function. If it does not, upgrade it, "
        "or send this stack to its maintainers."
    )


def cures_for_slack(recording: Recording) -> Iterator[str]:
    library, settings = os.path.basename(recording.allocator_library), recording.allocator_settings
    for name, setting in _SOONER.items():
        if name in library and setting.partition("=")[0] not in settings:
            yield f"Make {name} give pages back sooner: set {setting}."
    if not library.startswith(("libc.so", "libc-")):
        return
    is_large = 2 * recording.released_large_bytes > recording.released_bytes
    # With this setting, no arena keeps its peak, and each large block is mapped apart.
    is_trimmed = "MALLOC_TRIM_THRESHOLD_" in settings
    if is_trimmed and "MALLOC_MMAP_THRESHOLD_" not in settings:
        is_large = False
    if is_large and "MALLOC_MMAP_THRESHOLD_" not in settings:
        yield (
            "Set MALLOC_MMAP_THRESHOLD_=131072. Most of what was freed was in blocks of 128 KiB "
            "or more, and glibc then gives each back at once, at some cost in speed."
        )
    threads = sum(recording.threads.values())
    if threads >= Rss.MANY_THREADS and "MALLOC_ARENA_MAX" not in settings and not is_trimmed:
        yield (
            f"Set MALLOC_ARENA_MAX=2. The program has {threads} threads, and glibc keeps a "
            "separate arena of freed memory for each."
        )
    if not is_large:
        yield (
            "Call malloc_trim(0) after a burst, or preload jemalloc. The memory was freed in "
            "small blocks, and the few that are still live keep glibc from shrinking its heap."
        )
