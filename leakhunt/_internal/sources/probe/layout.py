"""Parses the layout of the probe's shared memory and journal from the probe's own header."""

import re
import zlib
from enum import IntEnum
from typing import Any, cast

import numpy as np

from ...model.domains import Kind
from ...model.recording import CountedBy, PoolState
from ...paths import bundled

_HEADER = bundled("allocators/probe/shared.h").read_bytes()
_CODE = re.sub(r"//.*", "", _HEADER.decode())
# The probe is compiled with this, and writes it into its tables.
LAYOUT_CHECKSUM = zlib.crc32(_HEADER)

CONSTANTS: dict[str, int] = {}
_ENUMS: dict[str, list[str]] = {}
STRUCTS: dict[str, np.dtype[np.void]] = {}


def _evaluate(expression: str) -> int:
    """Integer arithmetic reads the same in C and in Python, but for the suffixes of numbers."""
    return int(eval(re.sub(r"(?<=\d)u?ll\b", "", expression), {}, CONSTANTS))


def _parse_enum(name: str, body: str) -> None:
    value = -1
    for member, expression in re.findall(r"(\w+)(?: = ([^,]+))?", body):
        CONSTANTS[member] = value = _evaluate(expression) if expression else value + 1
        _ENUMS.setdefault(name, []).append(member)


def _parse_struct(name: str, body: str) -> None:
    fields: list[Any] = []
    for inner, integer, declarators in re.findall(r"(?:struct (\w+)|(u?int\d+)_t) ([^;]+);", body):
        for declarator in declarators.split(","):
            field, *lengths = declarator.strip().replace("]", "").split("[")
            # numpy turns a sum of signed and unsigned 64-bit integers into a float.
            kind = STRUCTS[inner] if inner else integer.replace("uint64", "int64")
            fields.append((field, kind, tuple(map(_evaluate, lengths))))
    STRUCTS[name] = np.dtype(fields, align=True)


for _kind, _name, _body in re.findall(r"(?m)^(enum|struct) (\w*) ?\{([^}]*)\}", _CODE):
    (_parse_enum if _kind == "enum" else _parse_struct)(_name, _body)
for _name, _body in re.findall(r"#define (\w+) (.+)", _CODE):
    CONSTANTS[_name] = _evaluate(_body)


def _enum(name: str, prefix: str = "") -> Any:
    return IntEnum(name, {each.removeprefix(prefix): CONSTANTS[each] for each in _ENUMS[name]})


Record = _enum("record_type", "RECORD_")
Order, Phase, Counter = _enum("order"), _enum("phase"), _enum("counter", "BY_")
Attachment = _enum("attachment")
Domain = _enum("domain", "DOMAIN_")
KINDS = cast("list[Kind]", ["native" if it == Domain.POOL else it.name.lower() for it in Domain])
POOL_STATES = cast("list[PoolState]", [each.name.lower() for each in _enum("pool_state", "POOL_")])
COUNTERS = cast(
    "list[CountedBy | None]",
    [each.name.lower().replace("_", "-") if each else None for each in Counter],
)
