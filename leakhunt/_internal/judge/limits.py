"""Works out when the leaks would reach a limit: of memory, of descriptors or of threads."""

from ..model.domains import CLASSES_OF, DOMAINS, Unit, is_bytes
from ..model.recording import Recording
from ..model.result import Finding, RunResult
from .shapes.series import exact_total


def leaks_of_memory(run: RunResult) -> list[Finding]:
    """Return the findings that count against the limit of memory."""
    leaking = {each.kind for each in run.findings}
    # A pool's bytes are already counted if the memory that it lies in leaks too.
    kinds = {it for it in leaking if DOMAINS[it].is_resident and DOMAINS[it].lies_in not in leaking}
    return [each for each in run.findings if each.kind in kinds and is_bytes(each.kind)]


def _with_handles(run: RunResult) -> list[Finding]:
    """Return the findings, and the descriptors that leak as a part of shared memory."""
    parts = (part for each in run.findings if each.kind == "shm" for part in each.parts)
    return [*run.findings, *(each for each in parts if each.kind == "fd")]


def set_time_to_limit(run: RunResult, leak: Finding, limit: int, seconds: float) -> None:
    leak.limit, leak.seconds_to_limit = limit, seconds
    times = (each.seconds_to_limit for each in _with_handles(run))
    run.seconds_to_limit = min(each for each in times if each is not None)


def add_times_to_limits(recording: Recording, run: RunResult) -> None:
    """Put the time to each limit on the largest of the leaks that use it up."""
    used = {kind: exact_total(recording.history, kind)[-1] for kind in CLASSES_OF}
    limits: dict[Unit, tuple[int | None, float]] = {
        "bytes": (run.memory_limit, run.rss + used["shm"]),
        "descriptors": (recording.descriptor_limit, used["fd"]),
        "threads": (recording.thread_limit, used["thread"]),
    }
    for unit, (limit, level) in limits.items():
        counted = [each for each in _with_handles(run) if DOMAINS[each.kind].unit == unit]
        counted = leaks_of_memory(run) if unit == "bytes" else counted
        if limit and (per_hour := sum(each.per_hour for each in counted)):
            set_time_to_limit(
                run, counted[0], limit, float(max(0, limit - level) / per_hour * 3600)
            )


def first_to_its_limit(run: RunResult) -> Finding | None:
    timed = [each for each in _with_handles(run) if each.seconds_to_limit is not None]
    return min(timed, key=lambda each: each.seconds_to_limit or 0, default=None)
