"""Groups a tree's processes by what they run, and keeps a bounded sample of those that end."""

import itertools
import re
import statistics
from collections import Counter

from ..judge.thresholds import Workers
from ..judge.tree.overlay import length_of
from ..model.axis import counts_for_itself
from ..model.launch import Family, Launch
from ..model.recording import Recording
from .process import Member

_MOST_FAMILIES = 256
MOST_KEPT = 3 * Workers.MOST_TOGETHER


class Families:
    """Fills in the launch's families."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._numbers: dict[tuple[tuple[str, ...], bool, str | None], int] = {}
        self._unused_numbers = itertools.count()
        # For each process, its last recording and any from just before it wound down.
        self._ended: list[list[Recording]] = []

    def of(self, member: Member) -> Family:
        """Return its family, and put that one's number in its recording."""
        # Workers' command lines differ in their numbers, of descriptors or of their own.
        words = tuple(re.sub(r"\d+", "", word) for word in member.process.journal.command)
        key = words, member.is_forked, member.counted_by
        if self._numbers.get(key) not in self._launch.families:
            self._numbers[key] = next(self._unused_numbers)
            is_worker = member.is_forked or member.is_python or counts_for_itself(member.counted_by)
            self._launch.families[self._numbers[key]] = Family(member.recording.name, is_worker)
        member.recording.family = self._numbers[key]
        return self._launch.families[member.recording.family]

    def _lengths(self, family: int) -> list[int]:
        return [length_of(each[0]) for each in self._ended if each[0].family == family]

    def retire(self, member: Member) -> Recording:
        """Keep what an ended process recorded, if it is worth reading. Return its recording."""
        self.of(member).ended_count += 1
        lengths = self._lengths(number := member.recording.family)
        is_full = len(lengths) >= Workers.MOST_TOGETHER
        if is_full and member.iterations <= Workers.ELDER_FACTOR * statistics.median(lengths):
            return member.recording
        self._ended.append(recordings := member.recordings_at_exit())
        if is_full or len(self._ended) > MOST_KEPT:
            sizes = Counter(each[0].family for each in self._ended)

            def worth(at: int) -> tuple[bool, int, int]:
                last = self._ended[at][0]
                return is_full and last.family != number, -sizes[last.family], length_of(last)

            del self._ended[min(range(len(self._ended)), key=worth)]
        return recordings[0]

    def forget_oldest(self) -> None:
        """A build or a script may run any number of commands. Those still alive join anew."""
        families, too_brief = self._launch.families, self._launch.too_brief
        if (excess := len(families) - _MOST_FAMILIES) > 0:
            kept = {each[0].family for each in self._ended}
            for number in [each for each in families if each not in kept][:excess]:
                too_brief["others"] = too_brief.get("others", 0) + families.pop(number).ended_count
            self._numbers = {key: each for key, each in self._numbers.items() if each in families}

    @property
    def ended(self) -> list[Recording]:
        return [recording for each in self._ended for recording in each]
