"""Finds the shortest chains from modules, the state and running frames to chosen objects."""

import functools
import os
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from .budget import Budget, OutOfBudgetError
from .referents import Referents
from .walk import LONGEST_CHAIN, Trail, Walk, chain_to

AGENT_FOLDER = os.path.dirname(os.path.dirname(__file__))
# The walk leaves the rest of the budget for describing what it found.
_WALK_SHARE = 0.8
# After a fork, each of the three groups of roots may copy shared pages up to a further such share.
_COPYING_SHARE = 0.15
# Reading the inner blocks of every small container would slow the walk down.
_LEAST_READ_LENGTH = 16


class Namespace(NamedTuple):
    """Named roots: a module's globals, a running frame's locals, or the scenario's state."""

    variables: dict[Any, Any]
    module_name: str | None = None
    code: types.CodeType | None = None  # the frame's


class Chain(NamedTuple):
    namespace: Namespace
    objects: list[Any]  # from the root variable's value onwards


def loaded_modules() -> dict[str, types.ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType)
    }


def globals_of(module: types.ModuleType) -> dict[str, Any]:
    """Return a module's globals. Unlike `vars`, this does not make a lazy module load itself."""
    variables: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return variables


def file_of(variables: dict[Any, Any]) -> str | None:
    """Return a module's file. A script's `__file__` is deleted as it ends, but not its loader."""
    path, loader = variables.get("__file__"), variables.get("__loader__")
    if path is None and type(loader) is SourceFileLoader:
        path = loader.path
    return path if type(path) is str else None


def split_modules(scenario: types.ModuleType) -> tuple[list[Namespace], list[Namespace]]:
    """Return the globals of the user's own modules, and those of installed ones."""
    folder = os.path.dirname(file_of(globals_of(scenario)) or "?") + os.sep
    own = [Namespace(globals_of(scenario), scenario.__name__)]
    installed: list[Namespace] = []
    for name, module in loaded_modules().items():
        namespace = Namespace(globals_of(module), name)
        path = file_of(namespace.variables) or ""
        if module is scenario or path.startswith(AGENT_FOLDER):
            continue
        is_own = path.startswith(folder) and "-packages" not in path[len(folder) :]
        (own if is_own else installed).append(namespace)
    return own, installed


def running_frames() -> Iterator[types.FrameType]:
    for innermost in sys._current_frames().values():
        frame: types.FrameType | None = innermost
        while frame:
            if not frame.f_code.co_filename.startswith(AGENT_FOLDER):
                yield frame
            frame = frame.f_back


def _frame_namespaces() -> list[Namespace]:
    found = []
    for frame in running_frames():
        # A function's locals are a view that must be copied. A module's may be very many.
        variables = frame.f_locals
        copied = variables if type(variables) is dict else dict(variables)
        found.append(Namespace(copied, code=frame.f_code))
    return found


class ObjectGraph:
    """Searches for chains to given addresses. The user's roots go first, so their names win.

    Each goal is a list of addresses, and the search ends once it has reached one of each. It also
    reports whichever of `also_wanted` it meets. A goal in `inner` is no object, and is reached
    with the deque or the OrderedDict that it is a block of.
    """

    def __init__(
        self,
        referents: Referents,
        goals: list[list[int]],
        also_wanted: Iterable[int] = (),
        inner: Iterable[int] = (),
    ) -> None:
        self.objects: dict[int, Any] = {}
        self.containers: dict[int, int] = {}  # their addresses, by those of their inner blocks
        self.has_run_out = False
        self._referents = referents
        self.is_complete = False
        self._goals_by_address: dict[int, list[int]] = {address: [] for address in also_wanted}
        for number, goal in enumerate(goals):
            for address in goal:
                self._goals_by_address.setdefault(address, []).append(number)
        self._open_goals = set(range(len(goals)))
        self._open_inner = set(inner)
        self.chains: dict[int, Chain] = {}  # only the beginning of one that is very long
        self._ranks: dict[int, tuple[int, int]] = {}  # each chain's group of roots, and length
        self._namespaces: dict[int, Namespace] = {}
        self._group = 0

    def search(
        self,
        scenario: types.ModuleType,
        roots: Mapping[str, object],
        budget: Budget,
        fenced: Iterable[object] = (),
    ) -> None:
        referents = self._referents
        if self._is_satisfied and not self._goals_by_address:
            self.is_complete = True
            return
        check = functools.partial(budget.check, _WALK_SHARE)
        walk = Walk(referents, budget, check, self._goals_by_address.keys(), self._note)
        # A module is entered only as a root, so that no chain runs through an import.
        walk.fence_off(each for it in loaded_modules().values() for each in (it, globals_of(it)))
        walk.fence_off(fenced)
        own, installed = split_modules(scenario)
        groups: list[Callable[[], list[Namespace]]] = [
            lambda: [*own, Namespace(dict(roots))],
            lambda: installed,
            _frame_namespaces,
        ]
        try:
            for number, group in enumerate(groups):
                self._group = number
                if walk.run(self._trails_of(group()), (number + 1) * _COPYING_SHARE):
                    self.is_complete = True
                    return
            self._group = len(groups)
            walk.run_last()
        except OutOfBudgetError:
            self.has_run_out = True
            return
        self.is_complete = self._is_satisfied or not referents.has_left_out

    def _trails_of(self, namespaces: list[Namespace]) -> list[Trail]:
        trails: list[Trail] = []
        for namespace in namespaces:
            address = id(namespace.variables)
            if address not in self._namespaces:
                self._namespaces[address] = namespace
                trails.append(Trail([namespace.variables]))
                # The namespace itself grows when a program keeps adding globals.
                if namespace.module_name and address in self._goals_by_address:
                    self._ranks.pop(address, None)
                    self._note(namespace.variables, trails[-1])
        return trails

    @property
    def _is_satisfied(self) -> bool:
        return not self._open_goals

    def _note_inner_blocks(self, found: Any) -> bool:
        """Say whether it is a container that has some of the wanted inner blocks."""
        base: Any = dict if type(found) is OrderedDict else deque
        if not issubclass(type(found), base) or base.__len__(found) < _LEAST_READ_LENGTH:
            return False
        addresses = list(self._referents.inner_blocks(found, self._open_inner))
        for address in addresses:
            self.containers[address] = id(found)
            self._open_inner.discard(address)
            self._open_goals.difference_update(self._goals_by_address.get(address, ()))
        return bool(addresses)

    def _note(self, found: Any, owner: Trail) -> bool:
        address = id(found)
        is_wanted = address in self._goals_by_address
        if self._open_inner and self._note_inner_blocks(found):
            is_wanted = True
        rank = (self._group, owner.depth)
        if is_wanted and (address not in self._ranks or rank < self._ranks[address]):
            self.objects[address] = found
            self._ranks[address] = rank
            variables, *objects = chain_to(found, owner)
            self.chains[address] = Chain(self._namespaces[id(variables)], objects[:LONGEST_CHAIN])
            self._open_goals.difference_update(self._goals_by_address.get(address, ()))
        return self._is_satisfied
