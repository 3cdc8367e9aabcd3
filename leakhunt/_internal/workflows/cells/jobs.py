"""Runs cells side by side on this machine, each on cores of its own."""

import os
import time
from collections import deque
from collections.abc import Iterator

from leakhunt._internal.workflows.cells.cells import Crew, Ending, PlannedCell, Say, Shift
from leakhunt._internal.workflows.cells.process import CellProcess

_POLL_SECONDS = 0.05


def share_out(cores: list[int], jobs: int) -> list[list[int]]:
    """Equal shares, since the size of a thread pool, and so its memory, follows the cores."""
    each = len(cores) // jobs
    return [cores[at * each : (at + 1) * each] for at in range(jobs)]


class SideBySide(Crew):
    runs_in_turn = False

    def __init__(self, jobs: int) -> None:
        super().__init__()
        self._jobs = jobs

    def run(self, cells: list[PlannedCell], shift: Shift) -> Iterator[Ending]:
        if len(cells) < 2:
            yield from super().run(cells, shift)
            return
        free = share_out(sorted(os.sched_getaffinity(0)), min(self._jobs, len(cells)))
        waiting = deque(cells)
        running: dict[CellProcess, tuple[PlannedCell, list[int]]] = {}
        passed_on = 0
        try:
            while running or (waiting and not shift.interruption.count):
                while free and waiting and not shift.interruption.count:
                    cell, cores = waiting.popleft(), free.pop()
                    shift.announce(cell)
                    running[CellProcess(cell, shift.folder / cell.folder, cores)] = cell, cores
                if passed_on < shift.interruption.count:
                    passed_on += 1
                    for process in running:
                        process.interrupt()
                time.sleep(_POLL_SECONDS)
                for process in [each for each in running if each.has_ended]:
                    cell, cores = running.pop(process)
                    free.append(cores)
                    error = process.finish()
                    if not (error and passed_on):  # or else it was stopped as it began
                        yield Ending(cell, error, is_contended=True)
        finally:
            for process in running:
                process.finish()


def local_crew(jobs: int, say: Say) -> Crew:
    if jobs > (cores := len(os.sched_getaffinity(0))):
        say(f"--jobs is {jobs}, but each needs a core, so cells run {cores} at a time.")
    return SideBySide(min(jobs, cores)) if min(jobs, cores) > 1 else Crew()
