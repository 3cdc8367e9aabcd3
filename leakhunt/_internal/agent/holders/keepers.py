"""Lists the objects that may keep native memory, whose pointers the supervisor then follows."""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from ..messages import Entries
from ..type_names import type_name
from ..unpatched import real
from .budget import Budget
from .object_graph import Chain, Namespace
from .referents import Referents

_HEAP_TYPE = 1 << 9
_PLAIN_PACKAGES = ("collections", "datetime", "functools", "types", "typing", "weakref")
_MOST_ENTRY_OBJECTS = 8000
_LONGEST_LISTING_NS = 2_000_000_000
_MOST_LONE_OBJECTS = 1000
_MOST_VISITED = 20_000
_DEEPEST_LONE_OBJECT = 4
# What has more in it than this is data, and not the program's long-lived parts.
_MOST_REFERENTS = 200


def may_keep_native(kind: type) -> bool:
    """Say whether it is other than Python's own values and containers."""
    package, dot, _ = type_name(kind).partition(".")
    # A class from Rust often claims to be one of the built-in types, but those are all static.
    is_built_in = not (dot or kind.__flags__ & _HEAP_TYPE or package == "PyCapsule")
    return not (is_built_in or package in _PLAIN_PACKAGES)


def extent_of(found: object) -> tuple[int, int]:
    return id(found), type(found).__basicsize__


def followed_bytes(kinds: Iterable[type], budget: Budget) -> list[tuple[int, int]]:
    """Return each type's address, and how much of an instance may point into native memory."""
    found = []
    for kind in kinds:
        budget.check()
        is_followed = may_keep_native(kind) and not issubclass(kind, type)
        found.append((id(kind), kind.__basicsize__ * is_followed))
    return found


def _referents_of(referents: Referents, owner: object, spares_shared: bool) -> Iterator[object]:
    if referents.sizer_for(type(owner)) and not issubclass(type(owner), type | type(sys)):
        for chunk in referents.chunks(owner, spares_shared):
            yield from chunk


def list_entries(
    container: object, depth: int, kinds: Collection[type], referents: Referents, budget: Budget
) -> Entries | None:
    """List the newest objects of these types under a container. None if that takes too long."""
    wanted = set(map(id, kinds))
    newest: deque[tuple[int, int]] = deque(maxlen=_MOST_ENTRY_OBJECTS)
    count, end_ns = 0, real.monotonic_ns() + _LONGEST_LISTING_NS
    pending = [_referents_of(referents, container, budget.is_much_shared)]
    end = object()
    while pending:
        if (found := next(pending[-1], end)) is end:
            pending.pop()
            continue
        if id(type(found)) in wanted:
            newest.append(extent_of(found))
            count += 1
        if len(pending) < depth:
            budget.check()
            pending.append(_referents_of(referents, found, budget.is_much_shared))
        if real.monotonic_ns() > end_ns:
            return None
    objects = list(dict.fromkeys(reversed(newest)))
    return Entries(objects, round(count * len(objects) / len(newest))) if objects else None


def find_lone_objects(
    namespaces: Iterable[Namespace], referents: Referents, budget: Budget, shut: Iterable[int]
) -> list[Chain]:
    """Return the chains to the objects that are closest to the user's own variables.

    `shut` has the addresses of containers that are not to be entered.
    """
    queue = deque(Chain(each, [each.variables]) for each in namespaces)
    seen = {*shut, *(id(each.objects[0]) for each in queue)}
    found: list[Chain] = []
    while queue and len(found) < _MOST_LONE_OBJECTS and len(seen) < _MOST_VISITED:
        budget.check()
        namespace, objects = queue.popleft()
        inner = _referents_of(referents, objects[-1], budget.is_much_shared)
        # A function leads to its module's globals, and those of the user's are roots anyway.
        for each in islice(inner, _MOST_REFERENTS if len(objects) > 1 else _MOST_VISITED):
            if id(each) in seen or type(each) is type(extent_of):
                continue
            seen.add(id(each))
            if may_keep_native(type(each)) and not issubclass(type(each), type):
                found.append(Chain(namespace, [*objects[1:], each]))
            if len(objects) < _DEEPEST_LONE_OBJECT:
                queue.append(Chain(namespace, [*objects, each]))
    return found
