"""Reads a scenario's parameters from its source, without running it."""

import ast
import io
import tokenize
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from leakhunt._internal.agent.parameters import PARAMETERS, ParameterError, convert_parameters
from leakhunt._internal.agent.scenario import MOST_SOURCE_BYTES
from leakhunt._internal.errors import UsageError


class Parameter(NamedTuple):
    name: str
    default: str  # as it is written
    purpose: str


def read_source(path: Path) -> str:
    """Empty if it cannot be read. The target then says why."""
    try:
        if not path.is_file() or path.stat().st_size > MOST_SOURCE_BYTES:
            return ""
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def parse_source(source: str) -> ast.Module:
    """Empty if it cannot be parsed here, which a later Python may yet do."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _declaration(tree: ast.Module) -> ast.Dict | None:
    for node in reversed(tree.body):
        match node:
            case ast.Assign([ast.Name(name)], ast.Dict() as table) | ast.AnnAssign(
                ast.Name(name), _, ast.Dict() as table
            ) if name == PARAMETERS:
                return table
    return None


def describe_parameters(source: str) -> list[Parameter]:
    if not (table := _declaration(parse_source(source))):
        return []
    comments = {
        token.start[0]: token.string.lstrip("# ").rstrip()
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.COMMENT
    }
    return [
        Parameter(str(key.value), ast.unparse(value), comments.get(value.end_lineno or 0, ""))
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant)
    ]


def check_parameters(label: str, path: Path, given: Mapping[str, str]) -> None:
    """Defaults that are computed or imported are left to the target, which checks them again."""
    source = read_source(path)
    table = _declaration(parse_source(source))
    if not source or (not table and (PARAMETERS in source or "import *" in source)):
        return
    try:
        defaults = ast.literal_eval(table) if table else None
    except (ValueError, TypeError):
        return
    try:
        convert_parameters(label, defaults, given)
    except ParameterError as error:
        raise UsageError(str(error)) from None
