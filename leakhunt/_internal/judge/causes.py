"""Groups growing sites by cause, so that one fault is one finding and no byte counts twice."""

from dataclasses import dataclass, field
from itertools import permutations

from ..model.domains import CLASSES_OF, Kind, is_bytes
from ..model.recording import Recording, Site
from .shapes.series import Route, Suspect, is_recycled, route_of
from .shapes.trend import Shape
from .thresholds import Causes


@dataclass(eq=False)
class Cause:
    kind: Kind
    members: list[Suspect] = field(default_factory=list)  # their rates add up
    absorbed: list[Suspect] = field(default_factory=list)  # explained by it, and not added


def share(suspect: Suspect, count: str) -> float:
    """Return the share of the examined blocks that the named counter of an inspection covers."""
    found = suspect.inspections
    examined = sum(each.examined for each in found)
    return sum(getattr(each, count) or 0 for each in found) / examined if examined else 0.0


def is_lost(suspect: Suspect) -> bool:
    found = suspect.inspections
    was_scanned = bool(found) and all(each.pointed_at is not None for each in found)
    return (
        was_scanned
        and share(suspect, "pointed_at") < Causes.LOST_SHARE
        and not is_held_by_python(suspect)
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
        return ()
    return tuple(max(suspect.inspections, key=lambda each: each.reachable).holder)


def rate_of(suspect: Suspect) -> float:
    """Return a suspect's rate, including what its objects keep alive inside an arena."""
    found = suspect.inspections
    arena_bytes = sum(each.arena_bytes for each in found) / len(found) if found else 0.0
    return suspect.trend.rate + arena_bytes * suspect.blocks_per_iteration


def lead_site(suspect: Suspect) -> Site:
    return max(suspect.sites, key=lambda site: site.levels.live[-1])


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
    sites = {site.id for member in whole.members for site in member.sites}
    # A structure's root may be any of its members, but not a very small one.
    least_rate = Causes.LEAST_ROOT_SHARE * sum(
        each.trend.rate for each in part.members if not each.trend.in_steps
    )
    return any(
        sum(count for site, count in found.owning_sites.items() if site in sites)
        > Causes.MOST * max(found.examined, Causes.LEAST_OWNED_BLOCKS)
        for member in part.members
        if member.trend.rate >= least_rate
        for found in member.inspections
    )


class _Grouping:
    def __init__(self, recording: Recording, suspects: list[Suspect]) -> None:
        self._recording = recording
        self._suspects = suspects
        self.causes: list[Cause] = []

    def _route(self, suspect: Suspect) -> Route:
        return route_of(self._recording, lead_site(suspect)) if suspect.sites else ()

    def _library(self, site: Site) -> str | None:
        return self._recording.frames[site.stack[-1]].library if site.stack else None

    def _indexes_a_cache(self, suspect: Suspect) -> bool:
        """Say whether this is a table whose cache is full, though its next step is not due."""
        return suspect.trend.step_factor > Causes.LONG_STEP_FACTOR and any(
            other.trend.shape in (Shape.LEVELLED, Shape.SLOWING)
            and other.trend.until * Causes.TABLE_LAG_FACTOR > suspect.trend.until
            and sum(sum(site.survivors.weight) for site in other.sites) >= Causes.LEAST_CACHE_BLOCKS
            and _nested(self._route(suspect), self._route(other))
            and not any(
                third.trend.shape == Shape.GROWING
                and not third.trend.in_steps
                and self._route(third) == self._route(suspect)
                for third in self._suspects
            )
            for other in self._suspects
        )

    def _comes_with(self, suspect: Suspect, resource: Suspect) -> bool:
        """Say whether this memory only accompanies leaked threads or descriptors."""
        if not suspect.sites or not resource.sites:
            return False
        if resource.kind == "thread":
            leaked = {each for site in resource.sites for each in site.thread_ids}
            makers = [each for site in suspect.sites for each in site.thread_ids]
            if sum(each in leaked for each in makers) > Causes.MOST * len(makers):
                return True
        if not _nested(self._route(suspect), self._route(resource)):
            return False
        births, resource_births = _births(suspect), _births(resource)
        # Sampling thins a fast leak of the resource, so its births are then not all known.
        is_thinned = any(max(site.survivors.weight, default=1) > 1 for site in resource.sites)
        together = is_thinned or len(births & resource_births) > Causes.MOST * len(births)
        per_resource_bytes = suspect.trend.rate / resource.trend.rate
        return together and (
            suspect.kind == "python" or per_resource_bytes < Causes.MOST_COMPANION_BYTES
        )

    def _belongs_to_python(self, suspect: Suspect, cause: Cause) -> bool:
        holder, route = holder_of(suspect), self._route(suspect)
        for member in cause.members:
            if _nested(holder, holder_of(member)):
                return True
            if is_misplaced(suspect) and is_lost(suspect) and is_lost(member):
                return True
            if route and route == self._route(member):
                if suspect.kind == "python" or holder:
                    return True
                # The native side of extension objects: it is pointed at, and grows in step.
                wraps = any("." in name for each in member.inspections for name in each.types)
                if wraps and not is_lost(suspect):
                    return True
        return False

    def _is_arena_of(self, suspect: Suspect, cause: Cause) -> bool:
        arenas = {
            number
            for member in cause.members
            for each in member.inspections
            for number in each.arena_sites
        }
        if any(site.id in arenas for site in suspect.sites):
            return True
        # The arena's own bookkeeping doubles along with it.
        libraries = {self._library(site) for site in self._recording.sites if site.id in arenas}
        return suspect.trend.in_steps and self._library(lead_site(suspect)) in libraries - {None}

    def _accompanies(self, suspect: Suspect, cause: Cause) -> bool:
        if any(self._comes_with(suspect, member) for member in cause.members):
            return True
        if holder := holder_of(suspect):
            return any(_nested(holder, holder_of(each)) for each in cause.absorbed)
        # When a recycled block was made says nothing, so only its line and its rate can speak.
        return is_recycled(suspect.sites) and any(
            suspect.blocks_per_iteration < Causes.MOST_COMPANION_OBJECTS * member.trend.rate
            and (is_misplaced(suspect) or _nested(self._route(suspect), self._route(member)))
            for member in cause.members
        )

    def _explains(self, cause: Cause, suspect: Suspect) -> bool:
        if not is_bytes(cause.kind):
            is_other = suspect.kind not in (cause.kind, "thread")
            return is_other and self._accompanies(suspect, cause)
        if cause.kind != "python" or not suspect.sites:
            return False
        is_slight = rate_of(suspect) < Causes.SIDE_EFFECT_SHARE * sum(map(rate_of, cause.members))
        is_stray = suspect.kind == "python" and not holder_of(suspect) and not is_lost(suspect)
        return (is_slight and is_stray) or self._is_arena_of(suspect, cause)

    def _adds_to(self, cause: Cause, suspect: Suspect, kind: Kind) -> bool:
        if cause.kind == "python" and suspect.sites and is_bytes(suspect.kind):
            return self._belongs_to_python(suspect, cause)
        return cause.kind == kind and self._route(cause.members[0]) == self._route(suspect)

    def _place(self, suspect: Suspect) -> None:
        kind = "python" if holder_of(suspect) else suspect.kind
        if cause := next((each for each in self.causes if self._explains(each, suspect)), None):
            cause.absorbed.append(suspect)
        elif cause := next(
            (each for each in self.causes if self._adds_to(each, suspect, kind)), None
        ):
            cause.members.append(suspect)
        else:
            self.causes.append(Cause(kind, [suspect]))

    def group(self) -> list[Cause]:
        order = ["thread", "fd", "python", *CLASSES_OF]

        def placing_order(suspect: Suspect) -> tuple[int, bool, bool, float]:
            """Order holders first and arenas last, so that each finds what explains it."""
            kind = order.index(suspect.kind)
            return kind, is_recycled(suspect.sites), suspect.trend.in_steps, -rate_of(suspect)

        for suspect in sorted(self._suspects, key=placing_order):
            if suspect.trend.shape == Shape.GROWING and not self._indexes_a_cache(suspect):
                self._place(suspect)
        while pair := next(filter(is_part_of, permutations(self.causes, 2)), None):
            part, whole = pair
            self.causes.remove(part)
            whole.absorbed += part.absorbed
            for member in part.members:
                (whole.absorbed if self._explains(whole, member) else whole.members).append(member)
        return self.causes


def find_causes(recording: Recording, suspects: list[Suspect]) -> list[Cause]:
    return _Grouping(recording, suspects).group()
