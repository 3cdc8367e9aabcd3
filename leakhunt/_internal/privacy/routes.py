"""Names the route of each request, without the values that its path may hold."""

import contextlib
import functools
import itertools
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..model.traffic import Request
from ..model.units import MIB
from .values import REDACTED, is_plain_name, is_safe_segment

OTHER_ROUTES = "other routes"
# A longer table would not be read, and every route's timings are copied many times a second.
_MOST_ROUTES = 50
_SOURCE_SUFFIXES = (
    ".py",
    ".java",
    ".kt",
    ".scala",
    ".js",
    ".ts",
    ".go",
    ".rs",
    ".c",
    ".cc",
    ".cpp",
)
_NOT_THE_PROGRAMS = re.compile(r"\..*|node_modules|site-packages|__pycache__|leakhunt-runs")
# The search takes under a second even where the working folder is `/`.
_MOST_ENTRIES = 5000
_MOST_SOURCE_BYTES = 16 * MIB
_QUOTED_PATH = re.compile(rb"""["'`](?:[A-Z]{3,7} )?([\w^{}<>:$*.-]*+/[\w/^{}<>:$*.-]*+)""")


def _entries_under(roots: Sequence[str]) -> Iterator[str]:
    """Yield the roots and all that is under them, the shallowest first."""
    waiting = deque(roots)
    while waiting:
        yield (path := waiting.popleft())
        with contextlib.suppress(OSError, ValueError), os.scandir(path) as entries:
            waiting += (
                each.path
                for each in itertools.islice(entries, _MOST_ENTRIES)
                if not (_NOT_THE_PROGRAMS.fullmatch(each.name) or each.is_symlink())
            )


def _sources(command: Sequence[str]) -> Iterator[bytes]:
    """Yield the code that a command may run."""
    named = [piece for word in command for piece in re.split(r"[=,:]", word)]
    entries = _entries_under([*filter(os.path.exists, named), os.curdir])
    room_bytes = _MOST_SOURCE_BYTES
    for path in itertools.islice(entries, _MOST_ENTRIES):
        if path.endswith(_SOURCE_SUFFIXES) and room_bytes and os.path.isfile(path):
            with contextlib.suppress(OSError), Path(path).open("rb") as file:
                room_bytes -= len(source := file.read(min(room_bytes, MIB)))
                yield source


def _words_of_paths_in_source(command: Sequence[str]) -> set[str]:
    paths = (path for source in _sources(command) for path in _QUOTED_PATH.findall(source))
    return {word for path in paths for word in re.split(r"[/^$]", path.decode())}


def named_in_source(command: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of a field's name. One that the code does not have may be a user's data."""

    @functools.cache
    def names() -> set[bytes]:
        return {name for source in _sources(command) for name in re.findall(rb"[\w-]+", source)}

    return lambda name: is_plain_name(name) and name.encode() in names()


def spelt_in_source(command: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of a path's segment. A word that the code spells out is no secret of a run."""
    words = functools.cache(functools.partial(_words_of_paths_in_source, command))
    return lambda segment: (
        is_safe_segment(segment) or (is_plain_name(segment) and segment in words())
    )


def route_names(requests: Sequence[Request], may_store: Callable[[str], bool]) -> list[str]:
    """Return each request's route, such as `POST /rerank`. Too many are joined into fewer."""
    stored = functools.cache(lambda segment: segment if may_store(segment) else REDACTED)
    has_ports = len({each.origin.port for each in requests}) > 1
    names = [
        f"{each.method} {f':{each.origin.port}' * has_ports}"
        + "/".join(map(stored, each.path.split("/")))
        for each in requests
    ]
    if len(set(names)) > _MOST_ROUTES:
        names = [re.sub(r"/(\d+|\[redacted\])(?=/|$)", "/{id}", each) for each in names]
    if len(counts := Counter(names)) <= _MOST_ROUTES:
        return names
    kept = dict(counts.most_common(_MOST_ROUTES - 1))
    return [each if each in kept else OTHER_ROUTES for each in names]
