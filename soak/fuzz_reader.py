"""Damages the stored folders in ways that still parse, and opens each as a user could.

The only right outcomes are a report and a refusal.
"""

import collections
import contextlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
from msgspec import inspect

import leakhunt
from leakhunt._internal.cli.main import command_line
from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.recording import History, Manifest, Recording
from leakhunt._internal.model.result import Result
from leakhunt._internal.report.formats import FORMATS

STORED = Path(__file__).parents[1] / "tests/stored"
RUNS = ("format-1", "command-1", "attach-1", "plan-1/cells/leaky/system", "compare-1/soaks/base")
RESULTS = ("plan-1/result.json", "gate-1/baseline.json", "attach-1/result.json")
_MOST_CPU_SECONDS = 20
_INTEGERS = (0, 0, 1, -1, 2, 3, 50, 419, 420, -(2**31), 2**31, 10**12, 2**53, 2**63 - 1, 10**30)
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-9, 1e-320, 1e12, 1e308, -1e308)
_NOT_NUMBERS: tuple[object, ...] = (None, "NaN", float("nan"), float("inf"), [], {}, True)
_TEXTS = ("", " ", "\0", "\n", "../../x", "/etc/passwd", "{0}%s[/b]<", "step", "system", "é" * 999)


def _invented(kind: inspect.Type, rng: random.Random, depth: int = 0) -> Any:
    """A value of that type, so that fields which the fixtures lack are tried too."""
    count = rng.choice((0, 1, 1, 2, 5)) if depth < 3 else 0
    match kind:
        case inspect.IntType():
            return rng.choice(_INTEGERS)
        case inspect.FloatType():
            return rng.choice(_FLOATS)
        case inspect.StrType():
            return rng.choice(_TEXTS)
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.UnionType():
            return _invented(rng.choice(kind.types), rng, depth)
        case inspect.ListType():
            return [_invented(kind.item_type, rng, depth + 1) for _ in range(count)]
        case inspect.TupleType():
            return [_invented(each, rng, depth + 1) for each in kind.item_types]
        case inspect.DictType():
            keys = [str(_invented(kind.key_type, rng)) for _ in range(count)]
            return {key: _invented(kind.value_type, rng, depth + 1) for key in keys}
        case inspect.StructType():
            fields = [each for each in kind.fields if each.required or rng.random() < 0.3]
            values = {each.name: _invented(each.type, rng, depth + 1) for each in fields}
            return list(values.values()) if kind.array_like else values
    return None


