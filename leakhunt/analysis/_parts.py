"""Takes a cause apart, since one line can call two functions that leak for reasons of their own."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import permutations

from leakhunt.analysis._causes import (
    MOST_TRAPPINGS_BYTES,
    Cause,
    holder_of,
    is_misplaced,
    is_part_of,
    lead_site,
    rate_of,
)
from leakhunt.analysis.shapes._series import stack_of
from leakhunt.analysis.shapes._suspect import Suspect
from leakhunt.record._recording import Recording

# A part that is both rare and slight shows in one run and not in the next.
_LEAST_BLOCKS = 80
_LEAST_SHARE = 0.05
# A module and one of its variables. The longer chains of one structure differ.
HOLDER_LINKS = 2
# Beyond this it is a structure's many pieces, and asking which hangs from which is slow.
_MOST_PARTS = 32


def _origin(recording: Recording, cause: Cause, member: Suspect) -> Hashable:
    """None where it cannot be told."""
    if not member.sites:
        return None
    stack = stack_of(recording, lead_site(member))
    if cause.kind != "python":
        return frozenset(frame.function for frame in stack)
    holder = holder_of(member)[:HOLDER_LINKS]
    if not (member.trend.in_steps or is_misplaced(member)):
        return holder, frozenset(frame.function for frame in stack if frame.library is None)
    # A container's own table, and recycled blocks, go with the most of what it holds.
    held = [
        each
        for each in cause.members
        if holder_of(each)[:HOLDER_LINKS] == holder
        and not (each.trend.in_steps or is_misplaced(each))
    ]
    if holder and held:
        return _origin(recording, cause, max(held, key=rate_of))
    return holder or None


def _beyond_trappings(cause: Cause) -> list[Cause]:
    """Objects that leak in step with descriptors or threads, and are too large to be theirs."""
    most_rate = MOST_TRAPPINGS_BYTES * sum(map(rate_of, cause.members))
    large = [each for each in cause.absorbed if each.kind == "python" and rate_of(each) > most_rate]
    return [Cause("python", large)] if large and cause.kind in ("fd", "thread") else []


def split_cause(recording: Recording, cause: Cause) -> list[Cause]:
    """Each of the cause's members is in one of them. Empty if it is one fault."""
    least_rate = _LEAST_SHARE * sum(map(rate_of, cause.members))
    least_blocks_per_iteration = _LEAST_BLOCKS / recording.history.iteration[-1]
    groups: dict[Hashable, list[Suspect]] = defaultdict(list)
    for member in cause.members:
        groups[_origin(recording, cause, member)].append(member)
    parts: list[Cause] = []
    crumbs = groups.pop(None, [])
    for members in sorted(groups.values(), key=lambda each: -sum(map(rate_of, each))):
        is_sure = (
            sum(map(rate_of, members)) >= least_rate
            or sum(each.blocks_per_iteration for each in members) >= least_blocks_per_iteration
        )
        if is_sure and len(parts) < _MOST_PARTS:
            parts.append(Cause(cause.kind, members))
        else:
            crumbs += members
    while pair := next(filter(is_part_of, permutations(parts, 2)), None):
        part, whole = pair
        parts.remove(part)
        whole.members += part.members
    parts = parts or [Cause(cause.kind)]
    parts[0].members += crumbs
    parts += _beyond_trappings(cause)
    return parts if len(parts) > 1 else []
