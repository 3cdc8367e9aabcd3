"""Whether two findings, from different runs, are the same leak.

A leak is known by its kind, the user's line that it comes from, and the native function under
that line. Nothing that a rebuild or another checkout changes is part of that.
"""

import difflib
import hashlib
import keyword
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.names import NAMELESS, is_named, short_function, short_library
from ..model.recording import Frame
from ..model.result import Finding, Place
from .thresholds import Sameness

# `libfoo-1a2b3c4d.so.3.1`, as auditwheel names it, and `libfoo-3.1.so` are both `libfoo`.
_LIBRARY_SUFFIX = re.compile(r"([-_.](?:[0-9a-f]{8,}|[rv]?\d+(?:\.\d+)*(?:\.dev)?))*\.so(\..*)?$")
# Rust's hashes, ABI tags, symbol versions, and the dated namespaces of abseil and ICU.
_BUILD_MARKS = re.compile(r"::h[0-9a-f]{16}$|\[(abi:\w+|[0-9a-f]{8,})\]|@.*$|(?<=lts|icu)_\d+")
_PLUMBING_LIBRARIES = ("libc.so", "libstdc++", "ld-linux")
_PLUMBING_NAMESPACES = ("std::", "__gnu_cxx::", "alloc::", "core::", "<alloc::", NAMELESS)
# Every leak of a library passes through its own wrapper of malloc, which tells none apart.
_MALLOC_WRAPPER = re.compile(r"(malloc|calloc|realloc|strdup|operator new(\[\])?)\w{0,2}$", re.I)
_IDENTITY_DIGITS = 10
_TOKEN = re.compile(r"""\"[^"]*"|'[^']*'|#.*|\w+|\S""")
# What a holder's chain has in place of a key or a name from the program's data, as in `[<str>]`.
_MASKED_KEY = re.compile(r"(?<=[.\[])<[\w.]+>(?=\]? \()")


def library_stem(name: str) -> str:
    return _LIBRARY_SUFFIX.sub("", short_library(name))


def _plain_name(frame: Frame) -> str:
    return _BUILD_MARKS.sub("", short_function(frame))


def native_origin(stack: Sequence[Frame]) -> list[Frame]:
    """Return the native frames under the last Python one, innermost first, but for libc's."""
    frames = []
    for frame in reversed(stack):
        if frame.library is None:
            break
        is_plumbing = frame.library.startswith(_PLUMBING_LIBRARIES)
        if not (is_plumbing or _plain_name(frame).startswith(_PLUMBING_NAMESPACES)):
            frames.append(frame)
    return [each for each in frames if not _MALLOC_WRAPPER.search(_plain_name(each))] or frames


def is_same_origin(old: Sequence[Frame], new: Sequence[Frame]) -> bool:
    """Say whether the native ends of two stacks are one function's allocation."""
    if not all(any(frame.library and frame.file for frame in each) for each in (old, new)):
        # Inlined calls show only with debug information, which one of the builds lacks.
        old, new = ([frame for frame in each if not frame.inlined] for each in (old, new))
    one, other = native_origin(old), native_origin(new)
    if not one or not other:
        return not one and not other
    names, other_names = (
        [_plain_name(frame) for frame in frames if is_named(frame)] for frames in (one, other)
    )
    if not (is_named(one[0]) and is_named(other[0])):
        # With no symbol, the library must do, and the exported function that led into it.
        is_same_library = library_stem(one[0].library or "") == library_stem(other[0].library or "")
        are_both_stripped = not is_named(one[0]) and not is_named(other[0])
        are_apart = names and other_names and set(names).isdisjoint(other_names)
        return is_same_library and not (are_both_stripped and are_apart)
    if names[0] != other_names[0]:
        # A compiler may inline the innermost function in one build and not in the next.
        return names[1:2] == other_names[:1] or other_names[1:2] == names[:1]
    callers, other_callers = set(names[1:]), set(other_names[1:])
    fewest = min(len(callers), len(other_callers))
    return len(callers & other_callers) >= Sameness.LEAST_SHARED_CALLERS * fewest


def _tokens(source: str) -> list[str]:
    """Split a line, ignoring what formatters change: spaces, comments, quotes, brackets, commas."""
    found = [each.replace("'", '"') for each in _TOKEN.findall(source) if each[0] != "#"]
    marked = [
        f"{token}()" if following == "(" and token.isidentifier() else token
        for token, following in zip(found, [*found[1:], ""], strict=False)
    ]
    return [token for token in marked if token not in "(),;\\"]


def _is_variable(token: str) -> bool:
    return token.isidentifier() and not keyword.iskeyword(token)


def _is_one_edit(old: list[str], new: list[str]) -> bool:
    """Say whether only one variable was renamed or one number changed, and no call."""
    if len(old) != len(new):
        return False
    edits = {pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]}
    return len(edits) == 1 and all(
        all(map(_is_variable, pair)) or all(token[0].isdigit() for token in pair) for pair in edits
    )


