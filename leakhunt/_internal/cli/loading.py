"""Imports the command line, or says why that cannot be done within this process's limits.

Short of address space, native libraries do not raise: OpenBLAS calls exit(1), and others abort.
"""

import contextlib
import mmap
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ..errors import ExitStatus

_LIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
# leakhunt needs a tenth of this, so a higher limit is not worth the time of a trial.
_AMPLE_BYTES = 4 << 30
# Once loaded, leakhunt still maps the probe's tables, starts threads, and draws a report.
_WORKING_BYTES = 48 << 20
# Some releases of OpenBLAS try a failed allocation again for ever.
_TRIAL_SECONDS = 60
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def describe_tight_limits() -> str:
    """Return the limits that may starve leakhunt and their remedy, or nothing if none may."""
    limits = {name: resource.getrlimit(kind)[0] for name, kind in _LIMITS.items()}
    tight = [
        f"`{name}` is {limit_bytes >> 10}"
        for name, limit_bytes in limits.items()
        if 0 <= limit_bytes < _AMPLE_BYTES
    ]
    if not tight:
        return ""
    return (
        f"{' and '.join(tight)}, which limits leakhunt itself. Raise it, and bound the workload "
        "with --memory-limit."
    )


def _load_numpy() -> None:
    """Import numpy without BLAS threads, each of which would reserve tens of MiB for nothing."""
    given = os.environ.get(_BLAS_THREADS)
    os.environ[_BLAS_THREADS] = "1"
    try:
        import numpy  # noqa: F401
    finally:  # workloads inherit this environment
        if given is None:
            del os.environ[_BLAS_THREADS]
        else:
            os.environ[_BLAS_THREADS] = given


def _load(reserves_blas_buffer: bool) -> Callable[[], int]:
    _load_numpy()
    if reserves_blas_buffer:
        import numpy as np

        # OpenBLAS maps its buffer at the first use, and keeps it. Later it might not fit.
        np.linalg.solve(np.eye(2), np.ones(2))
    from .main import main

    return main


def _run_trial(output: int) -> NoReturn:
    try:
        os.dup2(output, 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TRIAL_SECONDS)
        _load(reserves_blas_buffer=True)
        mmap.mmap(-1, _WORKING_BYTES, mmap.MAP_PRIVATE)
        os.write(output, b"\0")
    except Exception as error:
        os.write(output, os.fsencode(f"\n{type(error).__name__}: {error}".rstrip(": ")))
    finally:
        os._exit(0)


def _failure_of_trial() -> str | None:
    """Try the imports in a child, and return its last line of output if they fail."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        _run_trial(writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        output = pipe.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(pid, 0)
    if output.endswith(b"\0"):
        return None
    return output.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".") or "a crash"


def load_command_line() -> Callable[[], int]:
    limits = describe_tight_limits()
    if limits and (failure := _failure_of_trial()):
        print(f"Error: leakhunt could not start ({failure}). {limits}", file=sys.stderr)
        sys.exit(ExitStatus.INTERNAL)
    return _load(reserves_blas_buffer=bool(limits))
