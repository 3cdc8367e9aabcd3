"""Judges a whole run: each of its processes, each tree, and the choice of an allocator."""

from ..judge.allocator_choice import choose_allocator
from ..judge.rules import decide
from ..judge.tree.commands import describe_command, tree_of
from ..model.launch import Launch
from ..model.recording import Run
from ..model.result import RESULT_FORMAT, Result, RunResult
from .assembly import assemble
from .process import judge


def _share_the_limit(launch: Launch, runs: list[RunResult]) -> None:
    """Work out when a scenario's processes will reach its memory limit together."""
    timed = [(it, it.memory_limit or 0, it.seconds_to_limit) for it in runs if it.seconds_to_limit]
    bytes_per_second = sum((limit - run.rss) / seconds for run, limit, seconds in timed)
    for run, limit, seconds in timed if launch.mode == "scenario" and launch.readings else ():
        room_bytes = max(0, limit - launch.readings[-1].pss)
        run.seconds_to_limit = min(seconds, room_bytes / bytes_per_second)


def judge_run(stored: Run) -> Result:
    run = assemble(stored)
    runs = [judge(recording, tree_of(run, recording)) for recording in run.recordings]
    for launch in run.manifest.launches:
        _share_the_limit(launch, [each for each in runs if each.tree == launch.tree])
    commands = [describe_command(launch, run.recordings) for launch in run.manifest.launches]
    choice = choose_allocator(run.recordings, runs, commands)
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
