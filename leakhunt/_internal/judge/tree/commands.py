"""Describes a command's tree of processes as a whole."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ...model.axis import counts_for_itself
from ...model.launch import Launch, Requests
from ...model.recording import Recording, Run, derive
from ...model.result import CommandResult, RunResult, verdict_rank
from ...model.units import format_moment
from ..shapes.trend import steady_level
from ..thresholds import Idle

_ROUTES_NAMED = 5
_MOST_NOTES_ON_CLOSED_LEAKS = 8
# How the bounds of two processes make a bound for both.
_BOUNDS: dict[str, Callable[[list[float]], float]] = {
    "smallest_visible_per_iteration": sum,
    "smallest_visible_per_hour": sum,
    "rarest_visible_every_iterations": min,
}


class Tree(NamedTuple):
    launch: Launch
    recordings: list[Recording]


def _routes_that_only_failed(requests: Requests) -> list[str]:
    failed = [
        each.route for each in requests.routes if 0 < each.sent == sum(each.failures.values())
    ]
    if not failed:
        return []
    more = f" and {len(failed) - _ROUTES_NAMED} more" * (len(failed) > _ROUTES_NAMED)
    return [
        f"Every request to {', '.join(failed[:_ROUTES_NAMED])}{more} failed, so a leak in one that "
        "succeeds could not show. Correct those requests, unless they are meant to fail."
    ]


def _notes(launch: Launch, recordings: list[Recording]) -> list[str]:
    notes = list(launch.notes)
    is_own = any(each.counted_by in ("own-requests", "marks") for each in recordings)
    if launch.requests and launch.requests.sent and not is_own:
        notes.append(
            "leakhunt could not tell which process served which request, so each rate is divided "
            "by all the requests that were sent. That is expected with keep-alive or several "
            "ports. Otherwise, check that each URL leads to this command."
        )
    if launch.requests and not launch.requests.have_all_failed:
        notes += _routes_that_only_failed(launch.requests)
    for leak in launch.service.leaks[::-1] if launch.service else ():
        if leak.closed_at is not None and len(notes) < _MOST_NOTES_ON_CLOSED_LEAKS:
            opened, closed = format_moment(leak.opened_at), format_moment(leak.closed_at)
            notes.append(
                f"Leak {leak.identity} has stopped. It was {leak.text}, from {opened} to {closed}."
            )
    cgroups = [each.cgroup for each in launch.readings if each.cgroup]
    if cgroups and (kills := cgroups[-1].oom_kills - cgroups[0].oom_kills):
        notes.append(
            f"The OOM killer ended {kills} of this cgroup's processes during the run. Raise the "
            "limit, or make the run shorter."
        )
    return notes


def allocations_of(recording: Recording) -> int:
    made = recording.history.allocations
    return recording.workers * (made[-1] - made[0]) if made else 0


def is_idle(recordings: list[Recording]) -> bool:
    """Say whether no process did enough, after its start-up, for a leak to have shown."""
    return not any(
        counts_for_itself(each.counted_by)
        or allocations_of(each) >= Idle.LEAST_ALLOCATIONS
        or sum(each.history.cpu_seconds[-1:])
        > Idle.LEAST_CPU_SHARE * sum(each.history.seconds[-1:])
        for each in recordings
    )


def tree_of(run: Run, recording: Recording) -> Tree | None:
    """Return the tree that a process is part of, or None for a scenario that ran alone."""
    own = [each for each in run.recordings if each.tree == recording.tree]
    return next((Tree(it, own) for it in run.manifest.launches if it.tree == recording.tree), None)


def describe_command(launch: Launch, recordings: list[Recording]) -> CommandResult:
    readings = launch.readings
    seconds = [each.seconds for each in readings]
    return derive(
        CommandResult,
        launch,
        status=launch.status or "interrupted",
        stop_reason=launch.stop_reason or "it is still running, or leakhunt was killed",
        steady_pss=int(steady_level(seconds, [each.pss for each in readings])),
        rss=int(steady_level(seconds, [each.rss for each in readings])),
        cgroup=readings[-1].cgroup if readings else None,
        notes=_notes(launch, [each for each in recordings if each.tree == launch.tree]),
    )


def tree_levels(command: CommandResult, runs: list[RunResult]) -> tuple[int, int]:
    """Return a tree's peak and steady memory. A scenario's is never less than its own RSS."""
    # PSS is read now and then, and can miss a spike that one process's own peak has kept.
    spikes = (run.peak_rss - (run.memory.files if run.memory else 0) for run in runs)
    own = [run for run in runs if run.mode == "scenario"]
    peak = max(command.peak_pss, *spikes, *(run.peak_rss for run in own))
    return peak, max([command.steady_pss, *(run.steady_rss for run in own)])


def gravity(run: RunResult) -> tuple[int, float, bool, int]:
    """Return a key that sorts the gravest process first, and then the one that does the work."""
    rising = sum(lead.per_hour for lead in run.watched.leads) if run.watched else 0
    is_bystander = not counts_for_itself(run.counted_by)
    size = 0 if run.mode == "scenario" else run.rss
    return verdict_rank(run.verdict), -rising, is_bystander, -size


def with_children_joined(runs: Iterable[RunResult]) -> list[RunResult]:
    """Add each child's growth to its scenario's, since they all count the same iterations."""
    joined: list[RunResult] = []
    for run in runs:
        if run.mode != "child" or not joined:
            joined.append(run)
            continue
        own, visible = joined[-1], run.smallest_visible_per_iteration
        # The one that is least sure gives the words, since they say why the tree is not cleared.
        is_unsure = own.smallest_visible_per_iteration is None
        words = own if is_unsure or (visible and gravity(own) <= gravity(run)) else run
        bounds = {
            name: combine(both) if all(both := [getattr(own, name), getattr(run, name)]) else None
            for name, combine in _BOUNDS.items()
        }
        ending = own if run.status == "completed" else run
        joined[-1] = replace(
            own,
            **{name: getattr(words, name) for name in ("verdict", "summary", "advice")},
            **{name: getattr(ending, name) for name in ("status", "stop_reason", "failure")},
            findings=own.findings + run.findings,
            undecided=own.undecided + run.undecided,
            **bounds,
        )
    return joined


def process_label(run: RunResult) -> str:
    """Return a label such as `gunicorn worker 4711`. It is empty for a scenario."""
    if run.mode == "scenario":
        return ""
    return f"{run.name}, mean of {run.workers}" if run.workers > 1 else f"{run.name} {run.pid}"
