"""Tells from outside whether any thread of a process holds one of the dynamic loader's locks."""

import re

from .images import Image, Memory

LOADER = re.compile(r"ld-linux-x86-64\.so\.2|ld-2\.\d+\.so")
# The locks' places differ between releases, but all are recursive mutexes within this many bytes.
_STATE_BYTES = 3584
# A held one has, in 32 bits each, its state, depth, owner, users and kind, and then zeros.
_HELD_LOCK = re.compile(rb"[\x01\x02]\x00{3}.{12}\x01\x00{23}", re.S)


class BusyLoaderError(Exception):
    """The process kept one of the loader's locks for as long as leakhunt waited."""


class LoaderLocks:
    def __init__(self, memory: Memory, loaders: list[Image]) -> None:
        self._memory = memory
        self._addresses = list(filter(None, (it.address_of("_rtld_global") for it in loaders)))

    def are_free(self) -> bool:
        states = (self._memory.read(each, _STATE_BYTES) for each in self._addresses)
        return not any(map(_HELD_LOCK.search, states))
