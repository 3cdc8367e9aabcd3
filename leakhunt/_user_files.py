"""Reads the text and TOML files that people write, and says where one is wrong."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from leakhunt._errors import UsageError

# The keys and list positions that lead to a value.
KeyPath = Sequence[str | int]


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error


def _holds(document: Any, keys: KeyPath) -> bool:
    try:
        for key in keys:
            document = document[key]
    except LookupError:
        return False
    except TypeError:
        pass  # a plain value, which is short for a table with that key
    return True


def line_of(path: Path, keys: KeyPath) -> int:
    """tomllib keeps no positions, so this finds the shortest start of the file that has the key."""
    lines, first = read_text(path).split("\n"), 0
    for end in range(1, len(lines) + 1):
        try:
            if _holds(tomllib.loads("\n".join(lines[:end])), keys):
                break
            first = end
        except tomllib.TOMLDecodeError:
            continue  # inside a value of several lines
    named = re.compile(rf"""(?<![\w-]){re.escape(str(keys[-1]))}["']?\s*=""")
    found = [at for at in range(first, end) if named.search(lines[at])]
    return 1 + (found[0] if len(found) == 1 else first)


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def as_setting(value: object) -> object:
    """People leave the quotes off numbers."""
    if isinstance(value, bool):
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value
