"""Shortens names to what a person needs. The recording keeps them whole."""

import os
import re

from .recording import Frame

# What capture calls an inlined function that has no name.
NAMELESS = "inlined code"
# This ends the name of a process that was forked and has run no other program.
FORKED = " worker"

_ABI_TAG = re.compile(r"\.(cpython-\w+-[\w-]+|abi3)(?=\.so)")
_OPERATOR = re.compile(r"operator\s*(\(\)|<<=?|>>=?|<=>|[<>]=?|->\*?)")
_CLONE_SUFFIX = re.compile(r"(\.(constprop|isra|part|cold|lto_priv|llvm)(\.\d+)?)+$")
_ANONYMOUS = "(anonymous namespace)::"
_PACKAGE_ROOT = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+t?)/")


def short_path(file: str) -> str:
    """Return the path from the package's root, or else the name, which suit any machine."""
    return _PACKAGE_ROOT.sub("", file) if _PACKAGE_ROOT.match(file) else os.path.basename(file)


def foreign_python_frame(function: str, file: str, line: int) -> Frame:
    """Make a frame from another tool's, which does not say whose code it is."""
    return Frame(function, file, line, own=not (file.startswith("<") or _PACKAGE_ROOT.match(file)))


def short_library(name: str) -> str:
    return _ABI_TAG.sub("", name)


def _without_brackets(name: str) -> str:
    """Turn `void a::b<int>::c(long) const` into `a::b::c`."""
    kept, depth, at = "", 0, 0
    while at < len(name):
        if not depth and (operator := _OPERATOR.match(name, at)):
            kept, at = kept + operator[0], operator.end()
            continue
        letter, at = name[at], at + 1
        is_arrow = letter == ">" and name[at - 2 : at] == "->"
        depth += (letter in "<(") - (letter in ">)" and not is_arrow)
        kept += letter if not depth and letter not in ">)" else ""
    words = [word for word in kept.split() if word not in ("const", "&", "&&")]
    return " ".join(words[-2:] if "operator" in kept and len(words) > 1 else words[-1:])


def is_named(frame: Frame) -> bool:
    return not frame.function.startswith(f"{frame.library}+")


def short_function(frame: Frame) -> str:
    name = frame.function
    # A Rust name that opens with a bracket is `<Type as Trait>::method`, and needs it.
    if frame.library is None or name.startswith("<") or name == NAMELESS:
        return name
    if not is_named(frame):
        return short_library(name)
    bare = _CLONE_SUFFIX.sub("", name.replace(_ANONYMOUS, ""))
    return _without_brackets(bare).removesuffix("::") or name


def function_in_library(frame: Frame) -> str:
    if frame.library is None or not is_named(frame):
        return short_function(frame)
    return f"{short_function(frame)} in {short_library(frame.library)}"


def default_name(scenario: str) -> str:
    return os.path.basename(scenario.rstrip("/")).removesuffix(".py")


def printable(text: str) -> str:
    """Escape the bytes of a file name that are not text, since JSON cannot hold them."""
    return text.encode("utf-8", "backslashreplace").decode()


def as_on_disk(path: str) -> str:
    """Undo `printable`."""
    return re.sub(r"\\u(dc[89a-f][\da-f])", lambda byte: chr(int(byte[1], 16)), path)
