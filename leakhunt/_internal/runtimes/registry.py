"""Lists the runtimes, in the order in which they review suspects and add suggestions."""

from leakhunt._internal.judge.runtime import Runtime
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.result import RunResult
from leakhunt._internal.runtimes import arrow, dask, djl, jvm, numpy, onnxruntime, pytest, torch

RUNTIMES = tuple(
    each.RUNTIME for each in (pytest, jvm, dask, numpy, onnxruntime, arrow, torch, djl)
)


def runtimes_in(recording: Recording) -> list[Runtime]:
    return [each for each in RUNTIMES if each.is_in(recording)]


def runtime_facts(run: RunResult) -> list[tuple[str, str]]:
    return [fact for each in RUNTIMES for fact in each.facts(run)]


def runtime_figures(run: RunResult) -> list[tuple[str, str, str]]:
    return [figure for each in RUNTIMES for figure in each.figures(run)]
