"""Reaps children that leakhunt did not start: those left by an exec, and any orphan of PID 1."""

import contextlib
import os
from collections.abc import Container


class StrayReaper:
    # Only the command line turns this on. Under the API, such children are the caller's, and so
    # are their exit statuses.
    is_enabled = False

    def __init__(self, awaited_pids: Container[int]) -> None:
        self._awaited_pids = awaited_pids

    def reap(self) -> None:
        """Reap the children that have ended, up to the first that other code will wait for."""
        with contextlib.suppress(ChildProcessError):
            while self.is_enabled:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in self._awaited_pids:
                    return
                os.waitpid(ended.si_pid, 0)
