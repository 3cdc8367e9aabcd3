"""Tells from a program's file whether the probe can be loaded into it."""

import contextlib
import functools
import os
import shutil
import stat
from enum import Enum
from typing import BinaryIO

import psutil
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.segments import InterpSegment

from ..sources import procfs

# These are the kernel's own limits on `#!` lines.
_SCRIPT_LINE_BYTES = 256
_MOST_NESTED_SCRIPTS = 4
_FROM_OUTSIDE = "or watch it from outside with `leakhunt attach`."


class Obstacle(Enum):
    STATIC = (
        "is statically linked, so the probe cannot be loaded into it",
        f"Use a build that is linked dynamically with glibc, {_FROM_OUTSIDE}",
    )
    MUSL = (
        "is built on musl, and the probe needs glibc",
        f"Use a build for glibc, {_FROM_OUTSIDE}",
    )
    NARROW = (
        "is a 32-bit program, and the probe is 64-bit",
        f"Use a 64-bit build, {_FROM_OUTSIDE}",
    )
    SETUID = (
        "is setuid or setgid, so the loader keeps the probe out of it and of all that it starts",
        "Run leakhunt as the user and group that it changes to, or use a plain copy of it.",
    )
    CAPABILITIES = (
        "has file capabilities, so the loader keeps the probe out of it and of all that it starts",
        "Run leakhunt as root, or use a plain copy of it.",
    )

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = remedy


def _in_privileges(path: str, process: psutil.Process) -> Obstacle | None:
    """Find whether running it would gain privileges. Root gains none from what is setuid root."""
    status, user, group = os.stat(path), process.uids().real, process.gids().real
    if os.statvfs(path).f_flag & os.ST_NOSUID:
        return None
    changes_user = status.st_mode & stat.S_ISUID and status.st_uid != user
    changes_group = status.st_mode & stat.S_ISGID and status.st_gid != group
    may_change = "NoNewPrivs:\t1" not in procfs.read_text(f"/proc/{process.pid}/status")
    if may_change and (changes_user or changes_group):
        return Obstacle.SETUID
    with contextlib.suppress(OSError):
        if user and os.getxattr(path, "security.capability"):
            return Obstacle.CAPABILITIES
    return None


def _in_linking(file: BinaryIO) -> Obstacle | None:
    elf = ELFFile(file)
    if elf.elfclass == 32:
        return Obstacle.NARROW
    segments = list(elf.iter_segments())
    for segment in segments:
        if isinstance(segment, InterpSegment):
            return Obstacle.MUSL if "ld-musl" in segment.get_interp_name() else None
    # The loader itself may be run as a program. It names no loader either, but has a soname.
    is_loader = any(
        any(each.iter_tags("DT_SONAME")) for each in segments if isinstance(each, DynamicSegment)
    )
    return None if is_loader else Obstacle.STATIC


@functools.lru_cache(maxsize=256)
def _in_file(path: str, _changed_ns: int) -> Obstacle | None:
    with contextlib.suppress(OSError, ELFError, ValueError), open(path, "rb") as file:
        return _in_linking(file)
    return None


def _interpreter_of(path: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        line = file.readline(_SCRIPT_LINE_BYTES)
        if line.startswith(b"#!") and (words := line[2:].split()):
            return os.fsdecode(words[0])
    return None


def find_obstacle(path: str, process: psutil.Process | None = None) -> Obstacle | None:
    """Return what keeps the probe out of a program that `process` or leakhunt runs, if known."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        for _ in range(_MOST_NESTED_SCRIPTS):
            path = _interpreter_of(path) or path
        by_privileges = _in_privileges(path, process or psutil.Process())
        return by_privileges or _in_file(path, os.stat(path).st_ctime_ns)
    return None


def obstacle_in_process(process: psutil.Process) -> Obstacle | None:
    with contextlib.suppress(psutil.Error):
        try:
            path = os.readlink(f"/proc/{process.pid}/exe")
        except OSError:  # one that gained privileges shows only its command line
            path = shutil.which(next(iter(process.cmdline()), "")) or ""
        return find_obstacle(path, process)
    return None
