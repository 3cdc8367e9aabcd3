"""Makes the spool: the scratch folder through which probe, agent and supervisor talk."""

import contextlib
import fcntl
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import LeakhuntError
from . import sweeper

_PREFIX = "leakhunt-spool-"
_NEEDED_BYTES = 32 << 20
# Each process's tables take up to 19 MiB, and a container's /dev/shm usually has only 64.
_WANTED_BYTES = 1 << 30
# A younger folder may be one whose owner has not yet locked it.
_ABANDONED_SECONDS = 60


def remove_abandoned(
    parent: Path, prefix: str = _PREFIX, is_in_use: Callable[[Path], bool] = lambda _: False
) -> None:
    """Remove spools that killed supervisors and sweepers left. In /dev/shm they take up memory."""
    for path in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            status = os.fstat(folder)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not is_in_use(path):
                    shutil.rmtree(path)


def _parent_folder() -> Path:
    """Choose where the spool goes: in memory if possible, so that counters never go to a disk."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _NEEDED_BYTES:
        raise LeakhuntError(
            f"The limit on the size of a file is under the {_NEEDED_BYTES >> 20} MiB that the "
            "probe's tables need. Raise it with `ulimit -f`."
        )
    parents = [Path("/dev/shm")] * os.access("/dev/shm", os.W_OK)
    with contextlib.suppress(FileNotFoundError):  # it tries each, and none can be written
        parents.append(Path(tempfile.gettempdir()))
    for parent in parents:
        remove_abandoned(parent)
    for least_bytes in (_WANTED_BYTES, _NEEDED_BYTES):
        for parent in parents:
            if shutil.disk_usage(parent).free >= least_bytes:
                return parent
    raise LeakhuntError(
        f"Neither /dev/shm nor the temporary folder has {_NEEDED_BYTES >> 20} MiB free for the "
        "probe's tables. Free some space, or set TMPDIR."
    )


class Spool:
    """Owns a spool. If this process is killed, a sweeper ends the workload and removes it."""

    def __init__(self, grace_seconds: float) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder()))
        self.mark = {sweeper.MARK: str(self.path)}  # for the workload's environment
        self.keeper_mark = {sweeper.KEEPER_MARK: str(self.path)}
        self._locks: list[int] = []
        self.lock(self.path)
        # In a session of its own, since a job's whole group is often killed at once.
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", sweeper.__file__, self.path, str(grace_seconds)],
            env={name: value for name, value in os.environ.items() if name != sweeper.MARK},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # No process of the workload is older than its sweeper.
        self._first_ticks = sweeper.start_ticks(self._sweeper.pid) or 0

    def leftover_pids(self) -> list[int]:
        return [each.pid for each in sweeper.find_leftovers(str(self.path), self._first_ticks)]

    @property
    def trouble(self) -> str:
        return (
            f"The probe could not write to {self.path}, which is full or gone. Free some space "
            "there, and soak again."
        )

    def lacks_room(self, is_for_tables: bool = False) -> bool:
        try:
            return shutil.disk_usage(self.path).free < (_NEEDED_BYTES if is_for_tables else 1)
        except OSError:
            return True

    def lock(self, folder: Path) -> None:
        """Hold a lock on a folder, which tells others that this process still lives."""
        self._locks.append(os.open(folder, os.O_DIRECTORY))
        fcntl.flock(self._locks[-1], fcntl.LOCK_EX)

    def remove(self) -> None:
        sweeper.kill_leftovers(str(self.path), self._first_ticks)  # some sandboxes lose orphans
        shutil.rmtree(self.path, ignore_errors=True)
        with self._sweeper:  # closes the pipe, and reaps
            self._sweeper.kill()
        for descriptor in self._locks:
            os.close(descriptor)
