"""Writes a scenario that calls a function, from that function's source, which is never run."""

import ast
import json
import keyword
import os
import re
import sys
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.user_files import nearest
from leakhunt._internal.workflows.loading.parameters import parse_source, read_source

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


def _find_module(name: str) -> tuple[Path, Path | None]:
    """Its source, and the folder to import it from, if that is the project's."""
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
    """None for one that is imported or made, whose arguments are not known."""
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
    """Those that have no default."""
    if not function:
        return [_TEXT]
    given = function.args
    ordered = [*given.posonlyargs, *given.args]
    values = [_value_for(each) for each in ordered[: len(ordered) - len(given.defaults)]]
    named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    return values + [f"{each.arg}={_value_for(each)}" for each, default in named if not default]


def _call(name: str, function: _Function | None) -> str:
    """A generator does nothing until it is drained."""
    call = f"{name}({', '.join(_arguments(function))})"
    nodes = ast.walk(function) if function else ()
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
    if isinstance(function, ast.AsyncFunctionDef):
        return f"[part async for part in {call}]" if is_generator else f"await {call}"
    return f"list({call})" if is_generator else call


def function_scenario(where: str, name: str) -> tuple[str, bool]:
    """Its source, and whether any argument had to be guessed."""
    module, file, root = _locate(where)
    function = _find_function(file, name)
    alias = f"their_{name}" if name in _OWN_NAMES else name
    call, has_arguments = _call(alias, function), bool(_arguments(function))
    lines = [f'"""Calls {name} as a request would. leakhunt runs step many times."""', ""]
    if root not in (None, Path()):
        folder = json.dumps(str(root), ensure_ascii=False)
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
