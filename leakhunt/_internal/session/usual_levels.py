"""Remembers the level that each stack stayed within, in any process of a monitored service."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from ..judge.shapes.series import stack_of
from ..model.recording import Recording, Site
from .verdicts import Judged

_MOST_STACKS = 1000
# These rules have seen that the blocks go in time.
_RULES_OF_RELEASE = ("uncollected", "traffic")


def _key_of(recording: Recording, site: Site) -> Hashable:
    return site.kind, tuple((it.function, it.file, it.line) for it in stack_of(recording, site))


class UsualLevels:
    def __init__(self) -> None:
        self._levels: dict[Hashable, dict[int, int]] = {}  # by stack, and then by pid

    def learn(self, spans: Sequence[Judged]) -> None:
        """Take in one process's spans. Only the last and longest tells a level from a pause."""
        recording, run = spans[-1]
        released = [
            each
            for each in run.undecided
            if any(it.rule in _RULES_OF_RELEASE for it in each.opinions[:1])
        ]
        bounded = {site for each in (*run.levelled, *released) for site in each.sites}
        for site in recording.sites:
            if site.id in bounded and site.stack:
                self._note(_key_of(recording, site), recording.pid, max(site.levels.live))
        for recording, run in spans:
            leaking = {site for each in run.findings for site in each.sites}
            for site in (each for each in recording.sites if each.id in leaking):
                self._levels.pop(_key_of(recording, site), None)

    def _note(self, key: Hashable, pid: int, level: int) -> None:
        """Keep the first two processes, so that the level cannot creep up from one to the next."""
        levels = self._levels.pop(key, {})
        if pid in levels or len(levels) < 2:
            levels[pid] = max(level, levels.get(pid, 0))
        self._levels[key] = levels
        if len(self._levels) > _MOST_STACKS:
            del self._levels[next(iter(self._levels))]

    def added_to(self, recording: Recording) -> Recording:
        def with_level(site: Site) -> Site:
            levels = self._levels.get(_key_of(recording, site), {})
            others = [level for pid, level in levels.items() if pid != recording.pid]
            return replace(site, usual_level=max(others)) if others else site

        if not self._levels:
            return recording
        return replace(recording, sites=list(map(with_level, recording.sites)))
