"""Lists the runtimes, in the order in which they review suspects and offer advice."""

from ..judge.runtime import Runtime
from ..model.recording import Recording
from ..model.result import RunResult
from . import (
    arrow,
    clients,
    dask,
    djl,
    jax,
    jvm,
    numpy,
    onnxruntime,
    polars,
    pools,
    pytest,
    torch,
    unread_heaps,
)

RUNTIMES = (
    *(each.RUNTIME for each in (pytest, pools, jvm, dask, numpy)),
    *(each.RUNTIME for each in (torch, jax, djl, onnxruntime, arrow, polars, clients)),
    *unread_heaps.RUNTIMES,
)


def runtimes_in(recording: Recording) -> list[Runtime]:
    return [each for each in RUNTIMES if each.is_in(recording)]


def runtime_facts(run: RunResult) -> list[tuple[str, str]]:
    return [fact for each in RUNTIMES for fact in each.facts(run)]


def runtime_figures(run: RunResult) -> list[tuple[str, str, str]]:
    return [figure for each in RUNTIMES for figure in each.figures(run)]
