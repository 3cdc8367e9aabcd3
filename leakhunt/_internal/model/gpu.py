"""A process's use of GPUs. None always means unknown, and never zero."""

from msgspec import Struct


class GpuReading(Struct, array_like=True):
    iteration: int  # how many had been begun
    memory: int | None  # on all devices together
    floor: int | None  # the least since the reading before
    utilisation: float | None  # from 0 to 1, of the devices that it is on, whoever keeps them busy


class GpuHistory(Struct, omit_defaults=True):
    """Part of format 1. It is read from outside, so not at the checkpoints."""

    readings: list[GpuReading] = []
    peak: int | None = None
    devices: list[str] = []
    unknown: str | None = None  # why the readings are missing, or have large gaps


class GpuUse(Struct, kw_only=True):
    """Part of the result."""

    memory: int | None  # at the end
    peak: int | None
    utilisation: float | None  # the mean over the run
    devices: list[str]
    unknown: str | None
