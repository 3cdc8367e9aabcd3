"""Named settings of an allocator: leakhunt's own, and the user's."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from leakhunt._errors import UsageError
from leakhunt._files import bundled
from leakhunt._user_files import as_setting, line_of, nearest, read_toml


class Tuning(msgspec.Struct):
    allocator: str
    environment: dict[str, str]
    description: str = ""


def user_tunings_file() -> Path:
    if chosen := os.environ.get("LEAKHUNT_TUNINGS"):
        if not os.path.isfile(chosen):
            raise UsageError(f"LEAKHUNT_TUNINGS names {chosen}, which is not a file.")
        return Path(chosen)
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return folder / "leakhunt" / "tunings.toml"


def _read_tuning(where: str, table: object, allocators: Collection[str]) -> Tuning:
    if not isinstance(table, dict):
        raise UsageError(
            f"{where} is not a table. Start each tuning with a line such as [my-tuning]."
        )
    fields = {key.lower(): value for key, value in table.items()}
    if len(fields) < len(table):
        raise UsageError(f"{where} has a key twice, in different letter case. Remove one.")
    for key in fields.keys() - set(Tuning.__struct_fields__):
        meant = nearest(key, Tuning.__struct_fields__)
        raise UsageError(f"{where} has an unknown key, {key!r}. Did you mean {meant}?")
    if isinstance(settings := fields.get("environment"), dict):
        fields["environment"] = {name: as_setting(value) for name, value in settings.items()}
    try:
        tuning = msgspec.convert(fields, Tuning)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is wrong: {error}.") from error
    for name in tuning.environment:
        if not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{where} sets {name!r}, which is no variable's name. Correct it.")
    tuning.allocator = tuning.allocator.strip().lower()
    if tuning.allocator not in allocators:
        raise UsageError(
            f"{where} names the allocator {tuning.allocator!r}. Use one of {', '.join(allocators)}."
        )
    return tuning


def read_tunings(allocators: Collection[str]) -> dict[str, Tuning]:
    """The user's file may replace a tuning of leakhunt's, but not an allocator."""
    tunings = {}
    for path in (bundled("allocators/tunings.toml"), user_tunings_file()):
        for name, table in read_toml(path).items() if path.is_file() else ():
            try:
                if name.lower() in (*allocators, "all"):
                    raise UsageError(f"[{name}] bears a name that is taken. Choose another.")
                tunings[name.lower()] = _read_tuning(f"[{name}]", table, allocators)
            except UsageError as error:
                raise UsageError(f"{path}:{line_of(path, [name])}: {error}") from None
    return tunings
