"""Which allocators can be used here, and getting the rest."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from leakhunt._internal.allocators.catalogue import (
    SYSTEM,
    Allocator,
    NotInstalledError,
    find_allocator,
    profiles,
    tunings,
)
from leakhunt._internal.allocators.install import install
from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.interpreter import find_interpreter
from leakhunt._internal.launch.tree import try_allocator


@dataclass(frozen=True)
class AllocatorState:
    name: str
    state: Literal["usable", "missing", "refused"]
    detail: str  # its library, or what to do


def survey_allocators(python: str | None = None) -> list[AllocatorState]:
    interpreter = find_interpreter(python)
    states = []
    for name in profiles():
        try:
            allocator = find_allocator(name)
            try_allocator(allocator, interpreter)
        except NotInstalledError:
            states.append(AllocatorState(name, "missing", "Run `leakhunt allocators install`."))
        except UsageError as error:
            states.append(AllocatorState(name, "refused", str(error)))
        else:
            states.append(AllocatorState(name, "usable", str(allocator.library or "glibc")))
    return states


def choose_allocators(names: Sequence[str], say: Callable[[str], None]) -> list[Allocator]:
    """`all` stands for each allocator and tuning that is installed."""
    chosen: dict[str, Allocator] = {}
    for name in names or [SYSTEM]:
        for each in [*profiles(), *tunings()] if name.lower() == "all" else [name]:
            try:
                allocator = find_allocator(each)
            except NotInstalledError as error:
                if each == name:
                    raise
                if each in profiles():
                    say(f"{error} It is left out, with its tunings.")
            else:
                chosen.setdefault(allocator.name, allocator)
    return list(chosen.values())


def install_missing(names: Sequence[str], say: Callable[[str], None]) -> None:
    """With no names, all that are not usable."""
    for name in names:
        with contextlib.suppress(NotInstalledError):
            find_allocator(name)  # explains a misspelt name
    asked = {name.lower() for name in names} or profiles().keys()
    wanted = [
        each.name
        for each in survey_allocators()
        if each.state != "usable" and each.name in asked and each.name != SYSTEM
    ]
    if wanted:
        say(f"Getting {', '.join(wanted)}.")
        install(wanted)
