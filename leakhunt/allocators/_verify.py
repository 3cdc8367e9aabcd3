"""Decides, from who really serves each call in the target, whether an allocator took over."""

import os
from collections.abc import Mapping

from leakhunt._errors import UsageError
from leakhunt.allocators._catalogue import Allocator


def _serves(allocator: Allocator, library: str) -> bool:
    if allocator.library is None:
        return os.path.basename(library).startswith(("libc.so", "libc-"))
    return os.path.realpath(library) == os.path.realpath(allocator.library)


def verify_takeover(allocator: Allocator, servers: Mapping[str, str]) -> None:
    """`servers` maps each function of the malloc family to the library that defines it."""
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
