"""Reads, without running them, which other files a scenario's source or an ONNX model names."""

import ast
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from leakhunt.hunt.loading._parameters import parse_source, read_source

# In ONNX's protobuf, a tensor's entry whose key is `location`, up to its value's length.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")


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
        self._nodes = list(ast.walk(parse_source(read_source(file))))

    def imports(self) -> Iterator[str]:
        for node in self._nodes:
            match node:
                case ast.Import(names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(str(module), names, 0):
                    yield from (module, *(f"{module}.{each.name}" for each in names))
                case ast.Call(
                    ast.Attribute(_, "import_module") | ast.Name("import_module" | "__import__"),
                    [ast.Constant(str(name)), *_],
                ):
                    yield name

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
