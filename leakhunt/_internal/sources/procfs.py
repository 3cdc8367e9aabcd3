"""Reads /proc. A process that has gone reads as empty."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Literal, NamedTuple

from ..model.names import printable

_SMAPS_ENTRY = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+(?: \S+){4} *(.*)\n(?:[A-Z].*\n)*?Rss: +(\d+) kB\nPss: +(\d+)", re.M
)


class Region(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


class SystemCall(NamedTuple):
    number: int
    arguments: list[int]


def read_text(path: str | Path) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _kibibyte_fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[2:] == ["kB"]}


def memory_status(pid: int) -> dict[str, int]:
    return _kibibyte_fields(f"/proc/{pid}/status")


def is_alive(pid: int) -> bool:
    """A zombie has no memory, and so counts as gone."""
    return bool(memory_status(pid).get("VmRSS"))


def resident_bytes(pid: int, with_files: bool) -> int:
    status = memory_status(pid)
    return status.get("VmRSS", 0) - status.get("RssFile", 0) * (not with_files)


def unreclaimable_share_bytes(pid: int) -> int | None:
    """Return PSS less the pages of files, or None if the kernel does not say."""
    fields = _kibibyte_fields(f"/proc/{pid}/smaps_rollup")
    return fields["Pss"] - fields["Pss_File"] if "Pss_File" in fields else None


def regions(pid: int) -> list[Region]:
    found = []
    for line in read_text(f"/proc/{pid}/maps").split("\n")[:-1]:
        span, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Region(start, end, permissions, path[0] if path else ""))
    return found


class SocketNames:
    """Remembers the names of one process's sockets.

    The kernel's tables list every connection of the machine, and those that have just closed too.
    So unless `all_now` is given, they are read only for a socket that has lasted between two looks.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._names: dict[str, str | None] = {}  # by inode

    def of(self, inodes: list[str], all_now: bool) -> dict[str, str | None]:
        unnamed = (each for each in inodes if not self._names.get(each))
        if any(all_now or each in self._names for each in unnamed):
            kinds = _socket_kinds(self._pid)
            self._names = {each: kinds.get(each, "socket") for each in inodes}
        self._names = {each: self._names.get(each) for each in inodes}
        return self._names


def descriptor_targets(
    pid: int, known: SocketNames | None = None, all_now: bool = True
) -> dict[int, str]:
    """Name what each is open on. Sockets and pipes lose their inodes, so that they add up."""
    targets = {}
    for name in _list(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets[int(name)] = printable(os.readlink(f"/proc/{pid}/fd/{name}"))
    inodes = [each[8:-1] for each in targets.values() if each.startswith("socket:[")]
    sockets = (known or SocketNames(pid)).of(inodes, all_now)
    for number, target in targets.items():
        if target.startswith("socket:["):
            targets[number] = sockets[target[8:-1]] or "socket"
        elif target.startswith("pipe:["):
            targets[number] = "pipe"
        elif target.startswith("anon_inode:"):
            targets[number] = target.removeprefix("anon_inode:").strip("[]")
    return targets


def _socket_kinds(pid: int) -> dict[str, str]:
    kinds = {}
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in map(str.split, read_text(f"/proc/{pid}/net/{table}").splitlines()[1:]):
            port = int(row[2].rpartition(":")[2], 16)
            kinds[row[9]] = f"{table[:3].upper()} socket" + (f" to port {port}" if port else "")
    for row in map(str.split, read_text(f"/proc/{pid}/net/unix").splitlines()[1:]):
        if len(row) > 6:
            kinds[row[6]] = "Unix socket"
    return kinds


def thread_names(pid: int) -> dict[int, str]:
    tasks = f"/proc/{pid}/task"
    return {
        int(task): printable(read_text(f"{tasks}/{task}/comm").strip()) for task in _list(tasks)
    }


def thread_activity(pid: int, thread_id: int) -> SystemCall | Literal["running"] | None:
    """Return None for a thread that has ended, or is blocked outside any system call."""
    words = read_text(f"/proc/{pid}/task/{thread_id}/syscall").split()
    if len(words) > 6:
        return SystemCall(int(words[0]), [int(each, 16) for each in words[1:7]])
    return "running" if words == ["running"] else None


def descriptor_limit(pid: int) -> int | None:
    found = re.search(r"^Max open files +(\d+)", read_text(f"/proc/{pid}/limits"), re.M)
    return int(found[1]) if found else None


def thread_limit(pid: int) -> int | None:
    """Return the most threads that it could have, if nothing else took any."""
    per_user = re.search(r"^Max processes +(\d+)", read_text(f"/proc/{pid}/limits"), re.M)
    is_root = re.search(r"^Uid:\s+0\s", read_text(f"/proc/{pid}/status"), re.M)
    limits = [int(per_user[1])] if per_user and not is_root else []
    # Each thread's stack and its guard page are two mappings.
    for name, each in (("kernel/threads-max", 1), ("kernel/pid_max", 1), ("vm/max_map_count", 2)):
        limits += [int(text) // each for text in read_text(f"/proc/sys/{name}").split()]
    return min(limits, default=None)


def reset_highest_rss(pid: int) -> None:
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def has_children(pid: int) -> bool:
    tasks = f"/proc/{pid}/task"
    return any(read_text(f"{tasks}/{task}/children") for task in _list(tasks))


class Share(NamedTuple):
    pss: int
    rss: int
    file_pss: int  # the part of PSS that lies in mappings of files


def proportional_bytes(pid: int, left_out: str) -> Share:
    """Measure a process, without the mappings of files whose path begins with `left_out`."""
    pss = rss = file_pss = 0
    for path, resident_kib, share_kib in _SMAPS_ENTRY.findall(read_text(f"/proc/{pid}/smaps")):
        if not path.startswith(left_out):
            pss, rss = pss + 1024 * int(share_kib), rss + 1024 * int(resident_kib)
            file_pss += 1024 * int(share_kib) if path.startswith("/") else 0
    if not rss:  # another user's process hides its mappings, so its whole RSS stands in for both
        pss = rss = memory_status(pid).get("VmRSS", 0)
    return Share(pss, rss, file_pss)


def machine_memory_bytes() -> int | None:
    return _kibibyte_fields("/proc/meminfo").get("MemTotal")


def describe_machine() -> dict[str, str]:
    model = re.search(r"^model name.*?:(.*)", read_text("/proc/cpuinfo"), re.M)
    return {
        "architecture": platform.machine(),
        "kernel": platform.release(),
        "libc": os.confstr("CS_GNU_LIBC_VERSION") or "",
        "processor": model[1].strip() if model else "",
        "cores": str(len(os.sched_getaffinity(0))),
    }
