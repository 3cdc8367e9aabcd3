"""A Flask service with all that a monitor must not take for a leak.

Sessions expire, requests leave garbage, and the model is loaded again now and then. While the file
that LEAK_SWITCH names exists, it also leaks 1 MiB a minute.
"""

import collections
import os
import threading
import time

import flask

SESSION_SECONDS = 45
RELOAD_SECONDS = 420
LEAKED_BYTES, LEAKS_PER_SECOND = 1748, 10

app = flask.Flask(__name__)
model: list[bytes] = []
sessions: collections.deque[tuple[float, bytes]] = collections.deque()
audit_trail: list[bytes] = []


class Trace:
    """It refers to itself, and lives for long enough to grow old."""

    def __init__(self) -> None:
        self.itself, self.buffer = self, bytearray(600)


recent_traces: collections.deque[Trace] = collections.deque(maxlen=1500)


def reload_model() -> None:
    while True:
        layers = []
        for number in range(200):
            layers.append(bytes([number]) * (100 << 10))
            time.sleep(0.05)
        model[:] = layers
        time.sleep(RELOAD_SECONDS)


def leak_when_told() -> None:
    while True:
        time.sleep(1 / LEAKS_PER_SECOND)
        if os.path.exists(os.environ["LEAK_SWITCH"]):
            audit_trail.append(os.urandom(LEAKED_BYTES))


@app.post("/embed")
def embed() -> str:
    sessions.append((now := time.monotonic(), os.urandom(4000)))
    while sessions[0][0] < now - SESSION_SECONDS:
        sessions.popleft()
    recent_traces.append(Trace())
    return str(sum(len(layer) for layer in model))


for chore in (reload_model, leak_when_told):
    threading.Thread(target=chore, daemon=True).start()
