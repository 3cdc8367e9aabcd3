"""Reads this process's memory and its objects' references by address, without writing to them.

Taking a reference writes to the object, and so copies its page if that is shared since a fork.
Reading an address does not. An address alone is never followed here, because another thread may
free its object at any moment. It becomes a reference only in the same step in which its owner
gives it again. Each such step is one call of `list` on iterators that are written in C: no
bytecode runs meanwhile, so no other thread does. Rewriting one as a loop would make it unsafe.
"""

import collections
import contextlib
import ctypes
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, repeat, takewhile
from operator import attrgetter
from typing import Any

from .budget import PAGE_BYTES

WORD_BYTES = 8
_PAGES_PER_READING = 512
# In the last byte of a page's entry in pagemap, these bits say "present", "of a file" and
# "mapped by this process alone". A shared anonymous page has only the first.
_FLAG_BITS, _SHARED_ANONYMOUS = 0xA1, 0x80
_IS_SHARED = bytes(flags & _FLAG_BITS == _SHARED_ANONYMOUS for flags in range(256))

# Unlike os.pread this keeps the GIL, which a busy thread would take 5 ms to give back each time.
_pread = ctypes.PYFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64
)(("pread", ctypes.PyDLL(None)))

_Address = ctypes.c_void_p
_TRAVERSE_SLOT = 71  # Py_tp_traverse


