"""Ends what a workload left running, and removes its spool, even if the supervisor was killed.

Run as a script, on the standard library alone, it waits for its standard input to close.
"""

import contextlib
import os
import signal
import sys
import time

# Set to the spool's path in a workload, which hands it down to whatever it starts.
MARK = "LEAKHUNT_WORKLOAD"
_POLL_SECONDS = 0.05
_KILLING_SECONDS = 5.0
# In /proc/PID/stat, counted from the field after the name.
_STATE, _SESSION, _START_TICKS = 0, 3, 19


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat_fields(pid: int | str) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()


def _leftovers(spool: str, sweeper_pid: int, session: int | None) -> dict[int, bool]:
    """With each, whether the probe is in it. A server may write its title over its environment."""
    found = {}
    first_ticks = int(stat_fields(sweeper_pid)[_START_TICKS])
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = stat_fields(pid)
        if not fields or fields[_STATE] == b"Z" or int(fields[_START_TICKS]) < first_ticks:
            continue
        environment = _read(pid, "environ")
        # Whoever else maps the tables, such as a supervisor, has no probe.
        maps = _read(pid, "maps")
        is_probed = os.fsencode(f"{spool}/") in maps and f"/{pid}-".encode() in maps
        is_marked = os.fsencode(f"{MARK}={spool}") in environment.split(b"\0")
        if is_probed or is_marked or int(fields[_SESSION]) == session:
            found[pid] = is_probed
    return found


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def kill_leftovers(spool: str, sweeper_pid: int, session: int | None) -> None:
    """Again and again, since one of them may have been forking."""
    deadline = time.monotonic() + _KILLING_SECONDS
    while (pids := _leftovers(spool, sweeper_pid, session)) and time.monotonic() < deadline:
        for pid in pids:
            _signal(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS / 10)


def _main(spool: str, grace_seconds: float) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    told = sys.stdin.read()
    session, deadline = int(told) if told else None, time.monotonic() + grace_seconds
    for pid, is_probed in _leftovers(spool, os.getpid(), session).items():
        # The probe sends its own, and many servers take a second as an order to drop their work.
        if not is_probed:
            _signal(pid, signal.SIGTERM)
    while _leftovers(spool, os.getpid(), session) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    kill_leftovers(spool, os.getpid(), session)
    import shutil  # it would double the cost of a start, and most never come this far

    shutil.rmtree(spool, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1], float(sys.argv[2]))
