"""Tells whether a cache's entries refer to one another, so that evicting one may free nothing."""

import types
from collections import deque
from collections.abc import Mapping, Set

from .budget import Budget
from .referents import Referents

_WALKS = 16
# A chain of this many objects has some sampled entries in it, if one entry in 100 was sampled.
_MOST_OBJECTS_PER_WALK = 1000
# An entry may well refer to its own key, or to one other. A chain leads on.
_LEAST_ENTRIES_MET = 3
# These lead to the whole program.
_SHARED = (type, types.ModuleType, types.FunctionType)


def are_linked(
    entries: Mapping[int, object], shut: Set[int], referents: Referents, budget: Budget
) -> bool:
    """Walk from some of the sampled entries, by address, and never through a cache in `shut`."""

    def leads_on(kind: type) -> bool:
        return not issubclass(kind, _SHARED) and referents.sizer_for(kind) is not None

    seen = set(shut)
    starts = [each for each in entries.values() if leads_on(type(each))]
    for start in starts[:: -1 - len(starts) // _WALKS]:
        seen.add(id(start))
        waiting, met = deque([start]), 0
        for _ in range(_MOST_OBJECTS_PER_WALK):
            if not waiting:
                break
            budget.check()
            for found in next(referents.chunks(waiting.popleft(), spares_shared=False), []):
                if id(found) not in seen and leads_on(type(found)):
                    seen.add(id(found))
                    waiting.append(found)
                    met += id(found) in entries and type(found) is type(start)
            if met >= _LEAST_ENTRIES_MET:
                return True
    return False
