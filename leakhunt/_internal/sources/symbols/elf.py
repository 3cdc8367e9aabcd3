"""Reads what a library says about an address: its function, file, line and inlined calls."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycxxfilt
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

_DEBUG_ROOT = Path("/usr/lib/debug")
SYMBOL = np.dtype(
    [
        ("name", "u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("section", "u2"),
        ("start", "u8"),
        ("size", "u8"),
    ]
)
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_SORTED_TABLE_HEADER = bytes([1, 0x1B, 0x03, 0x3B])
_RUST_HASH_LENGTH = len("::h0123456789abcdef")
_PATIENCE_SECONDS = 30


def demangle(symbol: str) -> str:
    if not symbol.startswith("_"):  # or a C function named `f` would be read as the type `float`
        return symbol
    try:
        name = pycxxfilt.demangle(symbol) or symbol
    except ValueError:
        return symbol
    # Rust's older scheme passes for C++, with a hash at the end and its punctuation escaped.
    if symbol.startswith("_ZN") and name[-_RUST_HASH_LENGTH:].startswith("::h") and "(" not in name:
        name = name[:-_RUST_HASH_LENGTH].replace("..", "::").replace("_$", "$")
        for code, letter in (("LT", "<"), ("GT", ">"), ("RF", "&"), ("LP", "("), ("RP", ")")):
            name = name.replace(f"${code}$", letter)
        for letter in " {}[]',;+":
            name = name.replace(f"$u{ord(letter):x}$", letter)
        name = name.replace("$C$", ",").replace("$BP$", "*")
    return name


class Library:
    """Looks up one file's symbols. A file that is gone or unreadable has none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[int, list[SourceLine]] = {}
        self.build_id: str | None = None
        self.debug_file: Path | None = None
        self.memory_bytes = 0
        self._symbols = np.zeros(0, SYMBOL)
        self._names = b""
        self._function_starts = np.zeros(0, np.int64)
        with contextlib.suppress(OSError, ELFError, ValueError), path.open("rb") as file:
            self._read(ELFFile(file))
        self._symbol_starts = self._symbols["start"].astype(np.int64)

    def _read(self, elf: ELFFile) -> None:
        if loads := list(elf.iter_segments("PT_LOAD")):
            self.memory_bytes = loads[-1]["p_vaddr"] + loads[-1]["p_memsz"] - loads[0]["p_vaddr"]
        for section in elf.iter_sections("SHT_NOTE"):
            for note in section.iter_notes() if isinstance(section, NoteSection) else ():
                # SystemTap's notes, as in Red Hat's libraries, have the same type number.
                if (note["n_name"], note["n_type"]) == ("GNU", "NT_GNU_BUILD_ID"):
                    self.build_id = note["n_desc"]
        if index := elf.get_section_by_name(".eh_frame_hdr"):
            data = index.data()
            if data[:4] == _SORTED_TABLE_HEADER:
                count = int.from_bytes(data[8:12], "little")
                table = np.frombuffer(data, "i4", 2 * count, offset=12)
                self._function_starts = table[::2].astype(np.int64) + index["sh_addr"]
        self.debug_file = self._find_debug_file(elf)
        if self._read_symbols(elf, ".symtab"):
            return
        if self.debug_file:
            with self.debug_file.open("rb") as file:
                if self._read_symbols(ELFFile(file), ".symtab"):
                    return
        self._read_symbols(elf, ".dynsym")

    def _find_debug_file(self, elf: ELFFile) -> Path | None:
        if elf.get_section_by_name(".debug_info"):
            return self.path
        candidates = []
        if build_id := self.build_id:
            candidates.append(_DEBUG_ROOT / f".build-id/{build_id[:2]}/{build_id[2:]}.debug")
        if link := elf.get_section_by_name(".gnu_debuglink"):
            name, folder = os.fsdecode(link.data().partition(b"\0")[0]), self.path.resolve().parent
            folders = folder, folder / ".debug", f"{_DEBUG_ROOT}{folder}"
            candidates += [Path(each, name) for each in folders]
        # A debug file left from another build would give lines that are confidently wrong.
        others = (path for path in candidates if path.is_file() and not path.samefile(self.path))
        return next((path for path in others if Library(path).build_id == self.build_id), None)

    def _read_symbols(self, elf: ELFFile, name: str) -> bool:
        """Read a table with numpy, since pyelftools takes seconds over a large one."""
        section = elf.get_section_by_name(name)
        if section is None or section["sh_type"] == "SHT_NOBITS":
            return False
        symbols = np.frombuffer(section.data(), SYMBOL)
        symbols = symbols[np.isin(symbols["info"] & 15, _FUNCTION_TYPES) & (symbols["size"] > 0)]
        # Of several names for one function, the global one sorts last and is the one found.
        self._symbols = symbols[np.lexsort((symbols["info"] >> 4 == 1, symbols["start"]))]
        self._names = elf.get_section(section["sh_link"]).data()
        return True

    def function_at(self, offset: int) -> tuple[str | None, int]:
        """Return the function's name, if it has one, and its start."""
        if after := int(self._symbol_starts.searchsorted(offset, "right")):
            symbol = self._symbols[after - 1]
            # The nearest exported name in a stripped library belongs to some other function.
            if offset < symbol["start"] + symbol["size"]:
                name = self._names[symbol["name"] : self._names.index(b"\0", symbol["name"])]
                unversioned = name.decode(errors="replace").partition("@")[0]
                return demangle(unversioned), int(symbol["start"])
        after = int(self._function_starts.searchsorted(offset, "right"))
        return None, int(self._function_starts[after - 1]) if after else offset

    def lines_at(self, offsets: set[int]) -> "dict[int, list[SourceLine]]":
        """Remember each offset's lines, since many workers may run the same code."""
        if self.debug_file and (unread := offsets - self._lines.keys()):
            self._lines |= {each: [] for each in unread}
            self._lines |= read_lines(self.debug_file, sorted(unread))
        return {each: self._lines[each] for each in offsets if self._lines.get(each)}


@functools.lru_cache(maxsize=256)
def _open_library(path: Path, _modified_ns: int) -> Library:
    return Library(path)


def open_library(path: Path) -> Library:
    try:
        return _open_library(path, path.stat().st_mtime_ns)
    except OSError:
        return Library(path)


class SourceLine(NamedTuple):
    function: str | None
    file: str | None
    line: int | None


def can_read_lines() -> bool:
    return shutil.which("addr2line") is not None


def read_lines(debug_file: Path, offsets: list[int]) -> dict[int, list[SourceLine]]:
    """Return, for each offset, its function and then the calls inlined into it."""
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
