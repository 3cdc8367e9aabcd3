"""Python leaks: their types, their line, and what holds them."""

import sys

import pytest
from get_pythons import VERSIONS, link_for
from long_cases import long_case

from leakhunt._internal.workflows.starting.small_model import write_small_model


@pytest.mark.parametrize("version", VERSIONS)
def test_leaks_are_named_by_line_on_every_version(soak, version):
    run = soak(
        """
        class Receipt:
            def __init__(self, number):
                self.payload = bytes(300)
        class Ledger:
            def __init__(self):
                self.entries = []
        LEDGER = Ledger()
        def größen(i):
            yield faults.allocate_with_new(64, 0)
        def step(state, i):
            LEDGER.entries.append(Receipt(i))
            list(größen(i))
        """,
        python=str(link_for(version)),
    )
    held, native = run.findings
    assert (held.kind, held.retention) == ("python", "held")
    assert [frame.line for frame in held.stack] == [12, 4]
    assert held.holder == ["scenario.LEDGER (scenario.Ledger)", ".entries (list)"]
    assert {"bytes", "scenario.Receipt"} <= held.types.keys()
    assert [(frame.function, frame.line) for frame in native.stack[:2]] == [
        ("step", 13),
        ("größen", 10),
    ]
    assert native.stack[2].function == "allocate_with_new"
    assert native.per_iteration == pytest.approx(64, rel=0.1)


@pytest.mark.parametrize("version", VERSIONS)
def test_python_and_native_frames_interleave(soak, version):
    (finding,) = soak(
        """
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        def compare(one, other):
            faults.allocate(90, 0)
            return 0
        def step(state, i):
            ctypes.CDLL(None).qsort((ctypes.c_int * 2)(), 2, 4, compare)
        """,
        iterations=1500,
        python=str(link_for(version)),
    ).findings
    places = [frame.library or frame.function for frame in finding.stack]
    assert list(dict.fromkeys(places)) == ["step", "libc.so.6", "compare", "libfaults.so"]


