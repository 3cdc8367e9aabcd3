"""Declares options, and reads their values from flags, plans, markers and calls.

An option is a dataclass field made by `option`. Its flag, its key in a plan, a marker or a call,
and its words in the command that repeats a run all come from that declaration.
"""

import dataclasses
import datetime
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..errors import UsageError
from ..model.units import parse_count, parse_duration, parse_size
from ..user_files import as_setting, nearest

# Values that have been read, by the name of the field that each one sets.
Fields = dict[str, Any]
# The folder that relative paths start from. It is None for a flag, whose paths stay as typed.
Folder = Path | None
# "plan" includes the Python API. "repetition" is the command that repeats a run.
Place = Literal["plan", "marker", "bisect", "repetition"]


@dataclass(frozen=True)
class ValueType:
    """How the values of an option are read, and written back as the arguments of its flag."""

    metavar: str  # empty for a switch
    read: Callable[[Any, Folder], Any]
    write: Callable[[Any], str] = str  # one value, or one item of many
    is_many: bool = False
    default: object = None


@dataclass(frozen=True)
class Option:
    type: ValueType
    help: str
    _: KW_ONLY
    key: str = ""  # the flag without its dashes, and the name in a plan, a marker or a call
    field: str = ""
    flags: tuple[str, ...] = ()  # only where the flag is not the key with dashes
    alias: str = ""  # a second key
    help_in: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by command
    not_in: tuple[Place, ...] = ()
    default: object = None

    @property
    def flag(self) -> str:
        return self.flags[-1] if self.flags else f"--{self.key.replace('_', '-')}"


Options = Mapping[str, Option]  # by key


