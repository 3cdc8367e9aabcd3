"""The options of `soak`, `run`, `attach` and `monitor`, and the commands that repeat them."""

import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ..allocators.catalogue import Allocator
from ..errors import UsageError
from ..judge.stopping import Stopper
from ..model.traffic import Traffic
from ..model.units import parse_duration, parse_memory_limit
from ..privacy.commands import process_name
from ..privacy.stored import Privacy, stored_parameters, stored_variables
from ..privacy.values import REDACTED
from . import settings
from .headers import parse_headers
from .settings import COUNT, DURATION, SWITCH, ValueType, option, options_of, write_flags
from .traffic import TrafficOptions, plan_traffic

DEFAULT_STALL_SECONDS = 600.0
MOST_THREADS = 1024
MOST_REPEATS = 100
# memray slows an attached process, and holds up its exit, for as long as it tracks.
_MOST_MEMRAY_SECONDS = 60
THREADS = settings.count(1, MOST_THREADS)
ITERATIONS = settings.count(1, 2**53 - 1)  # a float still counts these exactly


def _read_search_budget(value: object, _: settings.Folder) -> float:
    if value is False or (word := settings.read_word(value)).lower() in ("off", "0", "0s"):
        return 0.0
    try:
        return parse_duration(word)
    except UsageError as error:
        raise UsageError(f"{error} For no search, write off.") from None


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """The options of every command that writes a run folder."""

    keeps_private: bool = option(
        SWITCH,
        "Store arguments, settings, URLs, headers and keys whole. They may hold secrets.",
        key="keep_private",
    )
    out: Path | None = option(
        settings.path("DIR"),
        "The run folder. Default: a new one under leakhunt-runs/.",
        help_in={
            "bisect": "The bisect's folder. Default: one under leakhunt-runs/ for this command."
        },
        not_in=("plan", "marker", "repetition"),
    )


@dataclass(frozen=True, kw_only=True)
class SharedOptions(StorageOptions):
    """The options that apply alike to a scenario and to a command."""

    inputs: tuple[Path, ...] = option(
        settings.many(settings.path("FILE")),
        "The body of a request, or a .jsonl file of them. May be repeated.",
        key="input",
        not_in=("marker",),
    )
    headers: tuple[str, ...] = option(
        settings.many(settings.text("'NAME: VALUE'")),
        "A header of every request. May be repeated.",
        key="header",
        not_in=("marker",),
    )
    allocators: tuple[str, ...] = option(
        settings.ALLOCATORS,
        "system, jemalloc, mimalloc, tcmalloc, a tuning, a library's path, or all. "
        "Give several to compare them.",
        help_in={"bisect": "Soak under this allocator."},
        key="allocator",
        alias="allocators",
    )
    iterations: int | None = option(
        ITERATIONS,
        "The length, warm-up included.",
        help_in={"run": "End it after this many requests or marks."},
    )
    duration_seconds: float | None = option(
        DURATION,
        "The length as a time, such as 10m. With no length, it soaks until it can decide.",
        help_in={
            "run": "End the command after this long. With --url, it counts from when it is ready."
        },
        key="duration",
    )
    warmup_iterations: int | None = option(
        COUNT, "Ignore this many iterations at the start, as warm-up.", key="warmup"
    )
    environment: Mapping[str, str] = option(
        settings.VARIABLES, "Set a variable in the soaked process. May be repeated.", key="env"
    )
    memory_limit_bytes: int | None = option(
        settings.one("SIZE", parse_memory_limit, "{}B".format),
        "Stop at this much memory, and say when a leak would reach it.",
        key="memory_limit",
    )
    trigger_search_seconds: float | None = option(
        ValueType("DURATION", _read_search_budget, lambda it: f"{it:g}s" if it else "off"),
        "How long to look for the inputs that leak, after the verdict, or off. "
        "Default: twice the run's length, from 1m to 10m.",
        key="trigger_search",
        not_in=("marker", "bisect"),
    )

    @property
    def has_length(self) -> bool:
        return bool(self.iterations or self.duration_seconds)


