"""Asks NVIDIA's driver, through NVML, which processes hold how much GPU memory.

Any call into the driver may hang for ever, so `serve` runs in a process of its own.
"""

import ctypes
import functools
import os
import signal
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_LIBRARY = "libnvidia-ml.so.1"
# A process that hangs for this long ends itself, since leakhunt may no longer be there to end it.
_LONGEST_HANG_SECONDS = 120

_NO_LIBRARY = (
    f"The driver's {_LIBRARY} is missing. In a container, add `utility` to "
    "NVIDIA_DRIVER_CAPABILITIES."
)
_NO_BINDING = (
    "It is read through nvidia-ml-py. Install leakhunt with its `gpu` extra: in a checkout, "
    "`pip install '.[gpu]'`."
)
_OLD_DRIVER = "The driver is too old for this nvidia-ml-py. Upgrade the driver."
_NO_DEVICE = "NVML shows no device, or in MIG mode no instance, that this user may read."


@dataclass(frozen=True)
class Device:
    name: str
    utilisation: float | None
    memory_by_pid: dict[int, int | None]


@dataclass(frozen=True)
class Survey:
    """All devices at one moment."""

    devices: list[Device] = field(default_factory=list)
    problem: str | None = None  # why some process's memory may be missing from it


@functools.cache
def has_library() -> bool:
    """Have the loader search for it, but not load it, since that runs the driver's code."""
    try:
        ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError as error:
        # The loader names a library that is missing or unfit, and not one that is merely unloaded.
        return _LIBRARY not in str(error)
    return True


class _Reader:
    def __init__(self) -> None:
        self._nvml: Any = None
        self._start_problem = self._start()

    def _start(self) -> str | None:
        if not has_library():
            return _NO_LIBRARY
        try:
            import pynvml  # type: ignore[import-untyped]
        except ImportError:
            return _NO_BINDING
        # The old `pynvml` package has the same import name, and misreads newer drivers' lists.
        if not hasattr(pynvml, "nvmlDeviceGetMPSComputeRunningProcesses_v3"):
            return f"The installed pynvml is too old: uninstall it. {_NO_BINDING}"
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            return f"NVML did not start ({error}). Check that nvidia-smi works."
        self._nvml = pynvml
        return None

    def _optional(self, query: Any, *arguments: object) -> Any:
        """Return the answer, or None if the device or the driver does not support the query."""
        nvml = self._nvml
        try:
            return query(*arguments)
        except (
            nvml.NVMLError_NotSupported,
            nvml.NVMLError_NotFound,
            nvml.NVMLError_FunctionNotFound,
        ):
            return None

    def _memory_by_pid(self, handle: object) -> dict[int, int | None]:
        """Count each process once, since every list that it is in gives its whole memory."""
        nvml = self._nvml
        entries = nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
        for query in (
            nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
            nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
        ):
            entries += self._optional(query, handle) or []
        entries.sort(key=lambda entry: entry.usedGpuMemory or 0)
        # A context takes memory, so zero is a driver's way of not saying.
        return {entry.pid: entry.usedGpuMemory or None for entry in entries}

    def _utilisation(self, handle: object) -> float | None:
        try:
            return float(self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu) / 100
        except self._nvml.NVMLError:
            return None

    def _name(self, handle: object) -> str:
        try:
            return f" ({self._nvml.nvmlDeviceGetName(handle)})"
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return ""

    def _read_device(self, index: int) -> list[Device]:
        nvml = self._nvml
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError_NoPermission:
            return []  # as under a batch scheduler, and then the workload cannot use it either
        name = f"GPU {index}{self._name(handle)}"
        mode = self._optional(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return [Device(name, self._utilisation(handle), self._memory_by_pid(handle))]
        # The parent needs privileges, and would list its instances' processes a second time.
        return [
            Device(f"{name}, MIG instance {at}", None, self._memory_by_pid(instance))
            for at in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
            if (instance := self._optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, at))
        ]

    def read(self) -> Survey:
        if self._start_problem:
            return Survey(problem=self._start_problem)
        nvml = self._nvml
        try:
            found = [self._read_device(index) for index in range(nvml.nvmlDeviceGetCount())]
        except nvml.NVMLError_FunctionNotFound:
            return Survey(problem=_OLD_DRIVER)
        except nvml.NVMLError as error:
            return Survey(problem=f"NVML could not read a device ({error}). Check nvidia-smi.")
        devices = [device for each in found for device in each]
        return Survey(devices, None if devices else _NO_DEVICE)


def serve() -> NoReturn:
    """Answer each request on standard input, a socket, with a survey and the seconds it took."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(_LONGEST_HANG_SECONDS)
        connection, reader = Connection(0), _Reader()
        while True:
            signal.alarm(0)
            connection.recv()
            signal.alarm(_LONGEST_HANG_SECONDS)
            began = time.monotonic()
            connection.send((reader.read(), time.monotonic() - began))
    finally:
        os._exit(0)  # without the library's destructors, which may hang too
