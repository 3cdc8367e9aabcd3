"""A run folder from its naming to its reports, whichever command fills it."""

import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import leakhunt
from leakhunt.allocators._catalogue import Allocator
from leakhunt.analysis._verdict import judge_run
from leakhunt.capture._procfs import describe_machine
from leakhunt.capture._secrets import REDACTED, may_be_stored
from leakhunt.capture.probe._journal import printable
from leakhunt.hunt._options import SharedOptions
from leakhunt.record._folder import REPORT, RESULT, load_run, replace_file
from leakhunt.record._recording import FORMAT, Manifest, Run
from leakhunt.record._result import Result
from leakhunt.report._html import render_html
from leakhunt.report._json import render_json

DEFAULT_RUNS_FOLDER = Path("leakhunt-runs")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    run: Run
    result: Result


def open_run(folder: Path) -> Outcome:
    run = load_run(folder)
    return Outcome(folder if folder.is_dir() else folder.parent, run, judge_run(run))


def write_reports(outcome: Outcome) -> None:
    replace_file(outcome.folder / RESULT, render_json(outcome.result).encode())
    replace_file(outcome.folder / REPORT, render_html(outcome.run, outcome.result).encode())


def fresh_folder(scenario: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", Path(scenario).name.removesuffix(".py"))
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    path, number = DEFAULT_RUNS_FOLDER / stem, 1
    while path.exists():
        number += 1
        path = DEFAULT_RUNS_FOLDER / f"{stem}-{number}"
    return path


def repeating_flags(options: SharedOptions, allocators: list[Allocator]) -> list[str]:
    flags = [word for path in options.inputs for word in ("--input", str(path))]
    flags += [word for allocator in allocators for word in ("--allocator", allocator.name)]
    for flag, value in (
        ("--iterations", options.iterations),
        ("--duration", options.duration_seconds and f"{options.duration_seconds:g}s"),
        ("--warmup", options.warmup_iterations),
        ("--memory-limit", options.memory_limit_bytes and f"{options.memory_limit_bytes}B"),
    ):
        flags += [flag, str(value)] if value else []
    for name, setting in options.environment.items():
        flags += ["--env", f"{name}={setting if may_be_stored(name, setting) else REDACTED}"]
    return flags


def new_manifest(scenario: str, repeating_command: Iterable[str]) -> Manifest:
    return Manifest(
        format=FORMAT,
        version=leakhunt.__version__,
        scenario=printable(scenario),
        started_at=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=list(map(printable, repeating_command)),
        machine=describe_machine(),
    )
