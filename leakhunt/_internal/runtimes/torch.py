"""Advises on a leak of GPU memory, in the terms of PyTorch and the other CUDA frameworks."""

from ..judge.runtime import Runtime
from ..judge.totals import NOTHING_IN_STEP
from ..model.recording import Recording
from ..model.result import RunResult


def _describe(recording: Recording, run: RunResult) -> None:
    for finding in run.findings:
        if finding.kind == "gpu" and finding.advice.endswith(NOTHING_IN_STEP):
            finding.advice += (
                " Look for tensors, OrtValues or IOBindings that are kept, results stored without "
                ".detach() or .cpu(), and a cudaMalloc with no cudaFree. For PyTorch, "
                "torch.cuda.memory._record_memory_history() gives stacks."
            )


RUNTIME = Runtime(describe=_describe)
