"""Makes seeded scenarios with known answers. Each has look-alikes, and an even seed's also leaks.

Iterations take from 50 µs to 200 ms, log-uniformly, and spend most of that asleep. Periods and
capacities are scaled to the first look of a run at the default length.

No tool can tell a leak from what fills steadily past that look with no stated bound. So the
look-alikes keep to these bounds, in iterations before the first look:

- What fills steadily or in steps, with no stated bound, is full by 80% of them.
- What happens once happens by 90% of them, and what repeats has a period of at most 25%.
- A table that fills at random has at most one slot for each, and for every 8 before the cap. It is
  slowing at the first look, and all but full by the cap.
- Only an lru_cache, a deque or a cache of cachetools, which state their bounds, fill for longer.
"""

import random
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from generated_leaks import LEAKS, leak_when
from generated_look_alikes import look_alikes
from generated_parts import LEAK_MARK, LOOK_ITERATIONS, LOOK_SECONDS, Leak, Pace, Part, log_uniform

ALLOCATORS = ("system", "jemalloc", "mimalloc", "tcmalloc")
_STEP_SECONDS = (50e-6, 0.2)
_LEAST_THREADED_SECONDS = 500e-6  # any faster, switching threads would take much of a core
# A server cannot make up for lost time on busy cores. At this pace, its first look is due by its
# count of requests, so a delay does not make its look-alikes unfair.
_LEAST_SERVED_SECONDS = LOOK_SECONDS / LOOK_ITERATIONS

# The tally is a mapped file, so that counting allocates nothing and outlives a killed process.
_PROLOGUE = """\
import collections, ctypes, functools, json, mmap, os, random, sys, threading, time
faults = ctypes.CDLL(os.environ["FAULT_LIBRARY"])
SHM_FOLDER = os.environ["SHM_FOLDER"]
ITERATION_SECONDS = float(os.environ.get("ITERATION_SECONDS", {seconds!r}))
ITERATIONS, LOOK_ITERATIONS, STRIKES, EARLY_STRIKES = range(4)
with open(os.path.splitext(__file__)[0] + ".tally", "w+b") as file:
    file.truncate(32)
    TALLY = memoryview(mmap.mmap(file.fileno(), 32)).cast("q")
LOCK, IN_FLIGHT, rng = threading.Lock(), [], random.Random({seed})
began = due = 0.0
class Record:
    def __init__(self, number):
        self.number = number
def strike():
    TALLY[STRIKES] += 1
    TALLY[EARLY_STRIKES] += not TALLY[LOOK_ITERATIONS]
    return True
def wait(i):
    global began, due
    now = time.monotonic()
    if not began:
        began = due = now
    TALLY[ITERATIONS] = i + 1
    if not TALLY[LOOK_ITERATIONS] and i >= {look_iterations} and now - began >= {look_seconds}:
        TALLY[LOOK_ITERATIONS] = i
    # Brief sleeps overshoot, so they are saved up. Up to half a second of delay is made good.
    due = max(due, now - 0.5) + ITERATION_SECONDS
    IN_FLIGHT.append(None)
    if due - now > 0.001:
        time.sleep(due - now)
    crowd = len(IN_FLIGHT)
    IN_FLIGHT.pop()
    return crowd
def work(i):
    words = [f"w{{rng.randrange(500)}}" for _ in range(rng.randrange({words}))]
    faults.churn({words}, 1)
    return repr({{"words": words, "pair": (i, i / 3)}})
"""

_STEP = """\
def step(state, i):
    crowd = wait(i)
    with LOCK:
        work(i)
"""

_SERVER = """\
if __name__ == "__main__":
    import http.client, http.server
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            step(request, TALLY[ITERATIONS])
            self.send_response(500 if request.get("fails") else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()
        def log_message(self, *arguments):
            pass
    server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
"""

_OWN_LOAD = """\
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for _ in range({requests}):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("POST", "/", "{{}}")
        connection.getresponse().read()
        connection.close()
    time.sleep({idle_seconds:.1f})
"""


