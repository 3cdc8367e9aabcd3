"""Soaks that need nothing from each other, and the crews that run them."""

import re
import traceback
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from leakhunt._internal.errors import LeakhuntError
from leakhunt._internal.judge.gate.budgets import Budgets
from leakhunt._internal.judge.gate.gate import GateStopper
from leakhunt._internal.launch.interpreter import find_interpreter
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import CELLS
from leakhunt._internal.workflows.allocators import choose_allocators
from leakhunt._internal.workflows.soak import soak
from leakhunt._internal.workloads.harness import Harness

Say = Callable[[str], None]
_LONGEST_FOLDER_NAME = 60  # at four bytes a letter, within a file system's 255


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", unicodedata.normalize("NFC", text)[-_LONGEST_FOLDER_NAME:])


def cell_folder(name: str, allocator: str) -> str:
    return f"{CELLS}/{folder_name(name)}/{folder_name(allocator)}"


@dataclass(frozen=True)
class PlannedCell:
    """One scenario under one allocator. It needs nothing from any other cell."""

    name: str
    folder: str  # inside the plan's
    options: SoakOptions
    budgets: Budgets | None  # none where it is soaked, and not gated
    sent: tuple[Path, ...] = ()  # files that it needs, beyond those that it is seen to name

    @property
    def allocator(self) -> str:
        return self.options.allocators[0]

    @property
    def label(self) -> str:
        return f"{self.name} under {self.allocator}"


class Ending(NamedTuple):
    """Without an error, the cell's run folder is in its place."""

    cell: PlannedCell
    error: LeakhuntError | None = None
    is_contended: bool = False
    host: str = ""  # a worker's


@dataclass(frozen=True)
class Shift:
    """What a crew works with."""

    folder: Path
    listener: Listener
    interruption: Interruption
    announce: Callable[[PlannedCell], None]


def soak_cell(cell: PlannedCell, out: Path, listener: Listener) -> LeakhuntError | None:
    budgets = cell.budgets
    harness = Harness(new_stopper=lambda: GateStopper(budgets)) if budgets else Harness()
    try:
        soak(replace(cell.options, out=out), listener, harness)
    except LeakhuntError as error:
        return error
    except Exception:  # a fault of ours in one cell must not cost the others their night
        return LeakhuntError(f"leakhunt itself failed:\n{traceback.format_exc()}")
    return None


class Crew:
    """Runs cells. This one runs them in turn, under this process."""

    runs_in_turn = True

    def __init__(self) -> None:
        self._pythons: set[str | None] = set()

    def allocators_for(self, options: SoakOptions, say: Say) -> list[str]:
        """Their names. It raises if one of them, or the interpreter, cannot be had."""
        names = [each.name for each in choose_allocators(options.allocators, say)]
        if options.python not in self._pythons:
            find_interpreter(options.python)
            self._pythons.add(options.python)
        return names

    def check(self, cells: list[PlannedCell]) -> None:
        """Raises if one of them could not be run."""

    def run(self, cells: list[PlannedCell], shift: Shift) -> Iterator[Ending]:
        """After an interruption, those that were not begun have no ending."""
        for cell in cells:
            if shift.interruption.count:
                return
            shift.announce(cell)
            yield Ending(cell, soak_cell(cell, shift.folder / cell.folder, shift.listener))


@dataclass(frozen=True)
class Arrangement:
    """How cells are run. It shapes no soak."""

    crew: Crew
    resumes: bool = False
    sent: tuple[Path, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.crew.runs_in_turn and not self.resumes