def _read_file(descriptor: int, offset: int, size_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(size_bytes)
    count = _pread(descriptor, buffer, size_bytes, offset)
    return buffer.raw[: max(0, count)]


class OwnMemory:
    """Reads memory through /proc, where an address that was just freed gives only a short read."""

    def __init__(self) -> None:
        self._open()
        self._shared_pages: dict[int, bytes] = {}

    def _open(self) -> None:
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)
        self._page_map = -1
        with contextlib.suppress(OSError):
            self._page_map = os.open("/proc/self/pagemap", os.O_RDONLY)

    def close(self) -> None:
        for descriptor in (self._memory, self._page_map):
            if descriptor >= 0:
                os.close(descriptor)
        self._memory = self._page_map = -1

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Hold no descriptor while the program's code runs, since it may close or reuse any."""
        self.close()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # with no descriptor to spare, every read is short
                self._open()

    def read(self, address: int, size_bytes: int) -> bytes:
        return _read_file(self._memory, address, size_bytes)

    def words(self, address: int, count: int) -> list[int]:
        """Read `count` words, or fewer where the memory is not mapped."""
        content = self.read(address, count * WORD_BYTES)
        return memoryview(content)[: len(content) // WORD_BYTES * WORD_BYTES].cast("Q").tolist()

    def is_shared(self, address: int) -> bool:
        """Say whether a write here would copy a page that is shared with a forked process."""
        run, page = divmod(address // PAGE_BYTES, _PAGES_PER_READING)
        if (flags := self._shared_pages.get(run)) is None:
            size_bytes = _PAGES_PER_READING * WORD_BYTES
            entries = _read_file(self._page_map, run * size_bytes, size_bytes)
            flags = entries[WORD_BYTES - 1 :: WORD_BYTES].translate(_IS_SHARED)
            flags = self._shared_pages[run] = flags.ljust(_PAGES_PER_READING, b"\0")
        return flags[page] == 1


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """Return a private copy, so that the program's own `ctypes.pythonapi` is left as it is."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_get_slot = _python_function("PyType_GetSlot", _Address, _Address, ctypes.c_int)
_is_collectable = _python_function("PyObject_IS_GC", ctypes.c_int, _Address)
_next_in_dict = _python_function("PyDict_Next", ctypes.c_int, *[_Address] * 4)
_next_in_set = _python_function("_PySet_NextEntry", ctypes.c_int, *[_Address] * 4)
_Traverse = ctypes.PYFUNCTYPE(ctypes.c_int, _Address, _Address, _Address)
_value_of = attrgetter("value")


def traverse_function(kind: type) -> int | None:
    """Return the address of the type's `tp_traverse`."""
    address: int | None = _get_slot(id(kind), _TRAVERSE_SLOT)
    return address


def _run_uninterrupted(*parts: Iterable[Any]) -> list[Any]:
    # A collection could run a finalizer, which is bytecode. The search turned the collector off,
    # but another thread may have turned it on again.
    return list(chain(iter(gc.disable, None), *parts))


class Traverser:
    """Calls an object's `tp_traverse`, as the collector does, with a visitor that is C code."""

    def __init__(self) -> None:
        # A visit looks its address up here. That stores it, and returns the factory's next value,
        # which ends the traversal if it is not 0.
        self._visited: collections.defaultdict[int, int] = collections.defaultdict(int)
        self._record = ctypes.PYFUNCTYPE(ctypes.c_int, _Address)(self._visited.__getitem__)
        self._functions: dict[int, Any] = {}

    def _traversal(self, owner: object, visitor: Any) -> Iterator[int]:
        """Return an iterator that traverses when it is advanced, and yields the result."""
        slot = _is_collectable(id(owner)) and traverse_function(type(owner))
        if not slot:
            return iter([0])
        if slot not in self._functions:
            self._functions[slot] = _Traverse(slot)
        return map(self._functions[slot], [id(owner)], [visitor], [None])

    def _recording(self, owner: object, most: int) -> Iterator[int]:
        self._visited.clear()
        self._visited.default_factory = chain(repeat(0, most), repeat(1)).__next__
        return self._traversal(owner, self._record)

    def addresses(self, owner: object, most: int) -> tuple[list[int], bool]:
        """Return the addresses of the first `most` referents, and whether those are all."""
        (was_cut_short,) = _run_uninterrupted(self._recording(owner, most))
        return list(self._visited), not was_cut_short

    def has_at_most(self, owner: object, most: int) -> bool:
        """Count the referents, repeats included, without storing them."""
        count = ctypes.PYFUNCTYPE(ctypes.c_int)(chain(repeat(0, most), repeat(1)).__next__)
        return _run_uninterrupted(self._traversal(owner, count)) == [0]

    def take(self, owner: object, most: int, addresses: list[int]) -> list[object]:
        """Return the objects at those addresses that are still among the first `most` referents."""
        slots = (ctypes.py_object * most)()
        (_Address * most).from_buffer(slots)[: len(addresses)] = [*addresses]
        is_still_held = map(self._visited.__contains__, addresses)
        return _run_uninterrupted(
            compress(self._recording(owner, most), [False]),
            map(slots.__getitem__, compress(range(most), is_still_held)),
        )


class TableCursor:
    """Steps through a dict's keys and values, or a set's members, by position in its table.

    An ordinary iterator fails if another thread changes the size. This one goes on, and at worst
    misses or repeats some entries.
    """

    def __init__(self, table: object, position: int = 0) -> None:
        is_dict = issubclass(type(table), dict)
        self.width = 2 if is_dict else 1  # objects in an entry
        self._table = table
        self._step: Callable[..., int] = _next_in_dict if is_dict else _next_in_set
        self._position = ctypes.c_ssize_t(position)
        self._outputs = (_Address(), _Address())  # a key, and its value or its hash
        self._objects = [ctypes.py_object.from_buffer(each) for each in self._outputs]

    def _advance(self, count: int, fields: Iterable[Any]) -> list[tuple[Any, ...]]:
        arguments = (id(self._table), *map(ctypes.addressof, (self._position, *self._outputs)))
        steps = takewhile(bool, map(self._step, *(repeat(each, count) for each in arguments)))
        # zip stops at the first step that fails, before it reads that step's stale outputs.
        values = (map(_value_of, repeat(each)) for each in fields)
        return _run_uninterrupted(zip(steps, *values, strict=False))

    def next_objects(self, count: int) -> list[object]:
        """Return the objects of the next `count` entries, each key before its value."""
        rows = self._advance(count, self._objects[: self.width])
        return [each for row in rows for each in row[1:]]

    def next_addresses(self, count: int) -> list[tuple[int, ...]]:
        """Return for each entry a 1, the position after it, and the addresses of its objects."""
        return self._advance(count, (self._position, *self._outputs[: self.width]))

    def object_before(self, position: int, field: int) -> list[object]:
        """Return an entry's key (field 0) or value (field 1), or nothing if it has gone."""
        resume_at, self._position.value = self._position.value, position - 1
        rows = self._advance(1, [self._objects[field]])
        self._position.value = resume_at
        return [row[1] for row in rows]