@dataclass(frozen=True)
class _Setting:
    """How a scenario is driven, and the leak that only this way of driving it shows."""

    pace: Pace
    leak: Part
    epilogue: str = ""
    inputs: list[dict[str, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Generated:
    seed: int
    source: str
    pace: Pace
    allocator: str
    shapes: list[str]  # the leak's is first
    parameters: str  # the leak's statement, or else those of the look-alikes
    leak: Leak | None
    leak_lines: list[int]  # a finding may name any; there are none if no Python line leaks
    is_command: bool  # it is a server, whose argument is its port
    inputs: list[dict[str, int]]  # the bodies to send; a server with none sends its own


def _threads(rng: random.Random, step_seconds: float) -> _Setting:
    threads = rng.choice([8, 16, 64])
    pace = Pace(max(step_seconds / threads, _LEAST_THREADED_SECONDS), threads)
    return _Setting(pace, leak_when(rng, pace, f"crowd > {threads * 3 // 4}", None))


def _with_truth(part: Part, **truth: Any) -> Part:
    assert part.leak
    return replace(part, leak=replace(part.leak, **truth))


def _late_inputs(rng: random.Random, step_seconds: float) -> _Setting:
    pace = Pace(max(step_seconds, _LEAST_SERVED_SECONDS))
    lines = rng.randint(pace.look // 2, min(3 * pace.look, pace.cap // 3))
    leaking = round(lines * rng.uniform(0.05, 0.25))
    leak = leak_when(rng, pace, f"state['line'] > {lines - leaking}", lines / leaking)
    return _Setting(
        pace,
        _with_truth(leak, has_rate=False, is_in_inputs=True),
        _SERVER + "    server.serve_forever()\n",
        [{"line": line + 1} for line in range(lines)],
    )


def _failing_requests(rng: random.Random, step_seconds: float) -> _Setting:
    pace = Pace(max(step_seconds, _LEAST_SERVED_SECONDS))
    lines = int(pace.look / log_uniform(rng, 2, 50))
    failing = rng.randrange(1, lines)
    return _Setting(
        pace,
        _with_truth(leak_when(rng, pace, "state['fails']", lines), is_in_inputs=True),
        _SERVER + "    server.serve_forever()\n",
        [{"fails": int(line == failing)} for line in range(lines)],
    )


def _idle_at_end(rng: random.Random, step_seconds: float) -> _Setting:
    pace = Pace(max(step_seconds, _LEAST_SERVED_SECONDS))
    # The run cannot be extended, so its load outlasts what the look-alikes do by a wide margin.
    requests = min(4 * pace.look, pace.cap * 2 // 3)
    idle_seconds = requests * pace.iteration_seconds * rng.uniform(0.2, 0.5)
    return _Setting(
        pace,
        _with_truth(leak_when(rng, pace, "True", 1), has_rate=False),
        _SERVER + _OWN_LOAD.format(requests=requests, idle_seconds=idle_seconds),
    )


# Each way of driving a scenario other than a plain loop, with its percentage of the seeds.
_SETTINGS: dict[str, tuple[Callable[[random.Random, float], _Setting], int]] = {
    "threads": (_threads, 5),
    "late-inputs": (_late_inputs, 3),
    "failing-requests": (_failing_requests, 3),
    "idle-at-end": (_idle_at_end, 3),
}
SHAPES = (*LEAKS, *_SETTINGS, *look_alikes(random.Random(0), Pace(0.1)))


def _draw_setting(rng: random.Random, step_seconds: float) -> tuple[str, _Setting]:
    if rng.randrange(100) < sum(share for _, share in _SETTINGS.values()):
        (shape,) = rng.choices(list(_SETTINGS), [share for _, share in _SETTINGS.values()])
        return shape, _SETTINGS[shape][0](rng, step_seconds)
    (shape,) = rng.choices(list(LEAKS), [weight for _, weight in LEAKS.values()])
    return shape, _Setting(Pace(step_seconds), LEAKS[shape][0](rng, Pace(step_seconds)))


def _source(seed: int, setting: _Setting, parts: list[Part]) -> str:
    seconds = setting.pace.iteration_seconds
    prologue = _PROLOGUE.format(
        seed=seed,
        seconds=seconds,
        look_iterations=LOOK_ITERATIONS,
        look_seconds=LOOK_SECONDS,
        words=min(24, 1 + int(seconds / 50e-6)),
    )
    definitions = "".join(f"{part.definitions}\n" for part in parts if part.definitions)
    statements = textwrap.indent("".join(f"{part.statement}\n" for part in parts), " " * 8)
    return prologue + definitions + _STEP + statements + setting.epilogue


def generate(seed: int, step_seconds: float | None = None) -> Generated:
    rng, leaks = random.Random(seed), seed % 2 == 0
    drawn_seconds = float(f"{log_uniform(rng, *_STEP_SECONDS):.3g}")
    shape, setting = _draw_setting(rng, step_seconds or drawn_seconds)
    names = rng.sample(list(look_alikes(rng, setting.pace)), rng.randint(0 if leaks else 1, 3))
    # Each is drawn with parameters of its own.
    harmless = [look_alikes(rng, setting.pace)[name] for name in names]
    parts = harmless + [setting.leak] * leaks
    rng.shuffle(parts)
    source = _source(seed, setting, parts)
    shown = "; ".join(
        f"{p.definitions} {p.statement}" for p in ([setting.leak] if leaks else parts)
    )
    return Generated(
        seed=seed,
        source=source,
        pace=setting.pace,
        allocator=ALLOCATORS[seed // 2 % len(ALLOCATORS)],
        shapes=[shape] * (leaks or shape in _SETTINGS) + names,
        parameters=textwrap.shorten(shown.replace(LEAK_MARK, ""), 300),
        leak=setting.leak.leak if leaks else None,
        leak_lines=[at for at, line in enumerate(source.splitlines(), 1) if LEAK_MARK in line],
        is_command=bool(setting.epilogue),
        inputs=setting.inputs,
    )
