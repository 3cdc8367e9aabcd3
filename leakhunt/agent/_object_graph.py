"""Walks from modules, the state and running frames to every object that Python can reach.

It walks forwards because `gc.get_referrers` cannot see a dict or tuple that the collector has
stopped tracking, and a dict of arrays or strings is exactly that.
"""

import collections
import gc
import os
import reprlib
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_WALK_SECONDS = 20
_LONGEST_CHAIN = 12
_AGENT_FOLDER = os.path.dirname(__file__)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def type_name(kind: type) -> str:
    module = getattr(kind, "__module__", None)
    return kind.__qualname__ if module in ("builtins", None) else f"{module}.{kind.__qualname__}"


def _referents(owner: Any) -> list[object]:
    found = gc.get_referents(owner)
    if issubclass(type(owner), dict):
        found += dict.keys(owner)  # the collector skips string keys
    elif type(owner).__name__ == "ndarray" and owner.dtype.kind == "O":
        found += owner.flat  # numpy tells the collector of none
    return found


def _frame_roots() -> Iterator[tuple[str, object]]:
    for innermost in sys._current_frames().values():
        frame: types.FrameType | None = innermost
        while frame:
            code = frame.f_code
            if not code.co_filename.startswith(_AGENT_FOLDER):
                for name, value in list(frame.f_locals.items()):
                    yield f"{name} in {code.co_name}()", value
            frame = frame.f_back


class ObjectGraph:
    """The shortest path to each object. The user's own roots go first, so their names win."""

    def __init__(self, scenario: types.ModuleType, roots: Mapping[str, object]) -> None:
        self.objects: dict[int, object] = {}
        self.is_complete = True
        self._parents: dict[int, int | None] = {}
        self._root_names: dict[int, str] = {}
        self._deadline = time.monotonic() + _WALK_SECONDS
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if issubclass(type(module), types.ModuleType)
        }
        # A module is entered only as a root, so that no path runs through an import.
        self._fenced = {id(each) for module in modules.values() for each in (module, vars(module))}
        folder = os.path.dirname(vars(scenario).get("__file__") or "?") + os.sep
        own, installed = [(scenario.__name__, scenario)], []
        for name, module in modules.items():
            path = str(vars(module).get("__file__"))
            if path.startswith(folder) and "-packages" not in path[len(folder) :]:
                own.append((name, module))
            elif not path.startswith(_AGENT_FOLDER):
                installed.append((name, module))
        self._walk([*self._globals(own), *roots.items()])
        self._walk(self._globals(installed))
        self._walk(_frame_roots())

    def _globals(self, modules: list[tuple[str, Any]]) -> Iterator[tuple[str, object]]:
        for name, module in modules:
            # The namespace itself grows when a program keeps adding globals.
            self._add(vars(module), None)
            self._root_names[id(vars(module))] = f"the globals of {name}"
            for key, value in list(vars(module).items()):
                yield f"{name}.{key}", value

    def _add(self, target: object, parent: int | None) -> None:
        self.objects[id(target)] = target
        self._parents[id(target)] = parent

    def _walk(self, roots: Iterable[tuple[str, object]]) -> None:
        objects, parents, fenced = self.objects, self._parents, self._fenced
        queue: collections.deque[object] = collections.deque()
        for name, root in roots:
            if id(root) not in objects and id(root) not in fenced:
                self._add(root, None)
                self._root_names[id(root)] = name
                queue.append(root)
        while queue:
            if time.monotonic() > self._deadline:
                self.is_complete = False
                return
            owner = queue.popleft()
            owner_id = id(owner)
            for target in _referents(owner):
                if (target_id := id(target)) not in objects and target_id not in fenced:
                    objects[target_id] = target
                    parents[target_id] = owner_id
                    queue.append(target)

    def paths_to(self, object_ids: Iterable[int]) -> list[tuple[int, ...]]:
        """Each from its root, and cut short: a linked list makes paths as long as itself."""
        known: dict[int | None, tuple[int, ...]] = {None: ()}
        paths = []
        for object_id in object_ids:
            unknown = []
            step: int | None = object_id
            while step is not None and step not in known:
                unknown.append(step)
                step = self._parents[step]
            path = known[step]
            for step in reversed(unknown):
                path = known[step] = (*path, step) if len(path) < _LONGEST_CHAIN else path
            paths.append(path)
        return paths

    def describe(self, path: tuple[int, ...]) -> list[str]:
        return describe_chain(self._root_names[path[0]], [self.objects[step] for step in path])


def _attribute_holding(owner: Any, target: object) -> str | None:
    """Reads storage directly: a property or `__getattr__` could run any code."""
    for kind in type(owner).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType):
                try:
                    if member.__get__(owner) is target:
                        return name
                except (AttributeError, TypeError):
                    continue
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return None
    return next((str(name) for name, value in list(attributes.items()) if value is target), None)


def _link(owner: Any, target: object) -> str:
    kind = type(owner)
    if issubclass(kind, dict):
        for key, value in list(dict.items(owner)):
            if value is target:
                return f"[{reprlib.repr(key)}]" if type(key) in (str, int) else "[...]"
    if kind in (list, tuple):
        return next((f"[{index}]" for index, item in enumerate(owner) if item is target), "[...]")
    if name := _attribute_holding(owner, target):
        return f".{name}"
    if kind is types.GeneratorType or kind is types.CoroutineType:
        frame = owner.gi_frame if kind is types.GeneratorType else owner.cr_frame
        for name, value in list(frame.f_locals.items()) if frame else []:
            if value is target:
                return f"local {name}"
    return "[...]" if issubclass(kind, (dict, *_SEQUENCES)) else "holds"


def describe_chain(root_name: str, chain: list[Any]) -> list[str]:
    """Steps such as `app.CACHE (Cache)` and `.entries (dict)`, without CPython's plumbing."""
    steps = [f"{root_name} ({type_name(type(chain[0]))})"]
    at = 0
    while at + 1 < len(chain):
        owner, (target, *beyond) = chain[at], chain[at + 1 :]
        if type(owner) is types.FunctionType and target is owner.__closure__ and len(beyond) > 1:
            cell = next(index for index, each in enumerate(chain[at + 1]) if each is beyond[0])
            link, at = f"closure variable {owner.__code__.co_freevars[cell]}", at + 3
        elif type(target) is dict and beyond and (name := _attribute_holding(owner, beyond[0])):
            link, at = f".{name}", at + 2  # the dict between them is the owner's namespace
        else:
            link, at = _link(owner, target), at + 1
        steps.append(f"{link} ({type_name(type(chain[at]))})")
    return steps
