"""Finds what a scenario's name stands for: a file, a module, a model or a ready-made one."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...launch.interpreter import find_interpreter
from ...model.units import MIB, format_size
from ...paths import bundled
from ...store.folder import is_run_folder
from .sources import check_parameters

DEFAULT_ENTRY_POINT = "model.py"  # of a DJL model
MODEL_SUFFIXES = (".onnx", ".ort")
MOST_MODEL_BYTES = 2048 * MIB
ONNX_SCENARIO = "onnx_model"

# A folder with no __init__.py has no origin, and cannot be a scenario.
_IS_IMPORTABLE = """
import importlib.util, sys
sys.exit(not getattr(importlib.util.find_spec(sys.argv[1]), "origin", None))
"""


class Located(NamedTuple):
    path: str | None  # absolute, or None if the scenario may be a module's name
    parameters: Mapping[str, str] | None  # as in SoakOptions
    is_ready_made: bool = False


def ready_made_scenarios() -> dict[str, Path]:
    """Return the ready-made scenarios by name. A DJL model has its folder's name."""
    folder = bundled("scenarios")
    files = {path.stem: path for path in folder.glob("[!_]*.py")}
    models = {path.parent.name: path for path in folder.glob(f"*/{DEFAULT_ENTRY_POINT}")}
    return dict(sorted((files | models).items()))


def find_ready_made(name: str) -> Path | None:
    return ready_made_scenarios().get(name.replace("-", "_"))


def find_ready_made_model(name: str) -> Path | None:
    """Return a ready-made DJL model's folder, unless the user has a file of that name."""
    path = None if os.path.exists(name) else find_ready_made(name)
    return path.parent if path and path.name == DEFAULT_ENTRY_POINT else None


def is_onnx_model(path: Path) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES and path.is_file()


def _is_module(name: str, python: str | None, environment: Mapping[str, str]) -> bool:
    if not name.isidentifier():
        return False
    command = [find_interpreter(python).executable, "-c", _IS_IMPORTABLE, name]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, check=False
    )
    return done.returncode == 0


def _locate_own(scenario: str) -> str | None:
    path = Path(scenario)
    if path.is_file():
        return os.path.abspath(path)
    if is_run_folder(path):
        raise UsageError(f"{scenario} is a saved run. Use `leakhunt report {scenario}` to see it.")
    is_module_name = all(part.isidentifier() for part in scenario.split("."))
    if path.is_dir() and not (is_module_name and (path / "__init__.py").is_file()):
        raise UsageError(
            f"{scenario} is a folder. Give the scenario's .py file, an .onnx file, or a DJL "
            "model's folder."
        )
    if path.exists() and not path.is_dir():
        raise UsageError(f"{scenario} is a pipe or a device. Give the scenario's own file.")
    if not is_module_name or scenario.endswith(".py"):
        hint = "" if path.suffix or "/" in scenario else ", or see `leakhunt scenarios`"
        raise UsageError(f"The scenario {scenario} does not exist. Check its path{hint}.")
    return None


def locate_scenario(
    scenario: str,
    parameters: Mapping[str, str] | None,
    python: str | None,
    environment: Mapping[str, str],
) -> Located:
    """Find the scenario, and check its parameters as far as can be done without running it."""
    path, given = Path(scenario), dict(parameters or {})
    ready_made = None if path.is_file() or is_run_folder(path) else find_ready_made(scenario)
    if is_onnx_model(path):
        if path.stat().st_size > MOST_MODEL_BYTES:
            raise UsageError(
                f"{scenario} is larger than {format_size(MOST_MODEL_BYTES)}, the limit of its "
                "format. Save the model with its weights as external data."
            )
        if given.setdefault("model", scenario) != scenario:
            raise UsageError(f"{scenario} is the model. Leave the parameter `model` out.")
        found = Located(str(find_ready_made(ONNX_SCENARIO)), given, is_ready_made=True)
    elif ready_made and not _is_module(scenario, python, environment):
        found = Located(str(ready_made), given, is_ready_made=True)
    else:
        found = Located(_locate_own(scenario), given or None)
    if found.path and given:
        check_parameters(scenario, Path(found.path), given)
    return found
