"""Works out, from a web application's source, how to serve it and what to send it first."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError

# Not a usual port, or the requests could reach a development server that is already running.
_PORT = "18000"
URL = f"http://127.0.0.1:{_PORT}"
_ASGI = ("FastAPI", "Starlette", "Quart", "Litestar", "get_asgi_application")
_WSGI = ("Flask", "get_wsgi_application")
_AIOHTTP = "Application"
_MAKERS = (*_ASGI, *_WSGI, _AIOHTTP)
_USUAL_NAMES = ("app", "application", "create_app")
_INCLUDERS = ("include_router", "register_blueprint")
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


def _maker_in(factory: ast.AST) -> str | None:
    calls = (each for each in ast.walk(factory) if isinstance(each, ast.Call))
    return next((each for each in map(_called_name, calls) if each in _MAKERS), None)


def _assignments(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield ast.unparse(target), node.value


def server_for(tree: ast.Module, module: str, name: str, root: Path | None) -> Server | None:
    """Return the server for an application or its factory, or None if the name is neither."""
    functions = {it.name: it for it in tree.body if isinstance(it, ast.FunctionDef)}
    is_factory = name in functions
    called = name if is_factory else _called_name(dict(_assignments(tree)).get(name))
    maker = _maker_in(functions[called]) if called in functions else called
    if maker not in _MAKERS:
        if name in _USUAL_NAMES:
            raise UsageError(
                f"leakhunt cannot tell from {module} how {name} is served. Give the command, as "
                f"in: leakhunt init --url {URL} -- python -m uvicorn {module}:{name} --port "
                f"{_PORT}"
            )
        return None
    if maker in _ASGI:
        package, folder_flag = "uvicorn", "--app-dir"
        flags = ["--port", _PORT, *["--factory"] * is_factory]
    else:
        package, folder_flag, flags = "gunicorn", "--pythonpath", ["--bind", f"127.0.0.1:{_PORT}"]
        flags += ["--worker-class", "aiohttp.GunicornWebWorker"] * (maker == _AIOHTTP)
        name += "()" * is_factory
    flags += [folder_flag, str(root)] * (root not in (None, Path()))
    return Server(package, ["python", "-m", package, f"{module}:{name}", *flags])


def _required_fields(name: str, classes: dict[str, ast.ClassDef]) -> dict[str, object]:
    if not (model := classes.get(name)):
        return {}
    fields: dict[str, object] = {}
    others = {other: each for other, each in classes.items() if other != name}
    for base in model.bases:
        fields |= _required_fields(ast.unparse(base), others)
    for field in model.body:
        if isinstance(field, ast.AnnAssign) and (not field.value or _called_name(field.value)):
            kind = ast.unparse(field.annotation)
            guesses = (value for start, value in _VALUES if re.match(start, kind.lower()))
            inner = _required_fields(kind, others) if kind in others else next(guesses, _TEXT)
            fields[ast.unparse(field.target)] = inner
    return fields


def _body_for(function: ast.FunctionDef | ast.AsyncFunctionDef, tree: ast.Module) -> object:
    """Fill in the class that an argument is annotated with."""
    classes = {each.name: each for each in tree.body if isinstance(each, ast.ClassDef)}
    annotations = (ast.unparse(it.annotation) for it in function.args.args if it.annotation)
    model = next((each for each in annotations if each in classes), None)
    return _required_fields(model, classes) if model else {"text": _TEXT}


def _prefix_in(call: ast.AST) -> str:
    keywords = call.keywords if isinstance(call, ast.Call) else []
    values = (each.value for each in keywords if each.arg in ("prefix", "url_prefix"))
    return next((str(each.value) for each in values if isinstance(each, ast.Constant)), "")


def _prefixes(tree: ast.Module) -> dict[str, str]:
    """Return the prefix of each router or blueprint: where it is included, and then its own."""
    prefixes = {name: _prefix_in(value) for name, value in _assignments(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args and _called_name(node) in _INCLUDERS:
            router = ast.unparse(node.args[0])
            prefixes[router] = _prefix_in(node) + prefixes.get(router, "")
    return prefixes


def _routes_of(decorator: ast.expr, prefixes: dict[str, str]) -> Iterator[tuple[str, str]]:
    match decorator:
        case ast.Call(ast.Attribute(router, verb), [ast.Constant(str(path)), *_], keywords):
            listed = (it for each in keywords if each.arg == "methods" for it in ast.walk(each))
            named = [str(each.value).lower() for each in listed if isinstance(each, ast.Constant)]
            for method in (named or ["get"]) if verb in ("route", "api_route") else [verb]:
                if method in _METHODS and path.startswith("/"):
                    yield (
                        method.upper(),
                        re.sub(r"\{.*?\}|<.*?>", "1", prefixes.get(ast.unparse(router), "") + path),
                    )


def guessed_requests(tree: ast.Module) -> str:
    """Return a line for each route that this module declares with a decorator.

    Those that take a body do the work. If any do, the rest are left out, or a gate could pass on
    them alone while every guess at a body fails.
    """
    with_bodies, plain, prefixes = [], [], _prefixes(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for method, path in (
                it for each in node.decorator_list for it in _routes_of(each, prefixes)
            ):
                if method != "GET":
                    with_bodies.append(
                        {"method": method, "path": path, "json": _body_for(node, tree)}
                    )
                elif not _HEALTH_CHECK.fullmatch(path):
                    plain.append({"path": path})
    return "".join(f"{json.dumps(each)}\n" for each in with_bodies or plain)
