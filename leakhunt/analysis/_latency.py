"""Each stage's latency, from iterations without dense tracing where there are enough of them."""

import numpy as np

from leakhunt.record._recording import Histogram, Recording
from leakhunt.record._result import Latency

STAGES = ("step", "preprocess", "infer", "postprocess")
# Fewer than this share are the run's first windows, which are warm-up and not typical.
_LEAST_THIN_SHARE = 0.2


def stage_latencies(recording: Recording) -> list[Latency]:
    latencies = []
    for stage in STAGES:
        thin = recording.latency_thin.get(stage, Histogram())
        dense = recording.latency_dense.get(stage, Histogram())
        with_dense = sum(thin.count) < _LEAST_THIN_SHARE * (sum(thin.count) + sum(dense.count))
        used = [thin, dense] if with_dense else [thin]
        seconds = np.array([each for part in used for each in part.nanoseconds]) / 1e9
        counts = np.array([each for part in used for each in part.count])
        if counts.sum() <= 0:
            continue
        order = np.argsort(seconds)
        shares = np.cumsum(counts[order]) / counts.sum()
        p50, p99 = seconds[order][shares.searchsorted([0.5, 0.99])].tolist()
        latencies.append(
            Latency(
                stage=stage,
                count=int(counts.sum()),
                mean_seconds=float(np.average(seconds, weights=counts)),
                p50_seconds=p50,
                p99_seconds=p99,
                traced_densely=with_dense,
            )
        )
    return latencies
