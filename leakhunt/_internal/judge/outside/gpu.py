"""What is said of a process's GPU memory: its use, and whether it leaks."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from leakhunt._internal.judge.advice import KIND_NAMES, where
from leakhunt._internal.judge.findings import gravity, iterations_per_second
from leakhunt._internal.judge.outside.gpu_shape import judge_gpu_shape
from leakhunt._internal.judge.plateaus import has_faded
from leakhunt._internal.judge.shapes.series import floats
from leakhunt._internal.judge.shapes.suspect import Suspect
from leakhunt._internal.judge.shapes.trend import START_UP_SHARE, Shape, Trend
from leakhunt._internal.model.axis import axis_of
from leakhunt._internal.model.gpu import GpuHistory, GpuReading, GpuUse
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.result import Finding, Growth, RunResult

# A steady leak that began within this share of the run may have begun at the same moment.
_SAME_ONSET_SHARE = 0.15
# A short life has few readings, but this many lives fill each other's gaps.
_LEAST_POOLED_LIVES = 8
_MOST_OVERLAID_READINGS = 200
_USUAL_CAUSES = (
    "Look for tensors, OrtValues or IOBindings that are kept, results stored without .detach() "
    "or .cpu(), and a cudaMalloc with no cudaFree. For PyTorch, "
    "torch.cuda.memory._record_memory_history() gives stacks."
)


def readings_at(history: GpuHistory, iterations: Sequence[int]) -> list[GpuReading | None]:
    """The latest as of each of the iterations."""
    latest = np.searchsorted([each.iteration for each in history.readings], iterations, "right")
    return [history.readings[index - 1] if index else None for index in latest]


def describe_gpu(history: GpuHistory | None) -> GpuUse | None:
    if history is None:
        return None
    shares = [each.utilisation for each in history.readings if each.utilisation is not None]
    return GpuUse(
        memory=history.readings[-1].memory if history.readings else None,
        peak=history.peak,
        utilisation=round(statistics.fmean(shares), 3) if shares else None,
        devices=history.devices,
        unknown=history.unknown,
    )


def _advise(trend: Trend, run: RunResult) -> str:
    no_stack = "The driver gives only a total, so there is no stack."
    slack = _SAME_ONSET_SHARE * run.iterations
    in_step = [each for each in run.findings if abs(each.since_iteration - trend.since) <= slack]
    # An arena's first doublings are too quick to be seen, so its growth seems to begin late.
    in_step = in_step or (run.findings if trend.in_steps else [])
    if not in_step:
        return f"{no_stack} Nothing on the host grows in step with it. {_USUAL_CAUSES}"
    # What owns device memory is most often a Python object, however small that is itself.
    host = max(in_step, key=lambda each: (bool(each.place), each.kind == "python"))
    return (
        f"{no_stack} The leak of {KIND_NAMES[host.kind]}{where(host)} grows in step with it, and "
        "may be what keeps it. Fix that first, and soak again."
    )


def _finding(recording: Recording, run: RunResult, trend: Trend, devices: list[str]) -> Finding:
    per_hour = iterations_per_second(recording) * 3600
    rate, low, high = float(trend.rate), float(trend.low), float(trend.high)
    return Finding(
        kind="gpu",
        per_iteration=rate,
        interval=(low, high),
        per_hour=rate * per_hour,
        hourly_interval=(low * per_hour, high * per_hour),
        counted_by=recording.counted_by,
        stage=None,
        stack=[],
        since_iteration=int(trend.since),
        targets=devices,
        advice=_advise(trend, run),
    )


def add_gpu_growth(recording: Recording, run: RunResult) -> None:
    """To the run's findings, or to what is undecided or has levelled off. The host's come first."""
    history, warmup = recording.gpu or GpuHistory(), recording.warmup_iterations or 0
    rows = [
        (each.iteration, each.memory, each.floor)
        for each in history.readings
        if each.memory is not None and each.floor is not None and each.iteration >= warmup
    ]
    if len(rows) < 3:
        return
    at, live, floor = map(floats, zip(*rows, strict=True))
    trend = judge_gpu_shape(at, live, floor)
    if trend.shape == Shape.GROWING:
        run.findings.append(_finding(recording, run, trend, history.devices))
        run.findings.sort(key=gravity, reverse=True)
        if run.findings[0].kind == "gpu":
            run.seconds_to_limit = None  # the host's, which would be read as this leak's
        return
    grown = live.max() - live[at <= max(at[0], START_UP_SHARE * at[-1])].max()
    growth = Growth(
        kind="gpu",
        amount=int(max(grown, live[-1] - live[0])),
        until_iteration=round(trend.until),
        per_iteration=float(trend.rate),
        stage=None,
        stack=[],
    )
    if trend.shape == Shape.UNCLEAR:
        growth.reason = "grew too rarely or too briefly to judge"
        run.undecided.append(growth)
    elif trend.shape == Shape.SLOWING:
        is_over = has_faded(Suspect("gpu", trend, (), live, 0.0, frozenset()), run.iterations)
        growth.reason = "has all but stopped" if is_over else "is still growing, but more slowly"
        (run.levelled if is_over else run.undecided).append(growth)
    elif trend.shape == Shape.LEVELLED and grown:
        growth.reason = f"stopped growing near {axis_of(recording).moment(trend.until)}"
        run.levelled.append(growth)


def overlay_gpu(workers: Sequence[Recording], iterations: int) -> GpuHistory | None:
    """The median life. In a mean, one step at any age in each life would add up to a slope."""
    histories = [worker.gpu for worker in workers if worker.gpu]
    if not histories:
        return None
    longest = max(histories, key=lambda each: len(each.readings))
    pooled = histories if len(histories) >= _LEAST_POOLED_LIVES else [longest]
    ages = {each.iteration for history in pooled for each in history.readings}
    at = sorted(age for age in ages if age < iterations)
    at = at[:: 1 + len(at) // _MOST_OVERLAID_READINGS]
    readings = []
    for iteration, *found in zip(at, *(readings_at(each, at) for each in histories), strict=True):
        memory, floor, utilisation = (
            _median([getattr(each, name) for each in found if each])
            for name in ("memory", "floor", "utilisation")
        )
        readings.append(GpuReading(iteration, memory, floor, utilisation))
    return GpuHistory(
        readings=readings,
        peak=max((each.peak for each in histories if each.peak), default=None),
        devices=list(dict.fromkeys(name for each in histories for name in each.devices)),
        unknown=next((each.unknown for each in histories if each.unknown), None),
    )


def _median(values: list[Any]) -> Any:
    known = [each for each in values if each is not None]
    return statistics.median_low(known) if known else None
