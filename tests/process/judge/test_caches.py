"""Caches with a stated bound and tables of fixed size are no leaks, and their look-alikes are."""

import subprocess
import sys
import textwrap
import tracemalloc

import pytest
from get_pythons import VERSIONS, link_for
from long_cases import each_allocator, long_among, long_case
from places import PROGRAMS

ITERATIONS, CAPACITY = 3000, 30_000
PRELUDE = f"""
import collections, functools, math, types
N = {CAPACITY}
def make(i):
    return b"%9d" % i * 30
def storing(cache, make=make):
    def keep(i):
        cache[f"key {{i}}"] = make(i)
    return keep
def appending(queue, make=make):
    return lambda i: queue.append(make(i))
def step(state, i):
    keep(i)
"""
TOOLS = "import cachetools, cachetools.func\n"
CACHES = {
    "lru_cache": "keep = functools.lru_cache(N)(make)",
    "a method with tuple keys": """
        class Model:
            @functools.lru_cache(N)
            def score(self, text, limit):
                return {"text": text, "scores": [limit * 0.5, limit * 0.25]}
        model = Model()
        keep = lambda i: model.score(f"text {i}", i)
    """,
    "deque": "keep = appending(collections.deque(maxlen=N))",
    "a deque of constants": "keep = appending(collections.deque(maxlen=N), bool)",
    "behind a singleton": """
        get = functools.lru_cache(1)(lambda: types.SimpleNamespace(q=collections.deque(maxlen=N)))
        keep = lambda i: get().q.append(make(i))
    """,
    "loaded beforehand": """
        queue = collections.deque(map(make, range(N // 2)), N)
        keep = appending(queue)
    """,
    "beside a short history": """
        cached, recent = functools.lru_cache(N)(make), collections.deque(maxlen=500)
        keep = lambda i: recent.append(cached(i))
    """,
    "views of arrays": """
        import numpy as np
        keep = functools.lru_cache(N)(lambda i: np.ones((2, 150))[1])
    """,
    **{
        kind: TOOLS + f"keep = storing(cachetools.{kind}Cache(N{more}))"
        for kind, more in {
            **dict.fromkeys(["LRU", "LFU", "FIFO", "RR"], ""),
            "TTL": ", 3600",
            "TLRU": ", lambda key, value, now: now + 3600",
        }.items()
    },
    "getsizeof": TOOLS + "keep = storing(cachetools.LRUCache(270 * N, getsizeof=len))",
    "cached": TOOLS + "keep = cachetools.cached(cachetools.LRUCache(N))(make)",
    "func": TOOLS + "keep = cachetools.func.ttl_cache(N)(make)",
}
LEAKS = {
    "no maxsize": "keep = functools.cache(make)",
    "no maxlen": "keep = appending(collections.deque())",
    "an infinite maxsize": TOOLS + "keep = storing(cachetools.LRUCache(math.inf))",
    "a list in one entry": """
        log_of = functools.lru_cache(N)(lambda key: [])
        keep = lambda i: (log_of(i), log_of(0).append(make(i)))
    """,
    "a list in a full cache": """
        log_of = functools.lru_cache(1)(lambda key: [])
        keep = lambda i: log_of(0).append(make(i))
    """,
    "a list in each entry": """
        log_of = functools.lru_cache(N)(lambda key: [])
        keep = lambda i: log_of(hash(str(i)) % (i // 4 + 1)).append(make(i))
    """,
    "a buffer in one entry": """
        buffer_of = functools.lru_cache(N)(lambda key: bytearray())
        keep = lambda i: buffer_of(0).extend(make(i))
    """,
    "a buffer in each entry": """
        buffer_of = functools.lru_cache(N)(lambda key: bytearray())
        keep = lambda i: buffer_of(i % 100).extend(make(i))
    """,
    "an attribute of a subclass": TOOLS
    + "cache = type('Logged', (cachetools.LRUCache,), {})(N)\ncache.log = []\n"
    + "keep = lambda i: (storing(cache)(i), cache.log.append(make(i)))",
    "a deque for each user": """
        users = collections.defaultdict(lambda: collections.deque(maxlen=1000))
        keep = lambda i: users[i // 700].append(make(i))
    """,
    "an lru_cache for each request": """
        caches = []
        keep = lambda i: (caches.append(functools.lru_cache(N)(make)), caches[-1](i))
    """,
    "a preallocated list": "slots = [None] * N\nkeep = lambda i: slots.__setitem__(i, make(i))",
    "an unbounded deque of the same size": """
        recent, every = collections.deque(maxlen=N), collections.deque()
        def keep(i):
            for _ in range(16):
                recent.append(None)
                every.append(None)
    """,
}


