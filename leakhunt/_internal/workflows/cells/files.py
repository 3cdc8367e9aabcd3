"""The files that a cell rests on: they travel with it, and say whether it has changed."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import leakhunt
from leakhunt._internal.allocators.catalogue import is_library_path, tunings
from leakhunt._internal.model.units import MIB
from leakhunt._internal.store.folder import CELLS, MANIFEST
from leakhunt._internal.workflows.cells.cells import PlannedCell
from leakhunt._internal.workflows.fingerprints import HashedOptions
from leakhunt._internal.workflows.loading.scenarios import find_ready_made
from leakhunt._internal.workflows.loading.sources import Source, external_data, scenario_code
from leakhunt._internal.workflows.outcome import DEFAULT_RUNS_FOLDER

# For each file or folder that is named. Beyond these, shared storage serves better than a copy.
MOST_PARCEL_BYTES = 2048 * MIB
MOST_PARCEL_FILES = 20_000
# A larger file is known by its size and time, so that a plan does not begin by reading it.
_MOST_HASHED_BYTES = 64 * MIB


@dataclass(frozen=True)
class Parcel:
    """A file, a folder, or a model with its external data."""

    paths: tuple[Path, ...]  # absolute
    files: dict[Path, str]  # each with its digest
    is_guess: bool  # the scenario's source has its name, and may not use it
    stays: bool  # it is too large to travel, or is named by a path that cannot be changed


def _is_passed_over(folder: Path) -> bool:
    """Hidden folders, caches, virtual environments and leakhunt's own results."""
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
    options = cell.options
    yield from (Path(options.scenario), *options.inputs, *cell.sent)
    if is_library_path(cell.allocator):
        yield Path(cell.allocator).expanduser()
    for value in (options.parameters or {}).values():
        # As a parameter, "." or "/" is more likely a separator than all that lies under it.
        yield from (Path(each) for each in (value, *value.split(",")) if each.strip("./"))


class CellFiles:
    """Reads each file once, however many cells name it."""

    def __init__(self) -> None:
        self._parcels: dict[Path, Parcel] = {}
        self._mentions: dict[tuple[Path, ...], list[tuple[Path, bool, bool]]] = {}

    def _parcel(self, path: Path) -> Parcel:
        if path not in self._parcels:
            is_model = path.suffix.lower() == ".onnx" and path.is_file()
            data = external_data(path) if is_model else []
            paths = (path, *(Path(os.path.abspath(each)) for each in data))
            found = (file for each in paths for file in _files_under(each))
            readable = (file for file in found if os.access(file, os.R_OK))
            files = list(itertools.islice(readable, MOST_PARCEL_FILES + 1))
            total_bytes = sum(file.stat().st_size for file in files)
            stays = len(files) > MOST_PARCEL_FILES or total_bytes > MOST_PARCEL_BYTES
            digests = {file: _digest(file, is_read=not stays) for file in files}
            self._parcels[path] = Parcel(paths, digests, is_guess=False, stays=stays)
        return self._parcels[path]

    def _mentioned(self, roots: list[Path], file: Path) -> list[tuple[Path, bool, bool]]:
        """Each path, whether it is code that the file imports, and whether it is fixed."""
        if (key := (file, *roots)) not in self._mentions:
            source = Source(file)
            self._mentions[key] = [(path, True, False) for path in source.modules(roots)] + [
                (path, False, is_absolute) for path, is_absolute in source.paths()
            ]
        return self._mentions[key]

    def parcels(self, cell: PlannedCell) -> list[Parcel]:
        roots, code = scenario_code(cell.options.scenario, cell.options.environment)
        named = [Path(os.path.abspath(each)) for each in (*code, *_named_by_options(cell))]
        found = {path: self._parcel(path) for path in named if os.path.exists(path)}
        unread, read = list(code), set(code)
        while unread:
            sources = [each for each in self._parcel(unread.pop()).files if each.suffix == ".py"]
            for mentioned, is_code, is_fixed in itertools.chain.from_iterable(
                self._mentioned(roots, each) for each in sources
            ):
                path = Path(os.path.abspath(mentioned))
                if is_code and path not in read:
                    read.add(path)
                    unread.append(path)
                    found[path] = self._parcel(path)
                elif path not in found:
                    parcel = self._parcel(path)
                    found[path] = replace(parcel, is_guess=True, stays=parcel.stays or is_fixed)
        return list(found.values())

    def fingerprint(self, cell: PlannedCell) -> str | None:
        """Of all that shapes its soak. None where a change could go unseen."""
        options, parcels = cell.options, self.parcels(cell)
        ready_made = find_ready_made(options.scenario)
        _, code = scenario_code(options.scenario, options.environment)
        is_seen = os.path.exists(options.scenario) or code
        if not (is_seen or ready_made) or any(
            len(each.files) > MOST_PARCEL_FILES for each in parcels
        ):
            return None
        files = {file: digest for each in parcels for file, digest in each.files.items()}
        has_length = options.iterations or options.duration_seconds
        facts = (
            leakhunt.__version__,
            HashedOptions(options, str(ready_made or options.scenario)),
            None if has_length else cell.budgets,  # they say when an open soak may stop
            tunings().get(cell.allocator),
            sorted((os.path.relpath(file), digest) for file, digest in files.items()),
        )
        return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()
