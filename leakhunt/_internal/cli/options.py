"""The options that several commands share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from leakhunt._internal.cli.metrics import metrics_option
from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.units import (
    parse_count,
    parse_duration,
    parse_memory_limit,
    parse_percentage,
    parse_size,
)
from leakhunt._internal.options.soak import DEFAULT_STALL_SECONDS

_Command = TypeVar("_Command", bound=Callable[..., Any])


class _Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except UsageError as error:
            raise UsageError(f"{param.opts[0]}: {error}" if param else str(error)) from None


def parse_environment(_context: Any, _option: Any, settings: tuple[str, ...]) -> dict[str, str]:
    # The setting is not quoted back: with its name forgotten, it may be a bare secret.
    if not all(re.match(r"[A-Za-z_]\w*=", setting) for setting in settings):
        raise UsageError("--env takes NAME=VALUE, such as --env MALLOC_ARENA_MAX=2.")
    return dict(setting.split("=", 1) for setting in settings)


def parse_parameters(
    _context: Any, option: Any, settings: tuple[str, ...]
) -> dict[str, str] | None:
    if not all(re.match(r"[^=\s]+=", setting) for setting in settings):
        raise UsageError(f"{option.opts[0]} takes NAME=VALUE, such as threads=2.")
    pairs = (setting.split("=", 1) for setting in settings)
    # Not every shell expands a ~ that follows a sign.
    return {name: os.path.expanduser(value) for name, value in pairs} or None


SIZE = _Parsed("size", parse_size)
DURATION = _Parsed("duration", parse_duration)
COUNT = _Parsed("count", parse_count)
PERCENTAGE = _Parsed("percentage", parse_percentage)

allocator_option = click.option(
    "--allocator",
    "allocators",
    multiple=True,
    metavar="NAME",
    help="system, jemalloc, mimalloc, tcmalloc, a tuning, a library's path, or all. "
    "Give several to compare them.",
)
iterations_option = click.option("--iterations", type=COUNT, help="The length, warm-up included.")
python_option = click.option(
    "--python", metavar="PATH", help="The interpreter to soak in. It needs no leakhunt."
)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The run folder. Default: a new one under leakhunt-runs/.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else."
)
input_option = click.option(
    "--input",
    "inputs",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The body of a request, or a .jsonl file of them. May be repeated.",
)
warmup_option = click.option(
    "--warmup", "warmup_iterations", type=COUNT, help="Leave this many iterations unjudged."
)
environment_option = click.option(
    "--env",
    "environment",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_environment,
    help="Set a variable in the soaked process. May be repeated.",
)
memory_limit_option = click.option(
    "--memory-limit",
    "memory_limit_bytes",
    type=_Parsed("size", parse_memory_limit),
    help="Stop at this much memory, and say when a leak would reach it.",
)
keep_private_option = click.option(
    "--keep-private",
    "keeps_private",
    is_flag=True,
    help="Store arguments, settings, URLs, headers and keys whole. They may hold secrets.",
)


def stacked(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def add_all(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


# Their names are the fields of SoakOptions.
soak_options = stacked(
    click.option(
        "--param",
        "parameters",
        multiple=True,
        metavar="NAME=VALUE",
        callback=parse_parameters,
        help="Set one of the scenario's PARAMS. May be repeated.",
    ),
    input_option,
    allocator_option,
    iterations_option,
    click.option(
        "--duration",
        "duration_seconds",
        type=DURATION,
        help="The length as a time, such as 10m. With no length, it soaks until it can decide.",
    ),
    warmup_option,
    python_option,
    click.option("--threads", type=COUNT, default=1, help="Run iterations on this many threads."),
    click.option(
        "--repeat", type=COUNT, default=1, help="Soak each allocator this many times, interleaved."
    ),
    environment_option,
    memory_limit_option,
    click.option(
        "--stall-timeout",
        "stall_seconds",
        type=DURATION,
        default=DEFAULT_STALL_SECONDS,
        help="Stop if setup or one stage takes this long. Default: 10m.",
    ),
    click.option(
        "--tracemalloc", is_flag=True, help="Afterwards, ask tracemalloc for a second opinion."
    ),
    click.option(
        "--memray", is_flag=True, help="Afterwards, capture the leaking stretch with memray."
    ),
    click.option(
        "--check-finite", is_flag=True, help="Report the first result with a NaN or an infinity."
    ),
    metrics_option,
    keep_private_option,
    out_option,
    json_option,
)
