"""The file in a monitor's folder that names its judge, which keeps it locked while it lives."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from .folder import MONITOR_PID

_POLL_SECONDS = 0.05


def lock_folder(folder: Path, patience_seconds: float) -> int | None:
    """Return the locked file's descriptor, or None if another judge keeps it."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / MONITOR_PID, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    deadline = time.monotonic() + patience_seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        if time.monotonic() > deadline:
            os.close(descriptor)
            return None
        time.sleep(_POLL_SECONDS)


def write_own_pid(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop the judge
        os.ftruncate(descriptor, os.pwrite(descriptor, b"%d\n" % os.getpid(), 0))


def has_judge(folder: Path) -> bool:
    try:
        with (folder / MONITOR_PID).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
