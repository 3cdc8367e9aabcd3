"""Finds what an interpreter's command line tells it to run."""

import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

_PATH = re.compile(r"[\w./+-][\w./+@ -]*")
_DOTTED_NAME = re.compile(r"[\w$]+([./][\w$]+)*")


class _Grammar(NamedTuple):
    """Each field but the last is a pattern for a whole word."""

    program: str
    switch: str  # an option that is followed by no value
    with_value: str
    inline: str  # an option that is followed by code
    module: str = "(?!)"
    target: re.Pattern[str] = _PATH


_PYTHON_SWITCHES = "[bBdEiIOPqRsSuvx]"
_SHELL_SWITCHES = "[abefhiklmnpruvxBCEHPT]"
_GRAMMARS = (
    _Grammar(
        program=r"python[\d.]*",
        switch=rf"-{_PYTHON_SWITCHES}+|-[WX].+",
        with_value=rf"-{_PYTHON_SWITCHES}*[WX]|--check-hash-based-pycs",
        inline=rf"-{_PYTHON_SWITCHES}*c",
        module=rf"-{_PYTHON_SWITCHES}*m",
    ),
    _Grammar(
        program=r"(ba|da|z)?sh",
        switch=rf"[-+]{_SHELL_SWITCHES}+|--(login|noprofile|norc|posix)?",
        with_value=rf"[-+]{_SHELL_SWITCHES}*[oO]|--rcfile|--init-file",
        inline=rf"-{_SHELL_SWITCHES}*c{_SHELL_SWITCHES}*",
    ),
    _Grammar(
        program="java",
        switch=r"-[^-].*|--.*=.*|--enable-preview",
        with_value=r"-cp|-classpath|-p|--(class|module|upgrade-module)-path|--source"
        r"|--add-(opens|exports|reads|modules)|--(patch-module|enable-native-access)",
        inline="(?!)",
        module="-m|--module",
        target=re.compile(r"[\w$./+-][\w$./+@ -]*"),
    ),
    _Grammar(
        program="node",
        switch=r"--.*=.*|--(no|enable|expose|experimental|trace)-[a-z-]+|--inspect",
        with_value="-r|--require|--import",
        inline="-e|-p|-pe|--eval|--print",
    ),
)


class Target(NamedTuple):
    kind: Literal["script", "module", "inline"]
    position: int  # in the command line


def _grammar_of(program: str) -> _Grammar | None:
    name = os.path.basename(program)
    return next((each for each in _GRAMMARS if re.fullmatch(each.program, name)), None)


def is_interpreter(program: str) -> bool:
    return _grammar_of(program) is not None


def find_target(command: Sequence[str]) -> Target | None:
    """Give up at an unknown option, since the word after it may be a value and not a script."""
    if not (grammar := _grammar_of(command[0])):
        return None
    at = 1
    while at < len(command):
        word, has_next = command[at], at + 1 < len(command)
        if re.fullmatch(grammar.inline, word):
            return Target("inline", at + 1) if has_next else None
        if re.fullmatch(grammar.module, word):
            is_named = has_next and _DOTTED_NAME.fullmatch(command[at + 1])
            return Target("module", at + 1) if is_named else None
        if re.fullmatch(grammar.with_value, word):
            at += 2
        elif re.fullmatch(grammar.switch, word, re.DOTALL):
            at += 1
        else:
            is_script = not word.startswith(("-", "+")) and grammar.target.fullmatch(word)
            return Target("script", at) if is_script else None
    return None