def scenario(source):
    return PRELUDE + textwrap.dedent(source)


def bytes_when_full(source):
    """Fill the cache here, and let it evict for long enough to enlarge its tables."""
    module = {}
    exec("import cachetools.func, numpy", {})
    tracemalloc.start()
    try:
        exec(scenario(source), module)
        for i in range(2 * CAPACITY):
            module["keep"](i)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def only_growth(run):
    assert (run.verdict, run.findings, run.undecided) == ("bounded", [], [])
    (growth,) = run.levelled
    return growth


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """The lines that load held_blocks.cpp, as `native`."""
    library = tmp_path_factory.mktemp("native") / "libheld.so"
    source = PROGRAMS / "held_blocks.cpp"
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return f"""
native = ctypes.CDLL({str(library)!r})
class Tensor(ctypes.c_void_p): pass
native.new_tensor.restype = Tensor
"""


@pytest.mark.parametrize("name", long_among(CACHES, "func", "cached", "TLRU", "RR", "FIFO"))
def test_all_parts_of_a_cache_are_one_growth_with_its_size_when_full(soak, name):
    run = soak(scenario(CACHES[name]), ITERATIONS)
    growth, *others = run.levelled
    assert (run.verdict, run.findings, run.undecided) == ("bounded", [], [])
    assert not others
    assert growth.full_amount == pytest.approx(bytes_when_full(CACHES[name]), rel=0.25)
    percent = 60 if name == "loaded beforehand" else 10
    assert growth.reason.startswith(f"is in a cache that is {percent}% full, about ")
    assert growth.holder[0].startswith("scenario.")


@pytest.mark.parametrize("name", long_among(LEAKS, "an lru_cache for each request"))
def test_what_only_looks_like_a_bounded_cache_is_a_leak(soak, name):
    assert soak(scenario(LEAKS[name]), ITERATIONS).verdict == "leak"


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
@pytest.mark.parametrize("name", [long_case("a method with tuple keys"), "deque"])
def test_caches_are_read_in_other_versions_of_python(soak, name, version):
    run = soak(scenario(CACHES[name]), ITERATIONS, python=str(link_for(version)))
    assert "10% full" in only_growth(run).reason


@pytest.mark.parametrize(
    ("keep", "rate_bytes"),
    [
        ("(cached(i), app.log.append(make(i)))", 310),
        ("app.log.append(cached(i))", 310),
        ("(cached(i), i % 10 or app.log.append(cached(i)))", 31),
        ("(cached(i), i % 50 or app.log.append(cached(i)))", 6.2),
        ("(queue if i % 2 else app.log).append(make(i))", 155),
    ],
    ids=["on the same line", "the same objects", "a tenth", "a fiftieth", "from the same call"],
)
def test_a_leak_beside_a_cache_has_its_own_rate_and_holder(soak, keep, rate_bytes):
    source = f"""
        cached, queue = functools.lru_cache(N)(make), collections.deque(maxlen=N)
        app = types.SimpleNamespace(log=[])
        keep = lambda i: {keep}
    """
    (finding,) = soak(scenario(source), ITERATIONS).findings
    assert finding.holder[-1] == ".log (list)"
    assert finding.per_iteration == pytest.approx(rate_bytes, rel=0.4)


