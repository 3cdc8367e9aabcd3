"""Reads the text and TOML files that people write, and says where one is wrong."""

import bisect
import difflib
import json
import os
import re
import select
import stat
import time
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .errors import UsageError

# The keys and list positions that lead to a value.
KeyPath = Sequence[str | int]

# Each is far beyond any real file of its kind, and is read in a few seconds.
MOST_TYPED_BYTES = 1 << 20
MOST_GENERATED_BYTES = 256 << 20
# A pipe is how a shell passes on a command's output, as in `-r <(uv export)`.
_WRITER_SECONDS = 1.0
_PIPE_SECONDS = 60.0
_TOML_STATEMENT = re.compile(r"""\s*(\[|[\w"'][^=]*=)""")


def _chunks_of(path: Path, descriptor: int) -> Iterator[bytes]:
    waiting, deadline = select.poll(), time.monotonic() + _PIPE_SECONDS
    waiting.register(descriptor, select.POLLIN)
    while time.monotonic() < deadline:
        is_ready = waiting.poll(1000 * _WRITER_SECONDS)
        try:
            chunk = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            continue
        if not (chunk or is_ready):
            raise UsageError(f"{path} is a pipe that nothing writes to. Give a file.")
        if not chunk:
            return
        yield chunk
    raise UsageError(
        f"{path} did not end in {_PIPE_SECONDS:.0f} s. Save its content to a file, and give that."
    )


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Read a file or a pipe, in bounded time and memory."""
    too_large = UsageError(
        f"{path} is larger than {most_bytes >> 20} MiB, the limit for a file of its kind. "
        "Check that it is the right file, or cut it down."
    )
    content = bytearray()
    try:
        status = path.stat()
        is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
        if is_device and not path.samefile(os.devnull):
            raise UsageError(f"{path} is a device. Give a file.")
        if status.st_size > most_bytes:
            raise too_large
        with open(path, "rb", opener=lambda *_: os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
            for chunk in _chunks_of(path, file.fileno()):
                content += chunk
                if len(content) > most_bytes:
                    raise too_large
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return bytes(content)


def decode_text(path: Path, content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, leaving line ends as they are."""
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise UsageError(f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from None


def read_text(path: Path, most_bytes: int = MOST_GENERATED_BYTES) -> str:
    text = decode_text(path, read_bytes(path, most_bytes))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MOST_TYPED_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Text that was pasted from a web page or a word processor looks right, and is not.
        place = re.search(r"line (\d+), column (\d+)", str(error))
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        hint = "" if found.isascii() else f" Retype the {unicodedata.name(found, 'sign').lower()}."
        raise UsageError(f"{path} is not valid TOML: {error}.{hint}") from error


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
    """Find a key's line by parsing ever longer starts of the file: tomllib keeps no positions."""
    lines = read_text(path).split("\n")
    cuts = [*(at for at, line in enumerate(lines) if _TOML_STATEMENT.match(line)), len(lines)]

    def start_up_to(place: int, step: int) -> tuple[int, dict[str, Any]]:
        for cut in cuts[place::step]:
            try:
                return cut, tomllib.loads("\n".join(lines[:cut]))
            except tomllib.TOMLDecodeError:
                continue  # inside a value of several lines
        return 0, {}

    places = range(len(cuts) - 1)
    place = bisect.bisect_left(places, True, key=lambda at: _holds(start_up_to(at, 1)[1], keys))
    first, end = start_up_to(place - 1, -1)[0], start_up_to(place, 1)[0]
    named = re.compile(rf"""(?<![\w-]){re.escape(str(keys[-1]))}["']?\s*=""")
    found = [at for at in range(first, end) if named.search(lines[at].partition("#")[0])]
    return 1 + (found[0] if len(found) == 1 else first)


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def as_setting(value: object) -> object:
    """Turn a number, a switch or a path into the text of an environment variable."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool):
        return str(int(value))
    return str(value) if isinstance(value, int | float) else value
