"""Messages to and from the supervisor, as files: a scenario may close any descriptor."""

import os
import signal
from typing import Any

from .messages import Message
from .unpatched import real

ORDERS = "orders.json"
REQUEST = "request.json"
OUTPUTS = "outputs.json"
# The supervisor writes this file to end a search for holders, when memory has run short.
CALL_OFF = "call-off.json"
# The supervisor's reply to `MayKeep`.
KEEPERS = "keepers.json"
END_OF_TRIALS = "end-of-trials.json"
# A timed process waits on named pipes, since polling would take the core from the other side.
TURNS, ANSWERS = "turns", "answers"
STAGES = (None, "setup", "step", "preprocess", "infer", "postprocess", "teardown")

# At this signal, the agent's faulthandler prints each thread's stack.
DUMP_SIGNAL = signal.SIGRTMIN + 9
POLL_SECONDS = 0.005


def message_name(number: int) -> str:
    return f"message-{number}.json"


def trial_name(number: int) -> str:
    return f"trial-{number}.json"


class Channel:
    def __init__(self, mailbox: str) -> None:
        self._mailbox = mailbox
        self._sent = 0
        self._pid = real.getpid()
        while self.has(message_name(self._sent)):  # a program may be inspected more than once
            self._sent += 1

    def end_if_forked(self) -> None:
        """End a forked child that has returned from the scenario's function."""
        if real.getpid() != self._pid:
            os._exit(0)

    def write(self, name: str, content: object) -> None:
        path = f"{self._mailbox}/{name}"
        with real.open(path + ".partial", "wb") as file:
            # Not `json.dump`, which leaves reference cycles behind.
            file.write(real.dumps(content).encode())
        real.rename(path + ".partial", path)

    def send(self, message: Message) -> None:
        self.end_if_forked()
        self.write(message_name(self._sent), (type(message).__name__, message))
        self._sent += 1

    def has(self, name: str) -> bool:
        return bool(real.access(f"{self._mailbox}/{name}", os.F_OK))

    def receive(self, name: str) -> Any:
        """Wait without a deadline, since this process is killed if the supervisor dies."""
        while not self.has(name):
            real.sleep(POLL_SECONDS)
        with real.open(f"{self._mailbox}/{name}", "rb") as file:
            return real.loads(file.read())
