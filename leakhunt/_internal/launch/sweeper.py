"""Ends what a workload left running, and removes its spool, even if the supervisor was killed.

Run as a script, on the standard library alone, it waits for its standard input to close.
"""

import collections
import contextlib
import os
import signal
import sys
import time

# Set to the spool's path in a workload, which hands it down to whatever it starts.
MARK = "LEAKHUNT_WORKLOAD"
# Set to the spool's path in a command's keeper, which ends by itself once its descendants have.
KEEPER_MARK = "LEAKHUNT_KEEPER"
_POLL_SECONDS = 0.05
_KILLING_SECONDS = 5.0
# By then a probe that was attached has seen that its supervisor has gone.
_LETTING_GO_SECONDS = 2.0
# In /proc/PID/stat, counted from the field after the name.
_STATE, _PARENT, _THREADS, _START_TICKS = 0, 1, 17, 19

# The start time tells a process from a later one that has the same pid.
Leftover = collections.namedtuple("Leftover", ["pid", "start_ticks", "is_probed"])


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _stat_fields(pid: int | str) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()


def start_ticks(pid: int) -> int | None:
    fields = _stat_fields(pid)
    return int(fields[_START_TICKS]) if fields else None


def _running_since(first_ticks: int) -> dict[int, list[bytes]]:
    """Return the stat fields by pid. A zombie with threads left has only lost its main thread."""
    return {
        pid: fields
        for pid in map(int, filter(str.isdigit, os.listdir("/proc")))
        if (fields := _stat_fields(pid))
        and int(fields[_START_TICKS]) >= first_ticks
        and (fields[_STATE] != b"Z" or int(fields[_THREADS]) > 1)
    }


def _is_probed(pid: int, spool: str) -> bool:
    """Tell whether it maps tables in its own name. A supervisor maps only those of others."""
    paths = (
        line.partition(os.fsencode(f"{spool}/"))[2] for line in _read(pid, "maps").split(b"\n")
    )
    return any(os.path.basename(path).startswith(b"%d-" % pid) for path in paths if path)


def find_leftovers(spool: str, first_ticks: int) -> list[Leftover]:
    """Find the processes with the mark or the probe, and all descendants of those or the keeper.

    No one sign is enough: a server may write its title over its environment, a static program
    has no probe, and the keeper may have been killed.
    """
    running = _running_since(first_ticks)
    probed = {pid for pid in running if _is_probed(pid, spool)}
    found, keepers = set(probed), set()
    for pid in running:
        environment = _read(pid, "environ").split(b"\0")
        if os.fsencode(f"{MARK}={spool}") in environment:
            found.add(pid)
        elif os.fsencode(f"{KEEPER_MARK}={spool}") in environment:
            keepers.add(pid)
    generation = found | keepers
    while generation:
        generation = {pid for pid in running if int(running[pid][_PARENT]) in generation} - found
        found |= generation
    return [Leftover(pid, int(running[pid][_START_TICKS]), pid in probed) for pid in sorted(found)]


def signal_leftover(leftover: Leftover, number: int) -> None:
    """Send the signal, unless the pid has gone to another process since the scan."""
    if start_ticks(leftover.pid) == leftover.start_ticks:
        with contextlib.suppress(OSError):
            os.kill(leftover.pid, number)


def kill_leftovers(spool: str, first_ticks: int) -> None:
    """Kill until none is found, since one of them may have been forking."""
    deadline = time.monotonic() + _KILLING_SECONDS
    while (found := find_leftovers(spool, first_ticks)) and time.monotonic() < deadline:
        for leftover in found:
            signal_leftover(leftover, signal.SIGKILL)
        time.sleep(_POLL_SECONDS / 10)


def _end_workload(spool: str, grace_seconds: float) -> None:
    deadline = time.monotonic() + grace_seconds
    first_ticks = start_ticks(os.getpid()) or 0
    for leftover in find_leftovers(spool, first_ticks):
        # The probe sends its own, and many servers take a second as an order to drop their work.
        if not leftover.is_probed:
            signal_leftover(leftover, signal.SIGTERM)
    while find_leftovers(spool, first_ticks) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    kill_leftovers(spool, first_ticks)


def _main(spool: str, grace_seconds: str | None = None) -> None:
    """With no grace, the processes are a live service's, and only the folder is ours."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    if grace_seconds is None:
        time.sleep(_LETTING_GO_SECONDS)
    else:
        _end_workload(spool, float(grace_seconds))
    import shutil  # it would double the cost of a start, and most never come this far

    shutil.rmtree(spool, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
