"""Groups growing sites by cause, so that one fault is one finding and no byte counts twice."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import permutations

from ..model.domains import CLASSES_OF, DOMAINS, Kind, is_bytes
from ..model.recording import Keeper, Recording, Site
from .shapes.series import Suspect, is_recycled, largest_of, may_be_recycled
from .shapes.trend import Shape
from .shm_names import are_open_on
from .thresholds import Causes


@dataclass(eq=False)
class Cause:
    kind: Kind
    members: list[Suspect] = field(default_factory=list)  # their rates add up
    absorbed: list[Suspect] = field(default_factory=list)  # explained by it, and not added

    @property
    def rate(self) -> float:
        return sum(map(rate_of, self.members))

    @property
    def sites(self) -> list[Site]:
        return [site for member in self.members for site in member.sites]


def share(suspect: Suspect, count: str) -> float:
    """Return the share of the examined blocks that the named counter of an inspection covers."""
    found = suspect.inspections
    examined = sum(each.examined for each in found)
    return sum(getattr(each, count) or 0 for each in found) / examined if examined else 0.0


def keeper_of(suspect: Suspect) -> Keeper | None:
    """Return what keeps most of its native blocks. It has no holder if nothing was found to."""
    known = [(site.keeper, sum(site.levels.live[-1:])) for site in suspect.sites if site.keeper]
    if not known:
        return None
    kept_bytes = sum(keeper.share * live for keeper, live in known)
    if kept_bytes <= Causes.KEPT_SHARE * sum(live for _, live in known):
        return Keeper()
    return max(known, key=lambda each: each[0].share * each[1])[0]


def lone_keeper_of(suspect: Suspect) -> tuple[str, ...]:
    """Return the chain to the one long-lived object inside which it grows, if there is one."""
    keeper = keeper_of(suspect)
    return tuple(keeper.holder) if keeper and keeper.is_lone and not holder_of(suspect) else ()


def _may_have_holder(cause: Cause) -> bool:
    """Lost objects are not followed, and nor are those inside one long-lived object."""
    return cause.kind == "python" and not any(
        is_lost(each) or lone_keeper_of(each) for each in cause.members
    )


def _is_out_of_reach(suspect: Suspect, cause: Cause) -> bool:
    """Say whether the objects in the cause's holder were followed, and do not keep these blocks."""
    was_followed = suspect.kind != "python" and keeper_of(suspect) is not None
    # Causes are still being gathered, so a holder may be yet to come. A lone keeper rules that out.
    has_holder = any(map(holder_of, cause.members))
    is_other = has_holder or (_may_have_holder(cause) and not lone_keeper_of(suspect))
    return was_followed and is_other and not holder_of(suspect)


def is_lost(suspect: Suspect) -> bool:
    found = suspect.inspections
    was_scanned = bool(found) and all(each.pointed_at is not None for each in found)
    return (
        was_scanned
        and share(suspect, "pointed_at") < Causes.LOST_SHARE
        and not (holder_of(suspect) or lone_keeper_of(suspect))
    )


def is_held_by_python(suspect: Suspect) -> bool:
    if share(suspect, "reachable") < Causes.MOST:
        return False
    if suspect.kind == "python":
        return True
    # One long-lived object whose native side grows is a native leak. Many objects are Python's
    # doing, and so is an array, which grows only because Python code replaces it.
    is_many = share(suspect, "owners") > Causes.LEAST_OWNERS_SHARE
    return suspect.is_array or (is_many and not suspect.trend.in_steps)


def holder_of(suspect: Suspect) -> tuple[str, ...]:
    if not is_held_by_python(suspect):
        keeper = keeper_of(suspect)
        return tuple(keeper.holder) if keeper and not keeper.is_lone else ()
    return tuple(max(suspect.inspections, key=lambda each: each.reachable).holder)


def rate_of(suspect: Suspect) -> float:
    """Return a suspect's rate, including what its objects keep alive inside an arena."""
    found = suspect.inspections
    arena_bytes = sum(each.arena_bytes for each in found) / len(found) if found else 0.0
    return suspect.trend.rate + arena_bytes * suspect.blocks_per_iteration


