"""Reads a plan, and checks all of it before any time is spent."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from ...errors import UsageError
from ...model.names import default_name, printable
from ...options.budgets import COMMAND_SETTINGS, GATE_SETTINGS, budgets_for, read_gate_settings
from ...options.settings import Fields, Folder, ValueType, many, path_from
from ...options.soak import RunOptions, SoakOptions, check_length, read_command, subject_of
from ...user_files import KeyPath, line_of, nearest, read_toml
from ..allocators import choose_allocators
from ..cells.runners import CellRunner, PlannedCell, Scheduling, cell_folder, folder_name
from ..run import check_run
from ..soak import check_scenario

PLAN_FORMAT = 1
PYPROJECT = "pyproject.toml"
# The result and the page are written again after each cell, so the work grows as a square.
MOST_CELLS = 1000

DEFAULT_PLAN = Path("leakhunt.toml")
_PLAN_KEYS = ("format", "scenarios", "send")
_ENTRY_KEYS = ("scenario", "command", "name", "send")
_SETTINGS_OF = {"scenario": GATE_SETTINGS, "command": COMMAND_SETTINGS}
_LENGTHS = ("iterations", "duration_seconds")
_ADDED_UP = ("suppressions", "headers")
_EXAMPLE = 'scenarios = ["scenario.py"]'
_Text = Annotated[str, msgspec.Meta(pattern=r"\S")]


@dataclass(frozen=True)
class Plan:
    path: Path
    cells: list[PlannedCell]


def is_plan(target: str) -> bool:
    return target.lower().endswith(".toml")


def find_plan() -> Path:
    """Find the nearest plan, from the working directory up."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in filter(Path.is_file, (folder / DEFAULT_PLAN, folder / PYPROJECT)):
            return Path(os.path.relpath(file))
    raise UsageError(
        f"Give a scenario, a saved run or a plan. Or write a {DEFAULT_PLAN}, as `leakhunt init` "
        f"does, or add [tool.leakhunt] to a {PYPROJECT}."
    )


def _read_sent_path(value: object, folder: Folder) -> Path:
    if not os.path.exists(path := Path(path_from(folder, value))):
        raise UsageError(f"{path} does not exist, so it cannot be sent. Check its path.")
    return path


SENT_PATHS = many(ValueType("PATH", _read_sent_path))


def _layered(*layers: Fields) -> Fields:
    """Merge layers of settings. A later one wins, except that tables and some lists add up."""
    fields: Fields = {}
    for layer in layers:
        if any(name in layer for name in _LENGTHS):
            fields |= dict.fromkeys(_LENGTHS)
        for name, value in layer.items():
            if name in fields and isinstance(value, dict):
                fields[name] = {**fields[name], **value}
            else:
                fields[name] = fields.get(name, ()) + value if name in _ADDED_UP else value
    return fields


