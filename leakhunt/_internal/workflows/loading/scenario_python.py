"""Chooses a scenario's interpreter, and builds one if its PEP 723 block calls for that."""

import contextlib
import difflib
import hashlib
import importlib.metadata
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ...errors import UsageError
from ...launch.interpreter import NEWEST, OLDEST, Interpreter, find_interpreter
from ...options.requirements import Requirements
from ...paths import user_cache
from ...store.folder import replace_file
from .environments import Uv, is_finished, provide_environment, resolve, without_credentials
from .scenarios import Located
from .sources import read_source

_BLOCK = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)
_LIKE_AN_OPENING = re.compile(r"^# ?/// ?script[ \t]*$", re.MULTILINE | re.IGNORECASE)
_SUPPORTED = f">={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
# These builds install the same module as the plain one, so any of them meets a need for it.
_OTHER_BUILDS = {"onnxruntime": ("gpu", "openvino", "rocm", "migraphx", "qnn")}


class _Index(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    name: str = ""
    default: bool = False


# Unknown settings are refused: ignoring one might fetch a private package's public namesake.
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
        """Merge the block's requirements with `given`, which wins for any package that it names."""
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
    """Return the block's TOML, padded so that an error gives its line in the file."""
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
    """Refuse a misspelt key. Any other unknown key may belong to another tool."""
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


def _installed(name: str) -> importlib.metadata.Distribution | None:
    for each in (name, *(f"{name}-{build}" for build in _OTHER_BUILDS.get(name, ()))):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.distribution(each)
    return None


def _is_met_here(line: str, extra: str = "", seen: frozenset[str] = frozenset()) -> bool:
    wanted = Requirement(line)
    if line in seen or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
        return True
    found = _installed(canonicalize_name(wanted.name))
    if wanted.url or not found or not wanted.specifier.contains(found.version, prereleases=True):
        return False
    return all(
        _is_met_here(each, extra, seen | {line})
        for extra in wanted.extras
        for each in found.requires or ()
    )


def _suits(interpreter: Interpreter, needs: Needs) -> bool:
    return interpreter.version_text in SpecifierSet(needs.requires_python)


def suitable_base(current: Interpreter, needs: Needs) -> Interpreter:
    """Return `current`, or have uv find another Python if `requires-python` rules it out."""
    if _suits(current, needs):
        return current
    with tempfile.TemporaryDirectory() as folder:
        request = f"cpython{needs.requires_python.replace(' ', '')},{_SUPPORTED}"
        Uv(current.executable).run(["venv", "--no-project", f"{folder}/env"], python=request)
        return find_interpreter(os.path.realpath(f"{folder}/env/bin/python"))


def held_versions(interpreter: Interpreter) -> dict[str, str]:
    return {str(canonicalize_name(name)): each for name, each in interpreter.packages.items()}


def _memo_for(*facts: object) -> Path:
    """Return the file that remembers these facts' environment, so that uv need not run again."""
    digest = hashlib.sha256(without_credentials(repr(facts)).encode()).hexdigest()
    return user_cache() / "environments" / f"{digest[:16]}.python"


def _environment_for(
    current: Interpreter,
    needs: Needs,
    overrides: Sequence[str],
    preferred: Mapping[str, str],
    say: Callable[[str], None],
) -> Interpreter:
    requirements = needs.under(Requirements(list(overrides)))
    program = (os.path.realpath(current.executable), current.version)
    memo = _memo_for(program, needs.requires_python, requirements, sorted(preferred.items()))
    listed = without_credentials(", ".join(requirements.wanted)) or "no packages"
    with contextlib.suppress(OSError, UsageError):
        if is_finished(python := Path(os.fsdecode(memo.read_bytes()))):
            found = find_interpreter(str(python))
            say(f"Using the environment with {listed}, in {python.parents[1]}.")
            return found
    say(f"Building an environment with {listed}. It is kept for the next time.")
    base = suitable_base(current, needs)
    uv = Uv(base.executable, requirements.options)
    pins = resolve(uv, requirements.wanted, requirements.constraints, preferred)
    python = provide_environment(uv, base, pins, is_compiled=True)
    # What comes from a path may change, so uv must look at it each time.
    if not any(re.search(r"^[-./]|file:", pin) for pin in pins):
        replace_file(memo, os.fsencode(python))
    return find_interpreter(str(python))


def interpreter_for(
    scenario: Located, python: str | None, say: Callable[[str], None]
) -> Interpreter:
    """Return `python` if given, else ours if it meets the scenario's needs, else a new one."""
    current = find_interpreter(python)
    try:
        needs = None if python else read_needs(scenario.path)
        if not needs or (_suits(current, needs) and all(map(_is_met_here, needs.dependencies))):
            return current
        return _environment_for(current, needs, (), {}, say)
    except UsageError as error:
        if scenario.is_ready_made:
            raise UsageError(
                f"The scenario's environment could not be built. {error}\n"
                "To use an interpreter that has its packages, add --python."
            ) from None
        # A user's block may be there for other tools, and the scenario may run well as it is.
        say(f"The scenario's environment could not be built. {error}")
        say(f"Soaking in {current.executable} instead, whose packages may differ.")
        return current


def interpreter_with(
    overrides: Sequence[str],
    scenario: Located,
    python: str | None,
    like: Interpreter | None,
    say: Callable[[str], None],
) -> Interpreter:
    """Build an environment with `overrides`. Other packages keep the versions in `like`."""
    current, needs = find_interpreter(python), read_needs(scenario.path) or Needs()
    needs.requires_python = "" if python else needs.requires_python
    return _environment_for(current, needs, overrides, held_versions(like or current), say)
