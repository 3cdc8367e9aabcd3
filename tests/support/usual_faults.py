"""Each framework's usual faults: a step that leaks, and the same step as the advice has it."""

import textwrap
from typing import NamedTuple

from embedding_model import save_embedding_model


class Fault(NamedTuple):
    name: str
    preamble: str
    leaky: str
    cured: str
    cause: str  # a part of it
    advice: str  # the part that `cured` follows
    holder: str = ""
    kind: str = "python"
    iterations: int = 1500

    def source(self, step, folder):
        model = save_embedding_model(folder / "model.onnx")
        body = textwrap.indent(step, "    ")
        preamble = textwrap.dedent(self.preamble)
        return f"MODEL = {str(model)!r}; KEPT = []\n{preamble}\ndef step(state, i):\n{body}\n"


def check_advice(soak, folder, fault, **options):
    """The fault is recognised, and its advice takes away nine tenths of the leak."""
    leaking = soak(fault.source(fault.leaky, folder), fault.iterations, **options)
    assert leaking.findings, leaking.summary
    top = leaking.findings[0]
    assert (top.kind, fault.cause in (top.cause or "")) == (fault.kind, True), leaking.summary
    assert fault.advice in leaking.advice
    assert fault.holder in " ".join(top.holder)
    cured = soak(fault.source(fault.cured, folder), fault.iterations, **options)
    left = [each for each in (*cured.findings, *cured.undecided) if each.kind != "thread"]
    assert sum(each.per_iteration for each in left) <= 0.1 * top.per_iteration, cured.summary
    return leaking


ONNXRUNTIME = """
    import numpy as np, onnxruntime
    OPTIONS = onnxruntime.SessionOptions()
    OPTIONS.intra_op_num_threads = 1
    SESSION = onnxruntime.InferenceSession(MODEL, OPTIONS)
    SESSION.run(None, {"ids": np.zeros((1, 40_000), np.int64)})  # the arena now has room to spare
    FEED = {"ids": np.zeros((1, 20), np.int64)}
    VALUES = {"ids": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["ids"])}

    def run_bound(binding):
        binding.bind_cpu_input("ids", FEED["ids"])
        binding.bind_output("hidden")
        SESSION.run_with_iobinding(binding)
        return binding

    BINDING = SESSION.io_binding()
"""
KEPT_OUTPUTS = Fault(
    "outputs",
    ONNXRUNTIME,
    "KEPT.append(SESSION.run(None, FEED)[0][0, 0])",
    "KEPT.append(SESSION.run(None, FEED)[0][0, 0].copy())",
    "outputs of ONNX Runtime",
    ".copy()",
    "KEPT",
)
OF_ONNXRUNTIME = [
    KEPT_OUTPUTS,
    KEPT_VALUES := Fault(
        "values",
        ONNXRUNTIME,
        "KEPT.append(SESSION.run_with_ort_values(None, VALUES)[0])",
        "KEPT.append(SESSION.run_with_ort_values(None, VALUES)[0].numpy()[0, 0].copy())",
        "OrtValues",
        ".copy()",
        "KEPT",
    ),
    Fault(
        "bindings",
        ONNXRUNTIME,
        "KEPT.append(run_bound(SESSION.io_binding()))",
        "run_bound(BINDING)",
        "bindings",
        "reuse it",
        "KEPT",
    ),
    Fault(
        "sessions",
        ONNXRUNTIME,
        "KEPT.append(onnxruntime.InferenceSession(MODEL, OPTIONS)); KEPT[-1].run(None, FEED)",
        "SESSION.run(None, FEED)",
        "a session that is made",
        "Make one at start-up",
        "KEPT",
        iterations=300,
    ),
]
OF_SERVICES = [
    Fault(
        "labels",
        "from prometheus_client import Counter; SERVED = Counter('served', 'Requests', ['path'])",
        "SERVED.labels(f'/items/{i}').inc()",
        "SERVED.labels('/items/{id}').inc()",
        "a metric whose label",
        "route's pattern",
        "SERVED",
    ),
    Fault(
        "clients",
        "import httpx2; SHARED = httpx2.Client(verify=False)",
        "KEPT.append(httpx2.Client(verify=False)); KEPT[-1].build_request('GET', 'http://localhost')",
        "SHARED.build_request('GET', 'http://localhost')",
        "a client that is made",
        "Make one at start-up",
        "KEPT",
    ),
]

