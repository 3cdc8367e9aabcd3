"""Files, lines and inlined calls, from binutils' addr2line."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from leakhunt.capture.symbols._elf import demangle

_PATIENCE_SECONDS = 30


class SourceLine(NamedTuple):
    function: str | None
    file: str | None
    line: int | None


def can_read_lines() -> bool:
    return shutil.which("addr2line") is not None


def read_lines(debug_file: Path, offsets: list[int]) -> dict[int, list[SourceLine]]:
    """For each offset, its function and then the calls inlined into it."""
    try:
        done = subprocess.run(
            ["addr2line", "--addresses", "--functions", "--inlines", "-e", debug_file],
            input="".join(f"{offset:#x}\n" for offset in offsets),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    found: dict[int, list[SourceLine]] = {}
    for block in re.split(r"^0x", done.stdout, flags=re.MULTILINE)[1:]:
        offset, *lines = block.splitlines()
        calls = found[int(offset, 16)] = []
        for function, position in zip(lines[::2], lines[1::2], strict=False):
            file, _, line = position.partition(" (discriminator")[0].rpartition(":")
            known = line.isdigit() and int(line) > 0
            name = None if function == "??" else demangle(function)
            calls.insert(0, SourceLine(name, file if known else None, int(line) if known else None))
    return found
