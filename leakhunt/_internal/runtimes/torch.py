"""Advises on PyTorch's usual leaks, and on a leak of GPU memory in any CUDA framework."""

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime
from ..judge.totals import NOTHING_IN_STEP
from ..model.recording import Recording
from ..model.result import RunResult

# These allocate only while autograd records an operation.
_GRAPH = (
    r"autograd::(collect_next_edges|generated::\w+Backward|impl::(materialize_autograd_meta|"
    r"set_gradient_edge))|autograd::SavedVariable::|c10::TensorImpl::set_autograd_meta"
)
_TENSORS = r"^torch\.(Tensor|nn\.parameter\.Parameter)$"

_REMEDIES = (
    Remedy(
        cause="a hook that is registered again and again",
        holder=r"\._(global_)?(forward|backward)(_pre)?_hooks\w* \(",
        advice="Register the hook once, or keep the handle that register_..._hook returns and "
        "call handle.remove() after the request, as `with model.register_forward_hook(...):` does.",
    ),
    Remedy(
        cause="a model that is traced or scripted again and again",
        is_scattered=True,
        frames=r"/torch/jit/_(trace|script)\.py",
        advice="TorchScript never frees what it has compiled. Call torch.jit.trace or "
        "torch.jit.script once, at start-up, and reuse the result.",
    ),
    Remedy(
        cause="a model that is compiled for each new shape",
        is_scattered=True,
        frames=r"/torch/_dynamo/convert_frame\.py",
        advice="Call torch.compile once, with dynamic=True, or pad the inputs to a few shapes. "
        "TORCH_LOGS=recompiles says why it compiles again.",
    ),
    Remedy(
        cause="a running total or a carried state that keeps its autograd graph",
        frames=_GRAPH,
        holder=r"\(torch\.Tensor\)$",
        advice="Each step adds its graph to that tensor's. Carry loss.item() or state.detach() "
        "instead, or serve under torch.inference_mode(), which records no graph.",
    ),
    Remedy(
        cause="tensors that are kept with their autograd graph",
        kinds=("python",),
        frames=_GRAPH,
        advice="Each tensor keeps the whole graph that made it. Store tensor.item() or "
        "tensor.detach(), or serve under torch.inference_mode(), which records no graph.",
    ),
    Remedy(
        cause="tensors that are cached for each session, and never evicted",
        types=_TENSORS,
        holder=r"\((dict|collections\.(defaultdict|OrderedDict))\)$",
        advice="Delete a session's entry when the session ends, or keep them in a cache with a "
        "bound, such as cachetools.LRUCache or TTLCache.",
    ),
)


def _describe(recording: Recording, run: RunResult) -> None:
    for finding in run.findings:
        if finding.kind == "gpu" and finding.advice.endswith(NOTHING_IN_STEP):
            finding.advice += (
                " Look for tensors, OrtValues or IOBindings that are kept, results stored without "
                ".detach() or .cpu(), and a cudaMalloc with no cudaFree. For PyTorch, "
                "torch.cuda.memory._record_memory_history() gives stacks."
            )


RUNTIME = Runtime(describe=_describe, remedies=_REMEDIES)