def _is_wrapped(part: str, whole: str) -> bool:
    """Say whether `part` is one line of the statement `whole`, since broken over several."""
    tokens, all_tokens = _tokens(part), _tokens(whole)
    if part.count("(") + part.count("[") > part.count(")") + part.count("]"):
        return bool(tokens) and all_tokens[: len(tokens)] == tokens
    is_inner = any(token.endswith("()") for token in tokens) and len(tokens) < len(all_tokens)
    return is_inner and f" {' '.join(tokens)} " in f" {' '.join(all_tokens)} "


def _place_likeness(old: Place, new: Place, same_code: bool) -> float:
    """Score two places from 0, for different lines, to 1."""
    is_same_file = os.path.basename(old.file) == os.path.basename(new.file)
    is_same_function = old.function == new.function
    if same_code or not old.source or not new.source:
        return float(is_same_file and is_same_function and old.line == new.line)
    tokens, new_tokens = _tokens(old.source), _tokens(new.source)
    if tokens == new_tokens:
        return (is_same_file + is_same_function) / 2
    is_edited = (
        _is_one_edit(tokens, new_tokens)
        or _is_wrapped(old.source, new.source)
        or _is_wrapped(new.source, old.source)
    )
    return Sameness.EDITED_LINE_LIKENESS if is_same_file and is_same_function and is_edited else 0.0


def _python_functions(finding: Finding) -> list[str]:
    return [frame.function for frame in finding.stack if frame.library is None]


def _is_same_cause(old: Finding, new: Finding) -> bool:
    if old.kind != new.kind:
        # Native memory is Python's doing only in a run that could see which objects own it.
        is_heap = {old.kind, new.kind} == {"native", "python"}
        return is_heap and bool(native_origin(old.stack)) and is_same_origin(old.stack, new.stack)
    if old.kind != "python":
        return is_same_origin(old.stack, new.stack)
    # Which of a structure's blocks leads is chance, so compare types, and not native frames.
    return not old.types or not new.types or not old.types.keys().isdisjoint(new.types)


def _is_same_step(old: str, new: str) -> bool:
    """Compare two links of a holder. A key may be stored whole in one, and as a type in one."""
    for masked, other in ((old, new), (new, old)):
        if match := _MASKED_KEY.search(masked):
            before, after = masked[: match.start()], masked[match.end() :]
            return other.startswith(before) and other.endswith(after)
    return old == new


def _is_same_holder(old: list[str], new: list[str]) -> bool:
    return len(old) == len(new) > 0 and all(map(_is_same_step, old, new))


def _likeness(old: Finding, new: Finding, same_code: bool) -> tuple[float, ...] | None:
    """Return a key that is greater for more alike findings, or None for different leaks."""
    if not _is_same_cause(old, new):
        return None
    if old.place and new.place:
        place = _place_likeness(old.place, new.place, same_code)
    else:
        is_same_function = _python_functions(old)[-1:] == _python_functions(new)[-1:]
        place = float(is_same_function and not old.place and not new.place)
    # Objects that one container keeps are one leak, whichever line made most of them.
    is_same_holder = _is_same_holder(old.holder, new.holder)
    if not place and not (is_same_holder and not old.types.keys().isdisjoint(new.types)):
        return None
    path, new_path = ([_plain_name(frame) for frame in each.stack] for each in (old, new))
    low, high = sorted((old.per_hour, new.per_hour))
    return (
        place + is_same_holder,
        old.stage == new.stage,
        difflib.SequenceMatcher(None, path, new_path, autojunk=False).ratio(),
        low / high if high else 1.0,
    )


def identity_of(finding: Finding) -> str:
    """Return a short name that a leak has in every process that runs the same code."""
    # Native memory is seen to be Python's doing only once its holder has been searched for.
    parts: list[str] = ["heap" if finding.kind in ("native", "python") else finding.kind]
    if place := finding.place:
        line = " ".join(_tokens(place.source)) if place.source else str(place.line)
        parts += [os.path.basename(place.file), place.function, line]
    else:
        origin = native_origin(finding.stack)
        parts += _python_functions(finding)[-1:]
        parts += [library_stem(each.library or "") for each in origin[:1]]
        parts += [_plain_name(each) for each in origin if is_named(each)][:1]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_IDENTITY_DIGITS]


def is_same_leak(old: Finding, new: Finding, *, same_code: bool = False) -> bool:
    """Compare two findings. With `same_code`, another line is always another leak."""
    return _likeness(old, new, same_code) is not None


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[Finding, Finding]]  # old and new, in the order of the new
    gone: list[Finding]
    added: list[Finding]


def pair_findings(
    old: Sequence[Finding], new: Sequence[Finding], *, same_code: bool = False
) -> Pairing:
    """Pair findings one to one, the most alike first, so none stands in for its neighbour."""
    candidates = [
        (likeness, old_index, new_index)
        for old_index, before in enumerate(old)
        for new_index, after in enumerate(new)
        if (likeness := _likeness(before, after, same_code))
    ]
    partners: dict[int, int] = {}
    for _, old_index, new_index in sorted(candidates, key=lambda each: each[0], reverse=True):
        if new_index not in partners and old_index not in partners.values():
            partners[new_index] = old_index
    return Pairing(
        pairs=[(old[partners[index]], new[index]) for index in sorted(partners)],
        gone=[each for index, each in enumerate(old) if index not in partners.values()],
        added=[each for index, each in enumerate(new) if index not in partners],
    )
