"""Reads a scenario's parameters, imports and data files from its source, without running it."""

import ast
import io
import mmap
import os
import re
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...agent.parameters import PARAMETERS, ParameterError, convert_parameters
from ...agent.scenario import MOST_SOURCE_BYTES
from ...errors import UsageError

# In ONNX's protobuf, a tensor's entry whose key is `location`, up to its value's length.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_IMPORT_LINE = re.compile(r"^.*\bimport\b.*$", re.MULTILINE)


def read_source(path: Path) -> str:
    """Return a file's source, or nothing if it cannot be read. The soaked process says why."""
    try:
        if not path.is_file() or path.stat().st_size > MOST_SOURCE_BYTES:
            return ""
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def parse_source(source: str) -> ast.Module:
    """Parse the source, or return an empty module: it may be written for a later Python."""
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


def describe_parameters(source: str) -> list[tuple[str, str]]:
    """Return each parameter as `name = default`, with the comment that gives its purpose."""
    if not (table := _declaration(parse_source(source))):
        return []
    comments = {
        token.start[0]: token.string.lstrip("# ").rstrip()
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.COMMENT
    }
    return [
        (f"{key.value!s} = {ast.unparse(value)}", comments.get(value.end_lineno or 0, ""))
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant)
    ]


def check_parameters(label: str, path: Path, given: Mapping[str, str]) -> None:
    """Check parameters against literal defaults. The soaked process checks computed ones."""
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


def external_data(model: Path) -> list[Path]:
    """Find an ONNX model's data files in its bytes, without loading onnx or the weights."""
    if not (os.access(model, os.R_OK) and model.stat().st_size):
        return []
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        for found in _EXTERNAL_DATA.finditer(content):
            length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(found[1]))
            names.add(os.fsdecode(content[found.end() : found.end() + length]))
    return [model.parent / name for name in sorted(names) if os.path.isfile(model.parent / name)]


def module_files(root: Path, name: str) -> list[Path]:
    """Return the files or the package's folder that importing `name` would load from `root`."""
    parts = name.split(".")
    if parts[0] == "leakhunt" or not all(map(str.isidentifier, parts)):
        return []
    for part in parts:
        if os.path.isfile(root / part / "__init__.py"):
            return [root / part]
        files = (root / f"{part}{ending}" for ending in (".py", ".so"))
        if found := [*filter(os.path.isfile, files), *root.glob(f"{part}.*.so")]:
            return found
        root /= part
        if not os.path.isdir(root):
            break
    return []


def scenario_code(
    scenario: str, environment: Mapping[str, str], more_roots: Sequence[Path] = ()
) -> tuple[list[Path], list[Path]]:
    """Return the folders that a scenario's imports start from, and its own file or package."""
    path = Path(os.path.abspath(scenario))
    search_path = {**os.environ, **environment}.get("PYTHONPATH", "").split(os.pathsep)
    roots = [path.parent if path.is_file() else Path.cwd()]
    roots += [
        each.absolute()
        for each in (*map(Path, filter(None, search_path)), *more_roots)
        if not any(each.glob("*.dist-info"))  # installed packages are not the user's code
    ]
    if path.is_file():
        return roots, [path]
    return roots, [each for root in roots for each in module_files(root, scenario)]


def _joined_texts(node: ast.AST) -> list[ast.Constant]:
    """Return the literals of `HERE / "a" / "b"`, `os.path.join(HERE, "a")` or `Path("a", "b")`."""
    match node:
        case ast.Constant(str()):
            return [node]
        case ast.BinOp(left, ast.Div(), right):
            return _joined_texts(left) + _joined_texts(right)
        case ast.Call(ast.Attribute(_, "join" | "joinpath" | "Path") | ast.Name("Path"), arguments):
            return [text for each in arguments for text in _joined_texts(each)]
    return []


class SourceFile:
    """A Python file, from which imports and paths are read."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._text = read_source(file)
        self._nodes = list(ast.walk(parse_source(self._text)))

    def _imports(self) -> Iterator[tuple[str, int]]:
        """Yield each imported name, with the number of dots before it."""
        if len(self._nodes) == 1:  # it may be in the syntax of a later Python
            words = re.findall(r"(\.*)(\w[\w.]*)", " ".join(_IMPORT_LINE.findall(self._text)))
            yield from ((name, len(dots)) for dots, name in words)
        for node in self._nodes:
            match node:
                case ast.Import(names):
                    yield from ((each.name, 0) for each in names)
                case ast.ImportFrom(module, names, dots):
                    stem = [module] if module else []
                    for parts in (stem, *([*stem, each.name] for each in names)):
                        yield ".".join(parts), dots
                case ast.Call(
                    ast.Attribute(_, "import_module") | ast.Name("import_module" | "__import__"),
                    [ast.Constant(str(name)), *_],
                ):
                    yield name, 0

    def modules(self, roots: Sequence[Path]) -> Iterator[Path]:
        """Yield the files and packages that it may import from `roots`, or from beside itself."""
        for name, dots in self._imports():
            for root in self._file.absolute().parents[dots - 1 : dots] if dots else roots:
                yield from module_files(root, name)

    def _texts(self) -> Iterator[tuple[str, bool]]:
        """Yield each literal, and whether it is used like a path: any word may name a folder."""
        arguments = {
            each for node in self._nodes if isinstance(node, ast.Call) for each in node.args
        }
        taken: set[ast.AST] = set()
        for node in self._nodes:  # the outermost first
            parts = _joined_texts(node)
            if parts and taken.isdisjoint(parts):
                taken.update(parts)
                text = os.path.join(*(str(part.value) for part in parts))
                yield text, "/" in text or node in arguments or node is not parts[0]

    def paths(self) -> Iterator[tuple[Path, bool]]:
        """Yield each file or folder that a literal names, and whether the literal is absolute."""
        for text, is_like_a_path in self._texts():
            starts = [self._file.parent, Path.cwd(), *[self._file.parent.parent] * ("/" in text)]
            may_be_folder = is_like_a_path and text.strip("./") and not os.path.isabs(text)
            for path in (start / text for start in starts):
                if os.path.isfile(path) or (may_be_folder and os.path.isdir(path)):
                    yield path, os.path.isabs(text)
