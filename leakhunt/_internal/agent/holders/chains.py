"""Puts a chain of references into words, without CPython's plumbing and without private keys."""

import contextlib
import reprlib
import types
from collections.abc import Callable
from typing import Any

from ..type_names import type_name
from .budget import OutOfBudgetError
from .object_graph import Chain
from .referents import CONTAINERS, Referents


def _placeholder(key: object) -> str:
    return f"<{type_name(type(key))}>"


class ChainWriter:
    """`is_written` says whether a key is a constant of the code. With None, all keys are kept."""

    def __init__(
        self, referents: Referents, is_written: Callable[[object, Chain], bool] | None
    ) -> None:
        self._referents = referents
        self._is_written = is_written
        self._keys: dict[tuple[int, int], list[object]] = {}

    def _key_of(self, mapping: Any, target: object) -> list[object]:
        """Many sites share a holder, and a large dict is slow to search."""
        pair = id(mapping), id(target)
        if pair not in self._keys:
            self._keys[pair] = []
            with contextlib.suppress(OutOfBudgetError):
                self._keys[pair] = self._referents.key_of(mapping, target)
        return self._keys[pair]

    def _name(self, key: object, chain: Chain) -> str:
        if type(key) is str and (not self._is_written or self._is_written(key, chain)):
            return key
        return _placeholder(key)

    def _subscript(self, key: object, chain: Chain) -> str:
        if self._is_written and not self._is_written(key, chain):
            return f"[{_placeholder(key)}]"
        return f"[{reprlib.repr(key)}]" if type(key) is str or type(key) is int else "[...]"

    def _root(self, chain: Chain) -> str:
        variables, module_name, code = chain.namespace
        keys = self._key_of(variables, chain.objects[0])
        if module_name:
            if chain.objects[0] is variables or not keys:
                return f"the globals of {module_name}"
            return f"{module_name}.{self._name(keys[0], chain)}"
        if not code:
            return str(keys[0])
        if not keys:
            return f"a local in {code.co_name}()"
        return f"{self._local(keys[0], code, chain)} in {code.co_name}()"

    def _local(self, key: object, code: types.CodeType, chain: Chain) -> str:
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
        return key if type(key) is str and key in names else self._name(key, chain)

    def _attribute(self, owner: Any, target: object, chain: Chain) -> str | None:
        """Read storage directly: a property or `__getattr__` could run any code."""
        for kind in type(owner).__mro__:
            for name, member in list(vars(kind).items()):
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError, TypeError):
                        if member.__get__(owner) is target:
                            return str(name)
        try:
            attributes = object.__getattribute__(owner, "__dict__")
        except (AttributeError, TypeError):
            return None
        if type(attributes) is types.MappingProxyType:  # a class's
            (attributes,) = self._referents.first_few(attributes)
        keys = self._key_of(attributes, target) if issubclass(type(attributes), dict) else []
        return self._name(keys[0], chain) if keys else None

    def _link(self, owner: Any, target: object, chain: Chain) -> str:
        kind = type(owner)
        if issubclass(kind, dict) and (keys := self._key_of(owner, target)):
            return self._subscript(keys[0], chain)
        if kind is list or kind is tuple:
            index = self._referents.index_of(owner, target)
            return "[...]" if index is None else f"[{index}]"
        if name := self._attribute(owner, target, chain):
            return f".{name}"
        if kind is types.GeneratorType or kind is types.CoroutineType:
            frame = owner.gi_frame if kind is types.GeneratorType else owner.cr_frame
            for key, value in list(frame.f_locals.items()) if frame else []:
                if value is target:
                    return f"local {self._local(key, frame.f_code, chain)}"
        return "[...]" if issubclass(kind, CONTAINERS) else "holds"

    def describe(self, chain: Chain) -> list[str]:
        """Return steps such as `app.CACHE (Cache)` and `.entries (dict)`."""
        objects = chain.objects
        steps = [f"{self._root(chain)} ({type_name(type(objects[0]))})"]
        at = 0
        while at + 1 < len(objects):
            owner, (target, *beyond) = objects[at], objects[at + 1 :]
            is_closure = type(owner) is types.FunctionType and target is owner.__closure__
            if is_closure and len(beyond) > 1:
                cell = next(index for index, each in enumerate(target) if each is beyond[0])
                link, at = f"closure variable {owner.__code__.co_freevars[cell]}", at + 3
            elif (
                type(target) is dict
                and beyond
                and (name := self._attribute(owner, beyond[0], chain))
            ):
                link, at = f".{name}", at + 2  # the dict between them is the owner's namespace
            else:
                link, at = self._link(owner, target, chain), at + 1
            steps.append(f"{link} ({type_name(type(objects[at]))})")
        return steps
