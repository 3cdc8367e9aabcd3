"""Lists the known allocators and tunings, and checks that one has taken over in a process."""

import difflib
import functools
import os
import re
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..paths import bundled, user_cache
from ..user_files import as_setting, line_of, nearest, read_toml

SYSTEM = "system"
_ALIASES = {"glibc": SYSTEM}


class Tuning(msgspec.Struct):
    allocator: str
    environment: dict[str, str]
    description: str = ""


def user_tunings_file() -> Path:
    if chosen := os.environ.get("LEAKHUNT_TUNINGS"):
        if not os.path.isfile(chosen):
            raise UsageError(f"LEAKHUNT_TUNINGS names {chosen}, which is not a file.")
        return Path(chosen)
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return folder / "leakhunt" / "tunings.toml"


def _read_tuning(where: str, table: object, allocators: Collection[str]) -> Tuning:
    if not isinstance(table, dict):
        raise UsageError(
            f"{where} is not a table. Start each tuning with a line such as [my-tuning]."
        )
    fields = {key.lower(): value for key, value in table.items()}
    if len(fields) < len(table):
        raise UsageError(f"{where} has a key twice, in different letter case. Remove one.")
    for key in fields.keys() - set(Tuning.__struct_fields__):
        meant = nearest(key, Tuning.__struct_fields__)
        raise UsageError(f"{where} has an unknown key, {key!r}. Did you mean {meant}?")
    if isinstance(settings := fields.get("environment"), dict):
        fields["environment"] = {name: as_setting(value) for name, value in settings.items()}
    try:
        tuning = msgspec.convert(fields, Tuning)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is wrong: {error}.") from error
    for name in tuning.environment:
        if not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{where} sets {name!r}, which is no variable's name. Correct it.")
    tuning.allocator = tuning.allocator.strip().lower()
    if tuning.allocator not in allocators:
        raise UsageError(
            f"{where} names the allocator {tuning.allocator!r}. Use one of {', '.join(allocators)}."
        )
    return tuning


def tunings() -> dict[str, Tuning]:
    """Read leakhunt's tunings, and then the user's. These may replace leakhunt's own."""
    allocators, found = [*profiles(), *_ALIASES], {}
    for path in (bundled("allocators/tunings.toml"), user_tunings_file()):
        for name, table in read_toml(path).items() if path.is_file() else ():
            try:
                if name.lower() in (*allocators, "all"):
                    raise UsageError(f"[{name}] has a name that is already taken. Choose another.")
                found[name.lower()] = _read_tuning(f"[{name}]", table, allocators)
            except UsageError as error:
                raise UsageError(f"{path}:{line_of(path, [name])}: {error}") from None
    return found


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
    usual = f"/usr/lib/{multiarch}", "/usr/lib64", "/usr/lib", "/usr/local/lib", "/usr/local/lib64"
    return [*map(Path, chosen), cache_folder(), *map(Path, usual)]


def find_library(profile: Profile) -> Path | None:
    candidates = (folder / name for folder in _library_folders() for name in profile.libraries)
    return next((path.absolute() for path in candidates if path.is_file()), None)


def _known_allocator(name: str) -> Allocator:
    name = _ALIASES.get(name, name)
    profile = profiles()[name]
    if name == SYSTEM:
        return Allocator(name, None, tuple(profile.variables))
    if (library := find_library(profile)) is None:
        raise NotInstalledError(f"{name} is not installed. Run `leakhunt allocators install`.")
    major_version = library.name.rpartition(".")[2]
    packages = [package for package in profile.packages["apt"] if major_version in package]
    package, prefixes = packages[-1] if packages else "", tuple(profile.variables)
    return Allocator(name, library, prefixes, preload=library.name, debian_package=package)


def allocator_named_by(library: str) -> str:
    """Return the name of the allocator that a library, which serves malloc, seems to be."""
    name = os.path.basename(library)
    is_glibc = name.startswith(("libc.so", "libc-"))
    return next((each for each in profiles() if each in name), SYSTEM if is_glibc else name)


def is_library_path(name: str) -> bool:
    return "/" in name or ".so" in name


def canonical_name(name: str) -> str:
    """Return the name that results use for a known allocator. It need not be installed here."""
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
    """Find an allocator by its name, a tuning's name, or a library's path."""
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


def _serves(allocator: Allocator, library: str) -> bool:
    if allocator.library is None:
        return os.path.basename(library).startswith(("libc.so", "libc-"))
    return os.path.realpath(library) == os.path.realpath(allocator.library)


def verify_takeover(allocator: Allocator, servers: Mapping[str, str]) -> None:
    """Raise unless the allocator is the library that `servers` gives for each malloc function."""
    strays = sorted(name for name, library in servers.items() if not _serves(allocator, library))
    if not strays:
        return
    server = os.path.basename(servers[strays[0]])
    if allocator.library is None:
        raise UsageError(
            f"{strays[0]} is served by {server}, not by glibc, so its figures cannot be reported "
            "as the system's. Take it out of LD_PRELOAD, and pass its path to --allocator."
        )
    remedy = "Use a build that overrides malloc; `leakhunt allocators install` gets one."
    if "malloc" in strays:
        raise UsageError(
            f"{allocator.library} did not take over: malloc is still served by "
            f"{os.path.basename(servers['malloc'])}. {remedy}"
        )
    raise UsageError(
        f"{allocator.library} serves malloc but leaves {', '.join(strays)} to {server}, "
        f"and freeing such a block would crash. {remedy}"
    )
