"""Judges a whole run: each of its processes, each tree, and the choice of an allocator."""

from ..judge.allocator_choice import choose_allocator
from ..judge.limits import leaks_of_memory, set_time_to_limit
from ..judge.rules import decide
from ..judge.tree.commands import describe_command, tree_of
from ..model.launch import Launch
from ..model.recording import Run
from ..model.result import RESULT_FORMAT, Result, RunResult
from .assembly import assemble
from .process import judge


def _share_the_limit(launch: Launch, runs: list[RunResult]) -> None:
    """Work out when a scenario's processes will reach its memory limit together."""
    if launch.mode != "scenario" or not launch.readings:
        return
    leaks = [(run, each) for run in runs for each in leaks_of_memory(run)]
    bytes_per_hour = sum(each.per_hour for _, each in leaks)
    for run, leak in leaks:
        if leak.limit and leak.seconds_to_limit:
            room_bytes = max(0, leak.limit - launch.readings[-1].pss)
            seconds = room_bytes / bytes_per_hour * 3600
            set_time_to_limit(run, leak, leak.limit, min(seconds, leak.seconds_to_limit))


def judge_run(stored: Run) -> Result:
    run = assemble(stored)
    runs = [judge(recording, tree_of(run, recording)) for recording in run.recordings]
    for launch in run.manifest.launches:
        _share_the_limit(launch, [each for each in runs if each.tree == launch.tree])
    commands = [describe_command(launch, run.recordings) for launch in run.manifest.launches]
    choice = choose_allocator(run, runs, commands)
    for each in runs:
        # What was measured replaces what could only be suggested.
        if choice and choice.winner and each.verdict == "fragmentation":
            each.advice = choice.summary
    return Result(
        format=RESULT_FORMAT,
        verdict=decide(opinion for each in runs for opinion in each.opinions),
        scenario=run.manifest.scenario,
        runs=runs,
        allocators=choice,
        commands=commands,
    )
