"""Reads the block in which a script declares what it needs (PEP 723)."""

import re
import tomllib
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from leakhunt._errors import UsageError
from leakhunt.hunt.bisection._requirements import Requirements
from leakhunt.hunt.loading._parameters import read_source
from leakhunt.hunt.loading._uv import without_credentials

_BLOCK = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)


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


def read_needs(path: str | None) -> Needs | None:
    blocks = _BLOCK.findall(read_source(Path(path))) if path else []
    if not blocks:
        return None
    try:
        if len(blocks) > 1:
            raise ValueError("there are two")
        document = tomllib.loads(re.sub(r"(?m)^# ?", "", blocks[0]))
        needs = msgspec.convert(document, Needs)
        SpecifierSet(needs.requires_python)
        for line in needs.dependencies:
            Requirement(line)
    except (ValueError, msgspec.ValidationError) as error:
        reason = without_credentials(str(error).partition("\n")[0])
        raise UsageError(f"The `# /// script` block of {path} cannot be used: {reason}.") from None
    return needs
