"""What /proc and the cgroup say. A process that has gone reads as empty."""

import contextlib
import os
import platform
from pathlib import Path
from typing import NamedTuple

from leakhunt.capture._journal import printable


class Region(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


def _read(path: str | Path) -> str:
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
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[2:] == ["kB"]}


def memory_status(pid: int) -> dict[str, int]:
    return _kibibyte_fields(f"/proc/{pid}/status")


def regions(pid: int) -> list[Region]:
    found = []
    for line in _read(f"/proc/{pid}/maps").split("\n")[:-1]:
        span, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Region(start, end, permissions, path[0] if path else ""))
    return found


def descriptor_targets(pid: int) -> dict[int, str]:
    """Sockets and pipes lose their inode numbers, so that those of one kind count together."""
    targets = {}
    for name in _list(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets[int(name)] = printable(os.readlink(f"/proc/{pid}/fd/{name}"))
    sockets = _socket_kinds(pid) if any("socket:[" in each for each in targets.values()) else {}
    for number, target in targets.items():
        if target.startswith("socket:["):
            targets[number] = sockets.get(target[8:-1], "socket")
        elif target.startswith("pipe:["):
            targets[number] = "pipe"
        elif target.startswith("anon_inode:"):
            targets[number] = target.removeprefix("anon_inode:").strip("[]")
    return targets


def _socket_kinds(pid: int) -> dict[str, str]:
    kinds = {}
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in map(str.split, _read(f"/proc/{pid}/net/{table}").splitlines()[1:]):
            port = int(row[2].rpartition(":")[2], 16)
            kinds[row[9]] = f"{table[:3].upper()} socket" + (f" to port {port}" if port else "")
    for row in map(str.split, _read(f"/proc/{pid}/net/unix").splitlines()[1:]):
        if len(row) > 6:
            kinds[row[6]] = "Unix socket"
    return kinds


def thread_names(pid: int) -> dict[int, str]:
    tasks = f"/proc/{pid}/task"
    return {int(task): printable(_read(f"{tasks}/{task}/comm").strip()) for task in _list(tasks)}


def has_children(pid: int) -> bool:
    tasks = f"/proc/{pid}/task"
    return any(_read(f"{tasks}/{task}/children") for task in _list(tasks))


def memory_limit_bytes() -> int | None:
    """The tightest of this process's cgroups, or the machine's memory."""
    limits = [_kibibyte_fields("/proc/meminfo").get("MemTotal")]
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = "/sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            root, name = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        for folder in (Path(group), *Path(group).parents):
            if (limit := _read(f"{root}{folder}/{name}").strip()).isdigit():
                limits.append(int(limit))
    return min(filter(None, limits), default=None)


def describe_machine() -> dict[str, str]:
    models = [line for line in _read("/proc/cpuinfo").splitlines() if line.startswith("model name")]
    return {
        "architecture": platform.machine(),
        "kernel": platform.release(),
        "libc": os.confstr("CS_GNU_LIBC_VERSION") or "",
        "processor": models[0].partition(":")[2].strip() if models else "",
        "cores": str(len(os.sched_getaffinity(0))),
    }
