"""Follows the probe's journal: who serves malloc, modules, stacks and checkpoints."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...agent.channel import STAGES
from ...model.domains import Kind
from ...model.names import printable
from .history import Level, ThinnedHistory
from .layout import CONSTANTS, KINDS, STRUCTS, Domain, Record

_HEAD = struct.Struct("II")
# A target that writes faster than this reads must not keep the supervisor from its other duties.
_MOST_SEGMENTS_AT_ONCE = 256
_MOST_SHM_NAMES = 16  # of a site: its first and its latest
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}


@dataclass(frozen=True, slots=True)
class RawSite:
    kind: Kind
    stage: str | None
    packed_frames: bytes
    pool: int = 0
    is_in_pool: bool = False  # or else it is that pool's own memory

    @property
    def frames(self) -> list[int]:
        """Return the frames, outermost first."""
        return memoryview(self.packed_frames).cast("Q").tolist()[::-1]


class Journal:
    def __init__(self, stem: Path) -> None:
        self.servers: dict[str, str] = {}
        self.program = self.python_version = ""
        self.command: list[str] = []
        self.stages = {number: name for number, name in enumerate(STAGES) if name}
        self.routes: dict[int, str] = {}
        self.pools: dict[int, str] = {}
        self.modules: dict[int, str] = {}
        self.python_frames: dict[int, tuple[str, str, int]] = {}  # function, file, line
        self.java_frames: dict[int, tuple[str, str, str, int]] = {}  # class, method, file, line
        self.symbols: dict[int, tuple[str, int]] = {}  # function, and the frame's distance into it
        self.sites: dict[int, RawSite] = {}
        self.shm_names: dict[int, list[str]] = {}  # by site
        self.history = ThinnedHistory()
        self._stem = stem
        self._segment = 0
        self._offset = 0
        self._unparsed = b""
        self._levels: dict[int, Level] = {}
        self._vacated: set[int] = set()

    def _path(self, segment: int) -> Path:
        return self._stem.with_name(f"{self._stem.name}.{segment}.journal")

    def catch_up(self) -> None:
        for _ in range(_MOST_SEGMENTS_AT_ONCE):
            # Asked first: once the next segment exists, this one is complete.
            is_complete = self._path(self._segment + 1).exists()
            try:
                with self._path(self._segment).open("rb") as file:
                    file.seek(self._offset)
                    data = file.read()
            except FileNotFoundError:
                return
            self._offset += len(data)
            self._parse(self._unparsed + data)
            if not is_complete:
                return
            self._path(self._segment).unlink(missing_ok=True)
            self._segment, self._offset = self._segment + 1, 0

    def remove_files(self) -> None:
        # An earlier reader may have removed the first segments.
        for path in self._stem.parent.glob(f"{self._stem.name}.*.journal"):
            path.unlink(missing_ok=True)

    def _parse(self, data: bytes) -> None:
        at = 0
        while at + _HEAD.size <= len(data):
            record, length = _HEAD.unpack_from(data, at)
            end = at + _HEAD.size + length
            if end > len(data):
                break
            self._take(record, data[at + _HEAD.size : end])
            at = end
        self._unparsed = data[at:]

    def _vacate_place_of(self, site: int) -> None:
        """Forget the site that had this one's place in the probe's table."""
        if self.sites.pop(earlier := site - (1 << CONSTANTS["SITE_ID_SHIFT"]), None):
            self._vacated.add(earlier)
        if len(self._vacated) > len(self.sites):
            self.history.forget(self._vacated)
            self._vacated = set()

    def _take(self, record: int, payload: bytes) -> None:
        if record == Record.SITE_LEVEL:
            site, *level = memoryview(payload).cast("q")
            self._levels[site] = Level(*level)
        elif record == Record.SITE:
            site, domain, stage, pool = struct.unpack_from("4Q", payload)
            self._vacate_place_of(site)
            self.sites[site] = RawSite(
                KINDS[domain], self.stages.get(stage), payload[32:], pool, domain == Domain.POOL
            )
        elif record == Record.PYTHON_FRAME:
            frame_id, line = struct.unpack_from("Qq", payload)
            function, rest = _read_text(payload[16:])
            self.python_frames[frame_id] = function, _read_text(rest)[0], line
        elif record == Record.JAVA_FRAME:
            frame_id, line = struct.unpack_from("Qq", payload)
            signature, method, file, _ = payload[16:].decode(errors="replace").split("\0")
            self.java_frames[frame_id] = signature, method, file, line
        elif record == Record.SYMBOL:
            frame, distance = struct.unpack_from("Qq", payload)
            self.symbols[frame] = payload[16:-1].decode(errors="replace"), distance
        elif record == Record.CHECKPOINT:
            self.history.add(np.frombuffer(payload, STRUCTS["checkpoint"])[0], self._levels)
            self._levels = {}
        elif record == Record.SHM_NAME:
            names = self.shm_names.setdefault(struct.unpack_from("Q", payload)[0], [])
            if (name := printable(os.fsdecode(payload[8:]))) not in names:
                names.append(name)
                del names[_MOST_SHM_NAMES // 2 : -_MOST_SHM_NAMES // 2]
        elif record == Record.MODULE:
            self.modules[struct.unpack_from("Q", payload)[0]] = os.fsdecode(payload[8:])
        elif record == Record.SERVER:
            function, _, library = os.fsdecode(payload).partition("\0")
            self.servers[function] = library
        elif record == Record.COMMAND:
            self.program, *self.command = os.fsdecode(payload).removesuffix("\0").split("\0")
        elif record == Record.PYTHON_VERSION:
            self.python_version = payload.decode(errors="replace").partition(" ")[0]
        else:
            tables = {Record.STAGE: self.stages, Record.ROUTE: self.routes, Record.POOL: self.pools}
            tables[record][struct.unpack_from("Q", payload)[0]] = payload[8:].decode(
                errors="replace"
            )


def _read_text(data: bytes) -> tuple[str, bytes]:
    unit_bytes, length = _HEAD.unpack_from(data)
    end = _HEAD.size + length
    text = data[_HEAD.size : end].decode(_ENCODINGS.get(unit_bytes, "latin-1"), "surrogatepass")
    return printable(text), data[end:]
