"""Exports a profile as pprof's profile.proto, gzipped.

It takes two of protobuf's wire types, which is too little to make users install protobuf for: its
version is often pinned by the very packages that they soak. Numbers below are the proto's fields.
"""

import gzip
from collections.abc import Iterable

from ...model.domains import Unit
from ...model.recording import Frame
from ..profile import Profile, Row, View
from ..text import plain

_SAMPLE_TYPES: dict[View, str] = {"growth": "growth", "end": "inuse", "peak": "peak"}
_VARINT, _LENGTH_DELIMITED = 0, 2


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(field << 3 | _VARINT) + _varint(value)
        if isinstance(value, int)
        else _varint(field << 3 | _LENGTH_DELIMITED) + _varint(len(value)) + value
        for field, value in fields
    )


def _packed(numbers: list[int]) -> bytes:
    return b"".join(map(_varint, numbers))


class _Encoder:
    """Gathers the tables that samples refer to. Ids begin at 1, and strings at the empty one."""

    def __init__(self) -> None:
        self._strings = {"": 0}
        self._mappings: dict[tuple[str, str], int] = {}
        self._functions: dict[tuple[str, str], int] = {}
        self._locations: dict[Frame, int] = {}

    def string(self, text: str) -> int:
        return self._strings.setdefault(plain(text), len(self._strings))

    def sample(self, row: Row, **more_labels: str) -> bytes:
        locations = [
            self._locations.setdefault(frame, len(self._locations) + 1)
            for frame in reversed(row.stack)
        ]
        threads = ", ".join(row.site.threads) if row.site else None
        labels = {"kind": row.kind, "stage": row.stage, "thread": threads} | more_labels
        return _message(
            (1, _packed(locations)),
            (2, _packed([max(0, row.amount(view)) for view in _SAMPLE_TYPES])),
            *(
                (3, _message((1, self.string(name)), (2, self.string(value))))
                for name, value in labels.items()
                if value
            ),
        )

    def _location(self, frame: Frame, number: int) -> bytes:
        mapped = (frame.library or "python", frame.build_id or "")
        named = (frame.function, frame.file or frame.library or "")
        mapping = self._mappings.setdefault(mapped, len(self._mappings) + 1)
        function = self._functions.setdefault(named, len(self._functions) + 1)
        return _message(
            (1, number), (2, mapping), (4, _message((1, function), (2, frame.line or 0)))
        )

    def tables(self) -> bytes:
        """Encode the tables. Call this last, once every sample and string has been added."""
        fields = [(4, self._location(frame, number)) for frame, number in self._locations.items()]
        for (library, build_id), number in self._mappings.items():
            # Field 7, has_functions, keeps pprof from searching for the library to symbolise it.
            names = (5, self.string(library)), (6, self.string(build_id))
            fields.append((3, _message((1, number), *names, (7, True))))
        for (function, file), number in self._functions.items():
            # With no system name, pprof does not cut `<module>` down as if it were a template.
            names = (2, self.string(function)), (4, self.string(file))
            fields.append((5, _message((1, number), *names)))
        return _message(*fields, *((6, text.encode()) for text in self._strings))


def render_pprof(profile: Profile, view: View, unit: Unit, comments: list[str]) -> bytes:
    """Write one sample type for each view. pprof opens on `view`."""
    encoder = _Encoder()
    suffix, pprof_unit = ("space", "bytes") if unit == "bytes" else (unit, "count")
    names = {each: encoder.string(f"{name}_{suffix}") for each, name in _SAMPLE_TYPES.items()}
    result = profile.process.result
    content = _message(
        *((1, _message((1, name), (2, encoder.string(pprof_unit)))) for name in names.values()),
        *((2, encoder.sample(row)) for row in profile.rows if row.unit == unit),
        (13, encoder.string(f"{profile.process.label}: {result.summary}")),
        *((13, encoder.string(comment)) for comment in comments),
        (14, names[view]),
    )
    return gzip.compress(content + encoder.tables(), mtime=0)


def render_heap(profiles: Iterable[Profile], taken_ns: int) -> bytes:
    """Write the bytes of several processes, with the time and period that scrapers need."""
    encoder = _Encoder()
    names = {each: encoder.string(f"{name}_space") for each, name in _SAMPLE_TYPES.items()}
    unit = encoder.string("bytes")
    samples = (
        encoder.sample(row, process=profile.process.label, leak=_leak_of(profile, row))
        for profile in profiles
        for row in profile.rows
        if row.unit == "bytes"
    )
    content = _message(
        *((1, _message((1, name), (2, unit))) for name in names.values()),
        *((2, each) for each in samples),
        (9, taken_ns),
        (11, _message((1, encoder.string("space")), (2, unit))),
        (12, 1),
        (14, names["end"]),
    )
    return gzip.compress(content + encoder.tables(), mtime=0)


def _leak_of(profile: Profile, row: Row) -> str:
    return profile.process.result.findings[row.finding - 1].identity if row.finding else ""