def option(value_type: ValueType, help: str, **details: Any) -> Any:
    """Declare a dataclass field as an option. `details` are the keyword fields of `Option`.

    The key defaults to the field's name. `default=dataclasses.MISSING` makes the option required.
    """
    default = details.setdefault("default", value_type.default)
    metadata = {"option": Option(value_type, help, **details)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def options_of(holder: Any, place: Place | None = None) -> Options:
    """Return the options that a dataclass declares: all of them, or those offered in `place`."""
    declared = (
        dataclasses.replace(found, key=found.key or field.name, field=field.name)
        for field in dataclasses.fields(holder)
        if (found := field.metadata.get("option"))
    )
    return {each.key: each for each in declared if place not in each.not_in}


def with_aliases(options: Options) -> Options:
    return {**options, **{each.alias: each for each in options.values() if each.alias}}


def read_settings(
    settings: Mapping[str, object],
    options: Options,
    folder: Folder = Path(),
    label: Callable[[str], str] = str,
) -> Fields:
    """Read each setting that is not None. `label` turns a key into its name in an error."""
    known, fields = with_aliases(options), dict[str, Any]()
    for key, value in settings.items():
        if not (each := known.get(key)):
            raise UsageError(f"{label(key)} is unknown. Did you mean {nearest(key, known)}?")
        if value is not None and each.field in fields:
            raise UsageError(f"{label(each.alias)} is the same as {each.key}. Give one of them.")
        try:
            if value is not None and (read := each.type.read(value, folder)) is not None:
                fields[each.field] = read
        except UsageError as error:
            raise UsageError(f"{label(key)}: {error}") from None
    return fields


def write_flags(holder: object) -> list[str]:
    """Return the flags that repeat the options of a dataclass, leaving out the defaults."""
    words = []
    for each in options_of(holder, "repetition").values():
        if (value := getattr(holder, each.field)) is None or value == each.default:
            continue
        items = value.items() if isinstance(value, Mapping) else value
        for item in items if each.type.is_many else [value]:
            words += [each.flag, each.type.write(item)] if each.type.metavar else [each.flag]
    return words


def _as_builtin(value: object) -> object:
    """Let a call give paths and NumPy's numbers."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | numbers.Real):
        return float(value) if isinstance(value, float) else str(value)
    raise TypeError


def convert(value: object, shape: Any, problem: str) -> Any:
    """Return `value` as the type `shape`, or raise a UsageError that says `problem`."""
    try:
        plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_as_builtin)
        return msgspec.convert(plain, shape)
    except (msgspec.ValidationError, TypeError, RecursionError):
        raise UsageError(problem) from None


def read_word(value: object) -> str:
    """Return a text or a number as the text that a flag would take."""
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds()}s"
    # A table may be one of headers or a whole request, and so hold a secret.
    shown = "A table" if isinstance(value, Mapping) else repr(value)
    problem = f"{shown} is not a text or a number. Give one value, in quotes."
    word = convert(value, str | int | float, problem)
    if not (text := str(int(word) if isinstance(word, float) and word % 1 == 0 else word).strip()):
        raise UsageError("It is empty. Give it a value, or leave it out.")
    if "\0" in text:
        raise UsageError(f"{text!r} holds a null character. Remove it.")
    return text


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def read_table(value: object, example: str) -> dict[Any, Any]:
    """Read a table or NAME=VALUE texts. An error quotes nothing, since a value may be a secret."""
    if isinstance(value, Mapping):
        return dict(value)
    problem = f"Each value needs its name. Write NAME=VALUE, as in {example}."
    texts = convert(listed(value), list[Annotated[str, msgspec.Meta(pattern="=")]], problem)
    return dict(text.split("=", 1) for text in texts)


def path_from(folder: Folder, value: Any) -> str:
    if folder is None:
        return str(value)
    return os.path.normpath(folder / os.path.expanduser(read_word(value)))


def _read_program(value: Any, folder: Folder) -> str:
    """Read a path, or a bare name that is to be searched for."""
    if folder is None:
        return str(value)
    if "/" not in (text := read_word(value)) and not (folder / text).exists():
        return text
    path = path_from(folder, text)
    return path if "/" in path else f"./{path}"


def _read_allocators(value: object, folder: Folder) -> tuple[str, ...]:
    if not (names := [read_word(each) for each in listed(value)]):
        raise UsageError("It is empty. Name an allocator, or leave it out.")
    is_path = re.compile(r"/|\.so").search
    return tuple(_read_program(name, folder) if is_path(name) else name for name in names)


def _read_variables(value: object, _: Folder) -> Any:
    name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*\Z")]
    text = Annotated[str, msgspec.Meta(pattern=r"^[^\0]*\Z")]
    table = read_table(value, "MALLOC_ARENA_MAX=2")
    problem = "Each variable needs a plain name, and a text or a number for value."
    return convert(
        {key: as_setting(each) for key, each in table.items()}, dict[name, text], problem
    )


def _read_parameter(value: object, folder: Folder) -> str:
    """Take a text for a path if it names something in `folder`, or starts as only a path does."""
    problem = "Each parameter needs a text, a number, true or false, or a list."
    match convert(value, str | bool | int | float | list[Any], problem):
        case list(items):
            return ",".join(_read_parameter(each, folder) for each in items)
        case bool(switch):
            return str(switch).lower()
        case str(text) if folder is None:
            return os.path.expanduser(text)  # not every shell expands a ~ after =
        case str(text) if folder:
            is_here = folder != Path() and bool(text.strip()) and os.path.exists(folder / text)
            is_path = is_here or text.startswith(("./", "../", "~/"))
            return str(folder / os.path.expanduser(text)) if is_path else text
    return read_word(value)


def _read_parameters(value: object, folder: Folder) -> dict[str, str] | None:
    table = read_table(value, "threads=2")
    return {
        str(name).strip(): _read_parameter(each, folder) for name, each in table.items()
    } or None


def _read_switch(value: object, _: Folder) -> Any:
    return convert(value, bool, f"{value!r} is neither true nor false. Write one, without quotes.")


def one(
    metavar: str, parse: Callable[[str], object], write: Callable[[Any], str] = str
) -> ValueType:
    """Make the type of a single value, which `parse` reads from its text."""
    return ValueType(metavar, lambda value, _: parse(read_word(value)), write)


def many(item: ValueType, needs_one: bool = False) -> ValueType:
    """Make the type of a flag that may be repeated. Its key takes a list, or a single item."""

    def read(value: object, folder: Folder) -> tuple[object, ...]:
        if needs_one and folder and not listed(value):
            raise UsageError("The list is empty. Give at least one, or leave it out.")
        return tuple(item.read(each, folder) for each in listed(value))

    return ValueType(item.metavar, read, item.write, is_many=True, default=())


def text(metavar: str) -> ValueType:
    """Make the type of a text. A flag's may be empty, as an unset shell variable leaves it."""
    return ValueType(metavar, lambda value, folder: read_word(value) if folder else value)


def path(metavar: str) -> ValueType:
    return ValueType(metavar, lambda value, folder: Path(path_from(folder, value)))


def count(least: int, most: int | None = None) -> ValueType:
    def parse(word: str) -> int:
        problem = f"{word!r} is out of range. Give {least} {f'to {most}' if most else 'or more'}."
        shape = Annotated[int, msgspec.Meta(ge=least, le=most)]
        return int(convert(parse_count(word), shape, problem))

    return one("COUNT", parse)


COUNT = count(0)
SIZE = one("SIZE", parse_size)
DURATION = one("DURATION", parse_duration, "{:g}s".format)
SWITCH = ValueType("", _read_switch, default=False)
PROGRAM = ValueType("PATH", _read_program)
ALLOCATORS = ValueType("NAME", _read_allocators, is_many=True, default=())
VARIABLES = ValueType("NAME=VALUE", _read_variables, "=".join, is_many=True, default={})
PARAMETERS = ValueType("NAME=VALUE", _read_parameters, "=".join, is_many=True)
