"""A process's use of GPUs, in words and on the timeline."""

from dataclasses import dataclass

from leakhunt._internal.judge.gpu import readings_at
from leakhunt._internal.model.gpu import GpuUse
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.units import format_size


@dataclass(frozen=True)
class GpuTimeline:
    """With a value at each checkpoint, which is None where it is unknown."""

    memory: list[int | None]
    utilisation: list[float | None]


def gpu_timeline_of(recording: Recording) -> GpuTimeline | None:
    if recording.gpu is None:
        return None
    readings = readings_at(recording.gpu, recording.history.iteration)
    return GpuTimeline(
        memory=[each.memory if each else None for each in readings],
        utilisation=[each.utilisation if each else None for each in readings],
    )


def gpu_text(use: GpuUse | None) -> str | None:
    if use is None:
        return None
    text = "unknown" if use.memory is None else format_size(use.memory)
    if use.peak is not None:
        text += f" (peak {'at least ' * bool(use.unknown)}{format_size(use.peak)})"
    if use.devices:
        busy = "unknown" if use.utilisation is None else f"{use.utilisation:.0%}"
        text += f" on {' and '.join(use.devices)}; utilisation {busy}"
    return f"{text}. {use.unknown}" if use.unknown else text
