"""Describes the private pools in a process, and keeps their own growth from being counted twice."""

import re

from ..judge.runtime import Runtime
from ..judge.shapes.series import Suspect
from ..judge.shapes.trend import Shape
from ..model.recording import Recording
from ..model.result import Finding, Pool, RunResult
from ..model.units import format_size

# A pool that doubles is half empty after each step, and is never packed tightly.
_LEAST_USED_SHARE = 0.25
_INNERMOST_FRAMES = 4
# How the copies of jemalloc and mimalloc that libraries bring with them name their functions.
_ALLOCATORS_OWN = re.compile(r"^(_rjem_|je_|_?mi_|unix_mmap|os_pages_map|pages_map|extent_alloc)")
_LIBRARIES = {"onnxruntime": "onnxruntime", "Arrow": "libarrow", "polars": "polars"}
_WHY_UNSEEN = {
    "unknown": "leakhunt does not know this build of {}, so it cannot count the blocks "
    "inside its memory pool.",
    "disproved": "The pool of {} gave out blocks that were never seen to be released.",
}
_AS_A_WHOLE = (
    " Only the pool's total size is judged, so a leak that fits in its spare room does not show. "
    "Soak for longer, or use a release that leakhunt's manual lists as tested."
)


def _pool_of(suspect: Suspect) -> str | None:
    return next((site.pool for site in suspect.sites if site.pool), None)


def _review(recording: Recording, suspects: list[Suspect], notes: list[str]) -> list[Suspect]:
    """Leave out a pool's own memory where the blocks in it explain why it grew."""
    leaking = {_pool_of(each) for each in suspects if each.trend.shape == Shape.GROWING}
    explained = set()
    for pool, used in recording.history.pool_bytes.items():
        own = (site.levels.live[-1:] for site in recording.sites if site.grows_pool == pool)
        if pool in leaking or used[-1] >= _LEAST_USED_SHARE * sum(map(sum, own)):
            explained.add(pool)
    return [
        each
        for each in suspects
        if not (each.sites and all(site.grows_pool in explained for site in each.sites))
    ]


def _whole_pool(recording: Recording, finding: Finding) -> str | None:
    """Name the pool if the finding is of its own growth, and not of blocks in it."""
    ids = set(finding.sites)
    sites = [site for site in recording.sites if site.id in ids]
    if finding.kind == "python" or not sites:
        return None
    if all(site.grows_pool for site in sites):
        return sites[0].grows_pool
    inner = finding.stack[-_INNERMOST_FRAMES:] if finding.kind == "mmap" else []
    libraries = " ".join(frame.library or "" for frame in inner)
    known = next((pool for pool, name in _LIBRARIES.items() if name in libraries), None)
    if any(_ALLOCATORS_OWN.match(frame.function) for frame in inner):
        return known or inner[-1].library
    return (
        known
        if known in recording.pool_states and finding.targets == ["anonymous memory"]
        else None
    )


def _describe(recording: Recording, run: RunResult) -> None:
    for name, state in recording.pool_states.items():
        used = recording.history.pool_bytes.get(name)
        run.pools.append(Pool(name=name, live_bytes=used[-1] if used else None))
        if state in _WHY_UNSEEN:
            run.notes.append(_WHY_UNSEEN[state].format(name) + _AS_A_WHOLE)
    for finding in (each for it in run.findings for each in (it, *it.parts)):
        if pool := _whole_pool(recording, finding):
            # A pool's records of its memory need not point at the start of it.
            finding.pool, finding.retention = pool, finding.retention and "held"
            finding.advice = (
                f"The pool of {pool} keeps growing, and this line is only where it ran out of "
                "room. Look for objects of that library that are kept, and for inputs that keep "
                "getting larger."
            )


def _facts(run: RunResult) -> list[tuple[str, str]]:
    used = [f"{it.name} {format_size(it.live_bytes)}" for it in run.pools if it.live_bytes]
    return [("In pools", ", ".join(used))] if used else []


RUNTIME = Runtime(review=_review, describe=_describe, facts=_facts)
