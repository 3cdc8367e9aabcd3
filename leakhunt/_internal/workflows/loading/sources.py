"""Reads, without running them, which other files a scenario's source or an ONNX model names."""

import ast
import mmap
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from leakhunt._internal.workflows.loading.parameters import parse_source, read_source

# In ONNX's protobuf, a tensor's entry whose key is `location`, up to its value's length.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_IMPORT_LINE = re.compile(r"^.*\bimport\b.*$", re.MULTILINE)


def external_data(model: Path) -> list[Path]:
    """Found by their bytes, so that neither onnx nor the weights have to be loaded."""
    if not (os.access(model, os.R_OK) and model.stat().st_size):
        return []
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        for found in _EXTERNAL_DATA.finditer(content):
            length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(found[1]))
            names.add(os.fsdecode(content[found.end() : found.end() + length]))
    return [model.parent / name for name in sorted(names) if os.path.isfile(model.parent / name)]


def module_files(root: Path, name: str) -> list[Path]:
    """What importing it would load from `root`. A package is given as its folder."""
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
    """The folders that its imports start from, and its own file or package."""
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
    """The fixed parts of `HERE / "a" / "b"`, `os.path.join(HERE, "a")` or `Path("a", "b")`."""
    match node:
        case ast.Constant(str()):
            return [node]
        case ast.BinOp(left, ast.Div(), right):
            return _joined_texts(left) + _joined_texts(right)
        case ast.Call(ast.Attribute(_, "join" | "joinpath" | "Path") | ast.Name("Path"), arguments):
            return [text for each in arguments for text in _joined_texts(each)]
    return []


class Source:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._text = read_source(file)
        self._nodes = list(ast.walk(parse_source(self._text)))

    def _imports(self) -> Iterator[tuple[str, int]]:
        """Each name, with the number of dots before it."""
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
        """The files and packages that it may import from `roots`, or from beside itself."""
        for name, dots in self._imports():
            for root in self._file.absolute().parents[dots - 1 : dots] if dots else roots:
                yield from module_files(root, name)

    def _texts(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is used as a path would be. Any word may be some folder's name."""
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
        """What its texts name, and whether they do so by an absolute path."""
        for text, is_like_a_path in self._texts():
            starts = [self._file.parent, Path.cwd(), *[self._file.parent.parent] * ("/" in text)]
            may_be_folder = is_like_a_path and text.strip("./") and not os.path.isabs(text)
            for path in (start / text for start in starts):
                if os.path.isfile(path) or (may_be_folder and os.path.isdir(path)):
                    yield path, os.path.isabs(text)
