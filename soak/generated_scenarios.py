"""Seeded scenarios with known answers: a busy pipeline, look-alikes, and perhaps one leak.

Caches fill within the first half of the run, and a leak strikes at least 40 times in its second
half. Outside those bounds no tool could tell the two apart.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

_PROLOGUE = """\
import collections, ctypes, functools, json, os, random, threading
import numpy as np
faults = ctypes.CDLL(os.environ["FAULT_LIBRARY"])
rng = random.Random({seed})
class Record:
    def __init__(self, number):
        self.number = number
def work(i):
    words = [f"w{{rng.randrange(500)}}" for _ in range(rng.randint(4, 24))]
    scores = np.array([len(word) for word in words], dtype=np.float32)
    faults.churn(20, 1)
    return json.dumps({{"words": words, "top": float(scores.max()), "pair": (i, i / 3)}})
"""


@dataclass(frozen=True)
class Part:
    name: str
    definitions: str
    statement: str
    kind: str | None = None  # of the leak
    rate: float = 0.0  # the bytes asked for, on average, in CPython 3.11 or later


@dataclass(frozen=True)
class Generated:
    source: str
    iterations: int
    look_alikes: list[str]
    leak: Part | None
    leak_line: int | None


def _look_alikes(rng: random.Random, length: int) -> list[Part]:
    size = rng.choice([16, 24, 48, 64, 100, 200, 700, 3000])
    capacity = rng.randint(20, length * 45 // 100)
    period = rng.randint(20, length // 4)
    keys = rng.randint(10, length // 14)
    late = rng.randint(length // 10, length * 9 // 10)
    return [
        Part("native ring", "", f"faults.keep_newest({size}, {capacity}, 1)"),
        Part("native sawtooth", "", f"faults.keep_until_flush({size}, i % {period} == 0)"),
        Part("high-water buffer", "", "faults.reserve_at_least(int(rng.lognormvariate(9, 1)))"),
        Part("library thread", "", f"faults.allocate_on_worker({size}, 1)"),
        Part(
            "LRU cache",
            f"cached = functools.lru_cache({capacity})(lambda key: bytes({size}) + b'%d' % key)",
            "cached(i)",
        ),
        Part(
            "LRU cache, skewed keys",
            f"skewed = functools.lru_cache({keys // 4 + 1})(lambda key: Record(key))",
            "skewed(int(rng.paretovariate(0.2)))",
        ),
        Part(
            "random eviction",
            f"SLOTS = [None] * {keys}",
            f"SLOTS[rng.randrange({keys})] = bytes(rng.randint(2, {size}))",
        ),
        Part(
            "cache cleared when full",
            "CLEARED = {}",
            f"CLEARED[i] = Record(i); len(CLEARED) >= {period} and CLEARED.clear()",
        ),
        Part(
            "vocabulary", "SEEN = {}", f"SEEN.setdefault(rng.randrange({keys}), bytearray({size}))"
        ),
        Part(
            "cache that stops taking entries",
            "FIRST = {}",
            f"len(FIRST) < {capacity} and FIRST.setdefault(str(i), bytes({size}))",
        ),
        Part(
            "pool filled beforehand",
            f"POOL = collections.deque((bytes({size}) for _ in range({2 * length})), {2 * length})",
            f"POOL.append(bytes({size}))",
        ),
        Part(
            "late initialisation",
            "TABLES = []",
            f"i == {late} and TABLES.extend(bytes({size}) for _ in range(3000))",
        ),
        Part(
            "periodic reload",
            "MODEL = {}",
            f"i % {period + 200} or MODEL.update(rows=[Record(n) for n in range(800)])",
        ),
        Part(
            "cycles",
            "RECENT = collections.deque(maxlen=40)",
            f"node = Record(bytes({size})); node.self = node; RECENT.append(node)",
        ),
        Part(
            "wandering queue",
            "QUEUE = collections.deque()",
            f"QUEUE.append(bytes({size})) if rng.random() < 0.49 else QUEUE and QUEUE.popleft()",
        ),
    ]


def _trigger(rng: random.Random, length: int, least_period: int = 1) -> tuple[str, float]:
    """A condition under which the leak strikes, and how often it holds at the end of the run."""
    period = max(least_period, rng.choice([1, 1, 1, 3, 10, 40, length // 100]))
    condition = rng.choice([f"i % {period} == 0", f"rng.random() < 1 / {period}"])
    if period <= 10 and rng.random() < 0.25:
        condition += f" and i > {rng.randint(length // 5, length * 7 // 10)}"
    return condition, 1 / period


def _leak(rng: random.Random, length: int) -> Part:
    size = rng.choice([8, 16, 24, 48, 64, 100, 200, 700, 3000, 20000])
    when, often = _trigger(rng, length)
    rarely, seldom = _trigger(rng, length, least_period=40)
    small = min(size, 700) + 8

    def native(name: str, call: str, each: float = size) -> Part:
        return Part(name, "", f"if {when}: faults.{call}", "native", each * often)

    def python(name: str, definitions: str, statement: str, each: float) -> Part:
        return Part(name, definitions, f"if {when}: {statement}", "python", each * often)

    makers: list[Callable[[], Part]] = [
        lambda: native("malloc", f"allocate({size}, 0)"),
        lambda: native("new", f"allocate_with_new({size}, 0)"),
        lambda: native("aligned new", f"allocate_aligned({size}, 0)"),
        lambda: native("untouched", f"allocate_untouched({size * 8}, 0)", size * 8),
        lambda: native("mixed sizes", f"allocate(rng.randint(1, {2 * size - 1}), 0)"),
        lambda: native("many stacks", f"allocate_recursively({size}, 0, rng.randrange(256), 8)"),
        lambda: native("C++ map", "register_name(i, 0)", 72 + 81),
        lambda: Part(
            "library thread",
            "",
            f"faults.allocate_on_worker({size}, not ({when}))",
            "native",
            size * often,
        ),
        lambda: Part(
            "error path", "", f"faults.allocate({size}, not ({when}))", "native", size * often
        ),
        lambda: Part("doubling buffer", "", f"faults.append_to_log({small}, 0)", "native", small),
        lambda: Part(
            "mapping", "", f"if {rarely}: faults.map_pages(8192, 0)", "mmap", 8192 * seldom
        ),
        lambda: Part("descriptor", "", f"if {rarely}: faults.open_descriptor(0)", "fd", seldom),
        lambda: Part(
            "thread",
            "NEVER = threading.Event()",
            f"if {rarely}: threading.Thread(target=NEVER.wait, daemon=True).start()",
            "thread",
            seldom,
        ),
        lambda: python("list of bytes", "KEPT = []", f"KEPT.append(bytes({size}))", size + 33 + 8),
        lambda: python(
            "missing decref",
            "",
            f"ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytes({size})))",
            size + 33,
        ),
        lambda: Part(
            "growing bytearray", "LOG = bytearray()", f"LOG.extend(bytes({small}))", "python", small
        ),
    ]
    return rng.choice(makers)()


def generate(seed: int, with_leak: bool) -> Generated:
    rng = random.Random(f"{seed} {with_leak}")
    length = rng.choice([6000, 12000, 20000])
    leak = _leak(rng, length) if with_leak else None
    # Each is drawn with parameters of its own.
    count = len(_look_alikes(rng, length))
    parts = [_look_alikes(rng, length)[at] for at in rng.sample(range(count), rng.randint(0, 3))]
    statements = [*parts, *([leak] if leak else [])]
    rng.shuffle(statements)
    lines = _PROLOGUE.format(seed=seed).splitlines()
    lines += [part.definitions for part in statements if part.definitions]
    lines += ["def step(state, i):", "    work(i)"]
    leak_line = len(lines) + 1 + statements.index(leak) if leak else None
    lines += [f"    {part.statement}" for part in statements]
    return Generated(
        "\n".join(lines) + "\n", length, [part.name for part in parts], leak, leak_line
    )
