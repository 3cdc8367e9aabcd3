"""Puts a chain of references into words, without CPython's plumbing and without private keys.

Only names and keys that a programmer wrote may be stored, since a key from the program's data may
be an e-mail address or a token. Being equal to a literal is not enough: that would tell the reader
that the data held such a value.
"""

import contextlib
import gc
import re
import reprlib
import sys
import tokenize
import types
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from ..type_names import hidden_key, type_name
from ..unpatched import real
from .budget import Budget, OutOfBudgetError
from .object_graph import Chain, Namespace, file_of, globals_of, loaded_modules, running_frames
from .referents import CONTAINERS, HAS_GC, Referents

# CPython has one object for each small integer, so data cannot be told from a constant.
_LARGEST_CACHED_INTEGER = 1024
_MOST_VARIABLES = 20_000
_MOST_WRAPPINGS = 6
# Code that is made at run time, as by `namedtuple` and `make_dataclass`, may be made from data.
_GENERATED_FILES = ("<string>",)


def _is_interned(text: str) -> bool:
    """Say whether CPython interned this string, as it does names and literals, and not data."""
    copy = text.encode("utf-8", "surrogatepass").decode("utf-8", "surrogatepass")
    return sys.intern(copy) is text


def _source_has(path: str, word: str) -> bool:
    """Say whether the word is a whole name or string literal in the file. Comments do not count."""
    with (
        contextlib.suppress(OSError, ValueError, SyntaxError, tokenize.TokenError),
        real.open(path, "rb") as file,
    ):
        if not any(word.encode() in line for line in file):
            return False
        file.seek(0)
        spellings = (word, f"'{word}'", f'"{word}"')
        return any(token.string in spellings for token in tokenize.tokenize(file.readline))
    return False


def _command_has(word: str) -> bool:
    """Say whether the word is in the code that was given to `python -c`, if any was."""
    arguments = sys.orig_argv
    code_at = len(arguments) - len(sys.argv)
    is_command = sys.argv[:1] == ["-c"] and 0 <= code_at < len(arguments)
    return is_command and word in re.findall(r"\w+", arguments[code_at])


class _ModuleCode:
    """The constants and names in one module's code."""

    def __init__(self, variables: dict[Any, Any], referents: Referents, budget: Budget) -> None:
        path = file_of(variables)
        self.path = None if not path or path.endswith((".so", ".pyc")) else path
        self.constants: dict[int, object] = {}
        self._variables = variables
        self._referents = referents
        self._budget = budget
        self._seen: dict[int, object] = {}
        for frame in running_frames():
            if frame.f_globals is variables:
                self._add_constant(frame.f_code)
        self._search(list(islice(variables.values(), _MOST_VARIABLES)), 0)

    def _add_constant(self, value: Any) -> None:
        if id(value) in self.constants:
            return
        self.constants[id(value)] = value
        if type(value) is types.CodeType:
            self._budget.check()
            if self.path and value.co_filename in _GENERATED_FILES:
                return
            value = (*value.co_consts, *value.co_names, *value.co_varnames)
        if type(value) is tuple or type(value) is frozenset:
            for each in value:
                self._add_constant(each)

    def _search(self, values: list[Any], wrappings: int) -> None:
        """Find the module's functions: also in classes, and behind decorators."""
        for value in values:
            kind = type(value)
            if id(value) in self._seen or wrappings > _MOST_WRAPPINGS:
                continue
            inner: list[Any] = []
            if kind is types.FunctionType:
                if value.__globals__ is self._variables:
                    self._add_constant(value.__code__)
                inner = gc.get_referents(*value.__closure__ or ())
            elif issubclass(kind, type):
                attributes = type.__getattribute__(value, "__dict__")
                if attributes.get("__module__") is self._variables.get("__name__"):
                    inner = list(islice(attributes.values(), _MOST_VARIABLES))
            elif kind is property or kind is classmethod or callable(value):
                if kind.__flags__ & HAS_GC and not issubclass(kind, CONTAINERS):
                    inner = self._referents.first_few(value)
            else:
                continue
            self._seen[id(value)] = value
            self._budget.check()
            self._search(inner, wrappings + 1)


class WrittenNames:
    """Tells keys that a programmer wrote from data, by the code of the modules around a chain."""

    def __init__(self, own: list[Namespace], referents: Referents, budget: Budget) -> None:
        self._own = [each.variables for each in own]
        self._referents = referents
        self._budget = budget
        self._modules = loaded_modules()
        self._code: dict[int, _ModuleCode] = {}
        self._in_source: dict[tuple[str, str], bool] = {}

    def _scope(self, chain: Chain) -> list[dict[Any, Any]]:
        names = [chain.namespace.module_name]
        for each in reversed(chain.objects):
            kind = each if issubclass(type(each), type) else type(each)
            names += [getattr(base, "__module__", None) for base in kind.__mro__]
        modules = (self._modules.get(name) for name in names if type(name) is str)
        scope = [globals_of(each) for each in modules if each is not None] + self._own
        return list({id(each): each for each in scope}.values())

    def _code_of(self, scope: list[dict[Any, Any]]) -> Iterable[_ModuleCode]:
        for variables in scope:
            if id(variables) not in self._code:
                self._code[id(variables)] = _ModuleCode(variables, self._referents, self._budget)
            yield self._code[id(variables)]

    def _is_in_source(self, path: str, word: str) -> bool:
        if (path, word) not in self._in_source:
            self._budget.check()
            self._in_source[path, word] = _source_has(path, word)
        return self._in_source[path, word]

    def has(self, key: object, chain: Chain) -> bool:
        """Say whether a key or name on the chain is a constant of the code. In doubt, it is not."""
        if type(key) is not str and not (type(key) is int and abs(key) > _LARGEST_CACHED_INTEGER):
            return False
        scope = self._scope(chain)
        with contextlib.suppress(OutOfBudgetError):
            if any(id(key) in code.constants for code in self._code_of(scope)):
                return True
            # The code at the top of a module or a class is freed once it has run.
            if type(key) is str and key.isidentifier() and _is_interned(key):
                paths = (code.path for code in self._code_of(scope))
                return _command_has(key) or any(
                    self._is_in_source(path, key) for path in paths if path
                )
        return False


class ChainWriter:
    """Describes chains. `is_written` says which keys may be shown, and None allows them all."""

    def __init__(
        self, referents: Referents, is_written: Callable[[object, Chain], bool] | None
    ) -> None:
        self._referents = referents
        self._is_written = is_written
        self._keys: dict[tuple[int, int], list[object]] = {}

    def _key_of(self, mapping: Any, target: object) -> list[object]:
        """Find a target's key once, since many sites share a holder and a large dict is slow."""
        pair = id(mapping), id(target)
        if pair not in self._keys:
            self._keys[pair] = []
            with contextlib.suppress(OutOfBudgetError):
                self._keys[pair] = self._referents.key_of(mapping, target)
        return self._keys[pair]

    def _name(self, key: object, chain: Chain) -> str:
        if type(key) is str and (not self._is_written or self._is_written(key, chain)):
            return key
        return hidden_key(key)

    def _subscript(self, key: object, chain: Chain) -> str:
        if self._is_written and not self._is_written(key, chain):
            return f"[{hidden_key(key)}]"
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
        """Name the attribute that holds the target, running no property or `__getattr__`."""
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
