"""Turns settings as people write them, in a plan, a flag or a call, into options and budgets.

A key is a flag's name with underscores. A value is the text that the flag takes, or a number, a
list or a table where that is natural.
"""

import datetime
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.budgets import Budgets, parse_rules
from leakhunt._internal.judge.latency import STAGES
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.units import (
    parse_count,
    parse_duration,
    parse_memory_limit,
    parse_rate,
    parse_size,
)
from leakhunt._internal.options.baselines import read_baseline
from leakhunt._internal.user_files import MOST_TYPED_BYTES, as_setting, nearest, read_text

# What one setting gives: fields of SoakOptions, or of Budgets.
Fields = dict[str, Any]
# It is given the value, and the folder that paths start from.
_Reader = Callable[[Any, Path], Fields]


def _text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds()}s"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # TOML reads 01:30:00 without quotes as a time of day.
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | datetime.time):
        raise UsageError(f"{value!r} is not a text or a number. Give one value, in quotes.")
    if not (text := str(value).strip()):
        raise UsageError("It is empty. Give it a value, or leave it out.")
    if "\0" in text:
        raise UsageError(f"{text!r} holds a null character. Remove it.")
    return text


def _texts(value: object) -> list[str]:
    return [_text(each) for each in (value if isinstance(value, list | tuple) else [value])]


def path_from(folder: Path, value: object) -> str:
    return os.path.normpath(folder / os.path.expanduser(_text(value)))


def _name_or_path(folder: Path, text: str) -> str:
    if "/" not in text and not (folder / text).exists():
        return text
    path = path_from(folder, text)
    return path if "/" in path else f"./{path}"


def _one(name: str, parse: Callable[[str], object]) -> _Reader:
    return lambda value, _: {name: parse(_text(value))}


def _switch(name: str) -> _Reader:
    def read(value: object, _: Path) -> Fields:
        if not isinstance(value, bool):
            raise UsageError(f"{value!r} is neither true nor false. Write one, without quotes.")
        return {name: value}

    return read


def _pairs(value: object, example: str) -> dict[str, Any]:
    """A table, or NAME=VALUE texts. It is not quoted back, since it may be a secret."""
    if isinstance(value, Mapping):
        return dict(value)
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) and "=" in each for each in texts):
        raise UsageError(f"Each value needs its name, as in {example}.")
    return dict(str(each).split("=", 1) for each in texts)


def _allocators(value: object, folder: Path) -> Fields:
    if not (names := _texts(value)):
        raise UsageError("It is empty. Name an allocator, or leave it out.")
    is_path = re.compile(r"/|\.so").search
    chosen = [_name_or_path(folder, each) if is_path(each) else each for each in names]
    return {"allocators": tuple(chosen)}


def _environment(value: object, _: Path) -> Fields:
    settings = {name: as_setting(each) for name, each in _pairs(value, "THREADS=2").items()}
    for name, setting in settings.items():
        is_text = isinstance(setting, str) and "\0" not in setting
        if not (re.fullmatch(r"[A-Za-z_]\w*", str(name)) and is_text):
            raise UsageError("Each variable needs a plain name, and a text or a number for value.")
    return {"environment": settings}


def _parameter(value: object, folder: Path) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_parameter(each, folder) for each in value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _text(value)
    if not isinstance(value, str | os.PathLike):
        raise UsageError("Each parameter needs a text, a number, true or false, or a list.")
    text = str(value)
    is_here = folder != Path() and bool(text.strip()) and os.path.exists(folder / text)
    is_path = is_here or text.startswith(("./", "../", "~/"))
    return str(folder / os.path.expanduser(text)) if is_path else text


def _parameters(value: object, folder: Path) -> Fields:
    """A value is a path if it names something in `folder`, or starts as only a path does."""
    pairs = _pairs(value, "threads=2").items()
    parameters = {str(name).strip(): _parameter(each, folder) for name, each in pairs}
    return {"parameters": parameters} if parameters else {}


def _max_leak(value: object, _: Path) -> Fields:
    per_iteration, per_hour = parse_rate(_text(value))
    return {"leak_bytes_per_iteration": per_iteration, "leak_bytes_per_hour": per_hour}


def _max_p99_of_marks(value: object, _: Path) -> Fields:
    """A command names its own stages."""
    budgets = _pairs(value, "infer=20ms").items()
    return {"p99_seconds": {name.strip(): parse_duration(_text(each)) for name, each in budgets}}


