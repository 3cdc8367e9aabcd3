"""Finds the process behind a pid, and says why it cannot be read or traced, with the remedy."""

import os
import pwd
from pathlib import Path

from ...errors import UsageError
from ..procfs import read_text, thread_names

_CAP_SYS_PTRACE = 19
_CONTAINER_REMEDY = (
    "In a container, add the capability: `--cap-add SYS_PTRACE` for Docker, or SYS_PTRACE under "
    "securityContext.capabilities.add for Kubernetes."
)


def status_of(pid: int | str) -> dict[str, str]:
    lines = (line.partition(":") for line in read_text(f"/proc/{pid}/status").split("\n"))
    return {name: value.strip() for name, _, value in lines if name}


def owner_of(pid: int) -> int:
    return int(status_of(pid).get("Uid", "0").split()[0])


def _may_trace_any() -> bool:
    return bool(int(status_of("self")["CapEff"], 16) >> _CAP_SYS_PTRACE & 1)


def live_thread(pid: int) -> int | None:
    """Return a thread through which its memory can be read. The first may have ended."""
    if "VmRSS" in status_of(pid):
        return pid
    return next((each for each in thread_names(pid) if "VmRSS" in status_of(each)), None)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def reading_refusal(pid: int) -> str:
    refused = f"Permission to read process {pid} was refused"
    if _may_trace_any():
        return (
            f"{refused}, though leakhunt has SYS_PTRACE. Run it as root in the process's own "
            "container, and check AppArmor's or SELinux's log."
        )
    if os.geteuid() == 0:
        return f"{refused}: root here lacks SYS_PTRACE. {_CONTAINER_REMEDY}"
    if (owner := owner_of(pid)) != os.geteuid():
        return (
            f"{refused}: it belongs to {_user_name(owner)}. Run leakhunt as that user, or with "
            f"sudo. {_CONTAINER_REMEDY}"
        )
    return (
        f"{refused}: it has changed its user or group, has capabilities, or is not dumpable. "
        f"Run leakhunt with sudo. {_CONTAINER_REMEDY}"
    )


def tracing_refusal(scope_file: Path = Path("/proc/sys/kernel/yama/ptrace_scope")) -> str | None:
    """Say why Yama would refuse py-spy and memray. It does not guard the rest of /proc."""
    scope = int(read_text(scope_file) or 0)
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which forbids all tracing until the next boot."
    if not scope or _may_trace_any():
        return None
    return (
        f"kernel.yama.ptrace_scope is {scope}. Run leakhunt with sudo, or allow tracing with "
        f"`sudo sysctl kernel.yama.ptrace_scope=0`. {_CONTAINER_REMEDY}"
    )


def _absence(pid: int) -> str:
    try:
        os.getpgid(pid)  # answers for any process, whoever may see it
    except (OSError, OverflowError):
        return (
            f"There is no process {pid}. Find its pid with `pgrep -af NAME`. A container has pids "
            "of its own: give the one that is seen from where leakhunt runs."
        )
    return (
        f"Process {pid} exists, but /proc hides it, as it does when it is mounted with hidepid. "
        "Run leakhunt as the process's user, or with sudo."
    )


def find_process(pid: int) -> int:
    """Return the pid itself or, for a thread's id, that of its process."""
    if not (status := status_of(pid)):
        raise UsageError(_absence(pid))
    pid = int(status["Tgid"])
    if pid == os.getpid():
        raise UsageError(f"Process {pid} is this leakhunt. Give the pid of the program to watch.")
    if live_thread(pid) is not None:
        return pid
    if status["State"].startswith(("Z", "X")):
        raise UsageError(
            f"Process {pid} has ended, and is a zombie until its parent, {status['PPid']}, "
            "collects it. Give the pid of one that is running."
        )
    raise UsageError(f"{pid} is a kernel thread, with no memory to watch. Give a program's pid.")
