"""Ways to hold less memory. Each is given only where this run shows the cause that it cures."""

import os
from collections.abc import Iterator

from leakhunt._internal.judge.thresholds import Rss
from leakhunt._internal.model.recording import Recording, Site
from leakhunt._internal.model.result import RunResult
from leakhunt._internal.model.units import MIB, format_size

_MANY_PLANS_BLOCKS = 1000
_SOONER = {
    "jemalloc": "MALLOC_CONF=background_thread:true,dirty_decay_ms:1000",
    "mimalloc": "MIMALLOC_PURGE_DELAY=0 (in 2.0, MIMALLOC_PAGE_RESET=1)",
    "tcmalloc": "TCMALLOC_RELEASE_RATE=10",
}


def _sites_in(recording: Recording, library: str) -> list[Site]:
    """Those whose allocating call is in the library, or in the C++ runtime on its behalf."""
    return [
        site
        for site in recording.sites
        if any(library in (recording.frames[at].library or "") for at in site.stack[-3:])
    ]


def _made_in_loop(sites: list[Site]) -> Iterator[tuple[int, float]]:
    """Each survivor's size and weight."""
    for site in sites:
        survivors = site.survivors
        rows = zip(survivors.iteration, survivors.amount, survivors.weight, strict=True)
        yield from ((size, weight) for born, size, weight in rows if born >= 0)


def _on_slack(recording: Recording) -> Iterator[str]:
    library, settings = os.path.basename(recording.allocator_library), recording.allocator_settings
    for name, setting in _SOONER.items():
        if name in library and setting.partition("=")[0] not in settings:
            yield f"Make {name} give pages back sooner: set {setting}."
    if not library.startswith(("libc.so", "libc-")):
        return
    is_large = 2 * recording.released_large_bytes > recording.released_bytes
    # With this, which Dask sets, no arena keeps its peak, and each large block is mapped apart.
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
        yield f"Set MALLOC_ARENA_MAX=2. Each of {threads} threads' arenas keeps its own peak."
    if not is_large:
        yield (
            "Call malloc_trim(0) after a burst, or preload jemalloc. What it holds was freed "
            "in small blocks, and the few that survive keep glibc from shrinking its heap."
        )


def _on_onnxruntime(recording: Recording, run: RunResult, worthwhile: float) -> Iterator[str]:
    leaking = {site for finding in run.findings for site in finding.sites}
    sites = [site for site in _sites_in(recording, "onnxruntime") if site.id not in leaking]
    blocks = list(_made_in_loop([site for site in sites if site.kind == "native"]))
    arena_bytes = sum(size * weight for size, weight in blocks if size >= MIB)
    plans = [(size, weight) for size, weight in blocks if size < MIB // 16]
    plan_bytes = sum(size * weight for size, weight in plans)
    if arena_bytes >= worthwhile and not any(each.kind == "python" for each in run.findings):
        yield (
            f"onnxruntime's arena has reserved {format_size(arena_bytes)} for the largest request "
            "so far. Set enable_cpu_mem_arena = False, or give large requests the run option "
            "memory.enable_memory_arena_shrinkage = cpu:0."
        )
    pins_heap = run.fragmentation_bytes and sum(weight for _, weight in plans) >= _MANY_PLANS_BLOCKS
    if pins_heap or plan_bytes >= worthwhile / 4:
        pinning = ", scattered among the freed tensors" if pins_heap else ""
        yield (
            f"onnxruntime keeps {format_size(plan_bytes)} in small blocks{pinning}, as it does "
            "with a memory plan for each input shape. Set enable_mem_pattern = False, or pad "
            "inputs to a few shapes."
        )


def suggest(recording: Recording, run: RunResult) -> list[str]:
    if run.memory is None:
        return []
    worthwhile = max(Rss.WORTHWHILE_BYTES, Rss.WORTHWHILE_SHARE * run.rss)
    suggestions = list(_on_slack(recording)) if run.fragmentation_bytes else []
    suggestions += _on_onnxruntime(recording, run, worthwhile)
    has_pool = any(site.kind == "mmap" for site in _sites_in(recording, "libarrow"))
    if has_pool and run.memory.mappings >= worthwhile:
        suggestions.append(
            f"Arrow's own pool and other mappings hold {format_size(run.memory.mappings)}. Set "
            "ARROW_DEFAULT_MEMORY_POOL=system, or call release_unused() on the pool."
        )
    return suggestions
