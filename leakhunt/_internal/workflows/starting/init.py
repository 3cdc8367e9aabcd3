"""Starts a project off with a plan, what it soaks, and a CI job, and overwrites no file."""

import ast
import json
import keyword
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UsageError
from ...options.traffic import TrafficOptions, plan_traffic
from ...user_files import nearest
from ..gate.plan import DEFAULT_PLAN
from ..loading.djl import PROPERTIES
from ..loading.scenarios import (
    DEFAULT_ENTRY_POINT,
    ONNX_SCENARIO,
    is_onnx_model,
    ready_made_scenarios,
)
from ..loading.sources import parse_source, read_source
from .init_ci import ci_job
from .init_service import URL, guessed_requests, server_for

_TEXT = '"word " * size'
_ARRAY = "numpy.ones((1, size), dtype=numpy.float32)"
# The first that fits an argument's annotation, or else its name, gives its value.
_GUESSES = (
    (r"^(list|sequence|iterable)\[(int|float)", "[1] * size"),
    (r"^(list|sequence|iterable)\b|^(texts|sentences|prompts|documents|items)$", f"[{_TEXT}] * 2"),
    (r"^(dict|mapping)\b|^(request|event|payload)$", f'{{"text": {_TEXT}}}'),
    (r"ndarray|^(array|features)$", _ARRAY),
    (r"^(bytes|body)$", f"b{_TEXT}"),
    (r"^bool$", "False"),
    (r"^float$", "size / 16"),
    (r"^(int|i|n|count|size|index)$", "size"),
    (r"^str$", _TEXT),
)
_OWN_NAMES = ("setup", "step", "teardown", "state", "i", "size", "sys", "numpy", "importlib")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCENARIO = Path("leak_scenario.py")
_REQUESTS = Path("leak_requests.jsonl")
_DJL_PYTHON = (
    "git+https://github.com/deepjavalibrary/djl-serving.git#subdirectory=engines/python/setup"
)
_BLANK = '''"""One request to your service. leakhunt runs it many times."""


def setup():
    """Load your model here. What this returns is `state`."""


def step(state, i):
    """Make request number i here. Cycle through a fixed set, so that caches can fill."""
    raise NotImplementedError("This scenario soaks nothing yet. Fill in its setup and step.")
'''
_VIRTUAL_ENVIRONMENTS = (".venv", "venv")
_PLAN = """# The options of `leakhunt gate`, as keys. With no budget, any leak fails.
format = 1
# allocators = ["system", "jemalloc"]
# max_peak = "2GiB"

[[scenarios]]
name = {name}
"""


def _find_module(name: str) -> tuple[Path, Path | None]:
    """Return a module's file, and the folder to import it from if that is the project's."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name} does not exist. Give module:function or file.py:function.")
    own = [Path(), Path("src")]
    for root in (*own, *map(Path, sys.path)):
        stem = root.joinpath(*name.split("."))
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if os.path.isfile(file):
                return file, root if root in own else None
    raise UsageError(f"The source of the module {name} was not found. Give file.py:function.")


def _locate(where: str) -> tuple[str, Path, Path | None]:
    if not where.endswith(".py"):
        return where, *_find_module(where)
    file = Path(os.path.abspath(where))
    if not file.is_file():
        raise UsageError(f"{where} does not exist. Check its path.")
    root = next(each for each in file.parents if not (each / "__init__.py").is_file())
    module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return module, file, Path(os.path.relpath(root))


def _find_function(file: Path, name: str) -> _Function | None:
    """Return the function's definition, or None if it is imported or assigned."""
    source = read_source(file)
    functions = {it.name: it for it in parse_source(source).body if isinstance(it, _Function)}
    is_mentioned = re.search(rf"\b{re.escape(name)}\b|import \*", source)
    if not name.isidentifier() or keyword.iskeyword(name) or not is_mentioned:
        guess = f"Did you mean {nearest(name, functions)}?" if functions else "Check the name."
        raise UsageError(f"{os.path.relpath(file)} has no function {name}. {guess}")
    return functions.get(name)


