"""Starts a project off: a scenario, a plan and a CI job, with no file overwritten."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.gate.plan import DEFAULT_PLAN
from leakhunt._internal.workflows.loading.djl import PROPERTIES
from leakhunt._internal.workflows.loading.parameters import read_source
from leakhunt._internal.workflows.loading.scenarios import (
    DEFAULT_ENTRY_POINT,
    ONNX_SCENARIO,
    is_onnx_model,
    ready_made_scenarios,
)
from leakhunt._internal.workflows.starting.init_ci import ci_job
from leakhunt._internal.workflows.starting.init_function import function_scenario

_SCENARIO = Path("leak_scenario.py")
_REQUESTS = Path("leak_requests.jsonl")
_DJL_PYTHON = (
    "git+https://github.com/deepjavalibrary/djl-serving.git#subdirectory=engines/python/setup"
)
_BLANK = '''"""One request to your service. leakhunt runs it many times."""


def setup():
    """Load your model here. What this returns is `state`."""
    return {"model": str.split}


def step(state, i):
    """Make request number i here. Cycle through a fixed set, so that caches can fill."""
    return state["model"](f"request number {i % 16}")
'''
_PLAN = """# The options of `leakhunt gate`, as keys. With no budget, any leak fails.
format = 1
# allocators = ["system", "jemalloc"]
# max_peak = "2GiB"

[[scenarios]]
name = {name}
scenario = {scenario}
"""


@dataclass(frozen=True, kw_only=True)
class _Start:
    name: str
    files: dict[Path, str]
    scenario: Path = _SCENARIO
    plan_lines: str = ""
    installs: list[str] | None  # pip's arguments in CI; none if the scenario declares its needs
    advice: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Written:
    files: list[Path]
    advice: list[str]


def _quoted(text: object) -> str:
    """For TOML and for Python alike."""
    return json.dumps(str(text), ensure_ascii=False)


def _project_installs() -> list[str]:
    if Path("requirements.txt").is_file():
        return ["-r", "requirements.txt"]
    is_package = Path("setup.py").is_file() or "[project]" in read_source(Path("pyproject.toml"))
    return ["."] * is_package


def _start_from_onnx(model: Path) -> _Start:
    source = read_source(ready_made_scenarios()[ONNX_SCENARIO])
    path = f"str(Path(__file__).parent / {_quoted(model)})"
    source = source.replace('"model": None,', f'"model": {path},', 1)
    parameters = 'param = { provider = "cpu", threads = 1 }  # see PARAMS in the scenario\n'
    return _Start(name=model.stem, files={_SCENARIO: source}, plan_lines=parameters, installs=None)


def _start_from_djl(folder: Path) -> _Start:
    own = folder / "requirements.txt"
    return _Start(
        name=folder.resolve().name,
        files={} if _REQUESTS.exists() else {_REQUESTS: '{"inputs": "A short text."}\n'},
        scenario=folder,
        plan_lines=f"input = {_quoted(_REQUESTS)}\n",
        installs=["numpy", _DJL_PYTHON, *["-r", str(own)] * own.is_file()],
        advice=[f"Put requests like your real ones in {_REQUESTS}, one on each line."],
    )


def _start_from(target: str | None) -> _Start:
    if target is None:
        advice = f"{_SCENARIO} soaks nothing of yours yet. Fill in its setup and step."
        files = {_SCENARIO: _BLANK}
        return _Start(name="service", files=files, installs=_project_installs(), advice=[advice])
    if not target.isprintable():
        raise UsageError(f"{target!r} cannot be written in a plan. Give it a plainer name.")
    path = Path(os.path.relpath(target or "."))
    if is_onnx_model(path):
        return _start_from_onnx(path)
    if any((path / name).is_file() for name in (PROPERTIES, DEFAULT_ENTRY_POINT)):
        return _start_from_djl(path)
    where, colon, function = target.rpartition(":")
    if not colon or path.exists():
        problem = "is not a model or a function" if path.exists() else "does not exist"
        raise UsageError(
            f"{target} {problem}. Give an .onnx file, a DJL model's folder, module:function or "
            "file.py:function."
        )
    source, has_arguments = function_scenario(where, function)
    advice = f"The arguments in {_SCENARIO} are guesses. Make them like your real ones."
    return _Start(
        name=function,
        files={_SCENARIO: source},
        installs=_project_installs(),
        advice=[advice] * has_arguments,
    )


def _write_all(files: dict[Path, str]) -> None:
    written: list[Path] = []
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for each in written:
            each.unlink()
        raise UsageError(f"Cannot write {path}: {error.strerror}. Nothing was changed.") from error


def initialise(target: str | None) -> Written:
    """Writes in the working directory, but for the CI job, which goes where its service looks."""
    start = _start_from(target)
    plan = _PLAN.format(name=_quoted(start.name), scenario=_quoted(start.scenario))
    files = {**start.files, DEFAULT_PLAN: plan + start.plan_lines}
    for path in filter(os.path.lexists, files):
        raise UsageError(
            f"{path} already exists, so nothing was written. Move it, or use another folder."
        )
    job = ci_job(DEFAULT_PLAN, start.installs)
    advice = job.advice
    if os.path.lexists(job.path):
        advice = [f"{job.path} already exists, and was left as it is. Have it gate {DEFAULT_PLAN}."]
    else:
        files[job.path] = job.text
    _write_all(files)
    return Written(list(files), start.advice + advice)
