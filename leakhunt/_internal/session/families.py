"""Groups a tree's processes by what they run, and chooses the recordings that get a verdict."""

import collections
import re

from leakhunt._internal.judge.tree.roster import (
    Family,
    busiest_left_out,
    choose_recordings,
    unseen_left_out,
)
from leakhunt._internal.model.axis import counts_for_itself
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.session.process import Member

_MOST_FAMILIES = 256
_MOST_NAMES_LISTED = 12

_FamilyKey = tuple[tuple[str, ...], bool, str | None]


class Families:
    def __init__(self) -> None:
        self._families: dict[_FamilyKey, Family] = {}
        self._forgotten = 0

    def of(self, member: Member) -> Family:
        # Workers' command lines differ in their numbers, of descriptors or of their own.
        words = tuple(re.sub(r"\d+", "", word) for word in member.recording.command)
        key = words, member.is_forked, member.counted_by
        is_worker = member.is_forked or member.is_python or counts_for_itself(member.counted_by)
        return self._families.setdefault(key, Family(is_worker))

    def forget_briefest(self) -> None:
        """A build or a script may run any number of commands. Those still alive join anew."""
        while len(self._families) > _MOST_FAMILIES:
            key, family = min(
                self._families.items(),
                key=lambda item: max((each.age_seconds for each in item[1].retired), default=0),
            )
            del self._families[key]
            self._forgotten += family.retired_count

    def choose(
        self,
        root: Recording | None,
        living: list[tuple[Member, Recording]],
        unprobed: list[Recording],
        run_seconds: float,
        has_failed: bool,
    ) -> tuple[list[Recording], dict[str, int]]:
        """Those to judge, the command's own first; and how many were too brief, by name."""
        by_family: dict[int, list[Recording]] = collections.defaultdict(list)
        for member, recording in living:
            by_family[id(self.of(member))].append(recording)
        chosen: list[Recording] = []
        left_out: list[Recording] = []
        brief = collections.Counter({"others": self._forgotten})
        for family in self._families.values():
            judged, too_brief = choose_recordings(family, by_family[id(family)], run_seconds)
            chosen += judged
            left_out += too_brief
            if family.retired and not any(each.workers > 1 for each in judged):
                brief[family.retired[0].name] += family.retired_count - len(family.retired)
        chosen += unprobed
        if root and (
            has_failed or not chosen or choose_recordings(Family(False), [root], run_seconds)[0]
        ):
            chosen.insert(0, root)
        elif root:
            left_out.append(root)
        busiest = busiest_left_out(chosen, left_out)
        recalled = [busiest, *unseen_left_out(left_out, run_seconds)]
        for recording in left_out:
            if any(recording is each for each in recalled):
                chosen.append(recording)
            elif recording is not root:
                brief[recording.name] += 1
        return chosen, dict((+brief).most_common(_MOST_NAMES_LISTED))
