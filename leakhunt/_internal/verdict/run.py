"""Judges a whole run: each of its processes, each tree, and the choice of an allocator."""

from ..judge.allocator_choice import choose_allocator
from ..judge.rules import decide
from ..judge.tree.commands import describe_command, tree_of
from ..model.recording import Run
from ..model.result import RESULT_FORMAT, Result
from .assembly import assemble
from .process import judge


def judge_run(stored: Run) -> Result:
    run = assemble(stored)
    runs = [judge(recording, tree_of(run, recording)) for recording in run.recordings]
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
