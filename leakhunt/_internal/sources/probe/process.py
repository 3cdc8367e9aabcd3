"""Reads a probed process from outside, even once it has died: its tables and its messages."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...agent.channel import message_name
from ...agent.messages import Message
from ...errors import LeakhuntError
from ...model.domains import NATIVE_CLASSES, PYTHON_LARGE_CLASSES, PYTHON_SMALL_CLASSES
from ...model.names import printable
from ...model.recording import Histogram
from .journal import Journal
from .layout import CONSTANTS, LAYOUT_CHECKSUM, STRUCTS

_MESSAGE_TYPES = {each.__name__: each for each in get_args(Message)}


def _bucket_middle_ns(bucket: int) -> int:
    steps = CONSTANTS["LATENCY_STEPS_PER_OCTAVE"]
    shift = max(0, bucket // steps - 1)
    return ((bucket - shift * steps) << shift) + (1 << shift) // 2


def live_among(samples: NDArray[np.void]) -> NDArray[np.void]:
    live: NDArray[np.void] = samples[(samples["address"] != 0) & (samples["weight"] != 0)]
    live["address"] &= (1 << CONSTANTS["POOL_SHIFT"]) - 1
    return live


class Tables:
    def __init__(self, path: Path) -> None:
        mapped = np.memmap(path, dtype=STRUCTS["shared"], mode="r+", shape=(1,))
        self._shared = np.asarray(mapped)  # indexing the subclass takes several times as long

    @classmethod
    def open_if_ready(cls, path: Path) -> "Tables | None":
        # Not through a mapping: a probe that runs out of room empties the file, which is a SIGBUS.
        with path.open("rb") as file:
            checksum = int.from_bytes(file.read(8), sys.byteorder)
        if checksum not in (0, LAYOUT_CHECKSUM):
            raise LeakhuntError("The probe was built from other sources. Reinstall leakhunt.")
        return cls(path) if checksum else None

    def header(self, name: str) -> int:
        return int(self._shared["header"][name][0])

    def copy_header(self) -> np.void:
        header: np.void = np.array(self._shared["header"])[0]
        return header

    def route_requests(self) -> dict[int, int]:
        counts = np.array(self._shared["route_requests"][0])
        return {int(route): int(counts[route]) for route in np.flatnonzero(counts)}

    def set_header(self, name: str, value: int) -> None:
        self._shared["header"][name][0] = value

    def request_stop(self, requested: bool = True) -> None:
        self.set_header("stop_requested", requested)

    def class_counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the live blocks and bytes in each class that malloc serves."""
        slots = self._shared["slots"][0, : self.header("slots_used")]
        return slots["blocks"].sum(axis=0), slots["bytes"].sum(axis=0)

    def heap_bytes(self) -> tuple[int, int]:
        """Return the native and Python heaps. Small objects are as of the last checkpoint."""
        _, live_bytes = self.class_counts()
        small_bytes = self._shared["totals"]["bytes"][0, PYTHON_SMALL_CLASSES].sum()
        python_bytes = live_bytes[PYTHON_LARGE_CLASSES].sum() + small_bytes
        return int(live_bytes[NATIVE_CLASSES].sum()), int(python_bytes)

    def _copy(self, table: str) -> NDArray[np.void]:
        """Copy it as plain bytes, since numpy would go field by field."""
        entries = self._shared[table][0, : self.header(f"{table}_in_file")]
        return np.frombuffer(entries.view(np.uint8).tobytes(), entries.dtype)

    def copy_samples(self) -> NDArray[np.void]:
        return self._copy("samples")

    def copy_sites(self) -> NDArray[np.void]:
        return self._copy("sites")

    def live_samples(self) -> NDArray[np.void]:
        return live_among(self.copy_samples())

    def latency(self, stages: Mapping[int, str], dense: bool) -> dict[str, Histogram]:
        histograms = {}
        for number, stage in stages.items():
            # A copy, since numpy raises if an array changes while it looks for what is not zero.
            counts = np.array(self._shared["latency"][0, int(dense), number])
            if used := np.flatnonzero(counts).tolist():
                middles = [_bucket_middle_ns(bucket) for bucket in used]
                histograms[stage] = Histogram(middles, counts[used].tolist())
        return histograms


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(each) for each in value]
    return printable(value) if isinstance(value, str) else value


def decode_message(text: bytes) -> Message:
    name, fields = _without_surrogates(json.loads(text))
    message: Message = msgspec.convert(fields, _MESSAGE_TYPES[name], str_keys=True)
    return message


def send_file(mailbox: Path, name: str, content: object) -> None:
    partial = mailbox / f"{name}.partial"
    with partial.open("x") as file:
        json.dump(content, file)
    partial.rename(mailbox / name)


class ProbedProcess:
    def __init__(self, stem: Path, root: Path = Path("/")) -> None:
        """The probe's files all begin with `stem`, whose name is the pid and the exec.

        `root` leads to the process's own file system.
        """
        self.stem = stem
        self.root = root
        self.pid = int(stem.name.partition("-")[0])
        self.journal = Journal(stem)
        self.tables: Tables | None = None
        self.tables_file = stem.with_suffix(".tables")
        self.mailbox = stem.with_suffix(".mail")
        self.seen_iterations: int | None = None  # its count when it was last checked for an exec
        self._received = 0

    def file_at(self, path: str) -> Path:
        """Return where leakhunt finds a file that the process knows by this path."""
        return self.root / path[1:] if path.startswith("/") else Path(path)

    @property
    def has_successor(self) -> bool:
        """Whether the process has begun another recording, as it does after an exec."""
        pid, _, number = self.stem.name.partition("-")
        return self.tables_file.with_stem(f"{pid}-{int(number) + 1}").exists()

    def is_among(self, maps: str) -> bool:
        return f"/{self.stem.parent.name}/{self.tables_file.name}" in maps

    def open_tables(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a probe that finds no room removes the file
            self.tables = self.tables or Tables.open_if_ready(self.tables_file)

    def catch_up(self) -> None:
        self.open_tables()
        self.journal.catch_up()

    def messages(self) -> Iterator[Message]:
        while (path := self.mailbox / message_name(self._received)).exists():
            self._received += 1
            yield decode_message(path.read_bytes())
