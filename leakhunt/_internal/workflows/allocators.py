"""Finds which allocators can be used here, and installs the others without root.

An allocator comes from the distribution's own archive, and is unpacked into the user's cache.
"""

import contextlib
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..allocators.catalogue import (
    SYSTEM,
    Allocator,
    NotInstalledError,
    cache_folder,
    find_allocator,
    profiles,
    tunings,
)
from ..errors import UsageError, refusing_os_errors
from ..launch.interpreter import find_interpreter
from ..launch.tree import try_allocator

_STEP_SECONDS = 600
_DISTRIBUTIONS = {
    "apt": ("debian", "ubuntu"),
    "dnf": ("fedora", "rhel", "centos", "amzn"),
    "pacman": ("arch",),
    "zypper": ("suse", "opensuse"),
}
_INSTALL_COMMANDS = {"dnf": "dnf install", "pacman": "pacman -S", "zypper": "zypper install"}


def _package_manager() -> str | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    family = [release.get("ID", ""), *release.get("ID_LIKE", "").split()]
    managers = {name: manager for manager, names in _DISTRIBUTIONS.items() for name in names}
    return next((managers[name] for name in family if name in managers), None)


def _run(command: list[str], folder: Path) -> str | None:
    """Run a command. Return the last line of its errors if it failed, or else None."""
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_STEP_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stderr.strip().splitlines() or ["it failed"])[-1] if done.returncode else None


def _download(name: str, apt: list[str], scratch: Path) -> str | None:
    complaint = None
    for package in profiles()[name].packages["apt"]:
        complaint = _run([*apt, "download", package], scratch)
        if complaint is None and any(scratch.glob("*.deb")):
            return None
    return complaint or "apt downloaded nothing"


def _unpack(name: str, scratch: Path) -> str | None:
    archive = next(scratch.glob("*.deb"))
    complaint = _run(["dpkg-deb", "-x", archive.name, name], scratch)
    archive.unlink()
    for library in profiles()[name].libraries:
        for found in (scratch / name).rglob(library):
            partial = cache_folder() / f".{library}.{scratch.name}"
            shutil.copy(found, partial)
            partial.replace(cache_folder() / library)
            return None
    return complaint or "the package does not hold the library"


def install(names: list[str]) -> None:
    manager = _package_manager()
    if manager != "apt":
        if manager is None:
            remedy = f"Install {', '.join(names)} with your package manager."
        else:
            packages = " ".join(profiles()[name].packages[manager][0] for name in names)
            remedy = f"Run: sudo {_INSTALL_COMMANDS[manager]} {packages}"
        raise UsageError(f"leakhunt can fetch allocators only on Debian and Ubuntu. {remedy}")
    remedy = "Set LEAKHUNT_CACHE to a folder that you can write."
    with refusing_os_errors(f"Cannot create {cache_folder()}", remedy):
        cache_folder().mkdir(parents=True, exist_ok=True)
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        apt = system_apt = ["apt-get", "-q"]
        for name in names:
            complaint = _download(name, apt, scratch)
            if complaint and apt is system_apt:
                # Container images come with no package lists, and only root may refresh those.
                (scratch / "lists" / "partial").mkdir(parents=True)
                own_lists = f"Dir::State::lists={scratch}/lists"
                apt = [*apt, "-o", own_lists, "-o", f"Dir::Cache={scratch}"]
                complaint = _run([*apt, "update"], scratch) or _download(name, apt, scratch)
            if complaint := complaint or _unpack(name, scratch):
                problems.append(f"Could not get {name}: {complaint}.")
    if problems:
        remedy = "Check that apt can reach its archive, or give a library's path to --allocator."
        raise UsageError(" ".join([*problems, remedy]))


@dataclass(frozen=True)
class AllocatorState:
    name: str
    state: Literal["usable", "missing", "refused"]
    detail: str  # its library, or what to do


def survey_allocators(python: str | None = None) -> list[AllocatorState]:
    interpreter = find_interpreter(python)
    states = []
    for name in profiles():
        try:
            allocator = find_allocator(name)
            try_allocator(allocator, interpreter)
        except NotInstalledError:
            states.append(AllocatorState(name, "missing", "Run `leakhunt allocators install`."))
        except UsageError as error:
            states.append(AllocatorState(name, "refused", str(error)))
        else:
            states.append(AllocatorState(name, "usable", str(allocator.library or "glibc")))
    return states


def choose_allocators(names: Sequence[str], say: Callable[[str], None]) -> list[Allocator]:
    """Look up allocators by name. `all` stands for each allocator and tuning that is installed."""
    chosen: dict[str, Allocator] = {}
    for name in names or [SYSTEM]:
        for each in [*profiles(), *tunings()] if name.lower() == "all" else [name]:
            try:
                allocator = find_allocator(each)
            except NotInstalledError as error:
                if each == name:
                    raise
                if each in profiles():
                    say(f"{error} It is left out, with its tunings.")
            else:
                chosen.setdefault(allocator.name, allocator)
    return list(chosen.values())


def install_missing(names: Sequence[str], say: Callable[[str], None]) -> None:
    """Install those of the named allocators that are not usable, or with no names, of all."""
    for name in names:
        with contextlib.suppress(NotInstalledError):
            find_allocator(name)  # explains a misspelt name
    asked = {name.lower() for name in names} or profiles().keys()
    wanted = [
        each.name
        for each in survey_allocators()
        if each.state != "usable" and each.name in asked and each.name != SYSTEM
    ]
    if wanted:
        say(f"Getting {', '.join(wanted)}.")
        install(wanted)
