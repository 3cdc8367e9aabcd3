"""Draws parts that grow or swing, and do not leak. `generated_scenarios` gives their bounds."""

import random

from generated_parts import KIB, MIB, Pace, Part, log_uniform

_MOST_HELD_BYTES = 48 * MIB
# A cache that is far from full takes at most this many entries before the first look.
_MOST_EARLY_ENTRIES = 5000
_MOST_FILES_PER_SECOND = 200


def _far_from_full(rng: random.Random, pace: Pace, size: int) -> dict[str, Part]:
    stride = -(-pace.look // _MOST_EARLY_ENTRIES)
    capacity = round(pace.look / stride * log_uniform(rng, 3, 100))
    value = rng.choice(["bytes({})", "Record(bytearray({}))"]).format(min(size, 700))
    cache = rng.choice(["LRUCache({})", "LFUCache({})", "FIFOCache({})", "TTLCache({}, 3600)"])
    return {
        "roomy-lru-cache": Part(
            f"roomy = functools.lru_cache({capacity})(lambda key: {value})",
            f"i % {stride} or roomy(i)",
        ),
        "roomy-deque": Part(
            f"HISTORY = collections.deque(maxlen={capacity})",
            f"i % {stride} or HISTORY.append({value})",
        ),
        "roomy-cachetools": Part(
            f"import cachetools\nANSWERS = cachetools.{cache.format(capacity)}",
            f"if i % {stride} == 0: ANSWERS[i] = {value}",
        ),
    }


def look_alikes(rng: random.Random, pace: Pace) -> dict[str, Part]:
    """Draw one of each shape."""
    look = pace.look
    size = min(rng.choice([16, 24, 48, 64, 100, 200, 700, 3000]), _MOST_HELD_BYTES // (2 * look))
    capacity = rng.randint(20, look * 8 // 10)
    period = rng.randint(look // 50, look // 4)
    keys = rng.randint(10, look // 14)
    slots = round(log_uniform(rng, look / 14, min(look, pace.cap / 8)))
    late = rng.randint(look // 10, look * 9 // 10)
    large = round(log_uniform(rng, MIB, _MOST_HELD_BYTES))
    slabs = rng.randint(2, 8)
    file_bytes = rng.randint(1, 64) * KIB
    file_stride = 1 + int(1 / (pace.iteration_seconds * _MOST_FILES_PER_SECOND))
    # The queue forgets its length well within the first look.
    arrival_share = round(0.5 - max(0.01, 1.5 / look**0.5), 3)
    return _far_from_full(rng, pace, size) | {
        "native-ring": Part("", f"faults.keep_newest({size}, {capacity}, 1)"),
        "native-sawtooth": Part("", f"faults.keep_until_flush({size}, i % {period} == 0)"),
        "high-water-buffer": Part("", "faults.reserve_at_least(int(rng.lognormvariate(9, 1)))"),
        "tidy-library-thread": Part(
            "", f"i % {file_stride} or faults.allocate_on_worker({size}, 1)"
        ),
        "pool-that-stops": Part(
            "",
            f"i < {capacity} and i % {-(-capacity // slabs)} == 0"
            f" and faults.allocate({large // slabs}, 0)",
        ),
        "lru-cache": Part(
            f"cached = functools.lru_cache({capacity})(lambda key: bytes({size}) + b'%d' % key)",
            "cached(i)",
        ),
        "lru-cache-skewed": Part(
            f"skewed = functools.lru_cache({keys // 4 + 1})(lambda key: Record(key))",
            "skewed(int(rng.paretovariate(0.2)))",
        ),
        "random-eviction": Part(
            f"SLOTS = [None] * {keys}",
            f"SLOTS[rng.randrange({keys})] = bytes(rng.randint(2, {size}))",
        ),
        "fixed-table": Part(
            f"TABLE = [None] * {slots}", f"TABLE[rng.randrange({slots})] = str(i).zfill({size})"
        ),
        "cleared-when-full": Part(
            "CLEARED = {}", f"CLEARED[i] = Record(i); len(CLEARED) >= {period} and CLEARED.clear()"
        ),
        "vocabulary": Part(
            "SEEN = {}", f"SEEN.setdefault(rng.randrange({keys}), bytearray({size}))"
        ),
        "stops-taking-entries": Part(
            "FIRST = {}", f"len(FIRST) < {capacity} and FIRST.setdefault(str(i), bytes({size}))"
        ),
        "filled-beforehand": Part(
            f"POOL = collections.deque((bytes({size}) for _ in range({2 * look})), {2 * look})",
            f"POOL.append(bytes({size}))",
        ),
        "late-tables": Part(
            "TABLES = []", f"i == {late} and TABLES.extend(bytes({size}) for _ in range(3000))"
        ),
        "late-model": Part("WEIGHTS = []", f"i == {late} and WEIGHTS.append(b'w' * {large})"),
        "periodic-reload": Part(
            "MODEL = {}", f"i % {period} or MODEL.update(rows=[Record(n) for n in range(800)])"
        ),
        "recent-cycles": Part(
            "RECENT = collections.deque(maxlen=40)",
            f"node = Record(bytes({size})); node.self = node; RECENT.append(node)",
        ),
        "cyclic-garbage": Part("", f"client = Record(bytes({size * 16})); client.self = client"),
        "wandering-queue": Part(
            "QUEUE = collections.deque()",
            f"QUEUE.append(bytes({size})) if rng.random() < {arrival_share}"
            " else QUEUE and QUEUE.popleft()",
        ),
        "removed-files": Part(
            "FILES = collections.deque()",
            f"if i % {file_stride} == 0:\n"
            "    FILES.append(f'{SHM_FOLDER}/temporary-{i}')\n"
            f"    with open(FILES[-1], 'wb') as file: file.write(bytes({file_bytes}))\n"
            f"    len(FILES) > {rng.choice([0, 1, 20])} and os.remove(FILES.popleft())",
        ),
    }
