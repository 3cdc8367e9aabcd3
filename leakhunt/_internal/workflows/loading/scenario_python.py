"""Chooses the interpreter for a scenario, and builds one if the scenario's needs call for it."""

import contextlib
import hashlib
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.interpreter import NEWEST, OLDEST, Interpreter, find_interpreter
from leakhunt._internal.options.requirements import Requirements
from leakhunt._internal.paths import user_cache
from leakhunt._internal.store.folder import replace_file
from leakhunt._internal.workflows.loading.environments import (
    is_finished,
    provide_environment,
    resolve,
)
from leakhunt._internal.workflows.loading.inline_metadata import Needs, read_needs
from leakhunt._internal.workflows.loading.scenarios import Located
from leakhunt._internal.workflows.loading.uv import Uv, without_credentials

_SUPPORTED = f">={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
# Each installs the same module, and whoever has one wants it soaked in place of the plain build.
_OTHER_BUILDS = {"onnxruntime": ("gpu", "openvino", "rocm", "migraphx", "qnn")}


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
    """`current`, unless `requires-python` rules it out. uv then finds or fetches another."""
    if _suits(current, needs):
        return current
    with tempfile.TemporaryDirectory() as folder:
        request = f"cpython{needs.requires_python.replace(' ', '')},{_SUPPORTED}"
        Uv(current.executable).run(["venv", "--no-project", f"{folder}/env"], python=request)
        return find_interpreter(os.path.realpath(f"{folder}/env/bin/python"))


def held_versions(interpreter: Interpreter) -> dict[str, str]:
    return {str(canonicalize_name(name)): each for name, each in interpreter.packages.items()}


def _memo_for(*facts: object) -> Path:
    """It names the environment that these facts led to, which is then found without uv."""
    digest = hashlib.sha256(without_credentials(repr(facts)).encode()).hexdigest()
    return user_cache() / "environments" / f"{digest[:16]}.python"


def _environment_for(
    current: Interpreter,
    needs: Needs,
    requirements: Requirements,
    preferred: Mapping[str, str],
    say: Callable[[str], None],
) -> Interpreter:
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
    """`python` if it is given, or ours if that has all that the scenario declares, or a new one."""
    current = find_interpreter(python)
    try:
        needs = None if python else read_needs(scenario.path)
        if not needs or (_suits(current, needs) and all(map(_is_met_here, needs.dependencies))):
            return current
        return _environment_for(current, needs, needs.under(Requirements()), {}, say)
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
    """A new one, with `overrides`. Other packages have the versions in `like`, where they can."""
    current, needs = find_interpreter(python), read_needs(scenario.path) or Needs()
    needs.requires_python = "" if python else needs.requires_python
    preferred = held_versions(like or current)
    return _environment_for(
        current, needs, needs.under(Requirements(list(overrides))), preferred, say
    )
