"""Reads a process's cgroups, under version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..model.launch import CgroupReading
from .procfs import machine_memory_bytes, read_text


class _Version(NamedTuple):
    mount: str
    charge: str
    limit: str
    events: str
    files: str  # these two are keys of memory.stat, and the first includes the second
    shared: str


_VERSION_1 = _Version(
    "memory",
    "memory.usage_in_bytes",
    "memory.limit_in_bytes",
    "memory.oom_control",
    "total_cache",
    "total_shmem",
)
_VERSION_2 = _Version("", "memory.current", "memory.max", "memory.events", "file", "shmem")
# Version 1 writes "no limit" as the largest number that it can.
_UNLIMITED_BYTES = 1 << 62


def _number(path: Path) -> int | None:
    text = read_text(path).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED_BYTES else None


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, read_text(path).splitlines())}


def _effective_limit(limit_file: Path, parts: dict[str, int]) -> int | None:
    """Version 1 also gives the tightest limit of all ancestors, even of those not mounted."""
    limits = (_number(limit_file), parts.get("hierarchical_memory_limit"))
    return min((each for each in limits if each and each < _UNLIMITED_BYTES), default=None)


def _readings(root: Path, pid: int | str) -> Iterator[CgroupReading]:
    """Yield a group and then its ancestors, of which a container mounts only the last."""
    for line in read_text(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # Another process's group may lie outside our own cgroup namespace.
        if (controllers and "memory" not in controllers.split(",")) or group.startswith("/.."):
            continue
        version = _VERSION_1 if controllers else _VERSION_2
        for ancestor in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / version.mount / str(ancestor).lstrip("/")
            if (charge := _number(folder / version.charge)) is not None:
                parts = _table(folder / "memory.stat")
                shared = parts.get(version.shared, 0)
                yield CgroupReading(
                    charge=charge,
                    limit=_effective_limit(folder / version.limit, parts),
                    page_cache=parts.get(version.files, shared) - shared,
                    shared_memory=shared,
                    oom_kills=_table(folder / version.events).get("oom_kill", 0),
                )


def read_cgroup(root: Path = Path("/"), pid: int | str = "self") -> CgroupReading | None:
    """Read the group with the tightest limit, or else the innermost.

    A limit applies to the charge of the group that sets it, which includes that of our siblings.
    So of those with the same limit, the outermost is read. If the group that sets it is not
    mounted, the charge is only the part of it that can be seen.
    """
    readings = list(_readings(root, pid))
    limited = [each for each in reversed(readings) if each.limit]
    return min(limited, key=lambda each: each.limit or 0, default=next(iter(readings), None))


def oom_kills() -> int | None:
    """Count in our own group, where version 1 records them even if the limit is an ancestor's."""
    return next((each.oom_kills for each in _readings(Path("/"), "self")), None)


def task_limit(pid: int, root: Path = Path("/")) -> int | None:
    """Return the tightest limit on threads and processes, of a process's group or an ancestor."""
    limits = []
    for line in read_text(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for ancestor in (Path(group), *Path(group).parents) if controllers in ("", "pids") else ():
            folder = root / "sys/fs/cgroup" / controllers / str(ancestor).lstrip("/")
            limits.append(_number(folder / "pids.max"))
    return min(filter(None, limits), default=None)


def memory_limit_bytes(pid: int | str = "self") -> int | None:
    cgroup = read_cgroup(pid=pid)
    limits = (cgroup.limit if cgroup else None, machine_memory_bytes())
    return min(filter(None, limits), default=None)
