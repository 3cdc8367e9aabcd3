"""Draws leaks whose kind, line and rate are known. Each calls `strike()` as it loses something."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from generated_parts import KIB, LEAK_MARK, MIB, PAGE_BYTES, Leak, Pace, Part, log_uniform

_MOST_LOST_BYTES = 256 * MIB  # by the cap, so that many soaks can run at once
_MOST_LOST_HANDLES = 900  # by the cap, under the usual limit of 1,024 descriptors
_BLOCK_OVERHEAD_BYTES = 64  # allows for headers and rounding, in the budget alone
_BYTES_HEADER_BYTES = 33
_POINTER_BYTES = 8
_SCATTERED_LINES = 30

Maker = Callable[[random.Random, Pace], Part]


def _size(rng: random.Random) -> int:
    return rng.choice([8, 16, 24, 48, 64, 100, 200, 700, 3000, 20000])


def _least_period(pace: Pace, cost_bytes: float) -> int:
    """Return the fewest iterations between strikes that keep a leak within the budget."""
    return math.ceil(pace.cap * (cost_bytes + _BLOCK_OVERHEAD_BYTES) / _MOST_LOST_BYTES)


def _evenly(rng: random.Random, period: int) -> str:
    return f"i % {period} == {rng.randrange(period)}"


def _randomly(_rng: random.Random, period: int) -> str:
    return f"rng.random() < 1 / {period}"


def _often(rng: random.Random, pace: Pace, least_period: int) -> tuple[str, int]:
    """Return a condition that strikes, and its period at the end of the run."""
    period = max(least_period, rng.choice([1, 1, 1, 3, 10, 40, pace.look // 100]))
    condition = rng.choice([_evenly, _randomly])(rng, period)
    if period <= pace.look // 200 and rng.random() < 0.25:
        condition += f" and i > {rng.randint(pace.look // 5, pace.look * 7 // 10)}"
    return f"{condition} and strike()", period


def _when(condition: str, statement: str) -> str:
    return f"if {condition}:\n    {statement}{LEAK_MARK}"


def _frequent(rng: random.Random, pace: Pace) -> dict[str, Part]:
    """Draw one of each leak that is a single statement, and strikes often."""
    size = _size(rng)
    small, pages_bytes = min(size, 700) + 8, rng.choice([1, 2, 16]) * PAGE_BYTES
    object_bytes = size + _BYTES_HEADER_BYTES
    handle_cost_bytes = _MOST_LOST_BYTES / _MOST_LOST_HANDLES

    def part(
        kind: str,
        amount: float,
        statement: str,
        definitions: str = "",
        overhead: float = 0,
        cost_bytes: float = 0,
    ) -> Part:
        when, period = _often(rng, pace, _least_period(pace, cost_bytes or amount + overhead))
        statement = statement.format(when=when) if "{when}" in statement else _when(when, statement)
        return Part(definitions, statement, Leak(kind, amount, period, overhead))

    return {
        "malloc": part("native", size, f"faults.allocate({size}, 0)"),
        "new": part("native", size, f"faults.allocate_with_new({size}, 0)"),
        "aligned-new": part(
            "native", size, f"faults.allocate_aligned({size}, 0)", cost_bytes=size + 128
        ),
        "untouched": part("native", size * 8, f"faults.allocate_untouched({size * 8}, 0)"),
        "mixed-sizes": part("native", size, f"faults.allocate(rng.randint(1, {2 * size - 1}), 0)"),
        "many-stacks": part(
            "native", size, f"faults.allocate_recursively({size}, 0, rng.randrange(256), 8)"
        ),
        "cpp-map": part("native", 72 + 81, "faults.register_name(i, 0)"),
        # A library's own thread has no Python line to mark.
        "library-thread": part(
            "native", size, f"if {{when}}: faults.allocate_on_worker({size}, 0)"
        ),
        "error-path": part("native", size, f"faults.allocate({size}, not ({{when}})){LEAK_MARK}"),
        "doubling-vector": part(
            "native", small, f"faults.append_to_log({small}, 0)", cost_bytes=2 * small
        ),
        "mapping": part("mmap", 8192, "faults.map_pages(8192, 0)"),
        "descriptor": part("fd", 1, "faults.open_descriptor(0)", cost_bytes=handle_cost_bytes),
        "thread": part(
            "thread",
            1,
            "threading.Thread(target=NEVER.wait, daemon=True).start()",
            "NEVER = threading.Event()",
            cost_bytes=handle_cost_bytes,
        ),
        "list": part(
            "python", object_bytes + _POINTER_BYTES, f"KEPT.append(bytes({size}))", "KEPT = []", 1
        ),
        # An entry has a key of 28 to 32 bytes, and 30 to 60 in a table that doubles.
        "dict": part("python", object_bytes + 58, f"KEPT[i] = bytes({size})", "KEPT = {}", 34),
        "missing-decref": part(
            "python", object_bytes, f"ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytes({size})))"
        ),
        "bytearray": part(
            "python", small, f"LOG.extend(bytes({small}))", "LOG = bytearray()", small / 8
        ),
        "shm-files": part(
            "shm",
            pages_bytes,
            f"with open(SHM_FOLDER + '/%d' % i, 'wb') as file: file.write(bytes({pages_bytes}))",
        ),
    }


def _one_frequent(shape: str, rng: random.Random, pace: Pace) -> Part:
    return _frequent(rng, pace)[shape]


def _rare_period(rng: random.Random, pace: Pace) -> int:
    """Strike 2 to 12 times before the first look or, for one leak in four, more rarely still."""
    strikes = log_uniform(rng, 0.2, 2) if rng.random() < 0.25 else log_uniform(rng, 2, 12)
    return int(pace.look / strikes)


def _large_loss(rng: random.Random, pace: Pace, period: int) -> tuple[str, Leak]:
    most_bytes = min(16 * MIB, _MOST_LOST_BYTES * period / pace.cap)
    size = round(log_uniform(rng, 64 * KIB, most_bytes) / PAGE_BYTES) * PAGE_BYTES
    object_bytes = size + _BYTES_HEADER_BYTES + _POINTER_BYTES
    return rng.choice(
        [
            (f"faults.allocate({size}, 0)", Leak("native", size, period)),
            (f"faults.map_pages({size}, 0)", Leak("mmap", size, period)),
            (f"KEPT.append(b'x' * {size})", Leak("python", object_bytes, period)),
        ]
    )


def _rare(trigger: Callable[[random.Random, int], str], rng: random.Random, pace: Pace) -> Part:
    period = _rare_period(rng, pace)
    statement, leak = _large_loss(rng, pace, period)
    return Part("KEPT = []", _when(f"{trigger(rng, period)} and strike()", statement), leak)


def _rare_by_clock(rng: random.Random, pace: Pace) -> Part:
    period = _rare_period(rng, pace)
    statement, leak = _large_loss(rng, pace, period)
    return Part(
        "KEPT = []\n"
        "def refresh():\n"
        f"    while not time.sleep({period * pace.iteration_seconds:.4f}) and strike():\n"
        f"        {statement}{LEAK_MARK}",
        "i or threading.Thread(target=refresh, daemon=True).start()",
        replace(leak, is_by_clock=True),
    )


def _rare_error(rng: random.Random, pace: Pace) -> Part:
    """Lose a small block when a request fails, on a line whose other blocks are all freed."""
    size, period = max(100, _size(rng)), int(pace.look / log_uniform(rng, 2, 40))
    fails = rng.choice([_evenly, _randomly])(rng, period)
    return Part(
        "",
        "try:\n"
        f"    error = json.loads('{{' if {fails} else '0')\n"
        "except ValueError:\n"
        "    error = strike()\n"
        f"faults.allocate({size}, not error){LEAK_MARK}",
        Leak("native", size, period),
    )


def _fill_bytes(rng: random.Random, pace: Pace) -> int:
    """Choose what each iteration adds to something that may come to be twice as large as needed."""
    return min(max(64, _size(rng)), _MOST_LOST_BYTES // (2 * pace.cap))


def _first_capacity(rng: random.Random, pace: Pace, size: int) -> int:
    """Choose a capacity that doubles two to five times before the first look."""
    return int(pace.look / log_uniform(rng, 3.1, 30)) * size


def _pool(factor: int, rng: random.Random, pace: Pace) -> Part:
    size, is_mapped = _fill_bytes(rng, pace), rng.random() < 0.5
    kind = "mmap" if is_mapped else "native"
    if factor == 1:
        period = int(pace.look / log_uniform(rng, 2.05, 12))
        slab_bytes, leak = period * size, Leak(kind, period * size, period, PAGE_BYTES * is_mapped)
    else:
        slab_bytes, leak = _first_capacity(rng, pace, size), Leak(kind, size, 1)
    call = f"faults.take_from_pool({size}, {slab_bytes}, {factor}, {is_mapped}, 0)"
    return Part("", f"{call} and strike(){LEAK_MARK}", leak)


def _doubling_buffer(rng: random.Random, pace: Pace) -> Part:
    size = _fill_bytes(rng, pace)
    return Part(
        f"BUFFER = [bytearray({_first_capacity(rng, pace, size)})]",
        _when(f"i * {size} > len(BUFFER[0]) and strike()", "BUFFER[0] = BUFFER[0] * 2"),
        Leak("python", size, 1),
    )


def _scattered(rng: random.Random, pace: Pace) -> Part:
    sizes = [round(log_uniform(rng, 8, 2000)) for _ in range(_SCATTERED_LINES)]
    amount = sum(sizes) / len(sizes) + _BYTES_HEADER_BYTES + _POINTER_BYTES
    when, period = _often(rng, pace, _least_period(pace, amount))
    lines = [f"if {when}:", f"    case = rng.randrange({len(sizes)})"] + [
        f"    if case == {case}: KEPT.append(bytes(rng.randint(2, {2 * size - 2}))){LEAK_MARK}"
        for case, size in enumerate(sizes)
    ]
    return Part("KEPT = []", "\n".join(lines), Leak("python", amount, period, 1))


def _long_tailed_memo(rng: random.Random, pace: Pace) -> Part:
    exponent = round(rng.uniform(0.2, 0.7), 2)
    most_keys = 2 * pace.cap ** (1 / (1 + exponent))
    size = min(_size(rng), int(_MOST_LOST_BYTES / most_keys) - 2 * _BLOCK_OVERHEAD_BYTES)
    return Part(
        "MEMO = {}",
        f"key = int(rng.paretovariate({exponent})){LEAK_MARK}\n"
        + _when("key not in MEMO and strike()", f"MEMO[key] = bytes({size})"),
        Leak("python", size + _BYTES_HEADER_BYTES, None, has_rate=False, may_be_inconclusive=True),
    )


def leak_when(rng: random.Random, pace: Pace, condition: str, period: float | None) -> Part:
    """Draw a plain leak that strikes on a condition which holds once in `period` iterations."""
    most_bytes = int(_MOST_LOST_BYTES * (period or 1) / pace.cap) - _BLOCK_OVERHEAD_BYTES
    size = min(max(64, _size(rng)), most_bytes)
    object_bytes = size + _BYTES_HEADER_BYTES + _POINTER_BYTES
    statement, leak = rng.choice(
        [
            (f"faults.allocate({size}, 0)", Leak("native", size, period)),
            (f"KEPT.append(bytes({size}))", Leak("python", object_bytes, period, 1)),
        ]
    )
    return Part("KEPT = []", _when(f"{condition} and strike()", statement), leak)


# Each shape of leak in a plain loop, with its weight in the draw.
LEAKS: dict[str, tuple[Maker, int]] = {
    **{shape: (partial(_one_frequent, shape), 1) for shape in _frequent(random.Random(0), Pace(1))},
    "rare-even": (partial(_rare, _evenly), 3),
    "rare-random": (partial(_rare, _randomly), 3),
    "rare-by-clock": (_rare_by_clock, 3),
    "rare-error": (_rare_error, 2),
    "stepping-pool": (partial(_pool, 1), 2),
    "doubling-pool": (partial(_pool, 2), 1),
    "doubling-buffer": (_doubling_buffer, 1),
    "scattered": (_scattered, 2),
    "long-tailed-memo": (_long_tailed_memo, 1),
}
