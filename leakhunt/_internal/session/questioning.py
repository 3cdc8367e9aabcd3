"""Has several processes search for holders at once, within the room that their tree has left."""

import time
from collections.abc import Callable

from ..agent.messages import Message
from ..pacing import Pace
from ..sources import procfs
from .limits import LEAST_ROOM_BYTES, MARGIN_BYTES
from .process import Member

_POLL_SECONDS = 0.01
_INSPECTION_SECONDS = 90.0
# While searches run, reading the tree's memory may take one part in this many of a core.
_ROOM_COST_RATIO = 10
_LEAST_ROOM_INTERVAL_SECONDS = 0.05


class Questioner:
    def __init__(self, room_bytes: Callable[[int], int], is_hurried: Callable[[], bool]) -> None:
        """Take a function that says how much the tree of a given pid may still grow."""
        self._room_bytes = room_bytes
        self._is_hurried = is_hurried

    def wait_for(
        self, members: list[Member], is_busy: Callable[[Member], bool], seconds: float
    ) -> None:
        """Wait until none that lives is busy."""
        deadline = time.monotonic() + seconds
        while (members := list(filter(is_busy, members))) and time.monotonic() < deadline:
            if self._is_hurried():
                return
            time.sleep(_POLL_SECONDS)
            members = [it for it in members if procfs.memory_status(it.process.pid).get("VmRSS")]

    def _start_searches(self, members: list[Member]) -> None:
        """Share the room among the searches. If it is short, the first get it."""
        scanned = [(member, member.scan()) for member in members]
        asked = [(member, inquiry) for member, inquiry in scanned if inquiry]
        # Each search may overshoot, and the room allows for only one doing so.
        total_bytes = self._room_bytes(asked[0][0].process.pid) + MARGIN_BYTES if asked else 0
        count = min(len(asked), total_bytes // (LEAST_ROOM_BYTES + MARGIN_BYTES))
        for number, (member, inquiry) in enumerate(asked):
            member.ask(inquiry, total_bytes // count - MARGIN_BYTES if number < count else 0)

    def question(
        self, members: list[Member], on_message: Callable[[Message], None] = lambda _: None
    ) -> None:
        pace = Pace(_LEAST_ROOM_INTERVAL_SECONDS, _ROOM_COST_RATIO)

        def is_answering(member: Member) -> bool:
            was_answering = member.is_answering
            if was_answering and pace.is_due:
                # A search sees only its own process, and the others may be growing too.
                with pace.working():
                    for each in [] if self._room_bytes(member.process.pid) else members:
                        each.call_off()
            for message in member.take_messages():
                on_message(message)
            return was_answering

        for member in members:
            member.read()  # each as of its last checkpoint, before any is scanned
        self._start_searches(members)
        self.wait_for(members, is_answering, _INSPECTION_SECONDS)
        for member in members:
            is_answering(member)  # it may answer and be gone between two looks at it
            member.end_inquiry()
