"""Has a scenario's agent run the inputs that the search for a trigger chooses."""

import contextlib
import time
from collections.abc import Sequence

from ..agent.channel import END_OF_TRIALS, trial_name
from ..agent.messages import Tried
from ..judge.triggers.trials import SearchEndedError
from ..launch.tree import Tree
from ..model.traffic import Sent
from ..session.process import Member
from ..sources.probe.process import send_file

_POLL_SECONDS = 0.002
_LAST_ITERATION_SECONDS = 5.0
_ERROR_REPLY = "an error reply"


class AgentSender:
    """Its iterations run one at a time, however many threads the soak had."""

    def __init__(self, tree: Tree, root: Member) -> None:
        self.is_under_way = False  # once the trials are over, this says that it died or hangs
        self._tree, self._root = tree, root
        self._begun_count = 0

    def begin_trial(self, inputs: Sequence[int], concurrency: int, rest_seconds: float) -> None:
        try:
            send_file(self._tree.mailbox, trial_name(self._begun_count), inputs)
        except OSError:
            raise SearchEndedError("had no room for its files") from None
        self._begun_count += 1
        self.is_under_way = True

    def await_trial(self, seconds: float) -> list[Sent] | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for message in self._root.take_messages():
                if isinstance(message, Tried):
                    self.is_under_way = False
                    if message.rows is None:
                        raise SearchEndedError("ended when the scenario raised")
                    return [
                        Sent(number, began_ns, ended_ns, _ERROR_REPLY if has_failed else None)
                        for number, began_ns, ended_ns, has_failed in message.rows
                    ]
            if self._tree.has_exited:
                raise SearchEndedError("ended when the process died")
            time.sleep(_POLL_SECONDS)
        return None

    def end_trials(self) -> None:
        if self.is_under_way:
            with contextlib.suppress(OSError, SearchEndedError):
                send_file(self._tree.mailbox, END_OF_TRIALS, None)
                self.await_trial(_LAST_ITERATION_SECONDS)
