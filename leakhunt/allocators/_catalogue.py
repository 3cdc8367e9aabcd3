"""The allocators known by name, and where their libraries are."""

import difflib
import functools
import os
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from leakhunt._errors import UsageError
from leakhunt._files import bundled, user_cache
from leakhunt.allocators._tunings import Tuning, read_tunings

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
    preload: str = ""  # how a deployment names the library
    debian_package: str = ""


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


def tunings() -> dict[str, Tuning]:
    return read_tunings([*profiles(), *_ALIASES])


def _known_allocator(name: str) -> Allocator:
    name = _ALIASES.get(name, name)
    profile = profiles()[name]
    if name == SYSTEM:
        return Allocator(name, None, tuple(profile.variables))
    if (library := find_library(profile)) is None:
        raise NotInstalledError(f"{name} is not installed. Run `leakhunt allocators install`.")
    major_version = library.name.rpartition(".")[2]
    packages = [package for package in profile.packages["apt"] if major_version in package]
    return Allocator(
        name,
        library,
        tuple(profile.variables),
        preload=library.name,
        debian_package=packages[-1] if packages else "",
    )


def is_library_path(name: str) -> bool:
    return "/" in name or ".so" in name


def canonical_name(name: str) -> str:
    """What results call it. It need not be installed here, but it has to be known."""
    key = name.strip().lower()
    if key in (*profiles(), *_ALIASES):
        return _ALIASES.get(key, key)
    if is_library_path(name):
        if not os.path.isfile(path := os.path.expanduser(name)):
            problem = "is not a file" if os.path.exists(path) else "does not exist"
            raise UsageError(f"The allocator library {name} {problem}. Check its path.")
        return name
    if key in tunings():
        return key
    guesses = difflib.get_close_matches(key, [*profiles(), *_ALIASES, *tunings()], n=1)
    guess = f" Did you mean {guesses[0]}?" if guesses else ""
    raise UsageError(
        f"There is no allocator named {name!r}.{guess} Choose from {', '.join(profiles())}, "
        "a tuning that `leakhunt allocators` lists, or a library's path."
    )


def find_allocator(name: str) -> Allocator:
    """By its name, a tuning's name, or a library's path."""
    name = canonical_name(name)
    if name in profiles():
        return _known_allocator(name)
    if is_library_path(name):
        path = Path(name).expanduser().absolute()
        prefixes = tuple(prefix for profile in profiles().values() for prefix in profile.variables)
        return Allocator(name, path, prefixes, preload=str(path))
    tuning = tunings()[name]
    base = _known_allocator(tuning.allocator)
    prefixes = (*base.variable_prefixes, *tuning.environment)
    return replace(base, name=name, environment=tuning.environment, variable_prefixes=prefixes)