def _max_p99(value: object, folder: Path) -> Fields:
    budgets = {name.strip().lower(): each for name, each in _pairs(value, "infer=20ms").items()}
    for stage in budgets.keys() - set(STAGES):
        raise UsageError(f"No stage is named {stage!r}. Did you mean {nearest(stage, STAGES)}?")
    return _max_p99_of_marks(budgets, folder)


def _suppressions(value: object, folder: Path) -> Fields:
    rules = []
    for file in (path_from(folder, each) for each in _texts(value)):
        rules += parse_rules(read_text(Path(file), MOST_TYPED_BYTES), printable(file))
    return {"suppressions": tuple(rules)}


SOAK_KEYS: dict[str, _Reader] = {
    "allocator": _allocators,
    "allocators": _allocators,
    "iterations": _one("iterations", parse_count),
    "duration": _one("duration_seconds", parse_duration),
    "warmup": _one("warmup_iterations", parse_count),
    "python": lambda value, folder: {"python": _name_or_path(folder, _text(value))},
    "threads": _one("threads", parse_count),
    "repeat": _one("repeat", parse_count),
    "env": _environment,
    "param": _parameters,
    "memory_limit": _one("memory_limit_bytes", parse_memory_limit),
    "stall_timeout": _one("stall_seconds", parse_duration),
    "tracemalloc": _switch("tracemalloc"),
    "memray": _switch("memray"),
    "input": lambda value, folder: {
        "inputs": tuple(Path(path_from(folder, each)) for each in _texts(value))
    },
    "check_finite": _switch("check_finite"),
    "keep_private": _switch("keeps_private"),
}
COMPARE_KEYS: dict[str, _Reader] = SOAK_KEYS | {
    "requirements": lambda value, _: {"requirements": tuple(_texts(value))}
}
BUDGET_KEYS: dict[str, _Reader] = {
    "max_leak": _max_leak,
    "max_peak": _one("peak_rss_bytes", parse_size),
    "max_steady": _one("steady_rss_bytes", parse_size),
    "max_fds": _one("descriptors", parse_count),
    "max_threads": _one("threads", parse_count),
    "max_gpu": _one("peak_gpu_bytes", parse_size),
    "max_p99": _max_p99,
    "suppressions": _suppressions,
    "baseline": lambda value, folder: {"baseline": read_baseline(Path(path_from(folder, value)))},
}
COMMAND_BUDGET_KEYS = BUDGET_KEYS | {"max_p99": _max_p99_of_marks}


def read_fields(
    settings: Mapping[str, object],
    readers: Mapping[str, _Reader],
    folder: Path = Path(),
    label: Callable[[str], str] = str,
) -> Fields:
    """A value of None is one that was not given. `label` names a key in an error."""
    if settings.get("allocator") and settings.get("allocators"):
        raise UsageError(f"{label('allocators')} is the same as allocator. Give one of them.")
    fields: Fields = {}
    for key, value in settings.items():
        if key not in readers:
            raise UsageError(f"{label(key)} is unknown. Did you mean {nearest(key, readers)}?")
        try:
            fields |= {} if value is None else readers[key](value, folder)
        except UsageError as error:
            raise UsageError(f"{label(key)}: {error}") from None
    return fields


def budgets_for(fields: Fields, scenario: str, name: str = "") -> Budgets:
    """`name`, or else `scenario`, picks its own runs from a baseline that holds a whole plan's."""
    if baseline := fields.get("baseline"):
        fields = fields | {"baseline": baseline.runs_of(scenario, name or scenario)}
    return Budgets(**fields)


def split_settings(settings: Mapping[str, object], folder: Path) -> tuple[Fields, Fields]:
    """The arguments of a call or a marker mix both kinds of key: a soak's, and budgets."""
    for key in settings.keys() - SOAK_KEYS.keys() - BUDGET_KEYS.keys():
        guess = nearest(key, [*SOAK_KEYS, *BUDGET_KEYS])
        raise UsageError(f"{key} is unknown. Did you mean {guess}?")
    soak_fields, budget_fields = (
        read_fields({key: settings[key] for key in keys if key in settings}, keys, folder)
        for keys in (SOAK_KEYS, BUDGET_KEYS)
    )
    return soak_fields, budget_fields
