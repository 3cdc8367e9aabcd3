"""Reduces a command line to the words that are known to be safe, and names its process."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..model.names import FORKED
from .values import (
    HERE,
    REDACTED,
    SAFE_WORDS,
    Surroundings,
    Withheld,
    code_mentions,
    is_plain_name,
    is_safe_number,
    is_safe_value,
    is_secret_name,
)

_PATH = re.compile(r"[\w./+-][\w./+@ -]*")
_DOTTED_NAME = re.compile(r"[\w$]+([./][\w$]+)*")
# A flag or a variable whose name can be told from its value: `--a=b`, `-Da=b`, `-XX:+A`, `A=b`.
_NAMED = re.compile(r"(--|-D|-XX:[-+]?|(?=[A-Z_][A-Z\d_]*=[^=]))([^=]+)(?:(=)(.*))?", re.DOTALL)
_JVM_SIZE = re.compile(r"-X(?:mx|ms|mn|ss)(.+)")
# A flag such as `--no-auth` is followed by no value, whatever its name says.
_SWITCH_NAME = re.compile(r"(no|use|enable|disable|skip|require)[-_]")
_PYTHON_REFERENCE = re.compile(r"(\w+(?:\.\w+)*)(?::(\w+(?:\.\w+)*)(?:\(\))?)?", re.ASCII)
_PROGRAM_PATH = re.compile(r"\.{0,2}/[\w./+-]+")
_MULTIPROCESSING = re.compile(r"from (multiprocessing\.[a-z_]+) import")


class _Grammar(NamedTuple):
    """How an interpreter's command line is read. Each string is a pattern for a whole word."""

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
    """Find the script, module or code that an interpreter runs."""
    # The search ends at an unknown option, since the next word may be its value and no script.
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


@dataclass(frozen=True)
class SafeCommand:
    words: list[str]
    withheld: list[Withheld]


def _is_program(word: str, surroundings: Surroundings) -> bool:
    """Tell a program from a title that a process has written in its place."""
    name = word.removeprefix("-")  # as a login shell has it
    # A process may have left the folder that it was started in. Its path then leads nowhere, and
    # is believed if it ends in the name of the program that is running.
    running = os.path.basename(surroundings.executable)
    last = os.path.basename(name)
    return bool(
        (_PROGRAM_PATH.fullmatch(name) and (running in ("", last) or is_interpreter(last)))
        or name in SAFE_WORDS
        or ("/" not in name and is_interpreter(name))
        or (name and f"/{surroundings.executable}".endswith(f"/{name.removeprefix('./')}"))
        or surroundings.has_path(name)
        or surroundings.find_program(name)
    )


