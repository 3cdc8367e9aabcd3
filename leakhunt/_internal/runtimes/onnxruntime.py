"""Advises on ONNX Runtime's usual leaks, and on settings for its arena and its memory plans."""

from dataclasses import replace

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime, sites_in, worthwhile_bytes
from ..judge.shapes.series import SiteSeries
from ..model.recording import Recording
from ..model.result import RunResult
from ..model.units import KIB, MIB, format_size

_LEAST_ARENA_BLOCK_BYTES = MIB  # the arena's first extension
_MOST_PLAN_BLOCK_BYTES = 64 * KIB  # a plan holds offsets, and no tensors
_MANY_PLAN_BLOCKS = 1000  # enough to be scattered all through the heap
_PLAN_SAVING_SHARE = 0.25  # plans grow with each new shape, so less is worth a suggestion

_SETTINGS_IN_PYTHON = {
    "arena": "Set enable_cpu_mem_arena = False",
    "shrinkage": "the run option memory.enable_memory_arena_shrinkage = cpu:0",
    "plans": "Set enable_mem_pattern = False",
}
_SETTINGS_IN_JAVA = {
    "arena": "Call setCPUArenaAllocator(false) on the SessionOptions",
    "shrinkage": "RunOptions with "
    'addRunConfigEntry("memory.enable_memory_arena_shrinkage", "cpu:0")',
    "plans": "Call setMemoryPatternOptimization(false) on the SessionOptions",
}


def _not_closed(name: str, frames: str, statement: str, more: str = "") -> Remedy:
    return Remedy(
        cause=f"an {name} that is not closed",
        kinds=("native", "thread"),
        frames=rf"^ai\.onnxruntime\.{frames}",
        advice=f"The garbage collector never frees the native memory of an {name}. Use "
        f"try-with-resources at this line: try ({name} {statement}) {{ ... }}.{more}",
    )


_OPEN_RESULT = _not_closed("OrtSession.Result", r"OrtSession\.run ", "result = session.run(inputs)")
_REMEDIES = (
    _not_closed(
        "OrtSession",
        r"OrtSession\.createSession ",
        "session = environment.createSession(...)",
        " Better still, make one session at start-up and share it.",
    ),
    # Other things can grow during a run too, such as a profile. Those are neither of these.
    replace(_OPEN_RESULT, retention="lost"),
    replace(_OPEN_RESULT, pool="^onnxruntime$"),
    _not_closed("OnnxTensor", r"OnnxTensor\.createTensor", "input = OnnxTensor.createTensor(...)"),
    Remedy(
        cause="a session that is made for each request",
        kinds=("python", "native", "thread"),
        frames=r"_create_inference_session \S*/onnxruntime/",
        advice="Each InferenceSession has its own weights, arena and threads. Make one at "
        "start-up and share it: run() may be called from several threads.",
    ),
    Remedy(
        cause="bindings that are kept",
        types=r"^onnxruntime\..*IOBinding$",
        advice="An IOBinding keeps the outputs of its last run. Make one for each thread and reuse "
        "it, or call clear_binding_outputs() when they have been read.",
    ),
    Remedy(
        cause="OrtValues that are kept",
        types=r"^onnxruntime\..*OrtValue",
        advice="Each OrtValue keeps its whole tensor. Drop them when you no longer need them, and "
        "keep a copy of only what you need, as with value.numpy()[0].copy().",
    ),
    Remedy(
        cause="outputs of ONNX Runtime that are kept",
        kinds=("python",),
        pool="^onnxruntime$",
        advice="An output lies in the session's arena, and a view such as output[0] keeps all of "
        "it. Drop them when you no longer need them, or keep output[0].copy().",
    ),
)


def _describe(recording: Recording, run: RunResult) -> None:
    leaking = {site for finding in run.findings for site in finding.sites}
    sites = [site for site in sites_in(recording, "onnxruntime") if site.kind == "native"]
    blocks = SiteSeries([site for site in sites if site.id not in leaking and not site.pool])
    settings = _SETTINGS_IN_JAVA if run.jvm else _SETTINGS_IN_PYTHON
    is_filled = any(each.kind == "python" or each.pool == "onnxruntime" for each in run.findings)
    sizes, weights = blocks.amount[blocks.born >= 0], blocks.weight[blocks.born >= 0]
    worthwhile = worthwhile_bytes(run)
    arena_bytes = (sizes * weights)[sizes >= _LEAST_ARENA_BLOCK_BYTES].sum()
    if arena_bytes >= worthwhile and not is_filled:
        run.suggestions.append(
            f"onnxruntime's arena has reserved {format_size(arena_bytes)} for the largest request "
            f"so far. {settings['arena']}, or give large requests {settings['shrinkage']}."
        )
    is_plan = sizes < _MOST_PLAN_BLOCK_BYTES
    plan_bytes = (sizes * weights)[is_plan].sum()
    pins_heap = run.fragmentation_bytes and weights[is_plan].sum() >= _MANY_PLAN_BLOCKS
    if pins_heap or plan_bytes >= _PLAN_SAVING_SHARE * worthwhile:
        pinning = ", scattered among the freed tensors" if pins_heap else ""
        run.suggestions.append(
            f"onnxruntime keeps {format_size(plan_bytes)} in small blocks{pinning}, as it does "
            f"with a memory plan for each input shape. {settings['plans']}, or pad "
            "inputs to a few shapes."
        )


RUNTIME = Runtime(
    is_in=lambda recording: bool(recording.history.iteration),
    describe=_describe,
    remedies=_REMEDIES,
)
