"""Keeps a JVM's own memory, and garbage that it has yet to collect, from passing for a leak."""

import bisect
import dataclasses

import numpy as np
from msgspec.structs import asdict, replace

from leakhunt.analysis._causes import is_lost, lead_site
from leakhunt.analysis.shapes._series import Series, exact_total, floats, stack_of
from leakhunt.analysis.shapes._suspect import Suspect
from leakhunt.analysis.shapes._trend import Floats, Shape
from leakhunt.record._recording import JVM_ITSELF, History, Levels, Recording, Site, Survivors

# If the last collection came earlier than this, too little of the run lies before it.
_LEAST_COLLECTED_SHARE = 0.6
_LEAST_CHECKPOINTS = 3
# A site holds garbage if less than this share of its peak outlives a collection.
_MOST_SURVIVING_SHARE = 0.5
# A pool starts a thread for each task until it is full: 100 in Spark, 200 in Tomcat and Jetty.
_LARGEST_USUAL_POOL_THREADS = 256
_POOL_METHODS = ("ThreadPoolExecutor.addWorker", "ForkJoinPool.createWorker", "Pool.startThread")


def is_jvm(history: History) -> bool:
    return bool(history.jvm_code_resident)


def is_jvms_own(recording: Recording, site: Site) -> bool:
    return len(site.stack) == 1 and recording.frames[site.stack[0]] == JVM_ITSELF


def jvm_areas(history: History) -> dict[str, Floats]:
    """What is resident at each checkpoint. Metaspace that is unknown counts as heap."""
    data = floats(history.jvm_data_resident)
    metaspace = np.clip(history.jvm_metaspace, 0, data)
    return {
        "java_heap": data - metaspace + floats(history.jvm_shared_resident),
        "metaspace": metaspace,
        "code_cache": floats(history.jvm_code_resident),
    }


def jvms_own_heap(recording: Recording) -> Floats:
    """What it has from malloc at each checkpoint, by estimate."""
    count = len(recording.history.iteration)
    own = [
        site for site in recording.sites if site.kind == "native" and is_jvms_own(recording, site)
    ]
    return Series(own, count).levels[0] if own else np.zeros(count)


def collection_checkpoints(history: History) -> list[int]:
    """The first checkpoint after each forced collection."""
    indexes: list[int] = (1 + np.flatnonzero(np.diff(history.jvm_collections) > 0)).tolist()
    return indexes


def was_collected_late(history: History) -> bool:
    last = max(collection_checkpoints(history), default=0)
    return (
        last + 1 >= _LEAST_CHECKPOINTS
        and history.iteration[last] >= _LEAST_COLLECTED_SHARE * history.iteration[-1]
    )


def _site_until(site: Site, checkpoints: int, iterations: int) -> Site:
    moves = bisect.bisect_left(site.levels.checkpoint, checkpoints)
    born = bisect.bisect_left(site.survivors.iteration, iterations)
    return replace(
        site,
        levels=Levels(*(column[:moves] for column in asdict(site.levels).values())),
        survivors=Survivors(*(column[:born] for column in asdict(site.survivors).values())),
    )


def as_of_last_collection(recording: Recording) -> Recording:
    """What came later may be garbage. Any other process's recording is returned as it is."""
    history = recording.history
    if not was_collected_late(history):
        return recording
    count = collection_checkpoints(history)[-1] + 1
    columns = {
        name: {key: each[:count] for key, each in column.items()}
        if isinstance(column, dict)
        else column[:count]
        for name, column in asdict(history).items()
    }
    sites = [_site_until(site, count, history.iteration[count - 1]) for site in recording.sites]
    return replace(recording, history=replace(history, **columns), sites=sites)


def _is_garbage(history: History, suspect: Suspect) -> bool:
    if suspect.trend.shape > Shape.LEVELLED or not suspect.sites or suspect.kind == "thread":
        return False
    collected = collection_checkpoints(history)
    live, _, floor = Series(suspect.sites, len(history.iteration)).levels
    surviving = np.median(floor[collected[len(collected) // 2 :]])
    return bool(surviving < _MOST_SURVIVING_SHARE * live[len(live) // 2 :].max())


def _may_be_innocent(recording: Recording, suspect: Suspect) -> bool:
    if suspect.kind == "thread":
        stack = stack_of(recording, lead_site(suspect)) if suspect.sites else []
        is_pooled = any(frame.function.endswith(_POOL_METHODS) for frame in stack)
        return is_pooled and suspect.live[-1] <= _LARGEST_USUAL_POOL_THREADS
    # With no collection, only what nothing points to is surely not waiting for a cleaner.
    is_known = was_collected_late(recording.history) or suspect.kind == "python" or is_lost(suspect)
    return not is_known


def review_for_jvm(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Leaves garbage out, and leaves open what may be garbage or a pool that is filling."""
    history = recording.history
    if not is_jvm(history):
        return suspects
    return [
        dataclasses.replace(each, trend=dataclasses.replace(each.trend, shape=Shape.UNCLEAR))
        if each.trend.shape == Shape.GROWING and _may_be_innocent(recording, each)
        else each
        for each in suspects
        if not (was_collected_late(history) and _is_garbage(history, each))
    ]


def expected_slack_bytes(recording: Recording) -> float:
    """Room that garbage fills again before each collection, and that the JIT has had."""
    history = recording.history
    if not is_jvm(history):
        return 0.0
    own = jvms_own_heap(recording)
    late = floats(history.iteration) >= history.iteration[-1] / 2
    programs = (exact_total(history, "native") - own)[late]
    return float(np.ptp(programs) + own.max() - np.median(own[late]))
