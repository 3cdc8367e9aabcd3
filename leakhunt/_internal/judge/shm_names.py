"""Sums up the names of leaked objects of shared memory, which mostly differ in a random part."""

import os
import re
from collections.abc import Iterable

from ..model.recording import Site

DELETED = " (deleted)"  # the kernel's mark on a file that has no name left
SYSTEM_V = "System V segments"  # as the probe names them


def _stem(names: list[str]) -> str:
    """Return how all the names begin, up to the word in which they differ."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    return start if len(names) == 1 else re.sub(r"[^\W_]*$", "", start)


def _names(sites: Iterable[Site]) -> list[str]:
    return sorted({name.removesuffix(DELETED) for site in sites for name in site.targets})


def pattern_of(site: Site) -> str | None:
    """Return a pattern such as `/dev/shm/psm_*`. It is made here, from names already scrubbed."""
    if not (names := _names([site])):
        return None
    is_deleted = all(name.endswith(DELETED) for name in site.targets)
    return _stem(names) + "*" * (len(names) > 1) + DELETED * is_deleted


def are_open_on(handles: Iterable[Site], objects: Iterable[Site]) -> bool:
    """Say whether descriptors or mappings are of these objects, as far as their names tell."""

    def plain(name: str) -> str:
        return re.sub(r"[\d*]+", "*", name)  # as the recorder tallies numbered names

    stems = tuple(plain(_stem(names)) for site in objects if (names := _names([site])))
    targets = _names(handles)
    return bool(targets) and all(plain(name).startswith(stems) for name in targets)
