"""Reads requirements files just far enough to take one package out. uv reads the rest."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..user_files import decode_text, read_bytes
from .settings import many, text

# A lock file with every hash of a few hundred packages takes one or two MiB.
MOST_REQUIREMENTS_BYTES = 16 << 20
_COMMENT = re.compile(r"(^|\s)#.*")
# Hashes are dropped, since they hold for one release only.
_HASHES = re.compile(r"\s--hash[=\s]+\S+|^--require-hashes$")
_NESTED = re.compile(r"(?:-(r|c)|--(r)equirement|--(c)onstraint)[=\s]*(\S.*)")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[=\s]*(\S.*)")
_EDITABLE = ("-e", "--editable")
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?:$|[<>=!~@;(])")
REQUIREMENTS = many(text("REQUIREMENT"))


@dataclass
class Requirements:
    wanted: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # such as --index-url

    def take_out(self, package: str) -> set[str]:
        """Remove a package, and return the extras that were asked of it."""

        def naming(line: str) -> re.Match[str] | None:
            match = _NAMED.match(line)
            return match if match and canonicalize_name(match[1]) == package else None

        extras = ",".join(match[2] or "" for match in map(naming, self.wanted) if match)
        self.wanted = [line for line in self.wanted if not naming(line)]
        self.constraints = [line for line in self.constraints if not naming(line)]
        return set(re.findall(r"[\w.-]+", extras))

    def override(self, lines: Sequence[str]) -> None:
        """Replace the requirement of each package that `lines` name, keeping its extras."""
        for match in filter(None, map(_NAMED.match, lines)):
            if extras := self.take_out(canonicalize_name(match[1])):
                self.wanted.append(f"{match[1]}[{','.join(sorted(extras))}]")
        self.wanted += lines


def overridden(wanted: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    requirements = Requirements(list(wanted))
    requirements.override(overrides)
    return tuple(requirements.wanted)


def _lines_of(path: Path) -> list[str]:
    if path.suffix == ".toml" or path.name in ("uv.lock", "poetry.lock", "Pipfile.lock"):
        raise UsageError(
            f"{path} is not a requirements file. Make one with `uv export`, or the same command of "
            "your own tool."
        )
    # What is not UTF-8 can only be in a comment, or uv will refuse it.
    content = decode_text(path, read_bytes(path, MOST_REQUIREMENTS_BYTES), errors="replace")
    joined = "\n".join(_COMMENT.sub("", line).rstrip() for line in content.splitlines())
    lines = (_HASHES.sub("", line).strip() for line in joined.replace("\\\n", "").splitlines())
    return [line for line in lines if line]


def _read(path: Path, found: Requirements, is_constraints: bool, parents: tuple[Path, ...]) -> None:
    if path.resolve() in parents:
        raise UsageError(f"{path} includes itself. Remove the -r or -c line that does it.")
    for line in _lines_of(path):
        nested, links = _NESTED.fullmatch(line), _FIND_LINKS.fullmatch(line)
        if nested and "://" not in nested[4]:
            is_nested_constraints = is_constraints or "c" in nested.groups()[:3]
            other = path.parent / nested[4].strip("\"'")
            _read(other, found, is_nested_constraints, (*parents, path.resolve()))
        elif links and (path.parent / links[1]).exists():
            found.options.append(f"--find-links {(path.parent / links[1]).resolve().as_uri()}")
        elif line.startswith("-") and not nested and not line.startswith(_EDITABLE):
            found.options.append(line)
        else:
            (found.constraints if is_constraints else found.wanted).append(line)


def read_requirements(given: Iterable[str], files: Iterable[Path]) -> Requirements:
    found = Requirements(wanted=[each.strip() for each in given])
    for path in files:
        _read(path, found, False, ())
    found.options = list(dict.fromkeys(found.options))
    return found