def test_a_cache_that_was_full_beforehand_is_no_leak_while_its_entries_are_replaced(soak):
    """The other cache fills the same size class, so the exact counters cannot clear it."""
    source = """
        full, roomy = collections.deque(map(make, range(4000)), 4000), collections.deque(maxlen=N)
        def keep(i):
            full.append(make(i))
            roomy.append(make(i))
    """
    assert soak(scenario(source), ITERATIONS).verdict == "bounded"


@pytest.mark.parametrize(
    ("use", "verdicts"),
    [
        ("plain.execute('select 1')", ("clean", "bounded")),
        ("cursors.append(plain.execute('select 1'))", ("leak",)),
        ("logging.queries.append(make(i))", ("leak",)),
        ("plain.blobopen('t', 'b', 1).close()", ("leak",)),
    ],
)
def test_the_cursors_that_sqlite_has_yet_to_forget_are_no_leak(soak, use, verdicts):
    source = f"""
        import sqlite3
        class Logging(sqlite3.Connection):
            pass
        plain, logging, cursors = sqlite3.connect(":memory:"), Logging(":memory:"), []
        logging.queries = []
        plain.execute("create table t as select zeroblob(4) as b")
        def keep(i):
            if i % 20 == 0:
                {use}
    """
    assert soak(scenario(source), ITERATIONS).verdict in verdicts


def test_a_cache_that_filled_long_ago_is_measured_whole(soak):
    source = TOOLS + "keep = storing(cachetools.RRCache(3000))"
    growth = only_growth(soak(scenario(source), 6000))
    assert growth.reason == "is in a cache that is full"
    assert growth.full_amount == pytest.approx(bytes_when_full(source), rel=0.25)


def test_no_code_of_a_subclass_runs(soak, tmp_path):
    source = f"""
        import cachetools
        def betray(self):
            open({str(tmp_path / "ran")!r}, "w")
        names = dict(maxsize=property(betray), currsize=property(betray), __len__=betray)
        keep = storing(type("Own", (cachetools.LRUCache,), names)(N))
    """
    assert "10% full" in only_growth(soak(scenario(source), ITERATIONS)).reason
    assert not (tmp_path / "ran").exists()


@each_allocator
def test_a_buffer_three_pointers_away_counts_with_its_cache(soak, native, allocator):
    source = native + "keep = functools.lru_cache(N)(lambda i: native.new_tensor(4000))"
    growth = only_growth(soak(scenario(source), ITERATIONS, allocator))
    assert growth.full_amount == pytest.approx(CAPACITY * 4300, rel=0.25)


@pytest.mark.parametrize("leak", ["native.new_tensor(100)", "faults.register_name(i, 0)"])
def test_a_native_leak_among_the_blocks_of_a_cache_is_found(soak, native, leak):
    source = native + f"keep = functools.lru_cache(N)(lambda i: (native.new_tensor(99), {leak})[0])"
    run = soak(scenario(source), ITERATIONS)
    assert [each.kind for each in run.findings] == ["native"]
    assert "10% full" in run.levelled[0].reason


def test_outputs_in_an_arena_count_with_their_cache(soak):
    source = """
        import numpy as np, onnx.parser, onnxruntime
        text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y=Relu(x)}'
        session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        inputs = {"x": np.ones(2048, np.float32)}
        keep = functools.lru_cache(N)(lambda i: session.run(None, inputs)[0])
    """
    growth = only_growth(soak(scenario(source), ITERATIONS))
    assert growth.full_amount == pytest.approx(CAPACITY * 8700, rel=0.25)


def test_a_cache_that_is_filled_by_a_command_is_read(run_json, tmp_path):
    source = scenario(CACHES["LRU"]) + "\nimport time\nfor i in range(4000):\n"
    (tmp_path / "app.py").write_text(source + "    keep(i)\n    time.sleep(0.0007)\n")
    _, result = run_json("--", sys.executable, "app.py")
    (growth,) = result["runs"][0]["levelled"]
    assert growth["full_amount"] == pytest.approx(bytes_when_full(CACHES["LRU"]), rel=0.25)