def _mutated_list(value: list[Any], kind: inspect.ListType, rng: random.Random) -> list[Any]:
    # The larger sites are those that grew, which most of the judging is about.
    (at,) = rng.choices(range(len(value)), [len(repr(each)) ** 2 for each in value])
    item = kind.item_type
    ways = [value[:at], value[at:], value[::-1], value + value[at:], [value[at]] * len(value)]
    if all(type(each) in (int, float) for each in value):
        ways += [value * (1500 // len(value))]
        factor, shift = rng.choice((0, -1, 2, 1000, 10**9)), _invented(item, rng)
        ways += [[each * factor for each in value], [each + shift for each in value]] * 2
        ways += [[*value[:-1], shift], [shift, *value[1:]]]
    elif rng.random() < 0.8:
        ways = []
    return rng.choice([*ways, [*value[:at], _mutated(value[at], item, rng), *value[at + 1 :]]])


def _mutated(value: Any, kind: inspect.Type, rng: random.Random) -> Any:
    if isinstance(kind, inspect.UnionType) and value is not None and rng.random() < 0.9:
        kind = kind.types[0]
    if rng.random() < 0.005:
        return rng.choice(_NOT_NUMBERS)
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        # What holds more is chosen more often, or most trials would only change a name.
        weights = [len(str(value.get(each.name))) ** 0.3 for each in kind.fields]
        (field,) = rng.choices(kind.fields, weights)
        return value | {field.name: _mutated(value.get(field.name), field.type, rng)}
    if value and rng.random() < 0.9:
        if isinstance(kind, inspect.ListType) and isinstance(value, list):
            return _mutated_list(value, kind, rng)
        if isinstance(kind, inspect.DictType) and isinstance(value, dict):
            key = rng.choice(list(value))
            if rng.random() < 0.2:
                return value | {str(_invented(kind.key_type, rng)): value[key]}
            return value | {key: _mutated(value[key], kind.value_type, rng)}
    return _invented(kind, rng)


_TYPES = {"run.json": inspect.type_info(Manifest), "recording.json": inspect.type_info(Recording)}
_RESULT_TYPE = inspect.type_info(Result)


def _with_jvm_and_gpu(recording: dict[str, Any]) -> dict[str, Any]:
    """No fixture has these, and columns of the right length would never come about by chance."""
    at = recording.get("history", {}).get("iteration", [])
    columns = [each for each in History.__struct_fields__ if each.startswith("jvm_")]
    history = recording.get("history", {}) | {name: [1 + each for each in at] for name in columns}
    readings = [[each, each << 20, each << 20, 0.5] for each in at]
    return recording | {"history": history, "gpu": {"readings": readings, "devices": ["0"]}}


def _first_of(value: Any, count: int) -> Any:
    """Each column is cut alike, so that they still agree."""
    if isinstance(value, dict):
        return {name: _first_of(each, count) for name, each in value.items()}
    return value[:count] if isinstance(value, list) else value


def _shortened(recording: dict[str, Any], count: int) -> dict[str, Any]:
    for site in recording.get("sites", []):
        levels = site.get("levels", {})
        site["levels"] = _first_of(levels, sum(at < count for at in levels.get("checkpoint", [])))
    return recording | {
        name: _first_of(recording[name], count)
        for name in ("history", "watch")
        if name in recording
    }


def _damage(file: Path, rng: random.Random) -> None:
    content = json.loads(file.read_text())
    if file.name == "recording.json" and rng.random() < 0.2:
        content = _with_jvm_and_gpu(content)
    if file.name == "recording.json" and rng.random() < 0.15:
        content = _shortened(content, rng.choice((0, 1, 2, 3, 4, 40)))
    for _ in range(rng.choice((1, 1, 2, 4))):
        content = _mutated(content, _TYPES.get(file.name, _RESULT_TYPE), rng)
    file.write_text(json.dumps(content))


def invoke(*words: object) -> None:
    """In this process, so that what would be exit status 2 is a UsageError."""
    sink = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        command_line(list(map(str, words)), standalone_mode=False)


def _load(path: Path) -> None:
    result = leakhunt.load(path)
    str(result), result._repr_html_()


def openings_of_run(folder: Path) -> list[Callable[[], None]]:
    sound = STORED / "plan-1/cells/leaky/system"
    budgets = ("--max-leak", "1MiB/h", "--max-peak", "1MB", "--max-steady", "1GB", "--max-fds", 9)
    commands = [
        ("report", folder),
        *(("report", folder, "--format", name) for name in FORMATS),
        ("report", folder, "--format", "csv", "--timeline"),
        ("report", sound, "--format", "html", "--against", folder),
        ("report", folder, "--format", "svg", "--view", "peak", "--against", sound),
        ("gate", folder, *budgets, "--max-p99", "step=1ms", "--junit", folder.parent / "junit.xml"),
        ("gate", sound, "--baseline", folder),
        ("compare", folder, sound),
        ("compare", sound, folder, "--json"),
    ]
    return [partial(_load, folder), *(partial(invoke, *words) for words in commands)]


def openings_of_result(plan: Path) -> list[Callable[[], None]]:
    sound, file = STORED / "plan-1/cells/leaky/system", plan / "result.json"
    commands = [
        ("gate", sound, "--baseline", file),
        ("gate", sound, "--baseline", plan, "--json"),
        ("report", plan),
        *(("report", plan, "--format", name) for name in ("html", "json", "markdown")),
    ]
    return [partial(_load, file), *(partial(invoke, *words) for words in commands)]


def _too_slow(*_: object) -> None:
    raise TimeoutError(f"over {_MOST_CPU_SECONDS} s of CPU")


@contextlib.contextmanager
def _strictly() -> Iterator[None]:
    """numpy only warns of a division by zero, and the figure that follows is nonsense."""
    previous = signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    try:
        with (
            warnings.catch_warnings(action="error", category=RuntimeWarning),
            mock.patch.dict(os.environ, GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=""),
        ):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def trial(seed: int, scratch: Path, most_openings: int = 4) -> str:
    """`opened` or `refused`. Anything else is raised."""
    rng, folder = random.Random(seed), scratch / "folder"
    shutil.rmtree(folder, ignore_errors=True)
    if rng.random() < 0.3:
        (folder / "cells").mkdir(parents=True)
        file = Path(shutil.copy(STORED / rng.choice(RESULTS), folder / "result.json"))
        first, *others = openings_of_result(folder)
    else:
        shutil.copytree(STORED / rng.choice(RUNS), folder)
        file = rng.choice([folder / "run.json", *sorted(folder.rglob("recording.json")) * 3])
        first, *others = openings_of_run(folder)
    _damage(file, rng)
    with _strictly():
        try:
            first()
        except UsageError:
            return "refused"
        for opening in rng.sample(others, min(len(others), most_openings - 1)):
            with contextlib.suppress(UsageError):
                opening()
    return "opened"


@click.command(help=__doc__)
@click.option("--seconds", default=300)
@click.option("--first-seed", default=0)
def main(seconds: int, first_seed: int) -> None:
    outcomes: collections.Counter[str] = collections.Counter()
    faults: set[str] = set()
    deadline, slowest_seconds = time.monotonic() + seconds, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for seed in itertools.takewhile(
            lambda _: time.monotonic() < deadline, itertools.count(first_seed)
        ):
            began = time.process_time()
            try:
                outcomes[trial(seed, Path(scratch))] += 1
            except Exception as error:
                outcomes["faulty"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                frame = [frames[0], *(each for each in frames if "/leakhunt/" in each.filename)][-1]
                if (place := f"{frame.filename}:{frame.lineno}") not in faults:
                    faults.add(place)
                    print(f"seed {seed}: {error!r:.100} at {place}\n    {frame.line}", flush=True)
            slowest_seconds = max(slowest_seconds, time.process_time() - began)
    print(f"{outcomes.total():,} trials: {dict(outcomes)}. The slowest: {slowest_seconds:.2f} s.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