# Definitions, the leaking statement, its twin, the type, and the holder's first step.
HOLDERS = {
    "many buffers": (
        "B = [bytearray() for _ in range(200)]",
        "B[i % 200] += bytes(90)",
        "B[i % 200][:] = bytes(90)",
        "bytearray",
        "scenario.B (list)",
    ),
    "a list for each key": (
        "L = {key: [] for key in range(500)}",
        "L[hash(str(i)) % 500].append(None)",
        "L[hash(str(i)) % 500] = [None]",
        "list",
        "scenario.L (dict)",
    ),
    "an array": (
        "import numpy as np; A = [np.ones(1)]",
        "A[0] = np.append(A[0], 1.0)",
        "A[0] = np.append(A[0][1:], 1.0)",
        "numpy.ndarray",
        "scenario.A (list)",
    ),
    "a stream": (
        "import io; S = io.BytesIO()",
        "S.write(bytes(50))",
        "S.seek(0); S.write(bytes(50))",
        "_io.BytesIO" if sys.version_info < (3, 12) else "bytes",  # it then shows its buffer
        "scenario.S (_io.BytesIO)",
    ),
    "a deque of nothing": (
        "import collections; Q = collections.deque()",
        "Q.append(None)",
        "Q.append(None); Q.popleft()",
        "collections.deque",
        "scenario.Q (collections.deque)",
    ),
    "untracked dict": (
        "CACHE = {}",
        "CACHE[i] = b'%d' % i * 20",
        "CACHE[0] = b'%d' % i",
        "bytes",
        "scenario.CACHE (dict)",
    ),
    "keys of a dict": (
        "SEEN = {}",
        "SEEN[f'{i:090}'] = 1",
        "SEEN[f'{i % 9:090}'] = 1",
        "str",
        "scenario.SEEN (dict)",
    ),
    "one list": (
        "FLAGS = []",
        "FLAGS.append(None)",
        "FLAGS[:] = [None]",
        "list",
        "scenario.FLAGS (list)",
    ),
    "one string": (
        "class Log: text = ''",
        "Log.text += 'a line of log'",
        "Log.text = 'a line of log'",
        "str",
        "scenario.Log (type)",
    ),
    "the state": (
        "def setup(): return set()",
        "state.add(str(i) * 30)",
        "state.add(str(i % 9))",
        "str",
        "state (set)",
    ),
    "a closure": (
        "keep = (lambda kept: lambda x: kept.append(x))([])",
        "keep(bytes(99))",
        "len(bytes(99))",
        "bytes",
        "scenario.keep (function)",
    ),
    "a growing queue": (
        "import collections; Q = collections.deque()",
        "Q.append(bytes(200)); i % 2 and Q.popleft()",
        "Q.append(bytes(200)); Q.popleft()",
        "bytes",
        "scenario.Q (collections.deque)",
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_holder_is_named_and_the_twin_is_cleared(soak, name):
    definitions, leaking, twin, type_name, holder = HOLDERS[name]
    (finding,) = soak(f"{definitions}\ndef step(state, i):\n    {leaking}").findings
    assert (finding.kind, finding.place.line, finding.holder[0]) == ("python", 4, holder)
    assert next(iter(finding.types)) == type_name
    assert soak(f"{definitions}\ndef step(state, i):\n    {twin}").verdict in ("clean", "bounded")


@pytest.mark.parametrize(("value", "type_name"), [("bytes(150)", "bytes"), ("[i % 9] * 9", "list")])
def test_a_missing_decref_is_held_by_nothing(soak, value, type_name):
    source = f"def step(state, i):\n    ctypes.pythonapi.Py_IncRef(ctypes.py_object({value}))"
    (finding,) = soak(source).findings
    assert (finding.kind, finding.retention, finding.holder) == ("python", "lost", [])
    assert type_name in finding.types
    assert "Py_DECREF" in finding.advice


@pytest.mark.parametrize("value", ["{'a': None}", "(None, i > 0)", "i / 7", "[]"])
def test_an_object_from_a_free_list_is_blamed_on_its_own_line(soak, value):
    """The bystander is the first to find the free list empty, so it is the one that allocates."""
    (finding,) = soak(
        f"""
        KEPT = [None] * 20_000
        def bystander(i):
            return [{value}, {value}, {value}]
        def preprocess(state, i):
            bystander(i)
            return i
        def infer(state, i):
            KEPT[i] = {value}
        def postprocess(state, y): pass
        """
    ).findings
    assert (finding.place.line, finding.stage) == (9, "infer")


def test_an_object_from_a_free_list_is_traced_in_a_very_long_holder(soak):
    (finding,) = soak(
        """
        KEPT = [{} for _ in range(300_000)]
        def bystander():
            return [{"a": None}, {"a": None}, {"a": None}]
        def step(state, i):
            bystander()
            KEPT.append({"a": None})
        """
    ).findings
    assert (finding.place.line, finding.holder) == (7, ["scenario.KEPT (list)"])


def test_cycles_leak_only_when_the_collector_is_off(soak):
    source = """
        import gc
        def setup(): {}
        def step(state, i):
            node = [bytes(500)]
            node.append(node)
        """
    (finding,) = soak(source.format("gc.disable()")).findings
    assert finding.retention == "garbage"
    assert soak(source.format("pass")).verdict in ("clean", "bounded")


def test_a_heavy_import_in_the_loop_does_not_blind_the_run(soak):
    (finding,) = soak(
        """
        LOG = bytearray()
        def step(state, i):
            import onnx, onnxruntime, rich.console, hypothesis.strategies
            if i > 300:
                LOG.extend(bytes(1000))
        """
    ).findings
    assert (finding.place.line, finding.holder) == (6, ["scenario.LOG (bytearray)"])


def test_a_rare_leak_shows_in_a_class_that_a_sawtooth_swings(soak):
    (finding,) = soak(
        """
        KEPT, BATCH = [], []
        def step(state, i):
            [bytes(20) for _ in range(30)]
            BATCH.append(bytes(20))
            i % 1500 or BATCH.clear()
            i % 120 or KEPT.append(bytes(16))
        """,
        iterations=12_000,
    ).findings
    assert (finding.place.line, finding.holder) == (7, ["scenario.KEPT (list)"])


def test_a_search_that_is_cut_short_says_so_and_blames_no_extension(soak):
    run = soak(
        """
        from _leakhunt_agent.holders import object_graph
        object_graph._WALK_SHARE = 0
        KEPT = []
        def step(state, i):
            KEPT.append(bytes(300))
        """
    )
    (finding,) = run.findings
    assert (finding.place.line, finding.holder, finding.retention) == (6, [], None)
    assert "bytes" in finding.types
    assert any("may not say what holds" in note for note in run.notes)


def test_tracemalloc_gives_a_second_opinion(soak):
    run = soak("KEPT = []\ndef step(state, i):\n    KEPT.append(bytes(967))", tracemalloc=True)
    assert run.iterations == 6000
    assert run.tracemalloc[0].line == 4
    assert run.tracemalloc[0].per_iteration == pytest.approx(1000, rel=0.05)


ONNX = """
    import numpy as np, onnxruntime as ort
    KEPT = []
    ids = np.ones((1, 40), np.int64)
    FEED = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ids)
    def setup():
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = {arena}
        return ort.InferenceSession({model!r}, options)
    def output(session):
        return session.run(None, FEED)[0]
    def value(session):
        feed = {{name: ort.OrtValue.ortvalue_from_numpy(ids) for name in FEED}}
        return session.run_with_ort_values(None, feed)[0]
    def binding(session):
        bound = session.io_binding()
        for name in FEED:
            bound.bind_cpu_input(name, ids)
        bound.bind_output("last_hidden_state")
        session.run_with_iobinding(bound)
        return bound
    def step(session, i):
        KEPT.append({maker}(session))
        {then}
    """
OUTPUT_BYTES = 40 * 64 * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_small_model(tmp_path_factory.mktemp("model")) / "onnx/model.onnx")


@pytest.mark.parametrize(
    ("maker", "arena"),
    [("output", True), ("output", False), ("value", True), long_case("binding", True)],
)
def test_what_is_kept_inside_onnxruntimes_arena_counts_in_full_and_once(soak, model, maker, arena):
    (finding,) = soak(ONNX.format(model=model, maker=maker, arena=arena, then="")).findings
    assert (finding.kind, finding.holder) == ("python", ["scenario.KEPT (list)"])
    # A binding also keeps its inputs' values and names, about 3 kB.
    assert 0.95 * OUTPUT_BYTES < finding.per_iteration < 1.4 * OUTPUT_BYTES
    assert finding.interval[1] < 1.6 * OUTPUT_BYTES


def test_outputs_that_are_dropped_are_no_leak(soak, model):
    source = ONNX.format(model=model, maker="output", arena=True, then="del KEPT[:-500]")
    assert soak(source).verdict == "bounded"
