"""Brings what earlier releases stored up to today's format, in memory."""

from collections.abc import Sequence

from leakhunt._internal.model.launch import Launch, Mode
from leakhunt._internal.model.recording import FORMAT, Recording, Run
from leakhunt._internal.model.result import CommandResult, Result, RunResult


def _state_modes(
    processes: Sequence[Recording | RunResult], trees: Sequence[Launch | CommandResult]
) -> None:
    """Format 1 stated no mode. A scenario had no name, and each allocator had one tree."""
    numbers = {each.allocator: number for number, each in enumerate(trees)}
    for number, tree in enumerate(trees):
        tree.tree = number
    for number, process in enumerate(processes):
        is_watched = process.watch if isinstance(process, Recording) else process.watched
        mode: Mode = "attached" if is_watched else "command" if process.name else "scenario"
        process.mode, process.tree = mode, numbers.get(process.allocator, number)


def upgrade_run(run: Run) -> Run:
    if run.manifest.format == 1:
        _state_modes(run.recordings, run.manifest.launches)
        for launch in run.manifest.launches:
            launch.is_assembled = True  # its workers were averaged before they were stored
            launch.mode = run.recordings[0].mode
        run.manifest.format = FORMAT
    return run


def upgrade_result(result: Result) -> Result:
    """A result's format did not change when modes came, so an old one is known by its defaults."""
    if all(each.mode == "scenario" and each.tree == 0 for each in result.runs):
        _state_modes(result.runs, result.commands)
    return result
