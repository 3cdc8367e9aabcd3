"""The allocators known by name, and where their libraries are."""

import difflib
import functools
import os
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from leakhunt._errors import UsageError
from leakhunt._files import bundled, user_cache

SYSTEM = "system"
_ALIASES = {"glibc": SYSTEM}


class Profile(msgspec.Struct, forbid_unknown_fields=True):
    libraries: list[str]
    variables: list[str]
    packages: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Allocator:
    name: str
    library: Path | None  # none for the system's own
    variable_prefixes: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)


class NotInstalledError(UsageError):
    """A known allocator whose library is not on this machine."""


@functools.cache
def profiles() -> dict[str, Profile]:
    text = bundled("allocators/profiles.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, Profile])


def cache_folder() -> Path:
    return user_cache() / "allocators" / os.uname().machine


def _library_folders() -> list[Path]:
    multiarch = sysconfig.get_config_var("MULTIARCH") or f"{os.uname().machine}-linux-gnu"
    chosen = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    usual = [
        f"/usr/lib/{multiarch}",
        "/usr/lib64",
        "/usr/lib",
        "/usr/local/lib",
        "/usr/local/lib64",
    ]
    return [*map(Path, chosen), cache_folder(), *map(Path, usual)]


def find_library(profile: Profile) -> Path | None:
    candidates = (folder / name for folder in _library_folders() for name in profile.libraries)
    return next((path.absolute() for path in candidates if path.is_file()), None)


def find_allocator(name: str) -> Allocator:
    """By name, or by a library's path."""
    known = profiles()
    key = _ALIASES.get(name.lower(), name.lower())
    if key in known:
        library = find_library(known[key])
        if library is None and key != SYSTEM:
            raise NotInstalledError(f"{key} is not installed. Run `leakhunt allocators install`.")
        return Allocator(key, library, tuple(known[key].variables))
    if "/" in name or ".so" in name:
        path = Path(name).expanduser()
        if not path.is_file():
            raise UsageError(f"The allocator library {name} does not exist. Check its path.")
        prefixes = tuple(prefix for profile in known.values() for prefix in profile.variables)
        return Allocator(name, path.absolute(), prefixes)
    guesses = difflib.get_close_matches(key, [*known, *_ALIASES], n=1)
    guess = f" Did you mean {guesses[0]}?" if guesses else ""
    raise UsageError(
        f"There is no allocator named {name!r}.{guess} "
        f"Choose from {', '.join(known)}, or give a library's path."
    )