def _value_for(argument: ast.arg) -> str:
    annotation = ast.unparse(argument.annotation) if argument.annotation else ""
    annotation = re.sub(r"'|typing\.|Optional\[| \| None", "", annotation)
    for clue in (annotation.lower(), argument.arg.lower()):
        for pattern, value in _GUESSES:
            if re.search(pattern, clue):
                return value
    return _TEXT


def _arguments(function: _Function | None) -> list[str]:
    """Guess a value for each argument that has no default."""
    if not function:
        return [_TEXT]
    given = function.args
    ordered = [*given.posonlyargs, *given.args]
    values = [_value_for(each) for each in ordered[: len(ordered) - len(given.defaults)]]
    named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    return values + [f"{each.arg}={_value_for(each)}" for each, default in named if not default]


def _call(name: str, function: _Function | None) -> str:
    """Write the call, and drain a generator, which would otherwise do nothing."""
    call = f"{name}({', '.join(_arguments(function))})"
    nodes = ast.walk(function) if function else ()
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
    if isinstance(function, ast.AsyncFunctionDef):
        return f"[part async for part in {call}]" if is_generator else f"await {call}"
    return f"list({call})" if is_generator else call


def _function_scenario(where: str, name: str) -> tuple[str, bool]:
    """Return a scenario that calls the function, and whether any argument was guessed."""
    module, file, root = _locate(where)
    function = _find_function(file, name)
    alias = f"their_{name}" if name in _OWN_NAMES else name
    call, has_arguments = _call(alias, function), bool(_arguments(function))
    lines = [f'"""Calls {name} as a request would. leakhunt runs step many times."""', ""]
    if root not in (None, Path()):
        folder = _quoted(root)
        lines += ["import sys", "from pathlib import Path", ""]
        lines += [f"sys.path.insert(0, str(Path(__file__).parent / {folder}))", ""]
    lines += ["import numpy"] * (_ARRAY in call)
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in module.split(".")):
        lines += [f"from {module} import {name}" + f" as {alias}" * (alias != name)]
    else:
        lines += ["import importlib", "", f"{alias} = importlib.import_module({module!r}).{name}"]
    lines += ["", "", "async " * isinstance(function, ast.AsyncFunctionDef) + "def step(state, i):"]
    lines += ["    size = 1 + i % 16  # a bounded set, so that caches can fill"] * has_arguments
    return "\n".join([*lines, f"    return {call}", ""]), has_arguments


@dataclass(frozen=True, kw_only=True)
class _Starter:
    """The scenario that a project starts with, and what its plan and CI job need."""

    name: str
    files: dict[Path, str]
    scenario: Path | None = _SCENARIO  # none for a service, whose plan has a command
    plan_lines: str = ""
    installs: list[str] | None  # pip's arguments in CI; none if the scenario declares its needs
    advice: list[str] = field(default_factory=list)


def _quoted(text: object) -> str:
    """Quote a text so that it is valid in both TOML and Python."""
    return json.dumps(str(text), ensure_ascii=False)


def _project_installs() -> list[str]:
    if Path("requirements.txt").is_file():
        return ["-r", "requirements.txt"]
    is_package = Path("setup.py").is_file() or "[project]" in read_source(Path("pyproject.toml"))
    return ["."] * is_package


def _start_from_onnx(model: Path) -> _Starter:
    source = read_source(ready_made_scenarios()[ONNX_SCENARIO])
    path = f"str(Path(__file__).parent / {_quoted(model)})"
    source = source.replace('"model": None,', f'"model": {path},', 1)
    parameters = 'param = { provider = "cpu", threads = 1 }  # see PARAMS in the scenario\n'
    return _Starter(
        name=model.stem, files={_SCENARIO: source}, plan_lines=parameters, installs=None
    )


