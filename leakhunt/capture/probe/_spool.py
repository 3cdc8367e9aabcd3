"""The scratch folder through which the probe, the agent and the supervisor talk."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from leakhunt._errors import LeakhuntError

_PREFIX = "leakhunt-spool-"
_NEEDED_BYTES = 32 << 20
# A younger folder may be one whose owner has not yet locked it.
_ABANDONED_SECONDS = 60


def _remove_abandoned(parent: Path) -> None:
    """A supervisor that was killed leaves its spool behind, and in /dev/shm that is memory."""
    for path in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            status = os.fstat(folder)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


def _parent_folder(wanted_bytes: int) -> Path:
    """Memory if there is room, so that the counters are never written back to a disk."""
    parents = [
        Path(each) for each in ("/dev/shm", tempfile.gettempdir()) if os.access(each, os.W_OK)
    ]
    for parent in parents:
        _remove_abandoned(parent)
    for least_bytes in (wanted_bytes, _NEEDED_BYTES):
        for parent in parents:
            if shutil.disk_usage(parent).free >= least_bytes:
                return parent
    raise LeakhuntError(
        f"Neither /dev/shm nor {tempfile.gettempdir()} has {_NEEDED_BYTES >> 20} MiB free for the "
        "probe's tables. Free some space, or set TMPDIR."
    )


class Spool:
    def __init__(self, wanted_bytes: int = _NEEDED_BYTES) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder(wanted_bytes)))
        self._locks: list[int] = []
        self.lock(self.path)

    def lock(self, folder: Path) -> None:
        """The lock tells others that this process still lives."""
        self._locks.append(os.open(folder, os.O_DIRECTORY))
        fcntl.flock(self._locks[-1], fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        for descriptor in self._locks:
            os.close(descriptor)
