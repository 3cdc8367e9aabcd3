"""Tells what a Dask worker or nanny keeps for itself and its clients from what a task leaks.

Its logs, caches and samples are bounded, but take up to hours to fill, and it holds each result
for as long as a client wants it. By their shape alone, all of them are leaks.
"""

import re
import sys
from collections.abc import Sequence
from itertools import dropwhile

from ..judge.causes import holder_of, is_lost, rate_of
from ..judge.runtime import Runtime
from ..judge.shapes.series import Suspect, stack_of
from ..judge.shapes.trend import Shape
from ..judge.thresholds import Causes
from ..model.domains import is_bytes
from ..model.recording import Frame, Recording, Site
from ..model.units import format_size

_SERVER_FILES = ("/distributed/worker.py", "/distributed/nanny.py")
_SERVER_FUNCTIONS = ("start_unsafe", "heartbeat", "handle_scheduler")
_DASK_FILE = re.compile(r"/(distributed|dask|zict|tornado)/")
_TASK_FILE = "/dask/_task_spec.py"
_DASK_MODULES = ("distributed.", "dask.", "zict.", "tornado.", "psutil.")
_CONTAINERS = ("collections.", "weakref.", "_weakrefset.", "functools.")
# Tasks keep things of their own on the worker, and a client's futures are its user's doing.
_WORKER, _CLIENT = "distributed.worker.Worker", "distributed.client."
_WORKERS_OWN = (".data ", ".state ", ".threads ", ".profile_", ".digests_")
# Like a worker's `data`, these hold objects of any type, and let go of them in time.
_KEEPERS = ("distributed.worker_state_machine.TaskState", "distributed.utils.DequeHandler")
_UNASKED = (
    "What grew may be results that a client still wants. Only a worker that lives to the end of "
    "the run can be asked: give a --duration that it will reach."
)


def _is_server(recording: Recording) -> bool:
    return recording.counted_by != "loop" and any(
        (frame.file or "").endswith(_SERVER_FILES) and frame.function.endswith(_SERVER_FUNCTIONS)
        for frame in recording.frames
    )


def _is_dasks_stack(stack: list[Frame]) -> bool:
    """Say whether Dask's code allocated outside any task, whoever started the worker."""
    inner = list(dropwhile(lambda each: each.own or not _DASK_FILE.search(each.file or ""), stack))
    return bool(inner) and not any(
        frame.own or ((frame.file or "").endswith(_TASK_FILE) and "__call__" in frame.function)
        for frame in inner
    )


def _is_by_dask(recording: Recording, sites: Sequence[Site]) -> bool:
    live = {site.id: site.levels.live[-1] for site in sites}
    dasks = sum(live[site.id] for site in sites if _is_dasks_stack(stack_of(recording, site)))
    return dasks >= Causes.MOST * max(1, sum(live.values()))


def _is_held_by_dask(holder: tuple[str, ...], is_by_dask: bool) -> bool:
    """Decide by the innermost holder that is more than a container, or else by module."""
    types = [step.rpartition(" (")[2].rstrip(")") for step in holder]
    if any(
        kind in _KEEPERS or (kind.startswith("distributed.") and step.startswith(".data "))
        for kind, step in zip(types, holder[1:], strict=False)
    ):
        return True
    owners = [
        at for at, name in enumerate(types) if "." in name and not name.startswith(_CONTAINERS)
    ]
    owner, beyond = (types[owners[-1]], holder[owners[-1] + 1 :]) if owners else (holder[0], ())
    if is_by_dask:
        # It also keeps things through threads, event loops and the locals of running functions.
        is_plumbing = owner.partition(".")[0] in sys.stdlib_module_names or "() (" in owner
        return is_plumbing or (owner.startswith(_DASK_MODULES) and not owner.startswith(_CLIENT))
    if owner == _WORKER and beyond:
        return beyond[0].startswith(_WORKERS_OWN)
    return bool(owners) and owner.startswith(_DASK_MODULES) and not owner.startswith(_CLIENT)


def _is_dasks(recording: Recording, suspect: Suspect) -> bool:
    is_by_dask = _is_by_dask(recording, suspect.sites)
    if holder := holder_of(suspect):
        return _is_held_by_dask(holder, is_by_dask)
    return is_by_dask and not (suspect.kind != "python" and is_lost(suspect))


def _find_own(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    memory = [each for each in suspects if is_bytes(each.kind)]
    own = [each for each in memory if each.sites and _is_dasks(recording, each)]
    # A task may keep its arguments, which Dask allocated.
    leaking = {holder_of(each) for each in memory if each not in own} - {()}
    own = [each for each in own if holder_of(each) not in leaking]
    # Growth that has no stack of its own is the rest of Dask's, unless it outweighs that.
    return own + [
        each
        for each in memory
        if not each.sites
        and each.trend.rate < sum(other.trend.rate for other in own if other.kind == each.kind)
    ]


def _choose_to_inspect(recording: Recording, suspects: list[Suspect]) -> list[Suspect]:
    """Include unclear growth, which may be results, and put Dask's own growth last."""
    own = _find_own(recording, suspects)
    first = [each for each in suspects if each not in own and each.trend.shape >= Shape.SLOWING]
    return first + [each for each in own if each.trend.shape == Shape.GROWING]


def _may_be_results(suspect: Suspect) -> bool:
    is_growing = suspect.trend.shape == Shape.GROWING
    return is_growing and is_bytes(suspect.kind) and not is_lost(suspect)


def _review(recording: Recording, suspects: list[Suspect], notes: list[str]) -> list[Suspect]:
    """Leave out Dask's own growth, and doubt what may be results that a client still wants."""
    own = _find_own(recording, suspects)
    rest = [each for each in suspects if each not in own]
    if not (rate := sum(rate_of(each) for each in own if each.trend.shape == Shape.GROWING)):
        return rest
    history = recording.history
    hourly = format_size(rate * history.iteration[-1] / max(history.seconds[-1], 1e-9) * 3600)
    notes.append(
        f"Dask's own logs and caches, and any results that it holds for clients, grew by {hourly} "
        "an hour. That is not counted as a leak."
    )
    # If none of Dask's own growth has a holder, the search was not made or was cut short.
    was_asked = any(map(holder_of, own))
    if not was_asked and any(map(_may_be_results, rest)):
        notes.append(_UNASKED)
    # What only the counters saw has no blocks to ask about.
    return [
        each.at_most(Shape.UNCLEAR, "dask", "It may be results that a client still wants.")
        if _may_be_results(each) and not (was_asked and each.sites)
        else each
        for each in rest
    ]


RUNTIME = Runtime(is_in=_is_server, choose_to_inspect=_choose_to_inspect, review=_review)
