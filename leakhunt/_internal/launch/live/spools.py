"""Makes the spool of a live service, in that service's own file system."""

import contextlib
import fcntl
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ...errors import LeakhuntError
from ...paths import AGENT_FOLDER
from ...sources import procfs
from .. import sweeper
from ..preload import PROBE_LIBRARY
from ..spool import remove_abandoned
from .entry import INJECTED_NAME

_PREFIX = "leakhunt-live-"
_NEEDED_BYTES = 16 << 20
_PLACES = ("/dev/shm", "/tmp", "/var/tmp", "/run")


def pids_that_map(folder: Path) -> set[int]:
    """A monitored service keeps files of its spool mapped, even while it has no judge."""
    pids = filter(str.isdigit, os.listdir("/proc"))
    return {int(it) for it in pids if f"/{folder.name}/" in procfs.read_text(f"/proc/{it}/maps")}


class ForeignFolder:
    """A folder in a process's file system, which stays within reach after that has ended."""

    def __init__(self, pid: int, inner: Path) -> None:
        """`inner` is its path as the process sees it."""
        self.inner = inner
        self.descriptor = os.open(f"/proc/{pid}/root{inner.parent.parent}", os.O_DIRECTORY)
        self.outer = Path(f"/proc/self/fd/{self.descriptor}", *inner.parts[-2:])
        self._locks: list[int] = []
        self._sweeper: subprocess.Popen[bytes] | None = None

    @classmethod
    def make(cls, pid: int, holds_code: bool = False) -> "ForeignFolder":
        places = list(dict.fromkeys([*_PLACES, tempfile.gettempdir()]))
        for place in places:
            with contextlib.suppress(OSError):
                status = os.statvfs(parent := Path(f"/proc/{pid}/root{place}"))
                is_unfit = holds_code and status.f_flag & os.ST_NOEXEC
                if is_unfit or status.f_bavail * status.f_frsize < _NEEDED_BYTES:
                    continue
                remove_abandoned(parent, _PREFIX, lambda path: bool(pids_that_map(path)))
                name = os.path.basename(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
                folder = cls(pid, Path(place, name, secrets.token_hex(16)))
                folder.outer.mkdir()
                # Its processes may be another user's. Only they know the inner folder's name.
                folder.outer.parent.chmod(0o711)
                folder.outer.chmod(0o777)
                return folder
        raise LeakhuntError(
            f"None of {', '.join(places)} in the file system of process {pid} can be written, has "
            f"{_NEEDED_BYTES >> 20} MiB free{', and may hold code' * holds_code}. Mount a tmpfs or "
            "an empty volume at one of them."
        )

    def lock(self) -> bool:
        """Tell the probe that leakhunt lives. Return False if another leakhunt has the folder."""
        for path in (self.outer.parent, self.outer):
            self._locks.append(os.open(path, os.O_DIRECTORY))
        try:
            fcntl.flock(self._locks[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._locks[1], fcntl.LOCK_EX)
        return True

    def remove_if_killed(self) -> None:
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", sweeper.__file__, self.outer.parent],
            pass_fds=[self.descriptor],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _publish(self, source: Path, relative_path: Path) -> None:
        for folder in reversed(relative_path.parents[:-1]):
            (self.outer / folder).mkdir(exist_ok=True)
            (self.outer / folder).chmod(0o755)
        shutil.copyfile(source, self.outer / relative_path)
        (self.outer / relative_path).chmod(0o644)

    def add_agent(self) -> None:
        for source in AGENT_FOLDER.rglob("*.py"):
            self._publish(source, source.relative_to(AGENT_FOLDER.parents[2]))

    def add_probe(self) -> Path:
        self._publish(PROBE_LIBRARY, Path(INJECTED_NAME))
        return self.inner / INJECTED_NAME

    def unlock(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def remove(self) -> None:
        shutil.rmtree(self.outer.parent, ignore_errors=True)

    def close(self) -> None:
        self.unlock()
        if self._sweeper:
            with self._sweeper:  # closes the pipe, and reaps
                self._sweeper.kill()
        os.close(self.descriptor)


def spool_of(pid: int) -> Path | None:
    """Return the spool of a process that was started under `leakhunt monitor`, as it sees it."""
    paths = [Path(each.path) for each in procfs.regions(pid)]
    if not any(each.name.startswith(PROBE_LIBRARY.name) for each in paths):
        return None
    boards = (
        it for it in paths if it.name == "board" and it.parent.parent.name.startswith(_PREFIX)
    )
    return next((each.parent for each in boards), None)
