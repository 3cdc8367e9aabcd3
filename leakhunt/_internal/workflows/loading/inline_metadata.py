"""Reads the block in which a script declares what it needs (PEP 723)."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.requirements import Requirements
from leakhunt._internal.workflows.loading.parameters import read_source
from leakhunt._internal.workflows.loading.uv import without_credentials

_BLOCK = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)
_LIKE_AN_OPENING = re.compile(r"^# ?/// ?script[ \t]*$", re.MULTILINE | re.IGNORECASE)


class _Index(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    name: str = ""
    default: bool = False


# To pass over one of uv's settings might fetch a private package's namesake from a public index.
class _UvSettings(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    index: list[_Index] = []
    index_url: str = ""
    extra_index_url: list[str] = []
    constraint_dependencies: list[str] = []


class _Tools(msgspec.Struct):
    uv: _UvSettings = msgspec.field(default_factory=_UvSettings)


class Needs(msgspec.Struct, rename="kebab"):
    requires_python: str = ""
    dependencies: list[str] = []
    tool: _Tools = msgspec.field(default_factory=_Tools)

    def under(self, given: Requirements) -> Requirements:
        """A package that `given` names is as that says, whatever the block says of it."""
        uv = self.tool.uv
        options = [f"--index-url {uv.index_url}"] if uv.index_url else []
        options += [
            f"--{'' if each.default else 'extra-'}index-url {each.url}" for each in uv.index
        ]
        options += [f"--extra-index-url {url}" for url in uv.extra_index_url]
        found = Requirements(list(self.dependencies), list(uv.constraint_dependencies))
        found.override(given.wanted)
        found.constraints += given.constraints
        found.options = list(dict.fromkeys([*options, *given.options]))
        return found


def _block_in(source: str) -> str | None:
    """Its TOML, on the lines where it stands in the file, so that an error has the right one."""
    blocks = list(_BLOCK.finditer(source))
    if len(blocks) > 1:
        raise ValueError("there are two")
    if not (found := blocks[0] if blocks else _LIKE_AN_OPENING.search(source)):
        return None
    line = 1 + source.count("\n", 0, found.start())
    if not blocks:
        raise ValueError(
            f"from line {line}, it must be `# /// script`, then lines that each begin with `# `, "
            "then `# ///`"
        )
    return "\n" * line + re.sub(r"(?m)^# ?", "", found[1])


def _check_keys(keys: Iterable[str]) -> None:
    """Other tools may have keys of their own, but a near miss would go unheeded."""
    known = Needs.__struct_encode_fields__
    for key in keys:
        if key not in known and (meant := difflib.get_close_matches(key.lower(), known, 1, 0.8)):
            raise ValueError(f"write {meant[0]} in place of {key}")


def read_needs(path: str | None) -> Needs | None:
    try:
        if (block := _block_in(read_source(Path(path))) if path else None) is None:
            return None
        document = tomllib.loads(block)
        _check_keys(document)
        needs = msgspec.convert(document, Needs)
        SpecifierSet(needs.requires_python)
        for line in needs.dependencies:
            Requirement(line)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        reason = without_credentials(str(error).partition("\n")[0])
        raise UsageError(f"The `# /// script` block of {path} cannot be used: {reason}.") from None
    return needs