class _Table:
    """The plan's defaults or one of its entries, which can say on what line a key stands."""

    def __init__(self, file: Path, keys: KeyPath, content: Any, own_keys: tuple[str, ...]) -> None:
        self._file, self.keys = file, keys
        self._spelt: dict[str, str] = {}
        known = (*own_keys, *GATE_SETTINGS, *COMMAND_SETTINGS)
        for spelt in content:
            key = spelt.lower().replace("-", "_")
            is_repeated, self._spelt[key] = key in self._spelt, spelt
            if is_repeated:
                self.refuse(f"{key} is given twice. Remove one.", key)
            if key in ("out", "junit", "json", "jobs", "scheduler", "resume"):
                self.refuse(f"{key} is not part of a plan. Give --{key} to the command.", key)
            if key not in known:
                self.refuse(f"{spelt} is an unknown key. Did you mean {nearest(key, known)}?", key)
        self.values = {key: content[spelt] for key, spelt in self._spelt.items()}

    def path_to(self, key: str) -> KeyPath:
        return (*self.keys, self._spelt[key])

    def position(self, key: str | None = None) -> str:
        keys = self.path_to(key) if key in self._spelt else self.keys
        return f"{self._file}:{line_of(self._file, keys)}" if keys else str(self._file)

    def refuse(self, problem: str, key: str | None = None) -> NoReturn:
        raise UsageError(f"{self.position(key)}: {problem}")

    def fields(self, kind: str) -> tuple[Fields, Fields]:
        """Return the fields of the options and of the budgets that suit a scenario or a command."""
        if "iterations" in self.values and "duration" in self.values:
            self.refuse("Give either iterations or duration, not both.", "duration")
        known = _SETTINGS_OF[kind]
        given = {key: value for key, value in self.values.items() if key in known}
        return read_gate_settings(
            given, self._file.parent, lambda key: f"{self.position(key)}: {key}", known
        )

    def check_suits(self, kinds: set[str]) -> None:
        """Refuse a setting that none of these kinds of entry would use."""
        for kind in _SETTINGS_OF.keys() - kinds:
            for key in self.values:
                if key in _SETTINGS_OF[kind] and not any(key in _SETTINGS_OF[it] for it in kinds):
                    self.refuse(f"{key} applies only to an entry with a {kind}. Remove it.", key)

    def sent(self) -> tuple[Path, ...]:
        try:
            return tuple(SENT_PATHS.read(self.values.get("send", []), self._file.parent))
        except UsageError as error:
            self.refuse(f"send: {error}", "send")

    def text(self, key: str) -> str | None:
        try:
            value = msgspec.convert(self.values.get(key), _Text | None)
        except msgspec.ValidationError:
            self.refuse(f"{key} must be a text in quotes.", key)
        return value.strip() if value else None


def _defaults(path: Path) -> _Table:
    document: Any = read_toml(path)
    keys: KeyPath = ()
    if path.name == PYPROJECT or "tool" in document:
        keys, tools = ("tool", "leakhunt"), document.get("tool")
        document = tools.get("leakhunt") if isinstance(tools, dict) else None
        if not isinstance(document, dict):
            raise UsageError(
                f"{path} has no [tool.leakhunt]. Add one, with {_EXAMPLE}, or name a scenario."
            )
    # This comes first, or a later format's keys would be reported as misspelt.
    if str(stated := document.get("format", PLAN_FORMAT)) != str(PLAN_FORMAT):
        raise UsageError(
            f"{path} has format {stated!r}, and this leakhunt reads format {PLAN_FORMAT}. "
            "Correct that, or upgrade leakhunt."
        )
    return _Table(path, keys, document, _PLAN_KEYS)


def _check_size(defaults: _Table, cells: int) -> None:
    if cells > MOST_CELLS:
        problem = f"It has more than {MOST_CELLS:,} cells, one for each scenario and allocator."
        defaults.refuse(f"{problem} Split the plan.", "scenarios")


def _entries(path: Path, defaults: _Table) -> Iterator[_Table]:
    entries = defaults.values.get("scenarios")
    if not entries or not isinstance(entries, list):
        remedy = f"Write {_EXAMPLE}, or a [[scenarios]] table for each."
        defaults.refuse(f"A plan needs a list of scenarios. {remedy}", "scenarios")
    _check_size(defaults, len(entries))
    for number, entry in enumerate(entries):
        keys = (*defaults.path_to("scenarios"), number)
        content = entry if isinstance(entry, dict) else {"scenario": entry}
        yield _Table(path, keys, content, _ENTRY_KEYS)


def _scenario_of(entry: _Table, folder: Path) -> str:
    if (scenario := entry.text("scenario")) is None:
        entry.refuse('This entry has no scenario. Add scenario = "scenario.py", or a command.')
    is_local = (folder / scenario).exists() and not (folder / scenario / "__init__.py").exists()
    is_path = "/" in scenario or scenario.endswith(".py") or is_local
    return path_from(folder, scenario) if is_path else scenario