class _Reducer:
    def __init__(self, command: Sequence[str], surroundings: Surroundings) -> None:
        self.withheld: list[Withheld] = []
        self._command = command
        self._surroundings = surroundings

    @functools.cached_property
    def _import_folders(self) -> list[str]:
        """List where modules may be, including folders after flags such as `--chdir`."""
        around = self._surroundings
        named = [word.rpartition("=")[2] for word in self._command]
        paths = [".", *around.environment.get("PYTHONPATH", "").split(os.pathsep), *named]
        folders = [around.locate(each) for each in paths if each]
        for word in self._command[:2]:
            program = around.find_program(word) or around.locate(word)
            prefix = os.path.dirname(os.path.dirname(program))
            if os.path.isfile(program):
                folders += glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages")
        return list(filter(os.path.isdir, folders))

    def _names_python_code(self, value: str) -> bool:
        """Accept `app:create` only if that module says `create`. `admin:pw` has the same form."""
        if not (reference := _PYTHON_REFERENCE.fullmatch(value)):
            return False
        parts = reference[1].split(".")
        attributes = reference[2].split(".") if reference[2] else []
        # Without a colon, the last part may be a class, as in `uvicorn.workers.UvicornWorker`.
        readings = [(parts, attributes), (parts[:-1], parts[-1:] + attributes)]
        return any(
            os.path.isfile(file := os.path.join(folder, *module) + ending)
            and all(code_mentions(file, name) for name in names)
            for module, names in readings
            for folder in (self._import_folders if module else ())
            for ending in (".py", "/__init__.py")
        )

    def withhold(self, name: str, value: str) -> str:
        self.withheld.append(Withheld(name, value))
        return REDACTED

    def _value(self, name: str, value: str) -> str:
        is_safe = is_safe_value(name, value, self._surroundings) or (
            not is_secret_name(name)
            and (self._surroundings.find_program(value) or self._names_python_code(value))
        )
        return value if is_safe else self.withhold(name, value)

    def _short_flag(self, word: str) -> str:
        """Keep only the letter of `-pVALUE`, unless the rest is safe."""
        name, sign, value = word[1:].partition("=")
        if name in SAFE_WORDS:
            return f"-{name}{sign}{self._value(name, value)}"
        if (size := _JVM_SIZE.fullmatch(word)) and is_safe_number(size[1]):
            return word
        if not word[2:].strip(word[1]):  # as in `-vvv`
            return word
        if (rest := self._value("", word[2:])) == REDACTED:
            self.withhold("", word)  # a log may repeat it with its letter
        return word[:2] + rest

    def argument(self, before: str, word: str) -> str:
        flag = before.lstrip("-") if before.startswith("-") and "=" not in before else ""
        # The value of such a flag may begin with a dash, and so look like the next flag.
        if is_secret_name(flag) and not _SWITCH_NAME.match(flag):
            return self._value(flag, word)
        if word in ("-", "--") or self._surroundings.has_path(word):
            return word
        if (named := _NAMED.fullmatch(word)) and is_plain_name(named[2]):
            prefix, name, sign, value = named.groups("")
            if sign or prefix != "-D":
                return f"{prefix}{name}{sign}{self._value(name, value)}"
        if re.match(r"-[A-Za-z]", word):
            return self._short_flag(word)
        return self._value("", word)

    def title(self, title: str) -> str:
        """Reduce a title such as `gunicorn: worker [app:app]` word by word."""
        first, *rest = title.split() or [""]
        is_known = _is_program(first.removesuffix(":"), self._surroundings)
        kept = [first if is_known else self.withhold("", first)]
        for before, word in itertools.pairwise([first, *rest]):
            inner = word.removeprefix("[").removesuffix("]")
            kept.append(word if self.argument(before, inner) == inner else REDACTED)
        return " ".join(kept)


def safe_command(command: Sequence[str], surroundings: Surroundings = HERE) -> SafeCommand:
    """Replace each word, or each flag's value, that is not known to be safe."""
    if not command:
        return SafeCommand([], [])
    reducer = _Reducer(command, surroundings)
    if _is_program(command[0], surroundings):
        words, target = [command[0]], find_target(command)
    else:
        words, target = [reducer.title(command[0])], None
        command = [command[0], *filter(None, command[1:])]  # a title is padded with nulls
    for at, (before, word) in enumerate(itertools.pairwise(command), start=1):
        if target and at == target.position:
            words.append(reducer.withhold("", word) if target.kind == "inline" else word)
        elif target and at == target.position - 1 and target.kind != "script":
            words.append(word)  # the interpreter's own switches, such as `-ec`
        else:
            words.append(reducer.argument(before, word))
    return SafeCommand(words, reducer.withheld)


def process_name(command: Sequence[str], executable: str = "") -> str:
    """Name the program, or for an interpreter what it runs: `gunicorn`, `app.py`, `Server`.

    The name holds nothing private. It is the same under `--keep-private`, so baselines match.
    """
    if not any(command):
        return "?"
    surroundings = Surroundings(executable=executable)
    if not _is_program(command[0], surroundings):
        first, *rest = command[0].split() or [""]
        if not _is_program(first.removesuffix(":"), surroundings):
            return os.path.basename(surroundings.executable) or REDACTED
        role = itertools.takewhile(SAFE_WORDS.__contains__, rest)
        return " ".join([os.path.basename(first), *role]).removesuffix(":")
    name = os.path.basename(command[0])
    if not (target := find_target(command)):
        return name
    word = command[target.position]
    if target.kind != "inline":
        return os.path.basename(word.rstrip("/"))
    module = _MULTIPROCESSING.match(word)
    return module[1] if module else f"{name} {'-e' if name == 'node' else '-c'}"


def is_former_name(stored_name: str, stored_command: Sequence[str], name: str) -> bool:
    """Say whether a process of an older release's run would have this name today.

    Those releases kept a whole title as the name, and told an interpreter's script by other rules.
    """
    if not stored_command or stored_name.endswith(FORKED) != name.endswith(FORKED):
        return False
    name = name.removesuffix(FORKED)
    # A title that names no program now gives way to the executable, which was not stored.
    is_title = bool(re.search("[: ]", stored_command[0]))
    return process_name(stored_command, executable=name if is_title else "") == name
