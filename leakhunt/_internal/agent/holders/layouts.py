"""Reads the blocks that CPython's containers keep for themselves, which no interface lists."""

import ctypes
import functools
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from .borrowed import WORD_BYTES, OwnMemory

LRU_CACHE: Any = type(functools.lru_cache(id))
# A deque's block is a link to the left, this many items, and a link to the right.
_DEQUE_BLOCK_ITEMS = 64
_FIRST_DEQUE_BLOCK_OFFSET = 3 * WORD_BYTES
# An OrderedDict is a dict, its first and last nodes, and then a table of nodes and its length.
_NODE_TABLE_OFFSET = dict.__basicsize__ + 2 * WORD_BYTES
_NODES_PER_READING = 4096
# An lru_cache begins with the root of its links, whose fields change. Its index comes later.
_LRU_ROOT_WORDS = 7


def deque_blocks(queue: Any, memory: OwnMemory) -> Iterator[tuple[int, list[int]]]:
    """Yield each block's address, and its items' addresses. Any of them may be stale."""
    ends = memory.words(id(queue) + _FIRST_DEQUE_BLOCK_OFFSET, 2)
    address, last = ends or (0, 0)
    for _ in range(deque.__len__(queue) // _DEQUE_BLOCK_ITEMS + 2):
        if not (words := memory.words(address, _DEQUE_BLOCK_ITEMS + 2)):
            return
        yield address, words[1:-1]
        if address == last:
            return
        address = words[-1]


def inner_blocks(container: Any, memory: OwnMemory) -> Iterator[list[int]]:
    """Yield the addresses of a deque's blocks or an OrderedDict's nodes, some at a time."""
    if type(container) is not OrderedDict:
        yield from ([address] for address, _ in deque_blocks(container, memory))
        return
    table, length = memory.words(id(container) + _NODE_TABLE_OFFSET, 2) or (0, 0)
    for start in range(0, length, _NODES_PER_READING):
        yield memory.words(table + start * WORD_BYTES, min(_NODES_PER_READING, length - start))


def lru_index(cache: object, memory: OwnMemory) -> dict[Any, Any]:
    """Return an lru_cache's dict. The cache never replaces it, so its address is safe to follow."""
    for address in memory.words(id(cache), LRU_CACHE.__basicsize__ // WORD_BYTES)[_LRU_ROOT_WORDS:]:
        if memory.words(address + WORD_BYTES, 1) == [id(dict)]:
            index: dict[Any, Any] = ctypes.cast(address, ctypes.py_object).value
            return index
    return {}