@dataclass(frozen=True, kw_only=True)
class SoakOptions(SharedOptions):
    scenario: str
    # Unless this is None, `sys.exit("why")` in the scenario's setup means wrong input.
    parameters: Mapping[str, str] | None = option(
        settings.PARAMETERS,
        "Set one of the scenario's PARAMS. May be repeated.",
        key="param",
        not_in=("marker",),
    )
    # A test runs in pytest's interpreter, on the thread that set up its fixtures.
    python: str | None = option(
        settings.PROGRAM,
        "The interpreter to soak in. It needs no leakhunt.",
        help_in={"bisect": "The interpreter to make environments from."},
        not_in=("marker",),
    )
    threads: int = option(
        THREADS, "Run iterations on this many threads.", default=1, not_in=("marker",)
    )
    repeat: int = option(
        settings.count(1, MOST_REPEATS),
        "Soak each allocator this many times, interleaved.",
        default=1,
        not_in=("bisect",),
    )
    stall_seconds: float = option(
        DURATION,
        "Stop if setup or one stage takes this long. Default: 10m.",
        key="stall_timeout",
        default=DEFAULT_STALL_SECONDS,
        not_in=("repetition",),
    )
    tracemalloc: bool = option(
        SWITCH, "Afterwards, ask tracemalloc for a second opinion.", not_in=("bisect", "repetition")
    )
    memray: bool = option(
        SWITCH,
        "Afterwards, run the part that leaked again under memray.",
        not_in=("marker", "bisect", "repetition"),
    )
    check_finite: bool = option(
        SWITCH, "Report the first result with a NaN or an infinity.", not_in=("marker", "bisect")
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(TrafficOptions, SharedOptions):
    command: tuple[str, ...]
    stall_seconds: float | None = option(
        DURATION,
        "Stop if there is no reply or mark for this long. Default: 10m, unless the run lasts "
        "until the command ends.",
        key="stall_timeout",
        not_in=("repetition",),
    )
    judged_names: tuple[str, ...] = option(
        settings.many(settings.text("NAME")),
        "Base the verdict only on the processes that have this text in their name. May be "
        "repeated.",
        key="judge",
    )
    traffic: Traffic | None = None  # the requests that the TrafficOptions describe
    logs_output: bool = False  # into the run folder, in place of our own streams
    new_stopper: Callable[[], Stopper] | None = None  # for a run that ends once it can decide

    @property
    def is_endless(self) -> bool:
        return not (self.has_length or self.new_stopper or any(self.urls))

    def until_decided(self, new_stopper: Callable[[], Stopper]) -> "RunOptions":
        """Return options that end the command once there is an answer, unless it has a length."""
        return self if self.has_length else replace(self, new_stopper=new_stopper)


@dataclass(frozen=True, kw_only=True)
class AttachOptions(StorageOptions):
    pid: int
    duration_seconds: float = option(
        DURATION, "How long to watch. Default: 10m.", key="duration", default=600.0
    )
    memray: bool = option(
        SWITCH,
        "Afterwards, load memray into the process for allocation stacks. It pauses and slows it.",
    )

    probe: bool = option(
        SWITCH,
        "Load the probe into it and its workers, to name leaks with their lines as `run` does. "
        "The hooks are taken out again at the end.",
    )

    @property
    def memray_seconds(self) -> int:
        return min(_MOST_MEMRAY_SECONDS, math.ceil(self.duration_seconds))


@dataclass(frozen=True, kw_only=True)
class MonitorOptions(StorageOptions):
    command: tuple[str, ...] = ()
    pid: int | None = option(
        settings.one("PID", lambda word: settings.count(1).read(word, None)),
        "Monitor this running process and its workers, in place of a command.",
    )


def check_length(options: SharedOptions) -> None:
    if options.iterations and options.duration_seconds:
        raise UsageError("Give either --iterations or --duration, not both.")
    if options.iterations and (options.warmup_iterations or 0) >= options.iterations:
        raise UsageError("--warmup leaves nothing to judge: --iterations includes it. Raise that.")


def subject_of(options: SoakOptions | RunOptions) -> str:
    """Return the scenario as it was given, or the name of the command's program."""
    return options.scenario if isinstance(options, SoakOptions) else process_name(options.command)


def read_command(value: object) -> tuple[str, ...]:
    """Read a command's words from a list, or split a text into them as a shell would."""
    problem = 'Give the program and its arguments, as in ["gunicorn", "-w", "2", "app:app"].'
    try:
        given = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{error}. {problem}") from None
    words = tuple(map(str, settings.convert(given, list[str | int | float], problem)))
    if not words or "\0" in "".join(words):
        raise UsageError(problem)
    return words


def with_traffic(options: RunOptions) -> RunOptions:
    """Add the requests that the options describe. Raise for any that needs a missing --url."""
    # An empty one is what an unset shell variable leaves.
    options = replace(options, urls=tuple(filter(None, options.urls)))
    if options.urls:
        return replace(options, traffic=plan_traffic(options, options.headers, options.inputs))
    declared = options_of(options)
    for each in (declared[key] for key in (*options_of(TrafficOptions), "input", "header")):
        if getattr(options, each.field) != each.default:
            raise UsageError(f"{each.flag} applies to requests, so it needs --url.")
    return options


_Options = TypeVar("_Options", SoakOptions, RunOptions)


def _as_stored(options: _Options, allocators: list[Allocator]) -> _Options:
    """Put private values in their stored form."""
    hidden_headers = tuple(f"{name}: {REDACTED}" for name in parse_headers(options.headers))
    return replace(
        options,
        headers=options.headers if options.keeps_private else hidden_headers,
        allocators=tuple(each.name for each in allocators),
        environment=stored_variables(options.environment, options.keeps_private),
    )


def repeating_soak(
    options: SoakOptions, allocators: list[Allocator], scenario_file: str | None
) -> list[str]:
    parameters = stored_parameters(options.parameters, scenario_file, options.keeps_private)
    stored = replace(_as_stored(options, allocators), parameters=parameters)
    return ["leakhunt", "soak", options.scenario, *write_flags(stored)]


def repeating_run(options: RunOptions, allocators: list[Allocator], privacy: Privacy) -> list[str]:
    stored = replace(_as_stored(options, allocators), urls=tuple(map(privacy.url, options.urls)))
    return ["leakhunt", "run", *write_flags(stored), "--", *privacy.command(options.command)]


def repeating_attach(options: AttachOptions, pid: int) -> list[str]:
    return ["leakhunt", "attach", str(pid), *write_flags(options)]


# Stored fingerprints cover these fields in this order, so the list never changes.
_ALWAYS_FINGERPRINTED = (
    *("inputs", "allocators", "iterations", "duration_seconds", "warmup_iterations"),
    *("memory_limit_bytes", "environment", "out", "keeps_private", "scenario", "parameters"),
    *("python", "threads", "stall_seconds", "repeat", "tracemalloc", "memray", "check_finite"),
)


def fingerprint_text(options: SoakOptions) -> str:
    """Return the options as a fingerprint covers them.

    A newer option counts only when it is set, so that adding one leaves finished soaks valid.
    """
    changed = (
        each.field
        for each in options_of(options).values()
        if getattr(options, each.field) != each.default
    )
    names = dict.fromkeys([*_ALWAYS_FINGERPRINTED, *sorted(changed)])
    return f"SoakOptions({', '.join(f'{name}={getattr(options, name)!r}' for name in names)})"