def _command_of(entry: _Table) -> tuple[str, ...]:
    if "scenario" in entry.values:
        entry.refuse("This entry has both a scenario and a command. Keep one.", "command")
    try:
        return read_command(entry.values["command"])
    except UsageError as error:
        entry.refuse(f"command: {error}", "command")


def _options_of(entry: _Table, folder: Path, fields: Fields) -> SoakOptions | RunOptions:
    if "command" not in entry.values:
        return SoakOptions(scenario=_scenario_of(entry, folder), **fields)
    # A flag such as --threads is meant for the plan's scenarios.
    own = {each.field for each in COMMAND_SETTINGS.values()}
    python, fields = fields.get("python"), {name: fields[name] for name in fields.keys() & own}
    options = RunOptions(command=_command_of(entry), logs_output=True, **fields)
    if not (python and "/" in python):
        return options
    # As in an activated environment, its `python` and its servers are found first.
    path = options.environment.get("PATH") or os.environ.get("PATH", os.defpath)
    programs = Path(python, "bin") if os.path.isdir(python) else Path(python).parent
    path = os.pathsep.join((os.path.abspath(programs), path))
    return replace(options, environment={**options.environment, "PATH": path})


def _checked_allocators(
    options: SoakOptions | RunOptions, runner: CellRunner, say: Callable[[str], None]
) -> list[str]:
    """Raise for what would stop the entry's soaks, and return the allocators of its cells."""
    check_length(options)
    if isinstance(options, SoakOptions):
        check_scenario(options)
        return runner.allocators_for(options, say)
    if not runner.runs_in_turn:
        raise UsageError(
            "A command runs only in turn and on this machine, since its cells would share a port. "
            "Leave out --jobs and --scheduler, or give it a plan of its own."
        )
    check_run(options)
    return [each.name for each in choose_allocators(options.allocators, say)]


def read_plan(
    path: Path,
    soak_flags: Fields,
    budget_flags: Fields | None,
    say: Callable[[str], None],
    scheduling: Scheduling | None = None,
) -> Plan:
    """Read a plan. A flag wins over an entry, and an entry over the plan's defaults.

    If `budget_flags` is None, the cells get no budgets and are only soaked.
    """
    scheduling = scheduling or Scheduling()
    defaults = _defaults(path)
    default_fields = functools.cache(defaults.fields)
    cells: dict[str, PlannedCell] = {}
    names: set[str] = set()
    kinds: set[str] = set()
    for entry in _entries(path, defaults):
        kinds.add(kind := "command" if "command" in entry.values else "scenario")
        entry.check_suits({kind})
        (default_soak, default_budgets), (soak, budgets) = default_fields(kind), entry.fields(kind)
        options = _options_of(entry, path.parent, _layered(default_soak, soak, soak_flags))
        subject = subject_of(options)
        name = entry.text("name") or printable(default_name(subject))
        if folder_name(name) in names:
            entry.refuse(f'Two entries are named {name}. Give one another: name = "...".', "name")
        names.add(folder_name(name))
        try:
            allocators = _checked_allocators(options, scheduling.runner, say)
        except UsageError as error:
            entry.refuse(f"{name}: {error}")
        allowed = None
        if budget_flags is not None:
            allowed = budgets_for(_layered(default_budgets, budgets, budget_flags), subject, name)
        sent = (*defaults.sent(), *entry.sent(), *scheduling.sent)
        for allocator in allocators:
            folder = cell_folder(name, allocator)
            if folder in cells:
                other = cells[folder].allocator
                entry.refuse(f"{other} and {allocator} would share {folder}. Rename one of them.")
            alone = replace(options, allocators=(allocator,))
            cells[folder] = PlannedCell(name, folder, alone, allowed, sent)
        _check_size(defaults, len(cells))
    defaults.check_suits(kinds)
    scheduling.runner.check(list(cells.values()))
    return Plan(path, list(cells.values()))
