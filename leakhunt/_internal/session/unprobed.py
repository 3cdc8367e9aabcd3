"""Notices the processes of a tree that the probe is not in, and says why it is not."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..judge.tree.roster import is_real_part_of_run
from ..launch.programs import Obstacle, obstacle_in_process
from ..model.names import printable
from ..model.recording import Recording
from ..privacy.commands import process_name
from ..privacy.stored import surroundings_of
from ..sources import procfs

# A process that has no tables after this long will never have any.
_UNSEEN_SECONDS = 2.0
# The probe names its file before the program starts, so the lack of that is known sooner.
_UNCLAIMED_SECONDS = 0.3
# A helper of a few milliseconds, such as ldconfig, may be met by chance, even after a long pause.
_LEAST_SIGHTINGS = 3
_MOST_SECONDS_PER_SIGHTING = 0.5
_MOST_NAMES = 32
_UNKNOWN_CAUSE = (
    "The probe is not in this process, so its heap was not measured. It was started without "
    "LD_PRELOAD, as `env -i` and sudo do, or there was no room for its tables."
)
_UNKNOWN_REMEDY = (
    "Let LD_PRELOAD and the LEAKHUNT_ variables through to it, and leave it 19 MiB in memory and "
    "in /dev/shm, and 300 MiB under `ulimit -v`."
)


@dataclass
class _Program:
    """All of the processes of one name."""

    recording: Recording
    obstacle: Obstacle | None
    sightings: int = 0
    seconds: float = 0.0


class Unprobed:
    def __init__(self, spool: Path, blank_recording: Callable[[int], Recording]) -> None:
        self._spool = spool
        self._blank_recording = blank_recording
        self._began = self._looked_at = time.monotonic()
        self._since: dict[int, float] = {}
        self._programs: dict[str, _Program] = {}

    def look(self, without_tables: list[psutil.Process], starting: set[int]) -> None:
        """Note these processes. In those whose pids are `starting`, the probe has begun to load."""
        now = time.monotonic()
        seconds, self._looked_at = min(now - self._looked_at, _MOST_SECONDS_PER_SIGHTING), now
        self._since = {each.pid: self._since.get(each.pid, now) for each in without_tables}
        for process in without_tables:
            age_seconds = now - self._since[process.pid]
            patience = _UNSEEN_SECONDS if process.pid in starting else _UNCLAIMED_SECONDS
            # After its final checkpoint one may take long to shut down, and still maps its tables.
            is_overdue = age_seconds > patience and (
                str(self._spool / f"{process.pid}-")
                not in procfs.read_text(f"/proc/{process.pid}/maps")
            )
            obstacle = obstacle_in_process(process)
            with contextlib.suppress(psutil.Error):
                if (obstacle or is_overdue) and (command := process.cmdline()):
                    program = self._program(process.pid, command, obstacle)
                    program.sightings += 1
                    program.seconds += seconds
                    program.recording.age_seconds = max(program.recording.age_seconds, age_seconds)

    def _program(self, pid: int, command: list[str], obstacle: Obstacle | None) -> _Program:
        name = printable(process_name(command, surroundings_of(pid).executable))
        if name not in self._programs and len(self._programs) >= _MOST_NAMES:
            name = "others"
        if name not in self._programs:
            recording = self._blank_recording(pid)
            recording.name, recording.role, recording.is_unseen = name, "unprobed", True
            recording.notes = [f"It {obstacle.cause}." if obstacle else _UNKNOWN_CAUSE]
            recording.unseen_remedy = obstacle.remedy if obstacle else _UNKNOWN_REMEDY
            self._programs[name] = _Program(recording, obstacle)
        return self._programs[name]

    def _counts(self, program: _Program) -> bool:
        return program.recording.age_seconds > _UNSEEN_SECONDS or (
            program.sightings >= _LEAST_SIGHTINGS
            and is_real_part_of_run(program.seconds, self._looked_at - self._began)
        )

    def recordings(self) -> list[Recording]:
        """Return one for each program that ran for long enough to matter to the verdict."""
        return [each.recording for each in self._programs.values() if self._counts(each)]

    def notes(self) -> list[str]:
        """Return notes on the unprobed programs that were too brief to judge."""
        return [
            f"{name} {each.obstacle.cause}. It ran too briefly to get a verdict."
            for name, each in self._programs.items()
            if each.obstacle and not self._counts(each)
        ]
