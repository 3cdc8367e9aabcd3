"""Finds the files that a cell depends on, to send them to a worker and to notice a change."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import leakhunt

from ...allocators.catalogue import is_library_path, tunings
from ...model.units import MIB
from ...options.soak import RunOptions
from ...store.folder import CELLS, MANIFEST
from ..fingerprints import HashedOptions
from ..loading.scenarios import find_ready_made
from ..loading.sources import SourceFile, external_data, scenario_code
from ..outcome import DEFAULT_RUNS_FOLDER
from .runners import PlannedCell

# These limit each named file or folder. Beyond them, shared storage serves better than a copy.
MOST_SENT_BYTES = 2048 * MIB
MOST_SENT_FILES = 20_000
# A larger file is known by its size and time, so that a plan does not begin by reading it.
_MOST_HASHED_BYTES = 64 * MIB


@dataclass(frozen=True)
class FileGroup:
    """A file, a folder, or a model with its external data."""

    paths: tuple[Path, ...]  # absolute
    files: dict[Path, str]  # each with its digest
    is_guess: bool  # the scenario's source names it, but may never open it
    stays: bool  # it is not sent, being too large or named by an absolute path in the source


def _is_passed_over(folder: Path) -> bool:
    """Say whether it is hidden, a cache, a virtual environment or a run of leakhunt's."""
    return (
        folder.name.startswith(".")
        or folder.name in ("__pycache__", DEFAULT_RUNS_FOLDER.name)
        or any(os.path.exists(folder / each) for each in ("pyvenv.cfg", MANIFEST))
        or any(folder.glob(f"{CELLS}/*/*/{MANIFEST}"))
    )


def _files_under(path: Path) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
    for parent, folders, names in os.walk(path, followlinks=True):
        here = Path(parent)
        folders[:] = [
            name
            for name in sorted(folders)
            if not _is_passed_over(here / name)
            and not here.resolve().is_relative_to(os.path.realpath(here / name))  # a loop of links
        ]
        yield from filter(os.path.isfile, (here / name for name in sorted(names)))


def _digest(file: Path, is_read: bool) -> str:
    status = file.stat()
    if is_read and 0 < status.st_size <= _MOST_HASHED_BYTES:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    facts = (file, status.st_size, status.st_mtime_ns) if status.st_size else ()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _named_by_options(cell: PlannedCell) -> Iterator[Path]:
    options = cell.soak_options
    yield from (Path(options.scenario), *options.inputs, *cell.sent)
    if is_library_path(cell.allocator):
        yield Path(cell.allocator).expanduser()
    for value in (options.parameters or {}).values():
        # As a parameter, "." or "/" is more likely a separator than all that lies under it.
        yield from (Path(each) for each in (value, *value.split(",")) if each.strip("./"))


def _read_group(path: Path) -> FileGroup:
    is_model = path.suffix.lower() == ".onnx" and path.is_file()
    data = external_data(path) if is_model else []
    paths = (path, *(Path(os.path.abspath(each)) for each in data))
    found = (file for each in paths for file in _files_under(each))
    readable = (file for file in found if os.access(file, os.R_OK))
    files = list(itertools.islice(readable, MOST_SENT_FILES + 1))
    total_bytes = sum(file.stat().st_size for file in files)
    stays = len(files) > MOST_SENT_FILES or total_bytes > MOST_SENT_BYTES
    digests = {file: _digest(file, is_read=not stays) for file in files}
    return FileGroup(paths, digests, is_guess=False, stays=stays)


def _mentioned_in(file: Path, *roots: Path) -> list[tuple[Path, bool, bool]]:
    """Return each path in the file, whether it is imported, and whether it is absolute."""
    source = SourceFile(file)
    imported = [(path, True, False) for path in source.modules(roots)]
    return imported + [(path, False, is_absolute) for path, is_absolute in source.paths()]


class CellFiles:
    """Reads each file once, however many cells name it."""

    def __init__(self) -> None:
        self._group = functools.cache(_read_group)
        self._mentioned = functools.cache(_mentioned_in)

    def groups(self, cell: PlannedCell) -> list[FileGroup]:
        roots, code = scenario_code(cell.soak_options.scenario, cell.soak_options.environment)
        named = [Path(os.path.abspath(each)) for each in (*code, *_named_by_options(cell))]
        found = {path: self._group(path) for path in named if os.path.exists(path)}
        unread, read = list(code), set(code)
        while unread:
            sources = [each for each in self._group(unread.pop()).files if each.suffix == ".py"]
            for mentioned, is_code, is_absolute in itertools.chain.from_iterable(
                self._mentioned(each, *roots) for each in sources
            ):
                path = Path(os.path.abspath(mentioned))
                if is_code and path not in read:
                    read.add(path)
                    unread.append(path)
                    found[path] = self._group(path)
                elif path not in found:
                    group = self._group(path)
                    found[path] = replace(group, is_guess=True, stays=group.stays or is_absolute)
        return list(found.values())

    def fingerprint(self, cell: PlannedCell) -> str | None:
        """Hash all that shapes the cell's soak. Return None if a change could go unseen."""
        if isinstance(cell.options, RunOptions):
            return None  # a command may read any file
        options, groups = cell.soak_options, self.groups(cell)
        ready_made = find_ready_made(options.scenario)
        _, code = scenario_code(options.scenario, options.environment)
        is_seen = os.path.exists(options.scenario) or code
        if not (is_seen or ready_made) or any(len(each.files) > MOST_SENT_FILES for each in groups):
            return None
        files = {file: digest for each in groups for file, digest in each.files.items()}
        facts = (
            leakhunt.__version__,
            HashedOptions(options, str(ready_made or options.scenario)),
            None if options.has_length else cell.budgets,  # budgets decide when an open soak stops
            tunings().get(cell.allocator),
            sorted((os.path.relpath(file), digest) for file, digest in files.items()),
        )
        return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()