def _start_from_djl(folder: Path) -> _Starter:
    own = folder / "requirements.txt"
    return _Starter(
        name=folder.resolve().name,
        files={} if _REQUESTS.exists() else {_REQUESTS: '{"inputs": "A short text."}\n'},
        scenario=folder,
        plan_lines=f"input = {_quoted(_REQUESTS)}\n",
        installs=["numpy", _DJL_PYTHON, *["-r", str(own)] * own.is_file()],
        advice=[f"Put requests like your real ones in {_REQUESTS}, one on each line."],
    )


def _start_from_service(
    name: str, command: Sequence[str], url: str, guesses: str = "", server: str | None = None
) -> _Starter:
    if _REQUESTS.exists():
        advice = f"The plan sends the requests that {_REQUESTS} already holds."
    elif guesses:
        advice = (
            f"The requests in {_REQUESTS} are guesses. Make them like your real ones, and add long "
            "ones and some that fail. leakhunt can then say which route and which requests leak."
        )
    else:
        advice = (
            f"{_REQUESTS} is empty, so the gate cannot pass yet. Write a request on each line, as "
            'in {"path": "/embed", "json": {"text": "a"}}, or name a HAR file in the plan.'
        )
    words = ", ".join(map(_quoted, command))
    return _Starter(
        name=name,
        files={} if _REQUESTS.exists() else {_REQUESTS: guesses},
        scenario=None,
        plan_lines=f"command = [{words}]\nurl = {_quoted(url)}\nrequests = {_quoted(_REQUESTS)}\n",
        installs=[*_project_installs(), *filter(None, [server])],
        advice=[advice],
    )


def _start_from_application(where: str, name: str) -> _Starter | None:
    module, file, root = _locate(where)
    tree = parse_source(read_source(file))
    if not (server := server_for(tree, module, name, root)):
        return None
    return _start_from_service(module, server.command, URL, guessed_requests(tree), server.package)


def _start_from_command(command: Sequence[str], url: str) -> _Starter:
    if not command:
        raise UsageError("--url needs the server's command, as in: --url URL -- java -jar app.jar")
    if not all(each.isprintable() for each in (url, *command)):
        raise UsageError("The command or the URL has a control code, which a plan cannot hold.")
    plan_traffic(TrafficOptions(urls=(url,)))
    return _start_from_service("service", command, url)


def _start_from(target: str | None) -> _Starter:
    if target is None:
        advice = f"{_SCENARIO} does not run any of your code yet. Fill in its setup and step."
        files = {_SCENARIO: _BLANK}
        return _Starter(name="service", files=files, installs=_project_installs(), advice=[advice])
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
    if service := _start_from_application(where, function):
        return service
    source, has_arguments = _function_scenario(where, function)
    advice = f"The arguments in {_SCENARIO} are guesses. Make them like your real ones."
    return _Starter(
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


def _next_command(start: _Starter) -> str:
    """Return the gate's command, with the project's own Python if its code needs that."""
    pythons = (Path(name, "bin/python") for name in _VIRTUAL_ENVIRONMENTS)
    python = None if start.installs is None else next(filter(Path.exists, pythons), None)
    return f"leakhunt gate {DEFAULT_PLAN}" + f" --python {python}" * bool(python)


def initialise(*words: str, url: str | None = None) -> tuple[list[Path], list[str]]:
    """Write a plan, its files and a CI job. Return their paths, and advice for the user.

    The words are one model, function or application or, with a URL, the command of a server.
    """
    if url is None and len(words) > 1:
        raise UsageError(
            "Give one model, function or application. A server's command needs --url, as in: "
            "leakhunt init --url http://127.0.0.1:8000 -- java -jar app.jar"
        )
    start = _start_from(next(iter(words), None)) if url is None else _start_from_command(words, url)
    plan = _PLAN.format(name=_quoted(start.name))
    plan += f"scenario = {_quoted(start.scenario)}\n" if start.scenario else ""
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
    return list(files), [*start.advice, *advice, f"Next: {_next_command(start)}"]