def test_a_table_that_replaces_its_entries_is_bounded(soak, native):
    source = native + "keep = lambda i: native.replace_in_table(i, 10_000)"
    growth = only_growth(soak(scenario(source), 8000))
    assert "a table of fixed size" in growth.reason
    assert growth.full_amount == pytest.approx(10_000 * 200, rel=0.25)


@pytest.mark.parametrize(("iterations", "verdict"), [(3000, "inconclusive"), (18_000, "bounded")])
def test_pydantics_table_of_strings_is_never_a_leak(soak, iterations, verdict):
    source = """
        import pydantic
        class Request(pydantic.BaseModel):
            name: str
        keep = lambda i: Request.model_validate_json('{"name": "%032x"}' % i)
    """
    assert soak(scenario(source), iterations).verdict == verdict


@pytest.mark.parametrize(
    ("function", "slots", "verdict"),
    [
        ("add_to_reserved_vector", 30_000, "leak"),
        ("add_to_reserved_map", 30_000, "leak"),
        ("add_to_open_table", 1_000_000, "leak"),
        ("add_to_open_table", 30_000, "inconclusive"),
    ],
)
def test_a_table_that_will_be_enlarged_is_never_cleared(soak, native, function, slots, verdict):
    source = native + f"keep = lambda i: native.{function}(i, {slots})"
    assert soak(scenario(source), ITERATIONS).verdict == verdict


# Each fills 2,000 entries. Before that, its bound says nothing of what it will come to hold.
DOUBTFUL = {
    "a chain of events": """
        recent = collections.deque([None], 2000)
        keep = lambda i: recent.append(types.SimpleNamespace(body=make(i), previous=recent[-1]))
    """,
    "a parent in each value": TOOLS
    + "cache = cachetools.LRUCache(2000)\n"
    + "keep = lambda i: cache.update({i: {'body': make(i), 'parent': cache.get(i - 1)}})",
    "ever larger entries": """
        recent = collections.deque(maxlen=2000)
        keep = lambda i: recent.append(bytes(100 + 4 * i))
    """,
}


@pytest.mark.parametrize("name", DOUBTFUL)
@pytest.mark.parametrize(("iterations", "verdict"), [(1000, "inconclusive"), (8000, "leak")])
def test_a_bound_on_entries_that_does_not_bound_memory(soak, name, iterations, verdict):
    assert soak(scenario(DOUBTFUL[name]), iterations).verdict == verdict


@pytest.mark.parametrize(("iterations", "verdict"), [(1000, "inconclusive"), (8000, "bounded")])
def test_a_weak_index_of_a_cache_is_no_leak(soak, iterations, verdict):
    source = """
        import weakref
        class Document: pass
        recent, index = collections.deque(maxlen=1500), weakref.WeakValueDictionary()
        def keep(i):
            index[str(i)] = document = Document()
            document.body = make(i)
            recent.append(document)
    """
    assert soak(scenario(source), iterations).verdict == verdict


def test_expiry_bounds_a_cache_before_its_maxsize_does(soak):
    """By its own clock, one entry comes each second and lives for 30,000."""
    source = """
        import cachetools
        now = [0]
        store = storing(cachetools.TTLCache(10**9, N, timer=lambda: now[0]))
        def keep(i):
            now[0] = i
            store(i)
    """
    assert "10% full" in only_growth(soak(scenario(source), ITERATIONS)).reason


@pytest.mark.parametrize(("iterations", "verdict"), [(1900, "inconclusive"), (5200, "bounded")])
def test_a_batch_of_a_caches_newest_entries_is_no_leak(soak, iterations, verdict):
    source = """
        cached, batch = functools.lru_cache(N)(make), []
        def keep(i):
            i % 500 or batch.clear()
            batch.append(cached(i))
    """
    assert soak(scenario(source), iterations).verdict == verdict