TORCH = """
    import warnings, torch
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    layers = [it for _ in range(3) for it in (torch.nn.Linear(96, 96), torch.nn.Tanh())]
    MODEL, BATCH, TOTAL, STATES = torch.nn.Sequential(*layers), torch.ones(16, 96), 0.0, {}
    TRACED = torch.jit.trace(MODEL[0], BATCH)
"""
_HOOK = "MODEL.register_forward_hook(lambda *_, batch=BATCH.clone(): None)"
_CACHE = TORCH + "    import cachetools; BOUNDED = cachetools.LRUCache(50)\n"
_COMPILED = """
    import torch
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 9999
    STATIC = torch.compile(lambda it: it.tanh().sum(), backend="eager", dynamic=False)
    DYNAMIC = torch.compile(lambda it: it.relu().sum(), backend="eager", dynamic=True)
"""
KEPT_GRAPHS = Fault(
    "graphs",
    TORCH,
    "KEPT.append({'id': i, 'loss': MODEL(BATCH).mean()})",
    "KEPT.append({'id': i, 'loss': MODEL(BATCH).mean().detach()})",
    "kept with their autograd graph",
    "detach()",
    "KEPT",
)
RUNNING_TOTAL = Fault(
    "total",
    TORCH,
    "global TOTAL; TOTAL += MODEL(BATCH).mean()",
    "global TOTAL; TOTAL += MODEL(BATCH).mean().item()",
    "a running total",
    "item()",
    "TOTAL",
)
OF_TORCH = [
    KEPT_GRAPHS,
    KEPT_GRAPHS._replace(
        name="inference-mode",
        cured="with torch.inference_mode(): KEPT.append({'id': i, 'loss': MODEL(BATCH).mean()})",
        advice="inference_mode()",
    ),
    RUNNING_TOTAL,
    Fault("hooks", TORCH, _HOOK, f"{_HOOK}.remove()", "a hook", "remove()", "_forward_hooks"),
    Fault(
        "sessions",
        _CACHE,
        "with torch.no_grad(): STATES[f'user-{i}'] = (MODEL(BATCH), MODEL(BATCH))",
        "with torch.no_grad(): BOUNDED[f'user-{i}'] = (MODEL(BATCH), MODEL(BATCH))",
        "for each session",
        "LRUCache",
        "STATES",
    ),
    Fault(
        "tracing",
        TORCH,
        "torch.jit.trace(MODEL[0], BATCH, check_trace=False)(BATCH)",
        "TRACED(BATCH)",
        "traced or scripted",
        "once, at start-up",
        kind="native",
        iterations=800,
    ),
    Fault(
        "compiling",
        _COMPILED,
        "STATIC(torch.ones(8 + i))",
        "DYNAMIC(torch.ones(8 + i))",
        "compiled for each new shape",
        "dynamic=True",
        iterations=150,
    ),
]
JAX_SHAPES = Fault(
    "shapes",
    "import jax, numpy as np; NORM = jax.jit(lambda it: (it * it).sum())",
    "NORM(np.ones(4 + i, np.float32)).block_until_ready()",
    "NORM(np.pad(np.ones(4 + i, np.float32), (0, 252 - i))).block_until_ready()",
    "compiled for each new shape",
    "Pad the inputs",
    kind="native",
    iterations=120,
)
ARROW_SLICES = Fault(
    "slices",
    "import pyarrow as pa, pyarrow.compute as pc; COLUMN = pa.array(range(10_000))",
    "KEPT.append(pa.table({'x': pc.add(COLUMN, i)}).slice(0, 2))",
    "KEPT.append(pa.table({'x': pc.add(COLUMN, i)}).take([0, 1]))",
    "slices",
    "take()",
    "KEPT",
)
POLARS_FRAMES = Fault(
    "frames",
    "import polars as pl; FRAME = pl.DataFrame({'x': range(10_000)})",
    "KEPT.append(FRAME.with_columns(pl.col('x') * i).slice(0, 2))",
    "KEPT.append(FRAME.with_columns(pl.col('x') * i).slice(0, 2).to_dicts())",
    "frames of polars",
    "to_dicts()",
    "KEPT",
)