def is_misplaced(suspect: Suspect) -> bool:
    """Say whether its blocks came from a free list, so that its stack may be the wrong one."""
    return is_recycled(suspect.sites) and not any(
        each.retraced_stack for each in suspect.inspections
    )


def _births(suspect: Suspect) -> set[int]:
    return {at for site in suspect.sites for at in site.survivors.iteration}


def _nested(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    shorter = min(len(one), len(other))
    return shorter > 0 and one[:shorter] == other[:shorter]


def is_part_of(pair: tuple[Cause, Cause]) -> bool:
    """Say whether the second cause's blocks point at the first's, so that one fix mends both."""
    part, whole = pair
    if "thread" in (part.kind, whole.kind) or "fd" in (part.kind, whole.kind):
        return False
    if part.kind == "python" and (whole.kind != "python" or any(map(holder_of, part.members))):
        return False
    sites = {site.id for site in whole.sites}
    # A structure's root may be any of its members, but not a very small one.
    least_rate = Causes.LEAST_ROOT_SHARE * sum(
        each.trend.rate for each in part.members if not each.trend.in_steps
    )
    is_pointed_at = any(
        sum(count for site, count in found.owning_sites.items() if site in sites)
        > Causes.MOST * max(found.examined, Causes.LEAST_OWNED_BLOCKS)
        for member in part.members
        if member.trend.rate >= least_rate
        for found in member.inspections
    )
    unreached = (rate_of(each) for each in part.members if _is_out_of_reach(each, whole))
    return is_pointed_at and sum(unreached) <= Causes.KEPT_SHARE * part.rate


def _is_bookkeeping(pair: tuple[Cause, Cause]) -> bool:
    """Say whether the first is only what a binding notes of each object that the second keeps."""
    part, whole = pair
    return (
        (part.kind, whole.kind) == ("native", "python")
        and part.rate < Causes.BOOKKEEPING_SHARE * whole.rate
        and any(map(holder_of, whole.members))
        and not any(map(is_lost, part.members))
        and {each.route for each in part.members} <= {each.route for each in whole.members}
    )


def _is_table(suspect: Suspect) -> bool:
    """Say whether this is a buffer that is replaced by a larger one now and then."""
    is_one_block = sum(len(site.survivors.weight) for site in suspect.sites) == 1
    is_waiting = is_one_block and bool(suspect.trend.quiet_from)
    return is_waiting or suspect.trend.step_factor > Causes.LONG_STEP_FACTOR


def indexes_a_cache(suspect: Suspect, suspects: list[Suspect]) -> bool:
    """Say whether this is a table whose cache is full, though its next step is not due."""
    if not _is_table(suspect):
        return False
    growing = [each for each in suspects if each.trend.shape == Shape.GROWING]
    is_filling = any(each.route == suspect.route and not each.trend.in_steps for each in growing)
    return not is_filling and any(
        other.trend.shape in (Shape.LEVELLED, Shape.SLOWING)
        and other.trend.until * Causes.TABLE_LAG_FACTOR > suspect.trend.until
        and sum(sum(site.survivors.weight) for site in other.sites) >= Causes.LEAST_CACHE_BLOCKS
        and _nested(suspect.route, other.route)
        for other in suspects
    )


def _is_born_with(suspect: Suspect, resource: Suspect) -> bool:
    births, resource_births = _births(suspect), _births(resource)
    # Sampling thins a fast leak of the resource, so its births are then not all known.
    is_thinned = any(max(site.survivors.weight, default=1) > 1 for site in resource.sites)
    return is_thinned or len(births & resource_births) > Causes.MOST * len(births)


def _is_slight_for_each(suspect: Suspect, resource: Suspect) -> bool:
    return suspect.trend.rate < Causes.MOST_COMPANION_BYTES * resource.trend.rate


def _comes_with(suspect: Suspect, resource: Suspect) -> bool:
    """Say whether this memory only accompanies leaked threads or descriptors."""
    if not suspect.sites or not resource.sites:
        return False
    if resource.kind == "thread":
        leaked = {each for site in resource.sites for each in site.thread_ids}
        makers = [each for site in suspect.sites for each in site.thread_ids]
        if sum(each in leaked for each in makers) > Causes.MOST * len(makers):
            return True
    if not _nested(suspect.route, resource.route):
        return False
    return _is_born_with(suspect, resource) and (
        suspect.kind == "python" or _is_slight_for_each(suspect, resource)
    )


def _belongs_to_python(suspect: Suspect, cause: Cause) -> bool:
    holder, route = holder_of(suspect), suspect.route
    if _is_out_of_reach(suspect, cause):
        return False
    for member in cause.members:
        if _nested(holder, holder_of(member)) or _nested(*map(lone_keeper_of, (suspect, member))):
            return True
        if is_misplaced(suspect) and is_lost(suspect) and is_lost(member):
            return True
        if route and route == member.route:
            # The native side of extension objects: it is pointed at, and grows in step.
            wraps = any("." in name for each in member.inspections for name in each.types)
            if suspect.kind == "python" or holder or (wraps and not is_lost(suspect)):
                return True
    return False


def _is_arena_of(recording: Recording, suspect: Suspect, cause: Cause) -> bool:
    def library_of(site: Site) -> str | None:
        return recording.frames[site.stack[-1]].library if site.stack else None

    arenas = {site for each in cause.members for it in each.inspections for site in it.arena_sites}
    if any(site.id in arenas for site in suspect.sites):
        return True
    if not (arenas and suspect.trend.in_steps):
        return False
    # The arena's own bookkeeping doubles along with it.
    libraries = {library_of(site) for site in recording.sites if site.id in arenas} - {None}
    return library_of(largest_of(suspect.sites)) in libraries


def _accompanies(suspect: Suspect, cause: Cause) -> bool:
    if any(_comes_with(suspect, member) for member in cause.members):
        return True
    if holder := holder_of(suspect):
        return any(_nested(holder, holder_of(each)) for each in cause.absorbed)
    # A recycled block's age means nothing. A few of them can look like steps, with no rate of
    # blocks, and of more only the line and the rate are compared.
    if suspect.trend.in_steps and suspect.sites and all(map(may_be_recycled, suspect.sites)):
        return not is_lost(suspect)
    return is_recycled(suspect.sites) and any(
        suspect.blocks_per_iteration < Causes.MOST_COMPANION_OBJECTS * member.trend.rate
        and (is_misplaced(suspect) or _nested(suspect.route, member.route))
        for member in cause.members
    )


def _holds_shm(suspect: Suspect, cause: Cause) -> bool:
    """Say whether these are the descriptors, mappings or small wrappers of leaked shared memory."""
    if not suspect.sites or suspect.kind in ("shm", "thread"):
        return False
    if suspect.kind in ("fd", "mmap"):
        return are_open_on(suspect.sites, cause.sites) and any(
            _is_born_with(suspect, member) for member in cause.members
        )
    objects = sum(member.blocks_per_iteration for member in cause.members)
    # What is absorbed is in no rate, so it must be slight beside what is.
    if rate_of(suspect) >= min(Causes.MOST_COMPANION_BYTES * objects, cause.rate):
        return False
    handles = [each for each in cause.absorbed if each.kind in ("fd", "mmap")]
    holder = holder_of(suspect)
    return (
        any(_nested(holder, holder_of(each)) for each in cause.absorbed)
        or any(_nested(suspect.route, each.route) for each in handles)
        or (bool(handles) and is_misplaced(suspect))
    )


def _explains(recording: Recording, cause: Cause, suspect: Suspect) -> bool:
    if cause.kind == "shm":
        return _holds_shm(suspect, cause)
    if not is_bytes(cause.kind):
        is_other = suspect.kind not in (cause.kind, "thread")
        return is_other and _accompanies(suspect, cause)
    if cause.kind != "python" or not suspect.sites:
        return False
    is_slight = rate_of(suspect) < Causes.SIDE_EFFECT_SHARE * cause.rate
    is_stray = suspect.kind == "python" and not holder_of(suspect) and not is_lost(suspect)
    return (is_slight and is_stray) or _is_arena_of(recording, suspect, cause)


def _adds_to(cause: Cause, suspect: Suspect, kind: Kind) -> bool:
    if cause.kind == "python" and suspect.sites and is_bytes(suspect.kind):
        return _belongs_to_python(suspect, cause)
    if DOMAINS[kind].is_managed:
        # An entry and its value come from different lines, and a buffer's wrapper from its own.
        is_wrapper = cause.kind in ("native", "mmap") and rate_of(suspect) < cause.rate
        return cause.kind == kind or (is_wrapper and cause.members[0].route == suspect.route)
    is_together = _nested(*map(lone_keeper_of, (suspect, cause.members[0])))
    return cause.kind == kind and (cause.members[0].route == suspect.route or is_together)


def _placing_order(suspect: Suspect, shared: list[Site]) -> tuple[int, bool, bool, float]:
    """Order holders first and arenas last, so that each finds what explains it."""
    is_handle = suspect.kind == "mmap" and are_open_on(suspect.sites, shared)
    kind = ["shm", "thread", "fd", "python", *CLASSES_OF].index("fd" if is_handle else suspect.kind)
    return kind, is_recycled(suspect.sites), suspect.trend.in_steps, -rate_of(suspect)


def _is_undecided(suspect: Suspect) -> bool:
    return Shape.LEVELLED < suspect.trend.shape < Shape.GROWING


def reasons_to_doubt(suspects: list[Suspect]) -> dict[Suspect, str]:
    """Return the steady growth that proves nothing, as a part of something that is undecided."""
    unsure = list(filter(_is_undecided, suspects))
    sure = [each for each in suspects if each.trend.shape == Shape.GROWING]
    undecided_lead: dict[tuple[str, ...], float] = defaultdict(float)  # by holder
    for each in unsure:
        # Steps of its table, or of an arena that it borrows from, say nothing of its entries.
        if not (_is_table(each) or each.trend.quiet_from):
            undecided_lead[holder_of(each)] += each.live[-1]
    for each in sure:
        undecided_lead[holder_of(each)] -= each.live[-1]
    pools = [each for each in unsure if not is_bytes(each.kind) and each.route]
    reasons = {}
    for each in sure:
        on_its_line = (it for it in pools if it.route == each.route)
        if holder_of(each) and undecided_lead[holder_of(each)] > 0:
            reasons[each] = "Most of what its holder keeps is not growing steadily."
        elif is_bytes(each.kind) and any(_is_slight_for_each(each, it) for it in on_its_line):
            reasons[each] = "It comes with threads or descriptors, and stops if those fill a pool."
    return reasons


def _take_in(recording: Recording, cause: Cause, suspect: Suspect) -> bool:
    """Add to a leak the undecided rest of what its holder keeps, its table and its arena."""
    if suspect.sites and _is_arena_of(recording, suspect, cause):
        cause.absorbed.append(suspect)
    elif holder_of(suspect) and holder_of(suspect) in map(holder_of, cause.members):
        cause.members.append(suspect)
    elif _is_table(suspect) and any(each.route == suspect.route for each in cause.members):
        cause.absorbed.append(suspect)
    else:
        return False
    return True


def find_causes(recording: Recording, suspects: list[Suspect]) -> list[Cause]:
    causes: list[Cause] = []
    sure = [each for each in suspects if each.trend.shape == Shape.GROWING]
    doubted = reasons_to_doubt(suspects)
    shared = [site for each in suspects if each.kind == "shm" for site in each.sites]
    for suspect in sorted(sure, key=lambda each: _placing_order(each, shared)):
        if indexes_a_cache(suspect, suspects) or suspect in doubted:
            continue
        kind = "python" if holder_of(suspect) else suspect.kind
        if cause := next((each for each in causes if _explains(recording, each, suspect)), None):
            cause.absorbed.append(suspect)
        elif cause := next((each for each in causes if _adds_to(each, suspect, kind)), None):
            cause.members.append(suspect)
        else:
            causes.append(Cause(kind, [suspect]))
    while pair := next(
        (it for it in permutations(causes, 2) if is_part_of(it) or _is_bookkeeping(it)), None
    ):
        part, whole = pair
        causes.remove(part)
        whole.absorbed += part.absorbed
        for member in part.members:
            is_explained = _explains(recording, whole, member)
            (whole.absorbed if is_explained else whole.members).append(member)
    for suspect in filter(_is_undecided, suspects):
        for cause in causes:
            if _take_in(recording, cause, suspect):
                break
    return causes
