"""Works out, from a web application's source, how to serve it and what to send it first."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Not a usual port, or the requests could reach a development server that is already running.
_PORT = "18000"
URL = f"http://127.0.0.1:{_PORT}"
_ASGI = ("FastAPI", "Starlette", "Quart", "Litestar", "get_asgi_application")
_WSGI = ("Flask", "get_wsgi_application")
_AIOHTTP = "Application"
# A guess must not delete anything.
_METHODS = ("get", "post", "put", "patch")
# If only these answered, a gate would pass with none of the service's work soaked.
_HEALTH_CHECK = re.compile(r"/?|.*/(health\w*|ping|ready\w*|live\w*|metrics|status|version)/?")
_TEXT = "A short text."
_VALUES: tuple[tuple[str, object], ...] = (
    (r"(list|sequence)\[(int|float)", [1, 2, 3]),
    (r"list|sequence", [_TEXT, _TEXT]),
    (r"dict|mapping", {}),
    (r"bool", False),
    (r"int|float", 1),
)


class Server(NamedTuple):
    package: str
    command: list[str]


def _called_name(node: ast.expr | None) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _maker_of(tree: ast.Module, name: str) -> str | None:
    """Return the framework's class or function that made this variable, even inside a factory."""
    makers = (*_ASGI, *_WSGI, _AIOHTTP)
    for node in tree.body:
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if name in map(ast.unparse, targets):
            called = _called_name(node.value)
            factories = (
                it for it in tree.body if isinstance(it, ast.FunctionDef) and it.name == called
            )
            inner = (it for each in factories for it in ast.walk(each) if isinstance(it, ast.Call))
            return next((it for it in (called, *map(_called_name, inner)) if it in makers), None)
    return None


def server_for(tree: ast.Module, module: str, name: str, root: Path | None) -> Server | None:
    """Return the server to run the variable with, or None if it is no web application."""
    if not (maker := _maker_of(tree, name)):
        return None
    if maker in _ASGI:
        package, folder_flag, flags = "uvicorn", "--app-dir", ["--port", _PORT]
    else:
        package, folder_flag, flags = "gunicorn", "--pythonpath", ["--bind", f"127.0.0.1:{_PORT}"]
        flags += ["--worker-class", "aiohttp.GunicornWebWorker"] * (maker == _AIOHTTP)
    flags += [folder_flag, str(root)] * (root not in (None, Path()))
    return Server(package, ["python", "-m", package, f"{module}:{name}", *flags])


def _body_for(function: ast.FunctionDef | ast.AsyncFunctionDef, tree: ast.Module) -> object:
    """Fill in the required fields of the class that an argument is annotated with."""
    classes = {each.name: each for each in tree.body if isinstance(each, ast.ClassDef)}
    annotations = (ast.unparse(it.annotation) for it in function.args.args if it.annotation)
    if not (model := next(filter(None, map(classes.get, annotations)), None)):
        return {"text": _TEXT}
    return {
        ast.unparse(field.target): next(
            (
                value
                for start, value in _VALUES
                if re.match(start, ast.unparse(field.annotation).lower())
            ),
            _TEXT,
        )
        for field in model.body
        if isinstance(field, ast.AnnAssign) and (not field.value or _called_name(field.value))
    }


def _routes_of(decorator: ast.expr) -> Iterator[tuple[str, str]]:
    match decorator:
        case ast.Call(ast.Attribute(attr=verb), [ast.Constant(str(path)), *_], keywords):
            listed = (it for each in keywords if each.arg == "methods" for it in ast.walk(each))
            named = [str(each.value).lower() for each in listed if isinstance(each, ast.Constant)]
            for method in (named or ["get"]) if verb in ("route", "api_route") else [verb]:
                if method in _METHODS and path.startswith("/"):
                    yield method.upper(), re.sub(r"\{.*?\}|<.*?>", "1", path)


def guessed_requests(tree: ast.Module) -> str:
    """Return a line for each route that this module declares with a decorator."""
    lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for method, path in (it for each in node.decorator_list for it in _routes_of(each)):
                if method != "GET":
                    lines.append({"method": method, "path": path, "json": _body_for(node, tree)})
                elif not _HEALTH_CHECK.fullmatch(path):
                    lines.append({"path": path})
    return "".join(f"{json.dumps(each)}\n" for each in lines)
