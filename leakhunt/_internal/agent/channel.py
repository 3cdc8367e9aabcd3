"""Messages to and from the supervisor, as files: a scenario may close any descriptor."""

import os
from typing import Any

from .unpatched import real

ORDERS = "orders.json"
REQUEST = "request.json"
OUTPUTS = "outputs.json"
# The supervisor writes this file to end a search for holders, when memory has run short.
CALL_OFF = "call-off.json"
# A timed process waits on named pipes, since polling would take the core from the other side.
TURNS, ANSWERS = "turns", "answers"
STAGES = (None, "setup", "step", "preprocess", "infer", "postprocess", "teardown")

_POLL_SECONDS = 0.005


def message_name(number: int) -> str:
    return f"message-{number}.json"


class Channel:
    def __init__(self, spool: str) -> None:
        self._spool = spool
        self._sent = 0
        self._pid = real.getpid()

    def end_if_forked(self) -> None:
        """A child that returns from the scenario's function has no more to do."""
        if real.getpid() != self._pid:
            os._exit(0)

    def write(self, name: str, content: object) -> None:
        path = f"{self._spool}/{name}"
        with real.open(path + ".partial", "wb") as file:
            # Not `json.dump`, which leaves reference cycles behind.
            file.write(real.dumps(content).encode())
        real.rename(path + ".partial", path)

    def send(self, subject: str, **content: object) -> None:
        self.end_if_forked()
        self.write(message_name(self._sent), {"subject": subject, **content})
        self._sent += 1

    def has(self, name: str) -> bool:
        return bool(real.access(f"{self._spool}/{name}", os.F_OK))

    def receive(self, name: str) -> Any:
        """Waits without a deadline: the kernel ends this process if the supervisor dies."""
        while not self.has(name):
            real.sleep(_POLL_SECONDS)
        with real.open(f"{self._spool}/{name}", "rb") as file:
            return real.loads(file.read())
