"""Gives each stage's latency, from iterations without dense tracing if there are enough."""

import numpy as np
from msgspec.structs import astuple

from ..model.recording import Histogram, Recording
from ..model.result import Latency
from .thresholds import Timing

STAGES = ("step", "preprocess", "infer", "postprocess")


def latency_from_tally(
    stage: str, nanoseconds: list[int], counts: list[int], traced_densely: bool = False
) -> Latency:
    seconds = np.array(nanoseconds) / 1e9
    order = np.argsort(seconds)
    shares = np.cumsum(np.array(counts)[order]) / sum(counts)
    p50, p99 = seconds[order][shares.searchsorted([0.5, 0.99])].tolist()
    return Latency(
        stage=stage,
        count=sum(counts),
        mean_seconds=float(np.average(seconds, weights=counts)),
        p50_seconds=p50,
        p99_seconds=p99,
        traced_densely=traced_densely,
        max_seconds=float(seconds.max()),
    )


def stage_latencies(recording: Recording) -> list[Latency]:
    latencies = []
    marked = {*recording.latency_thin, *recording.latency_dense} - set(STAGES)
    for stage in (*STAGES, *sorted(marked)):
        thin = recording.latency_thin.get(stage, Histogram())
        dense = recording.latency_dense.get(stage, Histogram())
        both = Histogram(thin.nanoseconds + dense.nanoseconds, thin.count + dense.count)
        with_dense = sum(thin.count) < Timing.LEAST_THIN_SHARE * sum(both.count)
        nanoseconds, counts = astuple(both if with_dense else thin)
        if sum(counts) > 0:
            latencies.append(latency_from_tally(stage, nanoseconds, counts, with_dense))
            latencies[-1].contended = recording.is_contended
    return latencies
