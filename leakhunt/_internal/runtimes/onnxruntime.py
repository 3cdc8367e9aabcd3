"""Suggests settings for onnxruntime's arena and memory plans, where a run shows their cost."""

from ..judge.runtime import Runtime, sites_in, worthwhile_bytes
from ..judge.shapes.series import SiteSeries
from ..model.recording import Recording
from ..model.result import RunResult
from ..model.units import KIB, MIB, format_size

_LEAST_ARENA_BLOCK_BYTES = MIB  # the arena's first extension
_MOST_PLAN_BLOCK_BYTES = 64 * KIB  # a plan holds offsets, and no tensors
_MANY_PLAN_BLOCKS = 1000  # enough to be scattered all through the heap
_PLAN_SAVING_SHARE = 0.25  # plans grow with each new shape, so less is worth a suggestion


def _describe(recording: Recording, run: RunResult) -> None:
    leaking = {site for finding in run.findings for site in finding.sites}
    sites = [site for site in sites_in(recording, "onnxruntime") if site.kind == "native"]
    blocks = SiteSeries([site for site in sites if site.id not in leaking])
    sizes, weights = blocks.amount[blocks.born >= 0], blocks.weight[blocks.born >= 0]
    worthwhile = worthwhile_bytes(run)
    arena_bytes = (sizes * weights)[sizes >= _LEAST_ARENA_BLOCK_BYTES].sum()
    if arena_bytes >= worthwhile and not any(each.kind == "python" for each in run.findings):
        run.suggestions.append(
            f"onnxruntime's arena has reserved {format_size(arena_bytes)} for the largest request "
            "so far. Set enable_cpu_mem_arena = False, or give large requests the run option "
            "memory.enable_memory_arena_shrinkage = cpu:0."
        )
    is_plan = sizes < _MOST_PLAN_BLOCK_BYTES
    plan_bytes = (sizes * weights)[is_plan].sum()
    pins_heap = run.fragmentation_bytes and weights[is_plan].sum() >= _MANY_PLAN_BLOCKS
    if pins_heap or plan_bytes >= _PLAN_SAVING_SHARE * worthwhile:
        pinning = ", scattered among the freed tensors" if pins_heap else ""
        run.suggestions.append(
            f"onnxruntime keeps {format_size(plan_bytes)} in small blocks{pinning}, as it does "
            "with a memory plan for each input shape. Set enable_mem_pattern = False, or pad "
            "inputs to a few shapes."
        )


RUNTIME = Runtime(is_in=lambda recording: bool(recording.history.iteration), describe=_describe)
