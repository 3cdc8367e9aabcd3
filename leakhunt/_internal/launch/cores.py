"""Chooses the cores for timing, and keeps a process's threads on them."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from ..sources.procfs import thread_names

# These size the thread pools of OpenMP, the BLAS libraries, Rust's rayon and the usual frameworks.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
)
_SURVEY_SECONDS = 0.05


class ThreadTime(NamedTuple):
    running_seconds: float = 0.0
    waiting_seconds: float = 0.0  # ready to run, without a core


def _idle_ticks() -> dict[str, int]:
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/stat").read_text().splitlines())
        return {row[0]: int(row[4]) for row in rows if row and row[0].startswith("cpu")}
    return {}


def cores_by_idleness() -> list[int]:
    """List the usable cores, idlest first. Ties put core 0 last, as it takes most interrupts."""
    before = _idle_ticks()
    time.sleep(_SURVEY_SECONDS)
    idle = {name: ticks - before.get(name, 0) for name, ticks in _idle_ticks().items()}
    return sorted(os.sched_getaffinity(0), key=lambda core: (-idle.get(f"cpu{core}", 0), -core))


def confine_threads(pid: int, cores: list[int]) -> None:
    """Move stray threads back. onnxruntime pins its default pool to any core of the machine."""
    for thread in thread_names(pid):
        with contextlib.suppress(OSError):  # it has ended
            if not os.sched_getaffinity(thread) <= set(cores):
                os.sched_setaffinity(thread, cores)


def thread_times(pid: int) -> dict[int, ThreadTime]:
    times = {}
    for thread in thread_names(pid):
        with contextlib.suppress(OSError):
            ran_ns, waited_ns, _ = Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()
            times[thread] = ThreadTime(int(ran_ns) / 1e9, int(waited_ns) / 1e9)
    return times
